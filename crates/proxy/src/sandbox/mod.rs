//! One sandbox, as all threads of the proxy share it.

mod certificates;
mod config;

pub use certificates::Certificates;
pub use config::{CurrentConfig, SandboxConfig, unrecorded};

use crate::{dns::Responder, kernel_events::Callers, request::Searches};
use arc_swap::ArcSwap;
use egress_audit::{Actor, Protocol, Record};
use egress_common::Origin;
use egress_ipc::Redirection;
use egress_net::{self as net, Descriptors, Held};
use egress_policy::{Limit, Limits, Reason};
use egress_sys::Account;
use rustix::net::sockopt;
use std::{
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::net::TcpListener;

/// The shortest silence after which the kernel sends a keep-alive probe.
const PROBE_TIME: Duration = Duration::from_secs(1);
/// A connection that has no origin by then was not made in the sandbox.
const ORIGIN_TIME: Duration = Duration::from_secs(3);
const ORIGIN_INTERVAL: Duration = Duration::from_millis(100);

pub struct Sandbox {
    pub id: u32,
    pub config: CurrentConfig,
    pub responder: Arc<Responder>,
    pub certificates: ArcSwap<Certificates>,
    pub callers: Callers,
    pub searches: Searches,
    pub descriptors: Arc<Descriptors>,
    /// Each open connection holds a clone, so the number of references counts them.
    pub connections: Arc<()>,
    /// The same for requests.
    pub requests: Arc<()>,
    /// The same for the shards of all sandboxes.
    pub all_shards: Arc<()>,
}

/// A connection counts against the limits for as long as it has this.
pub struct ConnectionPermit {
    _connection: Arc<()>,
    _descriptor: Held,
}

impl Sandbox {
    pub async fn accept(&self, listener: &TcpListener) -> (TcpStream, SocketAddr) {
        net::accept_or_tell(listener, || self.record_over(Limit::Descriptors, 1)).await
    }

    /// For a new connection. A refusal is on record.
    pub fn admit_connection(&self) -> Option<ConnectionPermit> {
        let permit = match Arc::strong_count(&self.connections)
            > self.config.load().limits.connections.count()
        {
            true => Err(Limit::Connections),
            false => self.descriptors.take(),
        };
        let _descriptor = permit.inspect_err(|limit| self.record_over(*limit, 1)).ok()?;
        Some(ConnectionPermit { _connection: self.connections.clone(), _descriptor })
    }

    /// For a request that is counted already.
    pub fn check_load(&self, limits: &Limits) -> Result<(), Limit> {
        match Arc::strong_count(&self.requests) - 1 {
            open if open > limits.requests.count() => Err(Limit::Requests),
            _ if Account::of(self.id).is_nearly_spent() => Err(Limit::MemoryMib),
            _ => Ok(()),
        }
    }

    /// The connections that were broken off for it since the last call.
    pub fn record_lack_of_memory(&self) {
        if let count @ 1.. = Account::of(self.id).take_refusals() {
            self.record_over(Limit::MemoryMib, count);
        }
    }

    fn record_over(&self, limit: Limit, connections: u64) {
        self.config.load().audit.record(&Record::over(limit, connections));
    }

    /// Where a connection was going and who opened it, by the kernel's word. `None` for one that
    /// was not steered here, and so is not this sandbox's.
    pub async fn origin(
        &self,
        redirection: Redirection,
        stream: &TcpStream,
        peer: SocketAddr,
    ) -> Option<(SocketAddr, Option<Actor>)> {
        match redirection {
            Redirection::Ebpf => {
                let origin = match self.callers.take_origin(self.id, peer) {
                    Some(origin) => origin,
                    None => Box::pin(self.await_origin(stream)).await?,
                };
                Some((origin.destination.into(), self.callers.actor(origin.process)))
            }
            Redirection::Nat => {
                let asked = SocketAddr::from(sockopt::ip_original_dst(stream).ok()?);
                (asked != stream.local_addr().ok()?)
                    .then_some((asked, Some(Actor::Machine(peer.ip()))))
            }
        }
    }

    /// A client that waits for its server to speak is made to send a packet, by a keep-alive probe.
    async fn await_origin(&self, stream: &TcpStream) -> Option<Origin> {
        let deadline = Instant::now() + ORIGIN_TIME;
        sockopt::set_tcp_keepidle(stream, PROBE_TIME).ok()?;
        sockopt::set_socket_keepalive(stream, true).ok()?;
        while Instant::now() < deadline {
            if let Some(origin) = self.callers.origin_on(stream) {
                return sockopt::set_socket_keepalive(stream, false).ok().map(|()| origin);
            }
            tokio::time::sleep(ORIGIN_INTERVAL).await;
        }
        self.callers.origin_on(stream)
    }

    pub fn record_closed(&self, reason: Reason) {
        self.config.load().audit.record(&Record::refused(Protocol::Tcp, reason, 1));
    }
}
