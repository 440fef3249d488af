//! The agent's process: takes the node, says that it is ready, and waits for things to do.

use super::lifecycle::{self, Access};
use crate::{
    enforce::Enforcer,
    node::{Caller, Joined, Node, Reply, Request},
    secrets::SecretStore,
    state::{CONTROL_SOCKET, Locations},
};
use anyhow::{Context, Result, ensure};
use egress_kernel::{Cgroup, NetNs, firewall, netlink::Changes};
use egress_policy::SandboxName;
use egress_sys::{self as sys, Channel, Environment};
use nix::sys::{
    signal::{SIGHUP, SIGINT, SIGTERM, SigSet},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::{fs::Mode, net::sockopt};
use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    sync::Arc,
    time::{Duration, Instant},
};

/// For what gives no word of itself: a cgroup that is removed, and a repair that failed.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(1);
const CALLER_TIME: Duration = Duration::from_secs(5);

/// `egress start`'s end.
pub type StartChannel = Channel<(Locations, Environment), Result<(), String>>;

struct Agent {
    node: Node,
    listener: UnixListener,
    /// Closing it makes room to tell a caller that there are no descriptors left.
    spare: Option<File>,
    signals: SignalFd,
    network: Changes,
    nftables: Option<Changes>,
    /// The connections of the runs that have joined.
    runs: BTreeMap<u32, (SandboxName, Caller)>,
    /// Callers whose sandbox has keys that are being fetched or revoked. The agent does not wait with them.
    waiting: Vec<(SandboxName, Caller, Owed)>,
    inspected: Instant,
}

enum Owed {
    /// For a run, with its ID.
    Grant(Option<u32>),
    Done,
    /// The same, unless a key was not revoked.
    Revoked,
    /// The same for a run that has left, unless its records are still waiting.
    Recorded,
}

enum Answer {
    Now(Reply),
    Later(SandboxName, Owed),
}

pub fn in_foreground(locations: Locations) -> Result<()> {
    SecretStore::with(|secrets| {
        let agent = Agent::start(locations, Environment::own(), secrets)?
            .context("another agent is running; run `egress stop` first")?;
        sd_notify::notify(false, &[sd_notify::NotifyState::Ready])?;
        agent.run()
    })
}

pub fn in_background() -> Result<()> {
    let starter = Channel::<Result<(), String>, (Locations, Environment)>::from_stdin()?;
    let Some(((locations, environment), _)) = starter.receive()? else { return Ok(()) };
    // Whoever waits for the output of `egress start` must see it end, so no child may inherit it.
    rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
    SecretStore::with(|secrets| {
        let started = Agent::start(locations, environment, secrets);
        // If the starter has been killed, the agent is wanted all the same.
        let _ =
            starter.send(&started.as_ref().map(drop).map_err(|error| format!("{error:#}")), &[]);
        started?.map_or(Ok(()), Agent::run)
    })
}

impl Agent {
    /// `None` if another is running.
    fn start(
        locations: Locations,
        environment: Environment,
        secrets: Arc<SecretStore>,
    ) -> Result<Option<Self>> {
        // The proxy inherits this, so that a signal to the whole unit ends it only through us.
        let handled = SigSet::from_iter([SIGHUP, SIGINT, SIGTERM]);
        handled.thread_block()?;
        rustix::process::chdir("/")?;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let Access::Alone(lock) = lifecycle::access()? else { return Ok(None) };
        // Before anything is enforced, so that no change falls between. A kernel may lack nftables.
        let (network, nftables) = (Changes::of_network()?, Changes::of_nftables().ok());
        // Before the config is read: a bad one must not leave a sandbox open after a reboot.
        let enforcer = Enforcer::seal(lock, &locations.state_dir)?;
        let node = Node::start(enforcer, locations, environment, secrets)?;
        let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?;
        let (runs, inspected) = (BTreeMap::new(), Instant::now());
        Ok(Some(Self {
            node,
            listener: sys::listen_for_root(CONTROL_SOCKET.as_ref())?,
            spare: File::open("/").ok(),
            signals,
            network,
            nftables,
            runs,
            waiting: Vec::new(),
            inspected,
        }))
    }

    fn run(mut self) -> Result<()> {
        let outcome = self.watch();
        let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]);
        self.node.filters.keep_only(&Default::default(), &mut self.node.proxy.recorder);
        let stopped = fs::remove_file(CONTROL_SOCKET)
            .map_err(anyhow::Error::from)
            .and(self.node.proxy.stop());
        self.node.proxy.recorder.event(None, "stop");
        outcome.and(stopped).and(self.node.proxy.recorder.flush())
    }

    fn watch(&mut self) -> Result<()> {
        let mut for_service = [false; 3];
        loop {
            let due = self.node.proxy.handle_events(for_service)?.unwrap_or(INSPECTION_INTERVAL);
            self.answer_waiting()?;
            let nftables = self.nftables.as_ref().unwrap_or(&self.network);
            let mut watched = vec![
                self.signals.as_fd(),
                self.listener.as_fd(),
                self.network.as_fd(),
                nftables.as_fd(),
            ];
            watched.extend(
                self.node
                    .proxy
                    .descriptors()
                    .into_iter()
                    .chain(self.runs.values().map(|(_, caller)| caller.as_fd())),
            );
            // While the log cannot be written, the Docker filters are left to wait.
            let first_filter = watched.len();
            watched.extend(
                self.node.filters.descriptors().filter(|_| !self.node.proxy.recorder.is_failing()),
            );
            let mut ready = sys::wait_any_readable(&watched, Some(due))?;
            self.node
                .filters
                .handle_events(&ready.split_off(first_filter), &mut self.node.proxy.recorder);
            let [signalled, called, _, _, proxy, doorbell, news, ref runs @ ..] = ready[..] else {
                continue;
            };
            for_service = [proxy, doorbell, news];
            let left: Vec<_> =
                self.runs.keys().zip(runs).filter(|(_, left)| **left).map(|(id, _)| *id).collect();
            for id in left {
                self.node.leave(id)?;
                self.waiting.extend(
                    self.runs.remove(&id).map(|(name, caller)| (name, caller, Owed::Recorded)),
                );
            }
            self.repair(false);
            if signalled && let Some(signal) = self.signals.read_signal()? {
                if signal.ssi_signo != SIGHUP as u32 {
                    return Ok(());
                }
                if let Err(error) = self.node.reload() {
                    sys::warn(format_args!("the old policy stays: {error:#}"));
                }
            }
            if called {
                // Only this caller is affected by a failure to talk to it.
                let _ = match self.listener.accept() {
                    Ok((caller, _)) => self.answer(caller),
                    Err(error) => self.turn_away(&error),
                };
            }
        }
    }

    fn turn_away(&mut self, error: &std::io::Error) -> Result<()> {
        self.spare = None;
        let why =
            format!("the agent cannot take a request: {error}; raise its limit on open files");
        let told = self
            .listener
            .accept()
            .map(|(caller, _)| Caller::from(OwnedFd::from(caller)).send(&Err(why), &[]));
        self.spare = File::open("/").ok();
        told?
    }

    /// Puts back what has come undone. With `now`, it looks at everything.
    fn repair(&mut self, now: bool) {
        let is_due = now || self.inspected.elapsed() >= INSPECTION_INTERVAL;
        let retries = is_due && (now || self.node.proxy.trouble.is_some());
        let network = self.network.take(b"") || retries;
        let table =
            self.nftables.as_ref().is_some_and(|changes| changes.take(firewall::TABLE.as_bytes()))
                || retries;
        if !(is_due || network || table) {
            return;
        }
        let node = &mut self.node;
        let mut steps = Vec::new();
        if table {
            let restored = node.enforcer.restore_table();
            steps.push(restored.map(|restored| {
                _ = restored.then(|| node.proxy.recorder.event(None, "firewall-restored"))
            }));
        }
        if network {
            steps.push(if node.enforcer.has_interfaces() {
                node.enforcer.enforce_links()
            } else {
                Ok(())
            });
            steps.push(node.update_kernel());
        }
        if is_due {
            self.inspected = Instant::now();
            steps.extend([
                node.follow_resolvers(),
                node.follow_cas(),
                node.update_filters(),
                self.restore_cgroups(),
            ]);
        }
        let trouble = steps.into_iter().find_map(Result::err).map(|error| format!("{error:#}"));
        if trouble.is_some() || retries {
            self.node.proxy.trouble = trouble;
        }
    }

    fn restore_cgroups(&mut self) -> Result<()> {
        for name in self.node.enforcer.enforce_all_cgroups()? {
            self.node.proxy.recorder.event(Some(&name), "cgroup-restored");
        }
        Ok(())
    }

    fn answer(&mut self, socket: UnixStream) -> Result<()> {
        let peer = sockopt::socket_peercred(&socket)?;
        ensure!(peer.uid.is_root(), "only root may ask");
        let caller = Caller::from(OwnedFd::from(socket));
        caller.set_timeout(CALLER_TIME)?;
        // A worker may be root too. Nothing that it sends is read, so it cannot keep the agent waiting.
        let cgroup = self.node.enforcer.hierarchy.directory_of(peer.pid.as_raw_nonzero())?;
        if self.node.enforcer.holds(&cgroup) {
            // A confined unit calls before each start, when its slice may be a new one.
            let _ = self.restore_cgroups();
            let is_sealed = self.node.enforcer.cgroups.is_enforced(&cgroup);
            return caller.send(
                &is_sealed.then_some(Reply::Confined).ok_or("its cgroup cannot be sealed".into()),
                &[],
            );
        }
        let (request, descriptors) = caller.expect("the caller")?;
        let reply = match self.carry_out(request, descriptors) {
            Ok(Answer::Later(name, owed)) => {
                self.waiting.push((name, caller, owed));
                return Ok(());
            }
            Ok(Answer::Now(reply)) => Ok(reply),
            Err(error) => Err(format!("{error:#}")),
        };
        self.write_records();
        caller.send(&reply, &[])
    }

    fn answer_waiting(&mut self) -> Result<()> {
        let secrets = self.node.proxy.secrets.clone();
        let ready: Vec<_> =
            self.waiting.extract_if(.., |(name, ..)| secrets.is_settled(name)).collect();
        if !ready.is_empty() {
            self.node.proxy.pass_on_news()?;
            self.write_records();
        }
        for (name, caller, owed) in ready {
            let reply = match owed {
                Owed::Grant(_) => self.node.grant(&name).map(Reply::Granted),
                Owed::Done => self.node.proxy.check_revoked(&name).or(Ok(())).map(|()| Reply::Done),
                Owed::Revoked => self.node.proxy.check_revoked(&name).map(|()| Reply::Done),
                Owed::Recorded => {
                    let proxy = &mut self.node.proxy;
                    let recorded = proxy.recorder.flush().context("the agent");
                    proxy.check_revoked(&name).and(recorded).map(|()| Reply::Done)
                }
            };
            // A run that has gone shows as such with the next wait.
            let _ = caller.send(&reply.map_err(|error| format!("{error:#}")), &[]);
            if let Owed::Grant(Some(id)) = owed {
                self.runs.insert(id, (name, caller));
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, request: Request, descriptors: Vec<OwnedFd>) -> Result<Answer> {
        let done = |outcome: Result<()>| outcome.map(|()| Reply::Done);
        let reply = match request {
            Request::Seal => {
                self.repair(true);
                done(
                    self.node
                        .proxy
                        .trouble
                        .clone()
                        .map_or(Ok(()), |trouble| Err(anyhow::Error::msg(trouble))),
                )
            }
            Request::Locations => Ok(Reply::Locations(self.node.locations.clone())),
            Request::Status => {
                self.repair(true);
                self.node.status().map(Reply::Status)
            }
            Request::Reload => done(self.node.reload().context("the old policy stays")),
            Request::FollowCas => done(self.node.read_cas()),
            Request::Attach { name, targets, policy } => {
                self.node.attach(&name, targets, policy)?;
                return Ok(Answer::Later(name, Owed::Grant(None)));
            }
            Request::Detach(name) => {
                self.node.detach(&name)?;
                return Ok(Answer::Later(name, Owed::Done));
            }
            Request::End(name) => {
                self.node.end(&name)?;
                return Ok(Answer::Later(name, Owed::Revoked));
            }
            Request::Variables(name) => self.node.variables(&name).map(Reply::Variables),
            Request::Join { locations, .. } if !locations.is_same(&self.node.locations) => {
                Ok(Reply::Done)
            }
            Request::Join { name, policy, salt, ca, .. } => {
                let [cgroup, network] = sys::take(descriptors)?;
                let id = self.node.join(
                    name.clone(),
                    Joined { policy, salt, ca },
                    &Cgroup::from(cgroup),
                    &NetNs::from(network),
                )?;
                return Ok(Answer::Later(name, Owed::Grant(Some(id))));
            }
        };
        reply.map(Answer::Now)
    }

    /// So that a caller finds them when it is answered. The recorder reports and retries a failure.
    fn write_records(&mut self) {
        let _ = self.node.proxy.recorder.flush();
    }
}
