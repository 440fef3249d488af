//! One sandbox, as all threads of the proxy share it.

mod address_book;
mod certificates;
mod config;
mod questions;
mod tokens;

pub use address_book::AddressBook;
pub use certificates::Certificates;
pub use config::{SandboxConfig, unrecorded};
pub use questions::{Approved, Questions};
pub use tokens::{Budget, TokenCounter};

use crate::{
    gauge::{Counted, Gauge},
    inject::Links,
};
use anyhow::Result;
use arc_swap::ArcSwap;
use egress_audit::{Protocol, Record};
use egress_ipc::ca::Ca;
use egress_net::{self as net, Descriptors, Held};
use egress_policy::{HostName, Limit, Limits, Reason};
use egress_sys::{self as sys, Account};
use std::{
    net::{IpAddr, SocketAddr, TcpStream},
    sync::{Arc, Mutex},
};
use tokio::net::TcpListener;

pub struct Sandbox {
    pub id: u32,
    pub config: ArcSwap<SandboxConfig>,
    pub certificates: ArcSwap<Certificates>,
    pub addresses: Mutex<AddressBook>,
    pub descriptors: Arc<Descriptors>,
    /// Counts the open requests and tunnels.
    pub requests: Gauge,
    pub tokens: TokenCounter,
    pub questions: Questions,
    pub links: Links,
    connections: Gauge,
}

/// A connection counts against the limits for as long as it has this.
pub struct ConnectionPermit {
    _connection: Counted,
    _descriptor: Held,
}

impl Sandbox {
    pub fn new(
        id: u32,
        config: SandboxConfig,
        ca: &Ca,
        addresses: AddressBook,
        descriptors: Arc<Descriptors>,
        tokens: TokenCounter,
    ) -> Result<Self> {
        let certificates = Certificates::new(ca, config.limits.certificates_per_second)?;
        Ok(Self {
            id,
            config: ArcSwap::from_pointee(config),
            certificates: ArcSwap::from_pointee(certificates),
            addresses: Mutex::new(addresses),
            descriptors,
            requests: Gauge::default(),
            tokens,
            questions: Questions::default(),
            links: Links::default(),
            connections: Gauge::default(),
        })
    }

    /// Each shard applies the change to its open requests when it next looks at the config.
    pub fn reconfigure(&self, config: SandboxConfig, ca: &Ca) -> Result<()> {
        let rate = config.limits.certificates_per_second;
        if !self.certificates.load().is_for(ca, rate) {
            self.certificates.store(Certificates::new(ca, rate)?.into());
        }
        self.config.store(config.into());
        self.questions.settle(&self.config.load());
        Ok(())
    }

    /// Returns the name that was last resolved to this address, or that it was made up for.
    pub fn name_of(&self, address: IpAddr) -> Option<HostName> {
        let IpAddr::V4(address) = address else { return None };
        sys::lock(&self.addresses).name_of(address).cloned()
    }

    /// Returns the name that this address was made up for. A real address may be that of many.
    pub fn synthetic_name(&self, address: IpAddr) -> Option<HostName> {
        let IpAddr::V4(address) = address else { return None };
        sys::lock(&self.addresses).synthetic_name(address).cloned()
    }

    pub async fn accept(&self, listener: &TcpListener) -> (TcpStream, SocketAddr) {
        net::accept_or_tell(listener, || self.record_over(Limit::Descriptors, 1)).await
    }

    /// Counts a new connection against the limits, or else records its refusal.
    pub fn admit_connection(&self) -> Option<ConnectionPermit> {
        let is_full = self.connections.count() >= self.config.load().limits.connections.count();
        let descriptor = if is_full { Err(Limit::Connections) } else { self.descriptors.take() };
        match descriptor {
            Ok(held) => Some(ConnectionPermit {
                _connection: self.connections.add_one(),
                _descriptor: held,
            }),
            Err(limit) => {
                self.record_over(limit, 1);
                None
            }
        }
    }

    /// Checks the limits for a request that is counted already.
    pub fn check_load(&self, limits: &Limits) -> Result<(), Limit> {
        match self.requests.count() {
            open if open > limits.requests.count() => Err(Limit::Requests),
            _ if Account::of(self.id).is_nearly_spent() => {
                Err(net::memory_limit(Account::of(self.id)))
            }
            _ => Ok(()),
        }
    }

    /// Records the connections that were broken off for lack of memory since the last call.
    pub fn record_lack_of_memory(&self) {
        if let count @ 1.. = Account::of(self.id).take_refusals() {
            self.record_over(net::memory_limit(Account::of(self.id)), count);
        }
    }

    fn record_over(&self, limit: Limit, connections: u64) {
        self.config.load().audit.record(&Record::over(limit, connections));
    }

    pub fn record_closed(&self, reason: Reason) {
        self.config.load().audit.record(&Record::refused(Protocol::Tcp, reason, 1));
    }
}
