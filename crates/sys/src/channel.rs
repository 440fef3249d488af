//! Typed messages, with file descriptors, between the processes of egress.

use crate::WipedBuffer;
use anyhow::{Context, Result, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    marker::PhantomData,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::Mutex,
    task::Poll,
    time::Duration,
};

const MAX_DESCRIPTORS: usize = 32;
const MAX_BYTES: u32 = 64 << 20;

/// One end of a socket that sends `Out` and receives `In`, each as a length and JSON.
pub struct Channel<Out, In> {
    socket: UnixStream,
    /// What [`Self::try_receive`] has read of the next message.
    unfinished: Mutex<Vec<u8>>,
    max_bytes: u32,
    messages: PhantomData<fn(Out) -> In>,
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    /// A channel, and the socket for its other end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((OwnedFd::from(ours).into(), theirs.into()))
    }

    /// The end that a helper process is started with.
    pub fn from_stdin() -> io::Result<Self> {
        Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
    }

    /// Has it take only messages of up to 1 MiB, for a peer that is not root.
    pub fn for_small_messages(self) -> Self {
        Self { max_bytes: 1 << 20, ..self }
    }

    pub fn send(&self, message: &Out, descriptors: &[BorrowedFd]) -> Result<()> {
        let mut body = WipedBuffer::default();
        serde_json::to_writer(&mut body, message)?;
        let length = u32::try_from(body.len())?.to_le_bytes();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        ensure!(rights.push(SendAncillaryMessage::ScmRights(descriptors)), "too many descriptors");
        rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(
                &self.socket,
                &[IoSlice::new(&length)],
                &mut rights,
                SendFlags::NOSIGNAL,
            )
        })?;
        Ok((&self.socket).write_all(&body)?)
    }

    /// `None` once the other end has gone.
    pub fn receive(&self) -> Result<Option<(In, Vec<OwnedFd>)>> {
        let mut length = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
        let received = rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(
                &self.socket,
                &mut [IoSliceMut::new(&mut length)],
                &mut rights,
                flags,
            )
        });
        match received {
            Ok(received) if received.bytes == length.len() => {}
            Ok(_) | Err(rustix::io::Errno::CONNRESET) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
        let mut descriptors = Vec::new();
        for message in rights.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        let mut body = zeroize::Zeroizing::new(vec![0; body_length(length, self.max_bytes)?]);
        (&self.socket).read_exact(&mut body)?;
        Ok(Some((serde_json::from_slice(&body)?, descriptors)))
    }

    /// Never waits, so a peer that is stopped in mid-message holds nobody up. It is for a peer that
    /// sends neither descriptors nor keys, and must not be mixed with [`Self::receive`].
    pub fn try_receive(&self) -> Result<Poll<Option<In>>> {
        let (mut unfinished, mut chunk) = (crate::lock(&self.unfinished), [0; 16 << 10]);
        loop {
            let missing = match unfinished.split_first_chunk() {
                Some((length, body)) => body_length(*length, self.max_bytes)? - body.len(),
                None => size_of::<u32>() - unfinished.len(),
            };
            if missing == 0 {
                let whole = std::mem::take(&mut *unfinished);
                return Ok(Poll::Ready(Some(serde_json::from_slice(&whole[size_of::<u32>()..])?)));
            }
            let room = missing.min(chunk.len());
            match rustix::net::recv(&self.socket, &mut chunk[..room], RecvFlags::DONTWAIT) {
                Ok((0, _)) | Err(rustix::io::Errno::CONNRESET) => return Ok(Poll::Ready(None)),
                Ok((length, _)) => unfinished.extend(&chunk[..length]),
                Err(rustix::io::Errno::AGAIN) => return Ok(Poll::Pending),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Makes [`Self::send`] and [`Self::receive`] fail once the peer has stalled for this long.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.set_write_timeout(Some(timeout))
    }

    /// The next message, which `peer` owes.
    pub fn expect(&self, peer: &str) -> Result<(In, Vec<OwnedFd>)> {
        self.receive()?.with_context(|| format!("{peer} ended unexpectedly"))
    }

    /// Makes the other end's `send` fail. What it has sent can still be received.
    pub fn stop_listening(&self) {
        // This fails only if the other end has gone already.
        let _ = self.socket.shutdown(std::net::Shutdown::Read);
    }

    /// Makes the other end's `receive` return `None`.
    pub fn hang_up(&self) {
        // This fails only if the other end has gone already.
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
    }
}

impl<Out, In> From<OwnedFd> for Channel<Out, In> {
    fn from(socket: OwnedFd) -> Self {
        Self {
            socket: socket.into(),
            unfinished: Mutex::default(),
            max_bytes: MAX_BYTES,
            messages: PhantomData,
        }
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn body_length(header: [u8; 4], max_bytes: u32) -> Result<usize> {
    let length = u32::from_le_bytes(header);
    ensure!(length <= max_bytes, "a message of {length} bytes is too long");
    Ok(length as usize)
}

/// The next `N` of the descriptors that came with a message.
pub fn take<const N: usize>(
    descriptors: impl IntoIterator<Item = OwnedFd>,
) -> Result<[OwnedFd; N]> {
    let taken: Vec<_> = descriptors.into_iter().take(N).collect();
    taken.try_into().ok().context("a message came with too few descriptors")
}
