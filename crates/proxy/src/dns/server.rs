//! Carries queries and replies over UDP and TCP.

use super::{Responder, responder::Transport};
use egress_audit::Actor;
use egress_net as net;
use futures_util::FutureExt;
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, addr::SocketAddrArg};
use std::{
    io::{self, IoSlice},
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
};

/// For each socket. Further queries and connections wait in the kernel's queue.
const MAX_IN_PROGRESS: usize = 512;
/// Of queries that are answered before other work gets a turn.
const BATCH: usize = 32;
/// A question has at most 271 bytes; the rest is room for EDNS options.
const MAX_QUERY_BYTES: usize = 1500;
const TCP_IDLE_TIME: Duration = Duration::from_secs(10);

/// Dropping either of these futures ends all that it has started.
pub async fn serve_udp(
    socket: UdpSocket,
    responder: Arc<Responder>,
    asker: impl Fn(SocketAddr) -> Option<Actor>,
) {
    let (socket, mut tasks, mut packet) = (Rc::new(socket), JoinSet::new(), [0; MAX_QUERY_BYTES]);
    let mut replies = Vec::new();
    while socket.readable().await.is_ok() {
        let mut last: Option<(SocketAddr, Option<Actor>)> = None;
        for _ in 0..BATCH {
            let Ok((length, client)) = socket.try_recv_from(&mut packet) else { break };
            // A client often asks several things at once, and each lookup of it is a system call.
            let known = last.take().filter(|(known, _)| *known == client);
            let actor = last.insert(known.unwrap_or_else(|| (client, asker(client)))).1.clone();
            let (query, responder) = (packet[..length].to_vec(), responder.clone());
            let mut reply =
                Box::pin(
                    async move { responder.reply(&query, Transport::Udp, actor.as_ref()).await },
                );
            // Most need no resolver, and so no task.
            if let Some(reply) = reply.as_mut().now_or_never() {
                replies.extend(reply.map(|reply| (reply, client)));
                continue;
            }
            send(&socket, &std::mem::take(&mut replies));
            net::make_room(&mut tasks, MAX_IN_PROGRESS).await;
            let socket = socket.clone();
            tasks.spawn_local(async move {
                send(&socket, reply.await.map(|reply| (reply, client)).as_slice())
            });
        }
        send(&socket, &replies);
        replies.clear();
        tokio::task::yield_now().await;
    }
}

/// In one call, so that a client is woken once. One that misses a reply asks again.
fn send(socket: &UdpSocket, replies: &[(Vec<u8>, SocketAddr)]) {
    let mut parts: Vec<_> = (replies.iter())
        .map(|(reply, client)| {
            ([IoSlice::new(reply)], client.as_any(), SendAncillaryBuffer::default())
        })
        .collect();
    let mut messages: Vec<_> = parts
        .iter_mut()
        .map(|(reply, client, none)| MMsgHdr::new_with_addr(client, reply, none))
        .collect();
    let mut sent = 0;
    // It stops at the first that fails, which is then left out.
    while sent < messages.len() {
        sent += rustix::net::sendmmsg(socket, &mut messages[sent..], SendFlags::empty())
            .unwrap_or(1)
            .max(1);
    }
}

pub async fn serve_tcp(
    listener: TcpListener,
    responder: Arc<Responder>,
    asker: impl Fn(SocketAddr) -> Option<Actor>,
) {
    let mut tasks = JoinSet::new();
    loop {
        net::make_room(&mut tasks, MAX_IN_PROGRESS).await;
        let ((stream, client), responder) = (net::accept(&listener).await, responder.clone());
        let Ok(counted) = responder.descriptor() else { continue };
        let actor = asker(client);
        tasks.spawn_local(async move {
            let _counted = counted;
            let Ok(mut stream) = TcpStream::from_std(stream) else { return };
            while let Ok(Ok(())) = tokio::time::timeout(
                TCP_IDLE_TIME,
                exchange(&mut stream, &responder, actor.as_ref()),
            )
            .await
            {}
        });
    }
}

async fn exchange(
    stream: &mut TcpStream,
    responder: &Responder,
    actor: Option<&Actor>,
) -> io::Result<()> {
    let mut query = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut query).await?;
    let reply =
        responder.reply(&query, Transport::Tcp, actor).await.ok_or(io::ErrorKind::InvalidData)?;
    let length = u16::try_from(reply.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), &reply[..]].concat()).await
}
