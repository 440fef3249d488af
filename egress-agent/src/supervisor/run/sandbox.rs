//! One run's worker, from its first process to its last audit record.

use super::{Client, Tally, boundary::Boundary};
use crate::{
    kernel::seccomp::SocketRequests,
    sys::{self, Helper},
    worker::{Spec, SpecChannel},
};
use anyhow::{Context, Error, Result};
use std::os::fd::{AsFd, OwnedFd};

/// The fields are dropped in this order: the worker is gone before what confines it.
pub struct Sandbox {
    init: Helper,
    /// Process 1 ends the job when this closes.
    _lifeline: SpecChannel,
    sockets: SocketRequests,
    boundary: Boundary,
}

impl Sandbox {
    /// `for_init` are the client's socket and the worker's streams. The worker starts when the
    /// client says so.
    pub fn start(mut boundary: Boundary, worker: &Spec, for_init: [OwnedFd; 4]) -> Result<Self> {
        let (lifeline, theirs) = SpecChannel::pair()?;
        let init = Helper::spawn_as_init("init", theirs, boundary.cgroup.as_fd())
            .context("cannot start a PID namespace in the cgroup (egress needs CONFIG_PID_NS)")?;
        let descriptors: Vec<_> = [boundary.network.as_fd()]
            .into_iter()
            .chain(for_init.iter().map(AsFd::as_fd))
            .collect();
        lifeline.send(worker, &descriptors)?;
        let (confined, descriptors) = lifeline.expect("the sandbox's first process")?;
        confined.map_err(Error::msg)?;
        let [listener] = sys::take(descriptors)?;
        record(&mut boundary, "start")?;
        Ok(Self { init, _lifeline: lifeline, sockets: SocketRequests::new(listener), boundary })
    }

    /// Returns when the worker or the client has ended, and nothing of the sandbox is left.
    pub fn run_until_done(mut self, client: &Client) -> Result<Tally> {
        let watched = self.watch(client);
        drop(self.init);
        watched.and(self.boundary.lower()).and(record(&mut self.boundary, "stop"))?;
        Ok(Tally { sandbox: self.boundary.name.clone(), rows: self.boundary.rows()? })
    }

    fn watch(&mut self, client: &Client) -> Result<()> {
        let (name, mut ready) = (self.boundary.name.clone(), [false; 3]);
        loop {
            let timeout = self.boundary.attend(ready)?;
            let [server, doorbell, news] = self.boundary.descriptors();
            let watched =
                [self.init.as_fd(), client.as_fd(), self.sockets.as_fd(), server, doorbell, news];
            let [job_ended, client_left, wants_socket, rest @ ..] =
                sys::wait_readable(watched, timeout)?;
            ready = rest;
            if job_ended || client_left {
                return Ok(());
            }
            if wants_socket {
                // It fails if the caller was killed meanwhile, and then no socket is made either.
                let _ = self
                    .sockets
                    .refuse(|refused| self.boundary.recorder().refused_socket(&name, refused));
            }
        }
    }
}

fn record(boundary: &mut Boundary, event: &str) -> Result<()> {
    let name = boundary.name.clone();
    boundary.recorder().event(Some(&name), event);
    boundary.recorder().flush()
}
