//! Random secrets, and bodies that hold them.

use base64::prelude::*;
use bytes::Bytes;
use egress_scan::{Coding, Scanner};
use fastrand::Rng;
use flate2::{Compression, write as flate};
use std::io::Write;

pub const CODINGS: [Coding; 5] =
    [Coding::Brotli, Coding::Deflate, Coding::Gzip, Coding::Snappy, Coding::Zstd];
pub const FILES: [Coding; 5] =
    [Coding::Bzip2, Coding::Gzip, Coding::Xz, Coding::ZipEntry, Coding::Zstd];

const TOKEN: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_/+=.~";

/// How many encodings [`plant`] knows.
pub const ENCODINGS: usize = 10;

/// A body, and the part of it that the secret alone determines.
pub struct Planted {
    pub body: Vec<u8>,
    pub secret: std::ops::Range<usize>,
}

pub fn secret(random: &mut Rng) -> String {
    let length = [8, 15, 16, 20, 31, 40, 108, 164, 900][random.usize(..9)];
    let is_password = random.u8(..4) == 0;
    let mut pick =
        || if is_password { random.u8(b' '..=b'~') } else { TOKEN[random.usize(..TOKEN.len())] };
    (0..length).map(|_| char::from(pick())).collect()
}

pub fn scanner(random: &mut Rng, own: &str) -> Scanner {
    let others: Vec<_> = (0..random.usize(..4)).map(|_| secret(random)).collect();
    Scanner::new(others.iter().map(String::as_str).chain([own]))
}

pub fn filler(random: &mut Rng, longest: usize) -> Vec<u8> {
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

pub fn plant(random: &mut Rng, secret: &str, encoding: usize, longest: usize) -> Planted {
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

pub fn split(random: &mut Rng, body: &[u8]) -> Vec<Bytes> {
    let (longest, mut rest) =
        ([1, 7, 100, 5000, 70_000][random.usize(..5)], Bytes::copy_from_slice(body));
    let next =
        || (!rest.is_empty()).then(|| rest.split_to(random.usize(1..=longest).min(rest.len())));
    std::iter::from_fn(next).collect()
}

pub fn compress(random: &mut Rng, coding: Coding, text: &[u8]) -> Vec<u8> {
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
