//! Takes connections from a listener.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};
use tokio::net::TcpListener;

/// The next connection, not yet tied to a thread.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
            Ok(accepted) => return accepted,
            // Most likely out of descriptors. The connection waits in the queue until one is free.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// Waits until fewer than `limit` of `tasks` are running.
pub async fn make_room(tasks: &mut tokio::task::JoinSet<()>, limit: usize) {
    while tasks.try_join_next().is_some() {}
    if tasks.len() >= limit {
        tasks.join_next().await;
    }
}
