//! Takes frames apart, into lines, counts, and what has to be held until later. No I/O.

use crate::{
    Counts, Flow, Ticket,
    frame::{Frame, Standing},
    held::Held,
    repeats::Repeats,
};
use egress_policy::SandboxName;
use foldhash::HashMap;
use std::{ops::RangeBounds, time::Instant};

#[derive(Default)]
pub struct Batch {
    /// These two have what has been taken in, until it is saved.
    pub lines: Vec<u8>,
    pub counts: HashMap<Box<[u8]>, Counts>,
    pub held: Held,
    pub repeats: Repeats,
}

impl Batch {
    pub fn take_in(&mut self, frames: &[u8], now: Instant) {
        // Most requests end within the batch that they began in, and so are never copied.
        let mut open = HashMap::default();
        for frame in Frame::all_in(frames) {
            if frame.standing == Standing::Provisional {
                open.extend(frame.ticket.zip(Some(frame.bytes)));
                continue;
            }
            if let Some(ticket) = frame.ticket {
                open.remove(&ticket);
                self.held.remove(ticket);
            }
            self.add(&frame, now);
        }
        for (ticket, frame) in open {
            self.held.insert(ticket, frame);
        }
    }

    /// These provisional frames will never be replaced, and so are the record.
    pub fn settle(&mut self, tickets: impl RangeBounds<Ticket>, now: Instant) {
        let frames = self.held.remove_all(tickets);
        Frame::all_in(&frames).for_each(|frame| self.add(&frame, now));
    }

    /// Holds the line that each denial's repeats would have now, so that a kill cannot lose them.
    pub fn hold_repeats(&mut self) {
        let mut frame = Vec::new();
        self.repeats.take_changes(|number, line| {
            let ticket = Ticket::FIRST_OWN.plus(number);
            frame.clear();
            Frame::write_line(&mut frame, Standing::Provisional, Some(ticket), line);
            self.held.insert(ticket, &frame);
        });
    }

    /// With `for_good`, the next of any denial is logged at once.
    pub fn release_repeats(&mut self, for_good: bool, now: Instant) {
        if for_good {
            self.repeats.end(now, &mut self.lines)
        } else {
            self.repeats.release(now, &mut self.lines)
        }
        self.held.remove_all(Ticket::FIRST_OWN..Ticket::TOTALS);
    }

    fn add(&mut self, &Frame { standing, counts, row, line, .. }: &Frame, now: Instant) {
        match self.counts.get_mut(row) {
            Some(sum) => *sum += counts,
            None => drop(self.counts.insert(row.into(), counts)),
        }
        if standing == Standing::Denied && !line.is_empty() {
            self.repeats.add(line, counts.attempts().max(1), now, &mut self.lines)
        } else {
            self.lines.extend_from_slice(line)
        }
    }
}

/// `None` for an event, which has no row.
pub fn parse_row(row: &[u8]) -> Option<(Option<SandboxName>, Flow)> {
    let (sandbox, flow) = str::from_utf8(row).ok()?.split_once(' ')?;
    Some((sandbox.parse().ok(), flow.parse().ok()?))
}
