//! Makes filters, and takes bodies through them.

use crate::inputs::Planted;
use bytes::Bytes;
use egress_scan::{Coding, Content, Filter, Format, MemoryBudget, OnMatch, Scanner, Stop};

pub const PLAIN: Format = Format { framing: None, content: Content::Plain };
pub const UNSTATED: Format = Format { framing: None, content: Content::Unstated };

/// What came out after each chunk, and how it ended.
pub fn trace(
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

pub fn run(filter: Filter, scanner: &Scanner, chunks: &[Bytes]) -> (Vec<u8>, Result<(), Stop>) {
    let (steps, outcome) = trace(filter, scanner, chunks);
    (steps.concat(), outcome)
}

pub fn drain(filter: &mut Filter, scanner: &Scanner) -> Result<Vec<Bytes>, Stop> {
    std::iter::from_fn(|| filter.next(scanner).transpose()).collect()
}

pub fn stopping(format: Format) -> Filter {
    Filter::new(format, OnMatch::Stop, &room())
}

pub fn masking(format: Format) -> Filter {
    Filter::new(format, OnMatch::Mask, &room())
}

pub fn room() -> MemoryBudget {
    MemoryBudget::new(usize::MAX)
}

pub fn coded(coding: Coding) -> Format {
    Format { framing: None, content: Content::Coded(coding) }
}

pub fn assert_masked(seed: u64, got: &[u8], Planted { body, secret }: &Planted) {
    assert_eq!(got.len(), body.len(), "seed {seed}");
    assert!(got[secret.clone()].iter().all(|byte| *byte == b'*'), "seed {seed}");
    // A backslash at the secret's edge and one beside it make an escape, which is masked whole.
    let is_beside = |at: usize| body[at] == b'\\' && secret.start <= at + 2 && at < secret.end + 2;
    let mut changed = (0..body.len()).filter(|at| got[*at] != body[*at]);
    assert!(changed.all(|at| secret.contains(&at) || is_beside(at)), "seed {seed}");
}
