//! Where a connection was going before the kernel steered it to the proxy.

use super::Callers;
use egress_audit::Actor;
use egress_common::{Ipv4, Origin, port_at_hub_address};
use egress_ipc::Redirection;
use rustix::net::sockopt;
use std::{
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

/// The shortest silence after which the kernel sends a keep-alive probe.
const PROBE_TIME: Duration = Duration::from_secs(1);
/// A connection that has no origin by then was not made in the sandbox.
const ORIGIN_TIME: Duration = Duration::from_secs(3);
const ORIGIN_INTERVAL: Duration = Duration::from_millis(100);

impl Callers {
    /// Where a connection was going and who opened it, by the kernel's word. `None` for one that
    /// was not steered here, and so is not the sandbox's.
    pub async fn origin(
        &self,
        sandbox: u32,
        redirection: Redirection,
        stream: &TcpStream,
        peer: SocketAddr,
    ) -> Option<(SocketAddr, Option<Actor>)> {
        match redirection {
            Redirection::Ebpf => {
                let origin = match self.take_origin(sandbox, peer) {
                    Some(origin) => origin,
                    None => Box::pin(self.await_origin(stream)).await?,
                };
                Some((origin.destination.into(), self.actor(origin.process)))
            }
            Redirection::Nat => {
                let asked = SocketAddr::from(sockopt::ip_original_dst(stream).ok()?);
                (asked != stream.local_addr().ok()?)
                    .then_some((asked, Some(Actor::Machine(peer.ip()))))
            }
            Redirection::Capture => {
                let SocketAddr::V4(local) = stream.local_addr().ok()? else { return None };
                let port = port_at_hub_address(Ipv4(local.ip().octets()));
                Some(((peer.ip(), port).into(), self.asker(sandbox, redirection, peer)))
            }
        }
    }

    /// A client that waits for its server to speak is made to send a packet, by a keep-alive probe.
    async fn await_origin(&self, stream: &TcpStream) -> Option<Origin> {
        let deadline = Instant::now() + ORIGIN_TIME;
        sockopt::set_tcp_keepidle(stream, PROBE_TIME).ok()?;
        sockopt::set_socket_keepalive(stream, true).ok()?;
        while Instant::now() < deadline {
            if let Some(origin) = self.origin_on(stream) {
                return sockopt::set_socket_keepalive(stream, false).ok().map(|()| origin);
            }
            tokio::time::sleep(ORIGIN_INTERVAL).await;
        }
        self.origin_on(stream)
    }
}
