//! Carries queries and replies over UDP and TCP.

use super::{Responder, responder::Transport};
use crate::{audit::Actor, net};
use std::{io, net::SocketAddr, rc::Rc, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
};

/// For each socket. Further queries and connections wait in the kernel's queue.
const MAX_IN_PROGRESS: usize = 512;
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
    loop {
        net::make_room(&mut tasks, MAX_IN_PROGRESS).await;
        let Ok((length, client)) = socket.recv_from(&mut packet).await else { continue };
        let (query, socket, responder) =
            (packet[..length].to_vec(), socket.clone(), responder.clone());
        let actor = asker(client);
        tasks.spawn_local(async move {
            if let Some(reply) = responder.reply(&query, Transport::Udp, actor.as_ref()).await {
                // A client that misses a reply asks again.
                let _ = socket.send_to(&reply, client).await;
            }
        });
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
        let actor = asker(client);
        tasks.spawn_local(async move {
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
