//! What is known of a connection from a worker.

use super::Shard;
use crate::sandbox::SandboxConfig;
use egress_audit::Actor;
use egress_policy::{Host, HostName, Reason, head::ConnectionInfo};
use std::{cell::Cell, pin::Pin, rc::Rc};
use tokio::time::Instant;

pub type Successor = Pin<Box<dyn Future<Output = ()>>>;

pub struct Downstream {
    pub shard: Rc<Shard>,
    pub info: ConnectionInfo,
    pub actor: Option<Actor>,
    /// The names that a search may have led the client to this connection's address by.
    pub searched: Vec<HostName>,
    /// Whether the connection is in the counters yet.
    is_counted: Cell<bool>,
    open_requests: Cell<usize>,
    /// When the connection was opened, or its last request ended.
    last_used: Cell<Instant>,
    /// What takes over the connection once HTTP is done with it.
    successor: Cell<Option<Successor>>,
}

impl Downstream {
    pub fn new(shard: Rc<Shard>, info: ConnectionInfo, actor: Option<Actor>) -> Self {
        Self {
            shard,
            info,
            actor,
            searched: Vec::new(),
            is_counted: Cell::new(false),
            open_requests: Cell::new(0),
            last_used: Cell::new(Instant::now()),
            successor: Cell::new(None),
        }
    }

    /// Returns the full name that the client's search has found for `host`. Rules and the resolver go by that.
    pub fn full_name(&self, host: &Host, config: &SandboxConfig) -> Option<Host> {
        let Host::Name(short) = host else { return None };
        let is_its = |full: &&HostName| {
            config.search().iter().any(|domain| full.is_expansion_of(short, domain))
        };
        let full = self.searched.iter().find(is_its)?;
        // A rule for the short name itself has the first word.
        let has_own_rule = config.policy.names_exactly(short)
            || config.policy.lists(short) == Err(Reason::DeniedByRule);
        (!has_own_rule).then(|| Host::Name(full.clone()))
    }

    pub fn open_requests(&self) -> usize {
        self.open_requests.get()
    }

    /// Returns `None` while a request is open.
    pub fn idle_since(&self) -> Option<Instant> {
        (self.open_requests() == 0).then(|| self.last_used.get())
    }

    /// Returns true the first time: that record is the one that counts the connection.
    pub fn count_once(&self) -> bool {
        !self.is_counted.replace(true)
    }

    pub fn set_successor(&self, successor: impl Future<Output = ()> + 'static) {
        self.successor.set(Some(Box::pin(successor)));
    }

    pub fn take_successor(&self) -> Option<Successor> {
        self.successor.take()
    }

    pub(super) fn request_began(&self) {
        self.open_requests.update(|open| open + 1);
    }

    pub(super) fn request_ended(&self) {
        self.open_requests.update(|open| open - 1);
        self.last_used.set(Instant::now());
    }
}
