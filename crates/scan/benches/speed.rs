//! The leak guard's speed on one core, with 20 secrets, as a body meets it: in chunks of 16 KiB.

use base64::prelude::*;
use bytes::Bytes;
use egress_scan::{Content, Filter, Format, MemoryBudget, OnMatch, Scanner};
use fastrand::Rng;
use std::{fs, path::Path, time::Instant};

const CHUNK_BYTES: usize = 16 << 10;
const ROUNDS: usize = 5;

/// The prefixes and lengths of real providers' keys.
const SHAPES: [(&str, usize); 10] = [
    ("sk-proj-", 164),
    ("sk-ant-api03-", 108),
    ("sk-or-v1-", 73),
    ("AIza", 39),
    ("gsk_", 56),
    ("sk-", 35),
    ("", 32),
    ("xai-", 84),
    ("ghp_", 40),
    ("github_pat_", 93),
];

fn main() {
    let size = if std::env::args().any(|flag| flag == "--quick") { 1 << 20 } else { 32 << 20 };
    let mut random = Rng::with_seed(1);
    let mut secret = |(prefix, length): &(&str, usize)| {
        prefix.chars().chain((prefix.len()..*length).map(|_| random.alphanumeric())).collect()
    };
    let secrets: Vec<String> = SHAPES.iter().chain(&SHAPES).map(&mut secret).collect();
    let scanner = Scanner::new(secrets.iter().map(String::as_str));
    let noise: Vec<u8> = (0..size).map(|_| random.u8(..)).collect();
    let source = source_code(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    let base64 = BASE64_STANDARD.encode(&noise).into_bytes();
    let near = |change: fn(&str) -> String| {
        secrets.iter().map(|secret| change(secret)).collect::<String>().into_bytes()
    };
    let inputs = [
        ("JSON: chat messages that quote source code", json(&source)),
        ("Source code", source.into_bytes()),
        ("Base64", base64.clone()),
        ("Base64 in lines of 76", base64.chunks(76).collect::<Vec<_>>().join(&b'\n')),
        ("Random bytes", noise),
        (
            "Secrets with the last character wrong",
            near(|key| format!("{}.", &key[..key.len() - 1])),
        ),
        ("Secrets with the first character wrong", near(|key| format!(".{}", &key[1..]))),
        ("Nested escapes only", br"%255C\\u0025%5Cn\n%0A".to_vec()),
    ];
    println!("| Scanner, GB/s | {} MiB | {} MiB |\n| --- | --- | --- |", size >> 20, size >> 18);
    for (name, text) in inputs {
        let [small, large] = [size, 4 * size].map(|size| {
            let mut whole = text.repeat(size / text.len() + 1);
            whole.truncate(size);
            speed(&scanner, &whole.into())
        });
        println!("| {name} | {small:.2} | {large:.2} |");
    }
}

/// The median, in GB/s.
fn speed(scanner: &Scanner, body: &Bytes) -> f64 {
    let mut rounds = [0.0; ROUNDS].map(|_| {
        let format = Format { framing: None, content: Content::Unstated };
        let (mut filter, mut passed) =
            (Filter::new(format, OnMatch::Stop, &MemoryBudget::new(usize::MAX)), 0);
        let started = Instant::now();
        for start in (0..body.len()).step_by(CHUNK_BYTES) {
            let end = body.len().min(start + CHUNK_BYTES);
            filter.feed(body.slice(start..end), end == body.len());
            while let Some(piece) = filter.next(scanner).expect("the input is clean") {
                passed += piece.len();
            }
        }
        assert_eq!(passed, body.len());
        passed as f64 / started.elapsed().as_secs_f64() / 1e9
    });
    rounds.sort_by(f64::total_cmp);
    rounds[ROUNDS / 2]
}

/// This project's own.
fn source_code(directory: &Path) -> String {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let read = |path: std::path::PathBuf| match path.extension() {
        Some(extension) if extension == "rs" => fs::read_to_string(path).unwrap(),
        _ if path.is_dir() && !path.ends_with("target") => source_code(&path),
        _ => String::new(),
    };
    entries.map(read).collect()
}

fn json(source: &str) -> Vec<u8> {
    let message = |(index, text): (usize, &str)| {
        let id = BASE64_URL_SAFE_NO_PAD.encode(Rng::with_seed(index as u64).u128(..).to_le_bytes());
        format!(
            r#"{{"role":"tool","tool_call_id":"call_{id}","index":{index},"content":{text:?}}},"#
        )
    };
    source.split("\n\n").enumerate().map(message).collect::<String>().into_bytes()
}
