//! Bytes in both directions, once HTTP has no more say in them.

use crate::{
    context::{RequestContext, Side},
    leak,
};
use bytes::{Bytes, BytesMut};
use egress_scan::Filter;
use std::{cell::Cell, future::poll_fn, io, task::Poll};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A buffer starts small, and doubles while reads fill it.
const MIN_READ_BYTES: usize = 2 << 10;
const MAX_READ_BYTES: usize = 128 << 10;

pub struct Pump<'e> {
    pub context: &'e RequestContext,
    pub side: Side,
    pub filter: Option<Filter>,
    /// Whether what has been written ends with a whole frame.
    pub is_between_frames: &'e Cell<bool>,
}

/// What the bytes pass through once they are found clean.
pub trait Stage {
    fn feed(&mut self, bytes: Bytes);

    /// Returns the next bytes to send, or `None` if it needs more.
    async fn next(&mut self) -> io::Result<Option<Bytes>>;
}

/// It passes them on as they are.
impl Stage for Option<Bytes> {
    fn feed(&mut self, bytes: Bytes) {
        *self = Some(bytes);
    }

    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        Ok(self.take())
    }
}

impl Pump<'_> {
    /// Passes on the end of the stream too.
    pub fn run(
        self,
        from: impl AsyncRead + Unpin,
        to: impl AsyncWrite + Unpin,
    ) -> impl Future<Output = io::Result<()>> {
        self.run_through(None, from, to)
    }

    pub async fn run_through(
        mut self,
        mut stage: impl Stage,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut size = MIN_READ_BYTES;
        loop {
            let mut buffer = BytesMut::with_capacity(size);
            let length = from.read_buf(&mut buffer).await?;
            size = (2 * length).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
            stage.feed(self.screen(buffer.freeze()).await?);
            while let Some(clean) = stage.next().await? {
                self.is_between_frames.set(false);
                to.write_all(&clean).await?;
                to.flush().await?;
                self.context.bytes(self.side).update(|total| total + clean.len() as u64);
            }
            self.is_between_frames.set(self.filter.as_ref().is_some_and(Filter::is_between_frames));
            if length == 0 {
                return to.shutdown().await;
            }
        }
    }

    /// In one piece, so that a frame and its header share a packet.
    async fn screen(&mut self, chunk: Bytes) -> io::Result<Bytes> {
        let Some(filter) = &mut self.filter else { return Ok(chunk) };
        let is_last = chunk.is_empty();
        filter.feed(chunk, is_last);
        let mut pieces: Vec<Bytes> = Vec::new();
        loop {
            let next = poll_fn(|cx| leak::poll_piece(filter, &self.context.scanner(), cx)).await;
            self.context.masked.update(|masked| masked || filter.has_masked());
            let next = next.inspect_err(|stop| self.context.revoke(leak::refusal(*stop)));
            let Some(piece) = next.map_err(io::Error::other)? else {
                return Ok(pieces.concat().into());
            };
            pieces.push(piece);
        }
    }
}

/// Returns true when both have ended, and false when either fails or the flow loses its permission.
pub async fn both_ways(
    context: &RequestContext,
    out: impl Future<Output = io::Result<()>>,
    back: impl Future<Output = io::Result<()>>,
) -> bool {
    let revoked = poll_fn(|cx| match context.revocation() {
        Some(_) => Poll::Ready(()),
        None => context.wake_if_revoked(Side::Request, cx, Poll::Pending),
    });
    tokio::select! {
        biased;
        () = revoked => false,
        ended = async { tokio::try_join!(out, back) } => ended.is_ok(),
    }
}
