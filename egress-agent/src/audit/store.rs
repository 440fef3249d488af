//! Takes frames apart, into the log and the counters.

use super::{Counts, Directory, Flow, Frame, Ledgers, Log, Repeats};
use crate::config::{Rotation, SandboxName};
use foldhash::HashMap;
use std::{io, sync::Arc, time::Instant};

pub struct Store {
    pub log: Log,
    pub ledgers: Ledgers,
    repeats: Repeats,
    /// These two hold what has been taken in, until it is saved.
    lines: Vec<u8>,
    counts: HashMap<Box<[u8]>, Counts>,
}

impl Store {
    pub fn open(directory: Directory, rotation: Rotation) -> io::Result<Self> {
        let directory = Arc::new(directory);
        let (log, ledgers) = (Log::open(directory.clone(), rotation)?, Ledgers::new(directory));
        Ok(Self {
            log,
            ledgers,
            repeats: Repeats::default(),
            lines: Vec::new(),
            counts: HashMap::default(),
        })
    }

    pub fn take_in(&mut self, frames: &[u8], now: Instant) {
        for Frame { is_allowed, counts, row, line } in Frame::all_in(frames) {
            match self.counts.get_mut(row) {
                Some(sum) => *sum += counts,
                None => drop(self.counts.insert(row.into(), counts)),
            }
            match is_allowed || line.is_empty() {
                true => self.lines.extend_from_slice(line),
                false => self.repeats.add(line, counts.attempts().max(1), now, &mut self.lines),
            }
        }
        if self.due().is_some_and(|due| due <= now) {
            self.repeats.release(now, &mut self.lines);
        }
    }

    /// When it has more to save, even if nothing more is taken in.
    pub fn due(&self) -> Option<Instant> {
        self.repeats.due()
    }

    /// Has the next save include the repeats that are being held back.
    pub fn hold_nothing_back(&mut self, now: Instant) {
        self.repeats.end(now, &mut self.lines);
    }

    /// `counted` hears of each addition to the counters, once. What fails is tried again next time.
    pub fn save(
        &mut self,
        mut counted: impl FnMut(Option<&SandboxName>, &Flow, Counts),
    ) -> io::Result<()> {
        if !self.lines.is_empty() {
            self.log.append(&self.lines)?;
            self.lines.clear();
        }
        let mut outcome = Ok(());
        self.counts.retain(|row, counts| {
            let Some((sandbox, flow)) = parse_row(row) else { return false };
            if let Some(Err(error)) =
                sandbox.as_ref().map(|name| self.ledgers.add(name, &flow, *counts))
            {
                outcome = Err(error);
                return true;
            }
            counted(sandbox.as_ref(), &flow, *counts);
            false
        });
        outcome.and(self.ledgers.save())
    }
}

/// `None` for an event, which has no row.
pub(super) fn parse_row(row: &[u8]) -> Option<(Option<SandboxName>, Flow)> {
    let (sandbox, flow) = str::from_utf8(row).ok()?.split_once(' ')?;
    Some((sandbox.parse().ok(), flow.parse().ok()?))
}
