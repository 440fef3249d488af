//! Compressed bodies, and compressed files within bodies.

use crate::{harness::*, inputs::*};
use bytes::Bytes;
use egress_scan::{Coding, Content, Format, Scanner, Stop};
use fastrand::Rng;
use flate2::{Compression, write as flate};
use std::io::{Read, Write};

#[test]
fn clean_bodies_pass_byte_for_byte() {
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        let secret = secret(random);
        let scanner = scanner(random, &secret);
        let mut near = secret.clone().into_bytes();
        near[random.usize(..secret.len())] = 0x7f;
        let text = [filler(random, 50_000), near, filler(random, 50_000)].concat();
        let coding = CODINGS[seed as usize % 5];
        let packed = compress(random, coding, &text);
        let file = compress(random, FILES[seed as usize / 5 % 5], &text);
        let form = [&text, &file[..], &text, &file[..file.len() / 2]].concat();
        let cut_short = packed[..packed.len() / 2].to_vec();
        for (format, body) in [
            (PLAIN, &text),
            (UNSTATED, &text),
            (coded(coding), &packed),
            (UNSTATED, &packed),
            (UNSTATED, &cut_short),
            (UNSTATED, &form),
            (Format { framing: None, content: Content::Claimed(coding) }, &cut_short),
        ] {
            let (passed, outcome) = run(stopping(format), &scanner, &split(random, body));
            assert!(outcome.is_ok() && passed == *body, "seed {seed}: {format:?} {outcome:?}");
        }
    }
}

#[test]
fn a_compressed_secret_is_stopped_before_any_of_it_can_be_read() {
    for seed in 0..1200 {
        let random = &mut Rng::with_seed(seed);
        let (secret, coding) = (secret(random), CODINGS[seed as usize % 5]);
        let scanner = scanner(random, &secret);
        let planted = plant(random, &secret, seed as usize / 5 % ENCODINGS, 300_000);
        let packed = compress(random, coding, &planted.body);
        let chunks = split(random, &packed);
        let (passed, outcome) = run(stopping(coded(coding)), &scanner, &chunks);
        assert_eq!(outcome, Err(Stop::Secret), "seed {seed}");
        let nothing = Scanner::new([]);
        let (readable, _) = run(
            stopping(PLAIN).unpacking(coding, &room()),
            &nothing,
            &[passed.into(), Bytes::new()],
        );
        assert!(readable.len() <= planted.secret.start, "seed {seed}");
        let unpacking = masking(PLAIN).unpacking(coding, &room());
        assert_masked(seed, &run(unpacking, &scanner, &chunks).0, &planted);
        // A response is passed on sooner than a request, which is slow a byte at a time.
        if chunks.len() < 2000 {
            let claimed = masking(Format { framing: None, content: Content::Claimed(coding) });
            assert_eq!(run(claimed, &scanner, &chunks).1, outcome, "seed {seed}");
        }
    }
}

#[test]
fn a_secret_in_a_compressed_file_is_stopped_wherever_that_starts_and_three_layers_deep() {
    for seed in 0..600 {
        let random = &mut Rng::with_seed(seed);
        let secret = secret(random);
        let scanner = scanner(random, &secret);
        let mut body = plant(random, &secret, seed as usize % ENCODINGS, 100_000).body;
        for _ in 0..=seed % 3 {
            let [neighbour, own] = [(); 2].map(|()| FILES[random.usize(..5)]);
            let before = [compress(random, neighbour, b"clean"), b"\r\n".into()].concat();
            body = [before, compress(random, own, &body), filler(random, 100)].concat();
        }
        let outcome = run(stopping(UNSTATED), &scanner, &split(random, &body)).1;
        assert_eq!(outcome, Err(Stop::Secret), "seed {seed}");
    }
}

#[test]
fn neither_a_wrong_checksum_nor_padding_ends_the_search_of_a_file() {
    let scanner = Scanner::new(["sk-0123456789"]);
    let mut encoder = flate::GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&b"key sk-0123456789 ".repeat(9)).unwrap();
    let mut damaged = encoder.finish().unwrap();
    let checksum = damaged.len() - 8;
    damaged[checksum] ^= 1;
    let frame = |text: &[u8]| zstd::bulk::compress(&text.repeat(9), 3).unwrap();
    let skipped = [&b"\x50\x2a\x4d\x18\0\0\x40\0"[..], &[0; 4 << 20]].concat();
    let padded = [frame(b"text "), skipped, frame(b"key sk-0123456789 ")].concat();
    for file in [damaged, padded] {
        let chunks = file.chunks(1 << 16).map(Bytes::copy_from_slice).collect::<Vec<_>>();
        assert_eq!(run(stopping(UNSTATED), &scanner, &chunks).1, Err(Stop::Secret));
    }
}

#[test]
fn a_compressed_event_passes_as_soon_as_it_is_flushed() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let (coding, (mut sent, sink)) = (
            [Coding::Brotli, Coding::Gzip, Coding::Zstd][seed as usize % 3],
            std::io::pipe().unwrap(),
        );
        let mut encoder: Box<dyn Write> = match coding {
            Coding::Brotli => Box::new(brotli::CompressorWriter::new(sink, 4096, 5, 20)),
            Coding::Gzip => Box::new(flate::GzEncoder::new(sink, Compression::default())),
            _ => Box::new(zstd::Encoder::new(sink, 3).unwrap()),
        };
        let flush = |_| {
            let event = format!("data: {}\n\n", "some words ".repeat(random.usize(..50)));
            encoder.write_all(event.as_bytes()).and_then(|()| encoder.flush()).unwrap();
            let mut packed = [0; 4096];
            let length = sent.read(&mut packed).unwrap();
            Bytes::copy_from_slice(&packed[..length])
        };
        let chunks: Vec<_> = (0..10).map(flush).collect();
        let (steps, _) = trace(masking(coded(coding)), &Scanner::new(["sk-0123456789"]), &chunks);
        assert_eq!(steps[..10], chunks, "seed {seed}");
    }
}

#[test]
fn what_cannot_be_read_is_stopped() {
    let (random, scanner) = (&mut Rng::with_seed(0), Scanner::new(["sk-0123456789"]));
    let outcome = |coding, body: &[u8]| {
        run(stopping(coded(coding)), &scanner, &[Bytes::copy_from_slice(body)]).1
    };
    for coding in CODINGS {
        let good = compress(random, coding, b"some text");
        assert_eq!(outcome(coding, &good[..good.len() - 1]), Err(Stop::Corrupt), "{coding:?}");
        assert_eq!(
            outcome(coding, &[&good, &b"and more"[..]].concat()),
            Err(Stop::Corrupt),
            "{coding:?}"
        );
    }
    assert_eq!(outcome(Coding::Snappy, b"\xff\xff\xff\xff\x0f\0x"), Err(Stop::Corrupt));
    let members = ["sk-01234", "56789"].map(|part| compress(random, Coding::Gzip, part.as_bytes()));
    assert_eq!(outcome(Coding::Gzip, &members.concat()), Err(Stop::Secret));
    let named =
        flate2::GzBuilder::new().filename("sk-0123456789").write(Vec::new(), Compression::fast());
    assert_eq!(outcome(Coding::Gzip, &named.finish().unwrap()), Err(Stop::Secret));
    let endless_padding = [&b"\x50\x2a\x4d\x18\xff\xff\xff\xff"[..], &[0; 3 << 20]].concat();
    let mut filter = stopping(coded(Coding::Zstd));
    filter.feed(endless_padding.into(), false);
    assert_eq!(drain(&mut filter, &scanner), Err(Stop::Corrupt));
}

#[test]
fn bytes_that_only_look_like_a_file_do_not_hide_the_one_behind_them() {
    let scanner = Scanner::new(["sk-0123456789"]);
    for seed in 0..400 {
        let random = &mut Rng::with_seed(seed);
        let clean_zstd = compress(random, Coding::Zstd, b"clean");
        let before: &[u8] = match seed % 4 {
            // The header of a gzip file whose extra field is 4,096 bytes long.
            0 => b"\x1f\x8b\x08\x04\0\0\0\0\0\0\0\x10",
            1 => b"PK\x03\x04",
            2 => b"BZh",
            // A zip file starts as a further frame could.
            _ => &clean_zstd,
        };
        let coding = FILES[seed as usize / 4 % 5];
        for (word, expected) in [("sk-0123456789", Err(Stop::Secret)), ("nothing", Ok(()))] {
            let file = compress(random, coding, format!("key {word} ").repeat(9).as_bytes());
            let body = [before, &file, &[0xff; 5000]].concat();
            let (passed, outcome) = run(stopping(UNSTATED), &scanner, &split(random, &body));
            assert_eq!(outcome, expected, "seed {seed}");
            assert!(outcome.is_err() || passed == body, "seed {seed}");
        }
    }
}
