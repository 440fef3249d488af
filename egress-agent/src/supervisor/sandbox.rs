//! One sandbox, from its first kernel object to its last audit record.

use super::{
    Client,
    claim::Claim,
    plan::Plan,
    proxy_child::{Kit, ProxyChild},
    recorder::Recorder,
};
use crate::{
    audit::Format,
    kernel::{Cgroup, Network, Programs, seccomp::SocketRequests},
    net,
    sys::{self, Helper},
    worker::SpecChannel,
};
use anyhow::{Context, Error, Result, anyhow};
use std::{
    os::fd::{AsFd, OwnedFd},
    thread,
};

/// The fields are dropped in this order: the worker is gone before what confines it.
pub struct Sandbox {
    init: Helper,
    /// Process 1 ends the job when this closes.
    _lifeline: SpecChannel,
    sockets: SocketRequests,
    proxy: ProxyChild,
    kit: Kit,
    recorder: Recorder,
    _programs: Programs,
    _claim: Claim,
}

impl Sandbox {
    /// `for_init` are the client's socket and the worker's streams. The worker starts when the
    /// client says so.
    pub fn start(Plan { proxy: setup, worker, log }: Plan, for_init: [OwnedFd; 4]) -> Result<Self> {
        let claim = Claim::new(&setup.sandbox)?;
        let cgroup = Cgroup::create(&claim.cgroup)?;
        let network = thread::spawn(Network::create_on_this_thread);
        let programs = Programs::load(setup.ranges.ipv4(&net::own_addresses()?));
        let Network { namespace, listeners } =
            network.join().map_err(|_| anyhow!("a thread panicked"))??;
        let mut programs = programs?;
        programs.attach(&cgroup, Network::LAYOUT, &setup.rules.named_ports())?;
        programs.forward_diagnostics()?;

        let secrets = setup.credentials.iter().map(|credential| credential.secret.expose());
        let mut recorder = Recorder::new(log, Format::new(setup.sandbox.as_str(), secrets)?)?;
        let kit = Kit { setup, maps: programs.maps_for_proxy()?, listeners };
        let proxy = ProxyChild::spawn(&kit, &recorder)?;

        let (lifeline, theirs) = SpecChannel::pair()?;
        let init = Helper::spawn_as_init("init", theirs, cgroup.as_fd())
            .context("cannot start a PID namespace in the cgroup (egress needs CONFIG_PID_NS)")?;
        let descriptors: Vec<_> =
            [namespace.as_fd()].into_iter().chain(for_init.iter().map(AsFd::as_fd)).collect();
        lifeline.send(&worker, &descriptors)?;
        let (confined, descriptors) = lifeline.expect("the sandbox's first process")?;
        confined.map_err(Error::msg)?;
        let [listener] = sys::take(descriptors)?;
        proxy.await_ready()?;

        recorder.event("start");
        recorder.flush()?;
        let sockets = SocketRequests::new(listener);
        Ok(Self {
            init,
            _lifeline: lifeline,
            sockets,
            proxy,
            kit,
            recorder,
            _programs: programs,
            _claim: claim,
        })
    }

    /// Returns when the worker or the client has ended, and nothing of the sandbox is left.
    pub fn run_until_done(mut self, client: &Client) -> Result<()> {
        let watched = self.watch(client);
        drop(self.init);
        let stopped = self.proxy.stop(&mut self.recorder);
        self.recorder.event("stop");
        watched.and(stopped).and(self.recorder.flush())
    }

    fn watch(&mut self, client: &Client) -> Result<()> {
        let mut doorbell_rang = false;
        loop {
            let timeout = self.recorder.tick(doorbell_rang);
            let watched = [
                self.init.as_fd(),
                client.as_fd(),
                self.proxy.as_fd(),
                self.sockets.as_fd(),
                self.recorder.drain.as_fd(),
            ];
            let [job_ended, client_left, proxy_died, wants_socket, rang] =
                sys::wait_readable(watched, timeout)?;
            doorbell_rang = rang;
            if job_ended || client_left {
                return Ok(());
            }
            if proxy_died {
                self.recorder.event("proxy-restart");
                self.proxy.replace(&self.kit, &self.recorder)?;
            }
            if wants_socket {
                // It fails if the caller was killed meanwhile, and then no socket is made either.
                let _ = self.sockets.refuse(|refused| self.recorder.refused_socket(refused));
            }
        }
    }
}
