//! Records what the kernel has refused a sandbox.

use super::{Callers, Rejections, rejections::Rejected};
use crate::sandbox::Sandbox;
use egress_audit::{Actor, Protocol, Record};
use egress_common::Denial;
use egress_policy::{Host, List, Reason};
use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

impl Sandbox {
    /// What the eBPF programs have refused, `count` times.
    pub fn record_denial(&self, callers: &Callers, denial: Denial, count: u64) {
        let protocol = egress_common::Protocol::from_number(denial.protocol.into());
        let reason = egress_common::Reason::from_number(denial.reason);
        let refused = Record::refused(protocol.into(), reason.into(), count);
        self.record_refused(denial.destination.into(), callers.actor(denial.process), refused);
    }

    /// Records what nftables rejects, up to the moment when this future is dropped.
    pub async fn watch_interfaces(self: Arc<Self>, callers: Arc<Callers>, rejections: Rejections) {
        struct Watch {
            sandbox: Arc<Sandbox>,
            callers: Arc<Callers>,
            rejections: Rejections,
        }
        impl Drop for Watch {
            fn drop(&mut self) {
                self.sandbox.record_all_rejected(&self.callers, self.rejections.waiting());
            }
        }
        let mut watch = Watch { sandbox: self, callers, rejections };
        while let Ok(rejected) = watch.rejections.next().await {
            watch.sandbox.record_all_rejected(&watch.callers, rejected);
        }
    }

    fn record_all_rejected(&self, callers: &Callers, rejected: Vec<Rejected>) {
        let packets = rejected.iter().map(Rejected::packets).sum();
        for one in rejected {
            self.record_rejected(one);
        }
        callers.count_recorded(self.id, packets);
    }

    fn record_rejected(&self, rejected: Rejected) {
        let config = self.config.load();
        let (from, to, protocol) = match rejected {
            Rejected::Packet { from, to, protocol } => (from, to, Protocol::from(protocol)),
            Rejected::Unknown(count) => {
                return config.audit.record(&Record::refused(
                    Protocol::Other,
                    Reason::Overflow,
                    count,
                ));
            }
        };
        let own = config.dialler.own_addresses().unwrap_or_default();
        let is_synthetic = || self.synthetic_name(to.ip()).is_some();
        let reason = match to.ip() {
            IpAddr::V6(_) => Reason::Ipv6NotAllowed,
            ip if config.dialler.ranges.denies(ip, &own) && !is_synthetic() => {
                Reason::DeniedAddress
            }
            // On a port that is open, it belongs to no connection that the proxy has.
            _ if protocol != Protocol::Tcp || config.policy.is_web_port(to.port()) => {
                Reason::ProtocolNotAllowed
            }
            _ => Reason::PortNotAllowed,
        };
        self.record_refused(to, Some(Actor::Machine(from)), Record::refused(protocol, reason, 1));
    }

    fn record_refused(&self, to: SocketAddr, actor: Option<Actor>, refused: Record) {
        // A socket that was refused at its creation had no destination yet.
        let address = Some(to.ip()).filter(|ip| !ip.is_unspecified());
        let name = self.name_of(to.ip());
        let config = self.config.load();
        // No client falls back from such an address, and the IPv6 metadata of clouds is at one.
        let is_inner = matches!(to.ip(), IpAddr::V6(ip) if !ip.is_multicast() && !ip.is_unicast_link_local())
            && address.is_some_and(|ip| config.dialler.ranges.denies(ip, &[]));
        config.audit.record(&Record {
            denied: if is_inner { Some(Reason::DeniedAddress) } else { refused.denied },
            host: name.map(Host::Name).or(address.map(Host::Ip)).as_ref(),
            address,
            port: Some(to.port()).filter(|port| *port != 0),
            actor: actor.as_ref(),
            list: refused.list.map(|any| List::usual_for(to.port()).unwrap_or(any)),
            ..refused
        });
    }
}
