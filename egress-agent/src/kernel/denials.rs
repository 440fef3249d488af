//! The refusals of the eBPF programs, each with how often it was made.

use anyhow::Result;
use aya::maps::{HashMap, MapData, RingBuf};
use egress_common::Denial;
use std::{io, time::Duration};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::Instant,
};

/// A count that is still rising stays in the kernel, since taking it could lose an increment.
const QUIET_TIME: Duration = Duration::from_millis(50);

pub struct Denials {
    ring: AsyncFd<RingBuf<MapData>>,
    /// What found no room in the ring.
    overflow: [HashMap<MapData, Denial, u64>; 2],
    /// Those counts as they were at the last look.
    seen: foldhash::HashMap<Denial, u64>,
    next_look: Option<Instant>,
}

impl Denials {
    #[expect(unsafe_code, reason = "tokio cannot tell that the ring buffer owns its descriptor")]
    pub(super) fn new(
        ring: RingBuf<MapData>,
        overflow: [HashMap<MapData, Denial, u64>; 2],
    ) -> Result<Self> {
        // SAFETY: the ring buffer keeps its one descriptor open for as long as it lives.
        let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
        let ring = ring.map_err(io::Error::from)?;
        // A proxy that died may have left some.
        let next_look = Some(Instant::now() + QUIET_TIME);
        Ok(Self { ring, overflow, seen: Default::default(), next_look })
    }

    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> io::Result<Vec<(Denial, u64)>> {
        // A worker can fill the buffer as fast as this empties it.
        tokio::task::coop::consume_budget().await;
        let look = tokio::time::sleep_until(self.next_look.unwrap_or_else(Instant::now));
        tokio::select! {
            ready = self.ring.readable_mut() => {
                let mut ready = ready?;
                let taken = take(ready.get_inner_mut(), 256);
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
        let mut taken = take(self.ring.get_mut(), 16_384);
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

#[expect(unsafe_code, reason = "the ring buffer yields bytes")]
fn take(ring: &mut RingBuf<MapData>, at_most: usize) -> Vec<(Denial, u64)> {
    let next = || {
        let bytes = ring.next().filter(|bytes| bytes.len() == size_of::<Denial>())?;
        // SAFETY: the length is checked, and a `Denial` is integers only, so any bytes are one.
        Some(unsafe { bytes.as_ptr().cast::<Denial>().read_unaligned() })
    };
    let denials: Vec<_> = std::iter::from_fn(next).take(at_most).collect();
    denials.chunk_by(Denial::eq).map(|same| (same[0], same.len() as u64)).collect()
}
