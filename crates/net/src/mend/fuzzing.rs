//! What must hold of the menders, for the fuzz target.

use super::{Http2Requests, Mended, Mender, Requests, Responses};
use futures_util::FutureExt;
use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

/// What comes out does not depend on how the input is split, and needs no further mending.
pub fn mend(input: &[u8]) {
    check::<Requests>(input);
    check::<Responses>(input);
    assert_eq!(mended::<Http2Requests>(input, 1), mended::<Http2Requests>(input, usize::MAX));
}

fn check<M: Mender + Default + Unpin>(input: &[u8]) {
    let whole = mended::<M>(input, usize::MAX);
    // Where a limit is met depends on how much has come.
    if input.len() < 16 << 10 {
        assert_eq!([1, 7].map(|piece| mended::<M>(input, piece)), [&whole[..]; 2]);
        assert_eq!(mended::<M>(&whole, usize::MAX), whole);
    }
}

/// Returns what hyper would read if `input` came in pieces of this size.
pub fn mended<M: Mender + Default + Unpin>(input: &[u8], piece: usize) -> Vec<u8> {
    let (mut stream, mut output) = (Mended::new(Pieces(input, piece), M::default()), Vec::new());
    stream.read_to_end(&mut output).now_or_never().unwrap().unwrap();
    output
}

struct Pieces<'i>(&'i [u8], usize);

impl AsyncRead for Pieces<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let length = self.1.min(out.remaining()).min(self.0.len());
        out.put_slice(self.0.split_off(..length).unwrap());
        Poll::Ready(Ok(()))
    }
}
