//! Has the kernel gather a long one-way stream into large reads.
//!
//! A proxy that is quicker than the sender wakes for every packet, and then most of its time goes on
//! waking, acknowledging and waking the next in line.

use egress_sys as sys;
use rustix::fd::{AsFd, BorrowedFd};
use std::{pin::Pin, task::Context, time::Duration};
use tokio::time::{Instant, Sleep, sleep};

/// What has to arrive with no request or answer going the other way.
const LONG_BYTES: usize = 4 << 20;
const GATHERED_BYTES: usize = 96 << 10;
/// The most that any byte is held back for, but for the rounding of tokio's timers.
const PATIENCE: Duration = Duration::from_millis(1);
/// HTTP/2's window updates and pings are no longer.
const CONTROL_BYTES: usize = 64;

#[derive(Default)]
pub struct ReadCoalescer {
    one_way: usize,
    /// While the kernel gathers.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl ReadCoalescer {
    pub fn has_read(&mut self, socket: impl AsFd, bytes: usize) {
        self.one_way = (self.one_way + bytes).min(LONG_BYTES);
        match &mut self.deadline {
            Some(deadline) => deadline.as_mut().reset(Instant::now() + PATIENCE),
            None if self.one_way == LONG_BYTES => {
                wake_at(socket.as_fd(), GATHERED_BYTES);
                self.deadline = Some(Box::pin(sleep(PATIENCE)));
            }
            None => {}
        }
    }

    pub fn has_written(&mut self, socket: impl AsFd, bytes: usize) {
        if bytes > CONTROL_BYTES {
            self.stop(socket.as_fd(), 0);
        }
    }

    /// Call it whenever a read has to wait.
    pub fn waits(&mut self, socket: impl AsFd, cx: &mut Context) {
        if self.deadline.as_mut().is_some_and(|deadline| deadline.as_mut().poll(cx).is_ready()) {
            self.stop(socket.as_fd(), LONG_BYTES - GATHERED_BYTES);
        }
    }

    fn stop(&mut self, socket: BorrowedFd, one_way: usize) {
        self.one_way = one_way;
        // The kernel then reports whatever it has gathered.
        if self.deadline.take().is_some() {
            wake_at(socket, 1);
        }
    }
}

fn wake_at(socket: BorrowedFd, bytes: usize) {
    // No open TCP socket refuses this.
    let _ = sys::set_low_water(socket, bytes);
}
