//! The node of a run that joins no agent. It is a thread of the run's supervisor, with that one sandbox.

use super::{Connection, Node, Scope, control::Caller, events::Watches};
use crate::{
    enforce::Enforcer, pki::CaSet, proxy::ResolvedConfig, records::Recorder, state::Locations,
};
use anyhow::{Result, bail};
use egress_ipc::ca::Ca;
use std::{
    sync::Arc,
    thread::{self, JoinHandle},
};

pub struct PrivateNode(Option<JoinHandle<Result<()>>>);

impl PrivateNode {
    /// The node takes one request on the connection, which is to join it. It stops when that run has left.
    pub fn start(
        locations: Locations,
        resolved: ResolvedConfig,
        ca: Ca,
        recorder: Arc<Recorder>,
    ) -> Result<(Self, Connection)> {
        let (connection, caller) = Connection::pair()?;
        // The proxy ends with the thread that started it, so all of this happens on the node's own.
        let serve = move || {
            let mut node = match Node::start_private(locations, resolved, ca, recorder) {
                Ok(node) => node,
                Err(error) => return caller.send(&Err(error.into()), &[]),
            };
            node.serve_until_left(caller).and(node.stop())
        };
        let thread = thread::Builder::new().name("egress-node".into()).spawn(serve)?;
        Ok((Self(Some(thread)), connection))
    }

    /// Waits until it has stopped, and returns why it failed, if it did.
    pub fn wait(&mut self) -> Result<()> {
        self.0
            .take()
            .map_or(Ok(()), |thread| thread.join().unwrap_or_else(|_| bail!("the node panicked")))
    }
}

impl Drop for PrivateNode {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

impl Node {
    fn start_private(
        locations: Locations,
        resolved: ResolvedConfig,
        ca: Ca,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        let (enforcer, watches) = (Enforcer::private()?, Watches::open(Scope::Private)?);
        let cas = CaSet { current: ca, old: None };
        let mut node =
            Self::new(Scope::Private, locations, enforcer, watches, resolved, cas, recorder)?;
        node.begin()?;
        Ok(node)
    }

    fn serve_until_left(&mut self, caller: Caller) -> Result<()> {
        self.answer(caller, None)?;
        while !self.runs.is_empty() || !self.waiting.is_empty() {
            self.step([])?;
        }
        Ok(())
    }
}
