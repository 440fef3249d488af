//! A connection with or without TLS, on either side of the proxy.

use super::BufferedTcp;
use crate::Handshake;
use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, BorrowedFd},
    pin::{Pin, pin},
    task::{Context, Poll},
};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsStream;

/// With its records' overhead, this just fills two of the kernel's largest packets. rustls's own
/// 64 KiB would fill one and spill into another.
const MAX_WRITE_BYTES: usize = 126 << 10;

pub enum Stream {
    Plain(BufferedTcp),
    Tls(Box<TlsStream<BufferedTcp>>, Handshake),
}

/// Calls a method of `AsyncRead` or `AsyncWrite` on whichever stream this is.
macro_rules! delegate {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        match $self.get_mut() {
            Stream::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Stream::Tls(tls, _) => Pin::new(tls).$method($($argument),*),
        }
    };
}

impl Stream {
    pub fn tls(stream: impl Into<TlsStream<BufferedTcp>>) -> Self {
        let mut stream = Box::new(stream.into());
        match &mut *stream {
            TlsStream::Client(tls) => tls.get_mut().1.set_buffer_limit(Some(MAX_WRITE_BYTES)),
            TlsStream::Server(tls) => tls.get_mut().1.set_buffer_limit(Some(MAX_WRITE_BYTES)),
        }
        Self::Tls(stream, Handshake::default())
    }

    pub(crate) fn after(self, handshake: Handshake) -> Self {
        match self {
            Self::Tls(tls, _) => Self::Tls(tls, handshake),
            plain => plain,
        }
    }

    /// It tells nothing unless this is TLS to an origin.
    pub fn handshake(&self) -> Handshake {
        match self {
            Self::Tls(_, handshake) => *handshake,
            Self::Plain(_) => Handshake::default(),
        }
    }

    /// Ready with true when there is something to read, and with false when the stream has ended.
    pub fn poll_input(&mut self, cx: &mut Context) -> Poll<io::Result<bool>> {
        match self {
            Self::Plain(socket) => pin!(socket.peek()).poll(cx).map_ok(|next| next.is_some()),
            Self::Tls(tls, _) => Pin::new(tls).poll_fill_buf(cx).map(|filled| match filled {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
                filled => filled.map(|bytes| !bytes.is_empty()),
            }),
        }
    }

    /// The origin's address, even behind an upstream proxy.
    pub fn peer(&self) -> io::Result<std::net::SocketAddr> {
        self.socket().relayed_to.map_or_else(|| self.socket().tcp.peer_addr(), Ok)
    }

    pub fn is_relayed(&self) -> bool {
        self.socket().relayed_to.is_some()
    }

    pub fn socket(&self) -> &BufferedTcp {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls, _) => tls.get_ref().0,
        }
    }

    pub fn speaks_http2(&self) -> bool {
        matches!(self, Self::Tls(tls, _) if tls.get_ref().1.alpn_protocol() == Some(b"h2"))
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket().tcp.as_fd()
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        match delegate!(self.poll_read(cx, out)) {
            // Many servers close without TLS's own goodbye. HTTP's framing still shows a cut body.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            polled => polled,
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        delegate!(self.poll_write(cx, data))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        delegate!(self.poll_write_vectored(cx, data))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        delegate!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        delegate!(self.poll_shutdown(cx))
    }
}
