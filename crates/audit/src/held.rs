//! The provisional frames that have been read from the queues and not been replaced yet.

use crate::{
    Ticket,
    frame::{Frame, Standing},
};
use std::{collections::BTreeMap, ops::RangeBounds};

#[derive(Default)]
pub struct Held {
    frames: BTreeMap<Ticket, Box<[u8]>>,
    bytes: u64,
    /// What the journal's copy lacks, as frames: a provisional one is held, and another ends a hold.
    changes: Vec<u8>,
}

impl Held {
    /// From a [`Self::snapshot`] and the [`Self::changes`] that followed it.
    pub fn replay(frames: &[u8]) -> Self {
        let mut held = Self::default();
        for frame in Frame::all_in(frames) {
            match (frame.ticket, frame.standing) {
                (Some(ticket), Standing::Provisional) => held.insert(ticket, frame.bytes),
                (Some(ticket), _) => drop(held.remove(ticket)),
                (None, _) => {}
            }
        }
        held.forget_changes();
        held
    }

    pub fn insert(&mut self, ticket: Ticket, frame: &[u8]) {
        self.bytes += frame.len() as u64;
        if let Some(earlier) = self.frames.insert(ticket, frame.into()) {
            self.bytes -= earlier.len() as u64;
        }
        self.changes.extend_from_slice(frame);
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<Box<[u8]>> {
        let frame = self.frames.remove(&ticket)?;
        self.bytes -= frame.len() as u64;
        Frame::write_line(&mut self.changes, Standing::Passed, Some(ticket), b"");
        Some(frame)
    }

    /// Returns their frames, the oldest first.
    pub fn remove_all(&mut self, tickets: impl RangeBounds<Ticket>) -> Vec<u8> {
        let tickets: Vec<_> = self.frames.range(tickets).map(|(ticket, _)| *ticket).collect();
        tickets.into_iter().filter_map(|ticket| self.remove(ticket)).collect::<Vec<_>>().concat()
    }

    pub fn tickets(&self) -> impl Iterator<Item = Ticket> {
        self.frames.keys().copied()
    }

    /// The length of a snapshot.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn snapshot(&self) -> Vec<u8> {
        self.frames.values().map(AsRef::as_ref).collect::<Vec<&[u8]>>().concat()
    }

    pub fn changes(&self) -> &[u8] {
        &self.changes
    }

    pub fn forget_changes(&mut self) {
        self.changes.clear();
    }
}
