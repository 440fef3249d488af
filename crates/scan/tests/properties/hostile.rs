//! Noise, damage and bombs, none of which may cause a panic or take unbounded memory.

use crate::{harness::*, inputs::*};
use egress_scan::{Coding, Content, Filter, Format, Framing, MemoryBudget, OnMatch, Scanner, Stop};
use fastrand::Rng;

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
