//! The refusals of the eBPF programs, each with how often it was made.

use anyhow::Result;
use aya::maps::{HashMap, MapData, RingBuf};
use egress_common::Denial;
use egress_sys::register_readable;
use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};
use tokio::{io::unix::AsyncFd, time::Instant};

/// A count that is still rising stays in the kernel, since taking it could lose an increment.
const QUIET_TIME: Duration = Duration::from_millis(50);

pub struct Denials {
    ring: RingBuf<MapData>,
    /// A copy of the descriptor of `ring`.
    readiness: AsyncFd<OwnedFd>,
    /// What found no room in the ring.
    overflow: [HashMap<MapData, Denial, u64>; 2],
    /// Those counts as they were at the last look.
    seen: foldhash::HashMap<Denial, u64>,
    next_look: Option<Instant>,
}

impl Denials {
    pub fn new(
        ring: RingBuf<MapData>,
        overflow: [HashMap<MapData, Denial, u64>; 2],
    ) -> Result<Self> {
        let readiness = register_readable(ring.as_fd().try_clone_to_owned()?)?;
        // A proxy that died may have left some.
        let next_look = Some(Instant::now() + QUIET_TIME);
        Ok(Self { ring, readiness, overflow, seen: Default::default(), next_look })
    }

    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> io::Result<Vec<(Denial, u64)>> {
        // A worker can fill the buffer as fast as this empties it.
        tokio::task::coop::consume_budget().await;
        let look = tokio::time::sleep_until(self.next_look.unwrap_or_else(Instant::now));
        tokio::select! {
            ready = self.readiness.readable() => {
                let mut ready = ready?;
                let taken = take(&mut self.ring, 256);
                if taken.is_empty() {
                    ready.clear_ready();
                }
                self.next_look.get_or_insert(Instant::now() + QUIET_TIME);
                Ok(taken)
            }
            () = look, if self.next_look.is_some() => Ok(self.take_counts(|_| false)),
        }
    }

    /// All that is waiting for the sandboxes that `is_ending`, and perhaps more.
    pub fn last(&mut self, is_ending: impl Fn(u32) -> bool) -> Vec<(Denial, u64)> {
        // More than the ring holds.
        let mut taken = take(&mut self.ring, 16_384);
        taken.extend(self.take_counts(is_ending));
        taken
    }

    fn take_counts(&mut self, is_ending: impl Fn(u32) -> bool) -> Vec<(Denial, u64)> {
        let (before, mut taken) = (std::mem::take(&mut self.seen), Vec::new());
        for map in &mut self.overflow {
            for (denial, count) in map.iter().flatten().collect::<Vec<_>>() {
                let is_quiet = before.get(&denial) == Some(&count);
                if (is_quiet || is_ending(denial.sandbox)) && map.remove(&denial).is_ok() {
                    taken.extend((count > 0).then_some((denial, count)));
                } else {
                    self.seen.insert(denial, count);
                }
            }
        }
        self.next_look = (!self.seen.is_empty()).then(|| Instant::now() + QUIET_TIME);
        taken
    }
}

fn take(ring: &mut RingBuf<MapData>, at_most: usize) -> Vec<(Denial, u64)> {
    let next = || Denial::from_bytes(&ring.next()?);
    let denials: Vec<_> = std::iter::from_fn(next).take(at_most).collect();
    denials.chunk_by(Denial::eq).map(|same| (same[0], same.len() as u64)).collect()
}
