//! Seeded properties of the scanner and the filter. A failure names its seed.

use base64::prelude::*;
use bytes::Bytes;
use egress_scan::{Coding, Content, Filter, Format, Framing, MemoryBudget, OnMatch, Scanner, Stop};
use fastrand::Rng;
use flate2::{Compression, write as flate};
use std::io::{Read, Write};

const PLAIN: Format = Format { framing: None, content: Content::Plain };
const UNSTATED: Format = Format { framing: None, content: Content::Unstated };
const CODINGS: [Coding; 5] =
    [Coding::Brotli, Coding::Deflate, Coding::Gzip, Coding::Snappy, Coding::Zstd];
const FILES: [Coding; 5] =
    [Coding::Bzip2, Coding::Gzip, Coding::Xz, Coding::ZipEntry, Coding::Zstd];

const TOKEN: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_/+=.~";

/// A body, and the part of it that the secret alone determines.
struct Planted {
    body: Vec<u8>,
    secret: std::ops::Range<usize>,
}

fn secret(random: &mut Rng) -> String {
    let length = [8, 15, 16, 20, 31, 40, 108, 164, 900][random.usize(..9)];
    let is_password = random.u8(..4) == 0;
    let mut pick = || match is_password {
        true => random.u8(b' '..=b'~'),
        false => TOKEN[random.usize(..TOKEN.len())],
    };
    (0..length).map(|_| char::from(pick())).collect()
}

fn scanner(random: &mut Rng, own: &str) -> Scanner {
    let others: Vec<_> = (0..random.usize(..4)).map(|_| secret(random)).collect();
    Scanner::new(others.iter().map(String::as_str).chain([own]))
}

fn filler(random: &mut Rng, longest: usize) -> Vec<u8> {
    let (kind, length) = (random.u8(..4), random.usize(..=longest) >> random.usize(..8));
    let byte = |_| match kind {
        0 => random.u8(..),
        1 => TOKEN[random.usize(..TOKEN.len())],
        2 => b"%%\\\\u00452Ffn\n\r+"[random.usize(..16)],
        _ => b"abcdefgh ijklmnop\n\"{},"[random.usize(..22)],
    };
    (0..length).map(byte).collect()
}

fn escape(random: &mut Rng, text: &[u8], is_json: bool) -> Vec<u8> {
    let share = random.u8(..);
    let one = |byte: &u8| match (random.u8(..) < share, is_json, byte) {
        (true, true, _) if random.bool() => format!("\\u{byte:04x}"),
        (true, true, _) => format!("\\u{byte:04X}"),
        (false, true, b'"' | b'\\' | b'/') => format!("\\{}", char::from(*byte)),
        (true, false, _) if random.bool() => format!("%{byte:02x}"),
        (true, false, _) | (false, false, b'%' | b'+') => format!("%{byte:02X}"),
        _ => char::from(*byte).into(),
    };
    text.iter().map(one).collect::<String>().into()
}

fn plant(random: &mut Rng, secret: &str, encoding: usize, longest: usize) -> Planted {
    let secret = secret.as_bytes();
    let hex: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();
    let (ahead, engine) =
        (random.usize(..90), [&BASE64_STANDARD, &BASE64_URL_SAFE][random.usize(..2)]);
    let around: Vec<u8> = (0..ahead + 5).map(|_| random.u8(..)).collect();
    let base64 = engine.encode([&around[..ahead], secret, &around[ahead..]].concat()).into_bytes();
    let core = (ahead * 8).div_ceil(6)..(ahead + secret.len()) * 8 / 6;
    let whole = |text: Vec<u8>| (0..text.len(), text);
    let (range, text) = match encoding {
        0 => whole(secret.into()),
        1 => whole(escape(random, secret, false)),
        2 => whole(escape(random, secret, true)),
        3 => whole(hex.into()),
        4 => whole(hex.to_uppercase().into()),
        5 => (core, base64),
        6 => whole(escape(random, &base64[core], false)),
        7 => whole(escape(random, &base64[core], true)),
        8 => whole(
            escape(random, secret, false)
                .iter()
                .map(|b| if *b == b' ' { b'+' } else { *b })
                .collect(),
        ),
        _ => {
            let wrapped = |at: usize| at + at / 76 * 2;
            let lines = base64.chunks(76).collect::<Vec<_>>().join(&b"\r\n"[..]);
            (wrapped(core.start)..wrapped(core.end - 1) + 1, lines)
        }
    };
    let mut before = filler(random, longest);
    // An escape that is left open would give the first bytes another meaning.
    if !matches!(encoding, 0 | 3..=5) {
        before.extend(b"zzzzz");
    }
    let secret = before.len() + range.start..before.len() + range.end;
    Planted { body: [before, text, filler(random, longest)].concat(), secret }
}

const ENCODINGS: usize = 10;

fn split(random: &mut Rng, body: &[u8]) -> Vec<Bytes> {
    let (longest, mut rest) =
        ([1, 7, 100, 5000, 70_000][random.usize(..5)], Bytes::copy_from_slice(body));
    let next =
        || (!rest.is_empty()).then(|| rest.split_to(random.usize(1..=longest).min(rest.len())));
    std::iter::from_fn(next).collect()
}

/// What came out after each chunk, and how it ended.
fn trace(
    mut filter: Filter,
    scanner: &Scanner,
    chunks: &[Bytes],
) -> (Vec<Vec<u8>>, Result<(), Stop>) {
    let mut steps = Vec::new();
    for (chunk, is_last) in
        chunks.iter().map(|chunk| (chunk.clone(), false)).chain([(Bytes::new(), true)])
    {
        filter.feed(chunk, is_last);
        steps.push(Vec::new());
        while let Some(piece) = filter.next(scanner).transpose() {
            match piece {
                Ok(piece) => steps.last_mut().unwrap().extend(piece),
                Err(stop) => return (steps, Err(stop)),
            }
        }
    }
    assert!(filter.has_ended());
    (steps, Ok(()))
}

fn run(filter: Filter, scanner: &Scanner, chunks: &[Bytes]) -> (Vec<u8>, Result<(), Stop>) {
    let (steps, outcome) = trace(filter, scanner, chunks);
    (steps.concat(), outcome)
}

fn drain(filter: &mut Filter, scanner: &Scanner) -> Result<Vec<Bytes>, Stop> {
    std::iter::from_fn(|| filter.next(scanner).transpose()).collect()
}

fn stopping(format: Format) -> Filter {
    Filter::new(format, OnMatch::Stop, &room())
}

fn masking(format: Format) -> Filter {
    Filter::new(format, OnMatch::Mask, &room())
}

fn room() -> MemoryBudget {
    MemoryBudget::new(usize::MAX)
}

fn coded(coding: Coding) -> Format {
    Format { framing: None, content: Content::Coded(coding) }
}

fn compress(random: &mut Rng, coding: Coding, text: &[u8]) -> Vec<u8> {
    let (mut out, level, is_raw) = (Vec::new(), random.u32(0..7), random.bool());
    let mut encoder: Box<dyn Write> = match coding {
        Coding::Brotli => Box::new(brotli::CompressorWriter::new(&mut out, 4096, level, 20)),
        Coding::Bzip2 => {
            Box::new(bzip2::write::BzEncoder::new(&mut out, bzip2::Compression::fast()))
        }
        Coding::Snappy if is_raw => return snap::raw::Encoder::new().compress_vec(text).unwrap(),
        Coding::Snappy => Box::new(snap::write::FrameEncoder::new(&mut out)),
        Coding::Xz => {
            let options = lzma_rust2::XzOptions::with_preset(0);
            Box::new(lzma_rust2::XzWriter::new(&mut out, options).unwrap().auto_finish())
        }
        Coding::ZipEntry => {
            out.extend([&b"PK\x03\x04\x14\0\x08\0\x08\0"[..], &[0; 16], b"\x03\0\0\0log"].concat());
            Box::new(flate::DeflateEncoder::new(&mut out, Compression::new(level)))
        }
        Coding::Deflate if is_raw => {
            Box::new(flate::DeflateEncoder::new(&mut out, Compression::new(level)))
        }
        Coding::Deflate => Box::new(flate::ZlibEncoder::new(&mut out, Compression::new(level))),
        Coding::Gzip => Box::new(flate::GzEncoder::new(&mut out, Compression::new(level))),
        Coding::Zstd => Box::new(zstd::Encoder::new(&mut out, level as i32).unwrap().auto_finish()),
    };
    for part in text.chunks(random.usize(500..200_000)) {
        encoder.write_all(part).and_then(|()| encoder.flush()).unwrap();
    }
    drop(encoder);
    out
}

fn assert_masked(seed: u64, got: &[u8], Planted { body, secret }: &Planted) {
    assert_eq!(got.len(), body.len(), "seed {seed}");
    assert!(got[secret.clone()].iter().all(|byte| *byte == b'*'), "seed {seed}");
    // A backslash at the secret's edge and one beside it make an escape, which is masked whole.
    let is_beside = |at: usize| body[at] == b'\\' && secret.start <= at + 2 && at < secret.end + 2;
    let mut changed = (0..body.len()).filter(|at| got[*at] != body[*at]);
    assert!(changed.all(|at| secret.contains(&at) || is_beside(at)), "seed {seed}");
}

#[test]
fn every_encoding_is_stopped_or_masked_at_any_offset_and_in_any_chunks() {
    for seed in 0..6000 {
        let random = &mut Rng::with_seed(seed);
        let secret = secret(random);
        let scanner = scanner(random, &secret);
        let planted = plant(random, &secret, seed as usize % ENCODINGS, 20_000);
        let chunks = split(random, &planted.body);
        let (passed, outcome) = run(stopping(PLAIN), &scanner, &chunks);
        assert_eq!(outcome, Err(Stop::Secret), "seed {seed}");
        assert!(
            passed.len() <= planted.secret.start && planted.body.starts_with(&passed),
            "seed {seed}"
        );
        assert_masked(seed, &run(masking(PLAIN), &scanner, &chunks).0, &planted);
    }
}

#[test]
fn no_place_of_one_split_lets_a_byte_of_a_match_through() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let secret = secret(random);
        let scanner = Scanner::new([&*secret]);
        let planted = plant(random, &secret, seed as usize % ENCODINGS, 100);
        for at in 0..planted.body.len() {
            let chunks = [&planted.body[..at], &planted.body[at..]].map(Bytes::copy_from_slice);
            let (passed, outcome) = run(stopping(PLAIN), &scanner, &chunks);
            assert!(
                outcome.is_err() && passed.len() <= planted.secret.start,
                "seed {seed} at {at}"
            );
        }
    }
}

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
fn what_passes_and_when_is_the_same_for_any_secret() {
    for seed in 0..500 {
        let random = &mut Rng::with_seed(seed);
        let [one, other] =
            [(); 2].map(|()| (0..40).map(|_| random.alphanumeric()).collect::<String>());
        let guesses =
            (1..40).flat_map(|length| [one[..length].into(), b"!".into(), filler(random, 300)]);
        let body = guesses.collect::<Vec<Vec<u8>>>().concat();
        let chunks = split(random, &body);
        let [close, far] =
            [one, other].map(|secret| trace(stopping(PLAIN), &Scanner::new([&*secret]), &chunks));
        assert!(close == far && close.1.is_ok(), "seed {seed}");
    }
}

#[test]
fn an_event_that_has_ended_passes_at_once() {
    let long = format!("data: {}\n\n", "A".repeat(5000));
    let line = format!("{{\"text\": \"{}\"}}\n", "many words ".repeat(9));
    let events =
        [&line, "data: hello\n\n", "data: [DONE]\r\n\r\n", "{\"a\":\"b\"}\n", "a line\n", &long];
    for secret in ["sk-0123456789abcdef", "pass word, \"odd\""] {
        let chunks = events.map(|event| Bytes::copy_from_slice(event.as_bytes()));
        let (steps, _) = trace(masking(PLAIN), &Scanner::new([secret]), &chunks);
        assert_eq!(steps[..events.len()], events.map(str::as_bytes));
    }
}

#[test]
fn a_pause_lets_go_of_a_third_of_a_secret_at_most() {
    let secret = "sk-0123456789abcdefghijklmnopq";
    let (scanner, mut filter, mut got) = (Scanner::new([secret]), masking(PLAIN), Vec::new());
    for byte in format!("ping {secret} ").bytes() {
        filter.feed(vec![byte].into(), false);
        for _ in 0..2 {
            got.extend(std::iter::from_fn(|| filter.next(&scanner).unwrap()).flatten());
            filter.let_go(&scanner);
        }
        assert!(byte != b'g' || got.starts_with(b"ping"));
    }
    assert_eq!(String::from_utf8(got).unwrap(), format!("ping sk-0123456{} ", "*".repeat(20)));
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

/// One message, with no part of it held back once it has ended.
fn frame(random: &mut Rng, framing: Framing, message: &[u8]) -> Vec<u8> {
    let parts = split(random, message);
    let length = |bytes: usize| (bytes as u32).to_be_bytes();
    match framing {
        Framing::AwsChunks => {
            let chunks = parts
                .iter()
                .map(|part| [format!("{:x}\r\n", part.len()).as_bytes(), part, b"\r\n"].concat());
            chunks.chain([b"0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n".into()]).flatten().collect()
        }
        Framing::AwsEvents => [&length(message.len() + 4), message].concat(),
        Framing::Grpc(None) => [&[0], &length(message.len())[..], message].concat(),
        Framing::Grpc(Some(coding)) => {
            let packed = compress(random, coding, message);
            [&[1], &length(packed.len())[..], &packed].concat()
        }
        Framing::WebSocket => {
            let (mut out, key) = (Vec::new(), random.u32(..).to_ne_bytes());
            let fragments =
                parts.iter().enumerate().map(|(index, part)| (u8::from(index == 0), &part[..]));
            for (first, part) in
                fragments.flat_map(|one| [one, (0x89, b"ping")]).chain([(0x80, &[][..])])
            {
                match part.len() {
                    short @ ..126 => out.extend([first, 0x80 | short as u8]),
                    long => out.extend([&[first, 0xff], &(long as u64).to_be_bytes()[..]].concat()),
                }
                out.extend(
                    key.into_iter().chain(part.iter().zip(key.iter().cycle()).map(|(a, b)| a ^ b)),
                );
            }
            out
        }
    }
}

#[test]
fn a_message_is_searched_across_its_frames_and_passes_when_it_ends() {
    use Framing::*;
    for seed in 0..2000 {
        let random = &mut Rng::with_seed(seed);
        let framing = [AwsChunks, AwsEvents, Grpc(None), Grpc(Some(Coding::Gzip)), WebSocket]
            [seed as usize % 5];
        let (secret, format) =
            (secret(random), Format { framing: Some(framing), content: Content::Plain });
        let scanner = scanner(random, &secret);
        let clean = [filler(random, 5000), b"word".into()].concat();
        let clean = frame(random, framing, &clean);
        let (steps, outcome) = trace(stopping(format), &scanner, &split(random, &clean));
        assert!(outcome.is_ok() && steps[..steps.len() - 1].concat() == clean, "seed {seed}");

        let mut planted = plant(random, &secret, seed as usize / 5 % ENCODINGS, 5000);
        let leak = frame(&mut random.clone(), framing, &planted.body);
        let chunks = split(&mut random.clone(), &leak);
        let (passed, outcome) = run(stopping(format), &scanner, &chunks);
        assert_eq!(outcome, Err(Stop::Secret), "seed {seed}");
        if framing != Grpc(Some(Coding::Gzip)) {
            planted.body[planted.secret].fill(b'*');
            let masked = frame(random, framing, &planted.body);
            assert!(masked.starts_with(&passed), "seed {seed}");
            assert!(run(masking(format), &scanner, &chunks).0 == masked, "seed {seed}");
        }
    }
}

#[test]
fn a_secret_cannot_hide_in_a_frames_header_or_in_an_extension() {
    let scanner = Scanner::new(["sk-0123456789"]);
    for (framing, stream, stop) in [
        (Framing::Grpc(None), &b"sk-0123456789"[..], Stop::Secret),
        (Framing::Grpc(None), b"\0\0\0\0sk-0123456789", Stop::Secret),
        (Framing::Grpc(None), b"\x01\0\0\0\x01x", Stop::Corrupt),
        (Framing::AwsEvents, b"sk-0123456789", Stop::Secret),
        (Framing::AwsChunks, b"1;sk-0123456789\r\nx\r\n0\r\n\r\n", Stop::Secret),
        (Framing::AwsChunks, b"0\r\nname:sk-0123456789\r\n\r\n", Stop::Secret),
        (Framing::WebSocket, b"\x89\x0dsk-0123456789", Stop::Secret),
        (Framing::WebSocket, b"\xc1\x01x", Stop::Framing),
        (
            Framing::WebSocket,
            &[b"\x01\x01x".to_vec(), b"\0\0".repeat(40_000)].concat(),
            Stop::Framing,
        ),
    ] {
        let filter = stopping(Format { framing: Some(framing), content: Content::Plain });
        assert_eq!(
            run(filter, &scanner, &[Bytes::copy_from_slice(stream)]).1,
            Err(stop),
            "{framing:?}"
        );
    }
}

#[test]
fn noise_in_any_format_causes_no_panic() {
    let scanner = Scanner::new(["sk-0123456789"]);
    let framings = [
        Framing::AwsChunks,
        Framing::AwsEvents,
        Framing::Grpc(Some(Coding::Zstd)),
        Framing::WebSocket,
    ];
    for seed in 0..20_000 {
        let random = &mut Rng::with_seed(seed);
        let content = random.choice(
            CODINGS
                .map(Content::Coded)
                .into_iter()
                .chain([Content::Unstated; 3])
                .collect::<Vec<_>>(),
        );
        let format =
            Format { framing: framings.get(random.usize(..6)).copied(), content: content.unwrap() };
        let body: Vec<u8> =
            (0..random.usize(..300)).map(|_| random.u8(..) >> random.usize(..8)).collect();
        let (passed, _) = run(stopping(format), &scanner, &split(random, &body));
        assert!(body.starts_with(&passed), "seed {seed}");
    }
}

#[test]
fn a_bomb_is_unpacked_in_turns_and_within_the_room() {
    let (scanner, bomb) =
        (Scanner::new(["sk-0123456789"]), zstd::bulk::compress(&vec![0; 8 << 20], 3).unwrap());
    let message = [&[1], &(bomb.len() as u32).to_be_bytes()[..], &bomb].concat();
    let grpc = Format { framing: Some(Framing::Grpc(Some(Coding::Zstd))), content: Content::Plain };
    for (format, part) in [(grpc, &message), (coded(Coding::Zstd), &bomb), (UNSTATED, &bomb)] {
        let mut filter = stopping(format);
        filter.feed(part.repeat(10).into(), true);
        let pieces = drain(&mut filter, &scanner).unwrap();
        assert_eq!(pieces.concat(), part.repeat(10));
        assert!(pieces.iter().filter(|piece| piece.is_empty()).count() >= 75, "{format:?}");
    }

    let room = MemoryBudget::new(6 << 20);
    let stall = || {
        let mut filter = Filter::new(coded(Coding::Zstd), OnMatch::Stop, &room);
        filter.feed(bomb[..bomb.len() - 1].to_vec().into(), false);
        drain(&mut filter, &scanner).map(|_| filter)
    };
    let stalled = [stall(), stall(), stall()];
    assert_eq!(stalled.each_ref().map(|one| one.as_ref().err()), [None, None, Some(&Stop::NoRoom)]);
    drop(stalled);
    assert!(stall().is_ok());
}

#[test]
fn a_damaged_file_causes_no_panic_and_passes_unchanged() {
    let (scanner, random) = (Scanner::new(["sk-0123456789"]), &mut Rng::with_seed(0));
    let text = [filler(random, 2000), b"some text ".repeat(50)].concat();
    let files = FILES.map(|coding| compress(random, coding, &text));
    for seed in 0..20_000 {
        let random = &mut Rng::with_seed(seed);
        let mut file = files[seed as usize % 5].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..file.len()) >> random.usize(..3);
            file[at] = random.u8(..);
        }
        let (passed, outcome) = run(stopping(UNSTATED), &scanner, &split(random, &file));
        assert!(outcome.is_ok() && passed == file, "seed {seed}");
    }
}
