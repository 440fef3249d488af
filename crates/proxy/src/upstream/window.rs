//! How much an HTTP/2 origin may send ahead on one stream.
//!
//! A stream carries one window in each round trip, and a window that the worker does not read is
//! memory. So a distant origin gets wide windows for as many streams as the sandbox has room for,
//! and its other streams go on connections with narrow ones.

use egress_scan::{MemoryBudget, Reservation};
use std::time::Duration;

const NARROW: u32 = 2 << 20;
const WIDEST: u32 = 32 << 20;
/// A window is opened again only once half of it is read, so this is twice the speed that it ensures.
const BYTES_PER_MILLISECOND: u32 = 512 << 10;

#[derive(Clone, Copy)]
pub struct Window {
    pub bytes: u32,
    /// What the link calls for.
    wanted: u32,
}

impl Window {
    /// Returns the window for a new connection, with the room for its first stream.
    pub fn for_link(round_trip: Duration, budget: &MemoryBudget) -> (Self, Reservation) {
        let milliseconds = round_trip.as_millis().try_into().unwrap_or(u32::MAX);
        // Several streams must fit.
        let widest = (budget.total() / 8).clamp(NARROW as usize, WIDEST as usize) as u32;
        let wanted = BYTES_PER_MILLISECOND.saturating_mul(milliseconds).clamp(NARROW, widest);
        let mut room = budget.reserve();
        let is_wide = wanted > NARROW && room.grow_if_ample(wanted as usize);
        (Self { bytes: if is_wide { wanted } else { NARROW }, wanted }, room)
    }

    /// Returns the room for one more stream, or `None` if that belongs on a connection of the other kind.
    pub fn reserve(self, budget: &MemoryBudget) -> Option<Reservation> {
        let mut room = budget.reserve();
        let is_wide = self.wanted > NARROW && room.grow_if_ample(self.wanted as usize);
        (is_wide == (self.bytes > NARROW)).then_some(room)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_grow_with_the_link_until_they_take_half_of_the_budget() {
        let budget = MemoryBudget::new(512 << 20);
        let open = |milliseconds| Window::for_link(Duration::from_millis(milliseconds), &budget);
        assert_eq!([0, 4, 40, 150].map(|time| open(time).0.bytes >> 20), [2, 2, 20, 32]);
        let streams = [150; 9].map(open);
        assert_eq!(streams.each_ref().map(|one| one.0.bytes >> 20)[6..], [32, 32, 2]);
        assert!(streams[0].0.reserve(&budget).is_none());
        assert!(budget.reserve().grow_to(256 << 20).is_ok());
        let narrow = streams[8].0;
        assert!(narrow.reserve(&budget).is_some());
        drop(streams);
        assert!(narrow.reserve(&budget).is_none());
        let small = MemoryBudget::new(32 << 20);
        assert_eq!(Window::for_link(Duration::from_secs(9), &small).0.bytes, 4 << 20);
    }
}
