//! Takes connections from a listener.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};
use tokio::net::TcpListener;

/// The next connection, not yet tied to a thread.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    accept_or_tell(listener, || ()).await
}

/// The same. If there is no descriptor for it, it waits in the queue, and `tell` hears of that once.
pub async fn accept_or_tell(
    listener: &TcpListener,
    tell: impl FnOnce(),
) -> (TcpStream, SocketAddr) {
    let mut tell = Some(tell);
    loop {
        match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
            Ok(accepted) => return accepted,
            Err(error) => {
                let is_lack = matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
                if let Some(tell) = tell.take_if(|_| is_lack) {
                    tell();
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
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
