//! Messages that are divided into frames.

use crate::{harness::*, inputs::*};
use bytes::Bytes;
use egress_scan::{Coding, Content, Format, Framing, Scanner, Stop};
use fastrand::Rng;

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
