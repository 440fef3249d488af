//! Moves records from a journal into the log and the counters.
//!
//! A batch is committed in the journal once its lines are in the log, and before its counts are
//! stored. So whoever adopts the journal after a kill makes the same lines again, leaves out those
//! that the log has already, and stores the totals that were committed last.

use crate::{
    Counts, Drain, Flow, LogLine, Reader, Record, Ticket,
    batch::{Batch, parse_row},
    directory::Directory,
    frame::{Frame, Standing},
    journal::Journal,
    ledger::Ledgers,
    log::Log,
    memory::Queue,
};
use egress_policy::SandboxName;
use foldhash::{HashMap, HashSet};
use std::{io, sync::Arc, time::Instant};

pub const RECORDS_LOST: &str = "records-lost";

pub struct Store {
    pub log: Log,
    pub ledgers: Ledgers,
    directory: Arc<Directory>,
    journal: Journal,
    batch: Batch,
    frames: Vec<u8>,
    /// The requests before this one were those of a proxy that has ended.
    first_live_ticket: Ticket,
    /// The journal is another's, and the log has not been searched for its lines yet.
    may_repeat_lines: bool,
    is_last_batch: bool,
}

/// Hears of each addition to the counters, once.
pub trait CountObserver: FnMut(Option<&SandboxName>, &Flow, Counts) {}

impl<F: FnMut(Option<&SandboxName>, &Flow, Counts)> CountObserver for F {}

impl Store {
    pub(super) fn new(directory: Arc<Directory>, log: Log, journal: Journal) -> Self {
        Self {
            log,
            ledgers: Ledgers::new(directory.clone()),
            directory,
            journal,
            batch: Batch::default(),
            frames: Vec::new(),
            first_live_ticket: Ticket::after(0),
            may_repeat_lines: false,
            is_last_batch: false,
        }
    }

    /// With a journal that has been left behind. All that remains is to [`Self::finish`] it.
    pub(super) fn adopt(directory: Arc<Directory>, log: Log, journal: Journal) -> io::Result<Self> {
        let mut held = journal.read_held()?;
        let mut store = Self::new(directory, log, journal);
        // If this fails, the journal must stay as it is.
        store.is_last_batch = true;
        let totals = held.remove(Ticket::TOTALS).unwrap_or_default();
        Frame::all_in(&totals).try_for_each(|frame| store.ledgers.restore(frame.line))?;
        store.batch.held = held;
        store.take_everything();
        store.may_repeat_lines = true;
        Ok(store)
    }

    pub fn drain(&self) -> io::Result<Drain> {
        self.journal.drain()
    }

    /// Commits a frame of the supervisor's own. False if there is no room for it before a write.
    #[must_use]
    pub fn push(&self, frame: &[u8]) -> bool {
        self.journal.push(frame)
    }

    pub fn has_own_frames(&self) -> bool {
        self.journal.has_own_frames()
    }

    pub fn count_lost(&self) {
        self.journal.count_lost();
    }

    /// Has the next write log what the proxy had open as interrupted. No other may have started yet.
    pub fn proxy_ended(&mut self) {
        self.first_live_ticket = Ticket::after(self.journal.last_ticket());
    }

    /// When it has more to write, even if no more records come.
    pub fn due(&self) -> Option<Instant> {
        self.batch.repeats.due()
    }

    /// What fails is tried again next time, before more is taken in, so that memory stays bounded.
    pub fn write(&mut self, with_repeats: bool, mut report: impl CountObserver) -> io::Result<()> {
        let now = Instant::now();
        self.save(&mut report)?;
        self.take(Queue::Proxy, now);
        self.batch.settle(..self.first_live_ticket, now);
        self.save(&mut report)?;
        self.release_repeats(with_repeats, now)?;
        self.take_lost();
        self.take(Queue::Own, now);
        self.save(&mut report)?;
        self.release_repeats(with_repeats, now)
    }

    /// How many lost records the log has been told of.
    pub fn logged_as_lost(&self) -> u64 {
        self.journal.lost().1
    }

    /// Says how much the log lacks, after a write has failed.
    pub fn describe_backlog(&self) -> String {
        let mut waiting = memchr::memchr_iter(b'\n', &self.batch.lines).count();
        let (mut tickets, mut frames) = (HashSet::from_iter(self.batch.held.tickets()), Vec::new());
        for queue in [Queue::Proxy, Queue::Own] {
            self.journal.peek(queue, &mut frames);
            for frame in Frame::all_in(&frames).filter(|frame| !frame.line.is_empty()) {
                waiting += usize::from(frame.ticket.is_none());
                tickets.extend(frame.ticket);
            }
        }
        tickets.remove(&Ticket::TOTALS);
        let (waiting, (lost, logged)) = (waiting + tickets.len(), self.journal.lost());
        format!("records waiting for it: {waiting}; records lost: {}", lost.saturating_sub(logged))
    }

    /// Writes the last batch and removes the journal. If that fails, it stays for another to adopt.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.save(&mut |_, _, _| {})?;
        self.journal.remove()
    }

    fn take(&mut self, queue: Queue, now: Instant) {
        self.journal.take(queue, &mut self.frames);
        self.batch.take_in(&self.frames, now);
    }

    fn take_lost(&mut self) {
        if let lost @ 1.. = self.journal.take_lost() {
            let record = Record { count: Some(lost), ..Record::event(RECORDS_LOST) };
            let now = jiff::Timestamp::now();
            record.write_line(now, None, None, |text| text.into(), &mut self.batch.lines);
        }
    }

    /// It makes one batch, so that it gives the same lines again if this process is killed too.
    fn take_everything(&mut self) {
        let now = Instant::now();
        self.is_last_batch = true;
        self.journal.shut_out_proxy();
        // The repeats that this process has merged are among the held frames too.
        self.batch.repeats = Default::default();
        self.take(Queue::Proxy, now);
        self.batch.settle(..Ticket::TOTALS, now);
        self.batch.release_repeats(true, now);
        self.take_lost();
        self.take(Queue::Own, now);
        self.batch.release_repeats(true, now);
    }

    /// It is a batch of its own, so that its lines are the very ones that the journal holds.
    fn release_repeats(&mut self, for_good: bool, now: Instant) -> io::Result<()> {
        if self.due().is_some_and(|due| for_good || due <= now) {
            self.batch.release_repeats(for_good, now);
            self.save(&mut |_, _, _| {})?;
        }
        Ok(())
    }

    fn save(&mut self, report: &mut impl CountObserver) -> io::Result<()> {
        if self.may_repeat_lines {
            self.batch.lines = self.lines_not_in_log()?;
            self.may_repeat_lines = false;
        }
        self.batch.hold_repeats();
        let counted = self.count(report);
        self.journal.write_held(&mut self.batch.held)?;
        self.log.append(&mut self.batch.lines)?;
        counted?;
        self.journal.commit(self.log.place());
        self.ledgers.save()?;
        // Left there, they could be restored to a later sandbox of the same name.
        if self.batch.held.remove(Ticket::TOTALS).is_some() {
            self.journal.write_held(&mut self.batch.held)?;
            self.journal.commit(self.log.place());
        }
        Ok(())
    }

    /// Adds the batch's counts to the ledgers in memory, and holds the totals that they lead to.
    fn count(&mut self, report: &mut impl CountObserver) -> io::Result<()> {
        let (mut outcome, mut has_added) = (Ok(()), false);
        self.batch.counts.retain(|row, counts| {
            let Some((sandbox, flow)) = parse_row(row) else { return false };
            if let Some(Err(error)) =
                sandbox.as_ref().map(|name| self.ledgers.add(name, &flow, *counts))
            {
                outcome = Err(error);
                return true;
            }
            has_added = true;
            report(sandbox.as_ref(), &flow, *counts);
            false
        });
        if has_added {
            let (totals, mut frame) = (self.ledgers.unsaved_totals(), Vec::new());
            Frame::write_line(&mut frame, Standing::Provisional, Some(Ticket::TOTALS), &totals);
            self.batch.held.insert(Ticket::TOTALS, &frame);
        }
        outcome
    }

    /// It also leaves out what is no record, which a journal can hold after a power cut.
    fn lines_not_in_log(&self) -> io::Result<Vec<u8>> {
        let lines = self.batch.lines.split(|byte| *byte == b'\n');
        let mut lines: Vec<_> = lines.filter(|line| LogLine::parse(line).is_some()).collect();
        let mut times_logged: HashMap<_, usize> = lines.iter().map(|line| (*line, 0)).collect();
        if !lines.is_empty() {
            let mut reader = Reader::new(&self.directory.path(""));
            reader.skip_to(self.journal.log_place())?;
            reader.read(|line| {
                if let Some(times) = times_logged.get_mut(line) {
                    *times += 1;
                }
                Ok(())
            })?;
        }
        // Two requests can have the same line, so each in the log stands for only one.
        lines.retain(|line| match times_logged.get_mut(line) {
            Some(times @ 1..) => {
                *times -= 1;
                false
            }
            _ => true,
        });
        Ok(lines.into_iter().flat_map(|line| [line, b"\n"]).collect::<Vec<_>>().concat())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // The last write has reported any failure here.
        if !self.is_last_batch && self.save(&mut |_, _, _| {}).is_ok() {
            self.take_everything();
            let _ = self.finish();
        }
    }
}
