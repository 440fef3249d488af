//! A stream whose input passes a [`Mender`]. What needs no change is not copied.

use super::{Mender, Step};
use bytes::{Buf, Bytes, BytesMut};
use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub struct Mended<S, M> {
    pub stream: S,
    pub mender: M,
    /// What stands in for bytes that were replaced. It is read first.
    replacement: Bytes,
    /// What has come in and has not gone on.
    held: BytesMut,
    /// The mender has seen all that is held, and needs more.
    is_waiting: bool,
    to_pass: u64,
}

impl<S, M: Mender> Mended<S, M> {
    pub fn new(stream: S, mender: M) -> Self {
        let (replacement, held) = (Bytes::new(), BytesMut::new());
        Self { stream, mender, replacement, held, is_waiting: false, to_pass: 0 }
    }

    /// Whether all that has come in has been read, and the mender has decided on nothing further.
    pub fn has_caught_up(&self) -> bool {
        !self.holds_input() && self.to_pass == 0
    }

    fn holds_input(&self) -> bool {
        !self.held.is_empty() || !self.replacement.is_empty()
    }

    /// Takes one step, and returns how much of `input` that has used up.
    fn decide(&mut self, input: &[u8]) -> usize {
        match self.mender.step(input) {
            Step::Pass(length) => self.to_pass = length,
            Step::Wait => self.is_waiting = true,
            Step::Replace(length, with) => {
                self.replacement = with.into();
                return length;
            }
        }
        0
    }

    fn pass(&mut self, available: usize) -> usize {
        let length = self.to_pass.min(available as u64);
        self.to_pass -= length;
        length as usize
    }

    /// Returns how much of `read` goes on where it lies, and holds the rest.
    fn take_in(&mut self, read: &[u8]) -> usize {
        let (mut passed, mut replaced) = (0, 0);
        self.is_waiting = false;
        while self.held.is_empty() && replaced == 0 && !self.is_waiting {
            passed += self.pass(read.len() - passed);
            if passed == read.len() {
                return passed;
            }
            replaced = self.decide(&read[passed..]);
        }
        self.held.extend_from_slice(&read[passed + replaced..]);
        passed
    }

    fn release(&mut self, out: &mut ReadBuf) {
        let mut held = std::mem::take(&mut self.held);
        let used = match self.pass(held.len().min(out.remaining())) {
            0 => self.decide(&held),
            length => {
                out.put_slice(&held[..length]);
                length
            }
        };
        if used < held.len() {
            held.advance(used);
            self.held = held;
        }
    }
}

impl<S: AsyncRead + Unpin, M: Mender + Unpin> AsyncRead for Mended<S, M> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), out.filled().len());
        while out.filled().len() == start && out.remaining() > 0 {
            if !this.replacement.is_empty() {
                let length = this.replacement.len().min(out.remaining());
                out.put_slice(&this.replacement.split_to(length));
            } else if !this.held.is_empty() && !this.is_waiting {
                this.release(out);
            } else {
                ready!(Pin::new(&mut this.stream).poll_read(cx, out))?;
                match &out.filled()[start..] {
                    [] if this.held.is_empty() => break,
                    // The stream broke off. That is for hyper to complain of.
                    [] => (this.to_pass, this.is_waiting) = (u64::MAX, false),
                    read => {
                        let passed = this.take_in(read);
                        out.set_filled(start + passed);
                    }
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin, M: Mender + Unpin> AsyncWrite for Mended<S, M> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        if self.mender.starts_anew() {
            if self.holds_input() {
                return Poll::Ready(Err(io::Error::other("it sent more than it was asked for")));
            }
            self.to_pass = 0;
        }
        Pin::new(&mut self.stream).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
