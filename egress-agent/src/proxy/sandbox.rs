//! One sandbox, as all threads of the proxy share it.

use super::certificates::Certificates;
use crate::{
    audit::{Actor, Kind, Record},
    dns::Responder,
    kernel::{OriginMap, Way},
    policy::{Host, Reason},
    terms::Current,
};
use egress_common::{Denial, Protocol};
use std::{
    net::{IpAddr, SocketAddr, TcpStream},
    sync::Arc,
};

pub struct Sandbox {
    pub id: u32,
    pub terms: Current,
    pub responder: Arc<Responder>,
    pub certificates: Arc<Certificates>,
    pub origins: Arc<OriginMap>,
    /// Each open connection holds a clone, so the number of references counts them.
    pub connections: Arc<()>,
}

impl Sandbox {
    /// Where a connection was going and who opened it, by the kernel's word. `None` for one that
    /// was not steered here, and so is not this sandbox's.
    pub fn origin(
        &self,
        way: Way,
        stream: &TcpStream,
        peer: SocketAddr,
    ) -> Option<(SocketAddr, Option<Actor>)> {
        match way {
            Way::Redirected => self
                .origins
                .take(self.id, peer)
                .map(|origin| (origin.destination.into(), Actor::from_kernel(origin.process))),
            Way::Translated => {
                let asked = SocketAddr::from(rustix::net::sockopt::ip_original_dst(stream).ok()?);
                (asked != stream.local_addr().ok()?).then_some((asked, None))
            }
        }
    }

    pub fn record_closed(&self, reason: Reason) {
        self.terms.load().audit.record(&Record {
            denied: Some(reason),
            protocol: Some("tcp"),
            ..Record::new(Kind::Connect)
        });
    }

    pub fn record_denial(&self, denial: Denial) {
        let to = SocketAddr::from(denial.destination);
        let name = match to.ip() {
            IpAddr::V4(ip) => self.responder.name_of(ip),
            IpAddr::V6(_) => None,
        };
        // A socket that was refused at its creation had no destination yet.
        let address = Some(to.ip()).filter(|ip| !ip.is_unspecified());
        self.terms.load().audit.record(&Record {
            denied: Some(egress_common::Reason::from_number(denial.reason).into()),
            host: name.map(Host::Name).or(address.map(Host::Ip)).as_ref(),
            address,
            port: Some(to.port()).filter(|port| *port != 0),
            protocol: Some(match Protocol::from_number(denial.protocol.into()) {
                Protocol::Tcp => "tcp",
                Protocol::Udp => "udp",
                Protocol::Icmp => "icmp",
                Protocol::Raw => "raw",
                Protocol::Other => "other",
            }),
            actor: Actor::from_kernel(denial.process).as_ref(),
            ..Record::new(Kind::Connect)
        });
    }
}
