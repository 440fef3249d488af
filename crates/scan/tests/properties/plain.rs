//! Plain text: each encoding of a secret, and what is held back for how long.

use crate::{harness::*, inputs::*};
use bytes::Bytes;
use egress_scan::{Scanner, Stop};
use fastrand::Rng;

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
