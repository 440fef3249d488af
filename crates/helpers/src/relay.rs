//! Carries connections from a port on the host's loopback to one on the worker's.

use anyhow::Result;
use egress_ipc::relay::RelaySetup;
use egress_net as net;
use egress_sys::{
    self as sys, Channel,
    jail::{self, Jail},
};
use nix::sched::{self, CloneFlags};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

const MAX_CONNECTIONS: usize = 1024;

pub fn main() -> Result<()> {
    let (RelaySetup { user, port }, descriptors) =
        Channel::<(), RelaySetup>::from_stdin()?.expect("the supervisor")?;
    let [listener, network] = sys::take(descriptors)?;
    sched::setns(network, CloneFlags::CLONE_NEWNET)?;
    sys::allow_many_files()?;
    sys::leave_root(user)?;
    jail::enter(Jail::Client)?;
    let inside: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    sys::runtime()?.block_on(async {
        let (listener, mut connections) = (TcpListener::from_std(listener.into())?, JoinSet::new());
        loop {
            net::make_room(&mut connections, MAX_CONNECTIONS).await;
            let (visitor, _) = net::accept(&listener).await;
            tracing::debug!(port, "relaying a connection to the worker");
            // A failure ends only this connection.
            connections.spawn(async move { _ = carry(visitor, &inside).await });
        }
    })
}

async fn carry(visitor: std::net::TcpStream, inside: &[SocketAddr]) -> std::io::Result<()> {
    let (mut visitor, mut worker) =
        (TcpStream::from_std(visitor)?, TcpStream::connect(inside).await?);
    visitor.set_nodelay(true).and(worker.set_nodelay(true))?;
    tokio::io::copy_bidirectional(&mut visitor, &mut worker).await.map(drop)
}
