//! What has been sent of a request's body, kept until the origin has either answered or turned it away.

use bytes::Bytes;
use egress_scan::Reservation;
use hyper::body::Frame;
use std::collections::VecDeque;
use tokio::sync::oneshot;

/// An origin that ignores a stream grants it no more than its first window, and few have a larger one.
const MAX_BYTES: usize = 16 << 20;
/// What keeping a frame costs, however short it is.
const FRAME_BYTES: usize = 256;

/// `T` is the rest of the body.
pub struct Replay<T> {
    frames: VecDeque<Frame<Bytes>>,
    bytes: usize,
    memory: Reservation,
    lender: oneshot::Sender<T>,
}

impl<T> Replay<T> {
    pub fn new(memory: Reservation) -> (Self, oneshot::Receiver<T>) {
        let (lender, returned) = oneshot::channel();
        (Self { frames: VecDeque::new(), bytes: 0, memory, lender }, returned)
    }

    /// Returns false if the body cannot be sent again, or need not be. `is_held` says that the frame
    /// takes up room that is already reserved.
    pub fn keep(&mut self, frame: &Frame<Bytes>, is_held: bool) -> bool {
        if !is_held {
            self.bytes += FRAME_BYTES + frame.data_ref().map_or(0, Bytes::len);
        }
        self.frames.extend(copy(frame));
        !self.lender.is_closed()
            && self.bytes <= MAX_BYTES
            && (is_held || self.memory.grow_unless_scarce(self.bytes))
    }

    /// `rewind` gets the frames that are to be sent again.
    pub fn give_back(self, rewind: impl FnOnce(VecDeque<Frame<Bytes>>) -> T) {
        // If this fails, the request has had its answer.
        let _ = self.lender.send(rewind(self.frames));
    }
}

pub fn copy(frame: &Frame<Bytes>) -> Option<Frame<Bytes>> {
    let data = frame.data_ref().cloned().map(Frame::data);
    data.or_else(|| frame.trailers_ref().cloned().map(Frame::trailers))
}
