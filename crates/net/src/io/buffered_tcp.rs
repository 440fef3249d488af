//! A TCP connection that reads ahead.
//!
//! rustls asks for 4 KiB at a time, which would make a download mostly system calls. The buffer is
//! borrowed only while it holds data, so an idle connection has none.

use super::{Held, read_coalescer::ReadCoalescer};
use egress_sys::Account;
use std::{
    cell::RefCell,
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::TcpStream,
};

const BUFFER_BYTES: usize = 128 << 10;
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_SPARE_BUFFERS: usize = 8;

thread_local! {
    static SPARE: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

pub struct BufferedTcp {
    pub(super) tcp: TcpStream,
    /// The origin, where the peer is an upstream proxy.
    pub(crate) relayed_to: Option<SocketAddr>,
    pub(crate) counted: Option<Held>,
    ahead: Option<Ahead>,
    coalescer: ReadCoalescer,
}

/// Bytes that were read and not yet asked for.
struct Ahead {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
}

impl BufferedTcp {
    pub fn new(tcp: TcpStream) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        Ok(Self {
            tcp,
            relayed_to: None,
            counted: None,
            ahead: None,
            coalescer: ReadCoalescer::default(),
        })
    }

    /// While this is on, closing it shows the other end an error, even if this process is killed.
    pub fn reset_on_close(&self, is_on: bool) {
        // If this fails, the connection is gone already.
        let _ = rustix::net::sockopt::set_socket_linger(&self.tcp, is_on.then_some(Duration::ZERO));
    }

    /// The next byte, which stays to be read. `None` at the end of the stream.
    pub async fn peek(&mut self) -> io::Result<Option<u8>> {
        std::future::poll_fn(|cx| self.poll_fill(cx)).await?;
        Ok(self.ahead.as_ref().map(|ahead| ahead.buffer[ahead.start]))
    }

    /// An HTTP head with its blank line, and nothing after it.
    pub async fn read_head(&mut self) -> io::Result<Vec<u8>> {
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            if head.len() == MAX_HEAD_BYTES {
                return Err(io::Error::other("its head is too long"));
            }
            head.push(self.read_u8().await?);
        }
        Ok(head)
    }

    /// Has `bytes` read next.
    pub fn unread(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            let buffer: Box<[u8]> = [bytes, self.unread_bytes()].concat().into();
            self.ahead = Some(Ahead { start: 0, end: buffer.len(), buffer });
        }
    }

    /// For the way to another thread: the socket, and what was read ahead.
    pub fn into_parts(self) -> io::Result<(std::net::TcpStream, Vec<u8>)> {
        let unread = self.unread_bytes().into();
        Ok((self.tcp.into_std()?, unread))
    }

    /// Returns what has been received and is still to be read.
    pub fn unread_bytes(&self) -> &[u8] {
        self.ahead.as_ref().map_or(&[], |ahead| &ahead.buffer[ahead.start..ahead.end])
    }

    pub(super) fn poll_fill(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        if self.ahead.is_some() {
            return Poll::Ready(Ok(()));
        }
        let polled = self.poll_receive(cx);
        match &self.ahead {
            Some(ahead) => self.coalescer.has_read(&self.tcp, ahead.end),
            None => self.coalescer.waits(&self.tcp, cx),
        }
        polled
    }

    fn poll_receive(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.tcp.poll_read_ready(cx))?;
        // But for DNS, whatever a sandbox makes the proxy hold has come in here.
        if !Account::of_this_thread().admits_input() {
            return Poll::Ready(Err(io::Error::new(
                io::ErrorKind::OutOfMemory,
                "the sandbox is over `limits.memory_mib`, or its share of `limits.node_memory_mib`",
            )));
        }
        let mut buffer =
            SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; BUFFER_BYTES].into());
        let mut read = ReadBuf::new(&mut buffer);
        let polled = Pin::new(&mut self.tcp).poll_read(cx, &mut read);
        match read.filled().len() {
            0 => give_back(buffer),
            end => self.ahead = Some(Ahead { buffer, start: 0, end }),
        }
        polled
    }
}

fn give_back(buffer: Box<[u8]>) {
    SPARE.with_borrow_mut(|spare| {
        if spare.len() < MAX_SPARE_BUFFERS && buffer.len() == BUFFER_BYTES {
            spare.push(buffer);
        }
    });
}

impl AsyncRead for BufferedTcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_fill(cx))?;
        if let Some(ahead) = &mut self.ahead {
            let length = out.remaining().min(ahead.end - ahead.start);
            out.put_slice(&ahead.buffer[ahead.start..][..length]);
            ahead.start += length;
        }
        if let Some(spent) = self.ahead.take_if(|ahead| ahead.start == ahead.end) {
            give_back(spent.buffer);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for BufferedTcp {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.as_mut().poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { tcp, coalescer, .. } = self.get_mut();
        let written = ready!(match data {
            // `send` skips the file layer that `writev` goes through.
            [only] => Pin::new(&mut *tcp).poll_write(cx, only),
            _ => Pin::new(&mut *tcp).poll_write_vectored(cx, data),
        })?;
        coalescer.has_written(tcp, written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}
