//! One sandbox, as all threads of the proxy share it.

use super::certificates::Certificates;
use crate::{
    audit::{Actor, Protocol, Record},
    dns::Responder,
    kernel::{Callers, Rejected, Rejections, Way},
    net::{self, Descriptors, Held},
    policy::{Host, Limit, Limits, Reason},
    sys::Account,
    terms::Current,
};
use arc_swap::ArcSwap;
use egress_common::Denial;
use std::{
    net::{IpAddr, SocketAddr, TcpStream},
    sync::Arc,
};
use tokio::net::TcpListener;

pub struct Sandbox {
    pub id: u32,
    pub terms: Current,
    pub responder: Arc<Responder>,
    pub certificates: ArcSwap<Certificates>,
    pub callers: Callers,
    pub descriptors: Arc<Descriptors>,
    /// Each open connection holds a clone, so the number of references counts them.
    pub connections: Arc<()>,
    /// The same for requests.
    pub requests: Arc<()>,
    /// The same for the lanes of all sandboxes.
    pub all_lanes: Arc<()>,
}

/// A connection counts against the limits for as long as it has this.
pub struct Seat {
    _connection: Arc<()>,
    _descriptor: Held,
}

impl Sandbox {
    pub async fn accept(&self, listener: &TcpListener) -> (TcpStream, SocketAddr) {
        net::accept_or_tell(listener, || self.record_over(Limit::Descriptors, 1)).await
    }

    /// For a new connection. A refusal is on record.
    pub fn seat(&self) -> Option<Seat> {
        let seat = match Arc::strong_count(&self.connections)
            > self.terms.load().limits.connections.count()
        {
            true => Err(Limit::Connections),
            false => self.descriptors.take(),
        };
        let _descriptor = seat.inspect_err(|limit| self.record_over(*limit, 1)).ok()?;
        Some(Seat { _connection: self.connections.clone(), _descriptor })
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
        self.terms.load().audit.record(&Record::over(limit, connections));
    }

    /// Where a connection was going and who opened it, by the kernel's word. `None` for one that
    /// was not steered here, and so is not this sandbox's.
    pub fn origin(
        &self,
        way: Way,
        stream: &TcpStream,
        peer: SocketAddr,
    ) -> Option<(SocketAddr, Option<Actor>)> {
        match way {
            Way::Redirected => (self.callers.take_origin(self.id, peer))
                .map(|origin| (origin.destination.into(), self.callers.actor(origin.process))),
            Way::Translated => {
                let asked = SocketAddr::from(rustix::net::sockopt::ip_original_dst(stream).ok()?);
                (asked != stream.local_addr().ok()?)
                    .then_some((asked, Some(Actor::Machine(peer.ip()))))
            }
        }
    }

    pub fn record_closed(&self, reason: Reason) {
        self.terms.load().audit.record(&Record::refused(Protocol::Tcp, reason, 1));
    }

    /// What the eBPF programs have refused, `count` times.
    pub fn record_denial(&self, denial: Denial, count: u64) {
        let protocol = egress_common::Protocol::from_number(denial.protocol.into());
        let reason = egress_common::Reason::from_number(denial.reason);
        let refused = Record::refused(protocol.into(), reason.into(), count);
        self.record_refused(denial.destination.into(), self.callers.actor(denial.process), refused);
    }

    /// Records what nftables rejects, up to the moment when this future is dropped.
    pub async fn watch_interfaces(self: Arc<Self>, rejections: Rejections) {
        struct Watch(Arc<Sandbox>, Rejections);
        impl Drop for Watch {
            fn drop(&mut self) {
                self.1.waiting().into_iter().for_each(|one| self.0.record_rejected(one));
            }
        }
        let mut watch = Watch(self, rejections);
        while let Ok(rejected) = watch.1.next().await {
            rejected.into_iter().for_each(|one| watch.0.record_rejected(one));
        }
    }

    fn record_rejected(&self, rejected: Rejected) {
        let terms = self.terms.load();
        let (from, to, protocol) = match rejected {
            Rejected::Packet { from, to, protocol } => (from, to, Protocol::from(protocol)),
            Rejected::Unknown(count) => {
                return terms.audit.record(&Record::refused(
                    Protocol::Other,
                    Reason::Overflow,
                    count,
                ));
            }
        };
        let own = terms.dialler.own_addresses().unwrap_or_default();
        let is_synthetic = || self.responder.synthetic_name(to.ip()).is_some();
        let reason = match to.ip() {
            IpAddr::V6(_) => Reason::Ipv6NotAllowed,
            ip if terms.dialler.ranges.denies(ip, &own) && !is_synthetic() => Reason::DeniedAddress,
            // On a port that is open, it belongs to no connection that the proxy has.
            _ if protocol != Protocol::Tcp || terms.policy.is_web_port(to.port()) => {
                Reason::ProtocolNotAllowed
            }
            _ => Reason::PortNotAllowed,
        };
        self.record_refused(to, Some(Actor::Machine(from)), Record::refused(protocol, reason, 1));
    }

    fn record_refused(&self, to: SocketAddr, actor: Option<Actor>, refused: Record) {
        // A socket that was refused at its creation had no destination yet.
        let address = Some(to.ip()).filter(|ip| !ip.is_unspecified());
        let name = self.responder.name_of(to.ip());
        let terms = self.terms.load();
        // No client falls back from such an address, and the IPv6 metadata of clouds is at one.
        let is_inner = matches!(to.ip(), IpAddr::V6(ip) if !ip.is_multicast() && !ip.is_unicast_link_local())
            && address.is_some_and(|ip| terms.dialler.ranges.denies(ip, &[]));
        terms.audit.record(&Record {
            denied: if is_inner { Some(Reason::DeniedAddress) } else { refused.denied },
            host: name.map(Host::Name).or(address.map(Host::Ip)).as_ref(),
            address,
            port: Some(to.port()).filter(|port| *port != 0),
            actor: actor.as_ref(),
            ..refused
        });
    }
}
