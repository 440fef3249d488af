//! A proxy that is kept running, with all that it takes to start another on the same listeners.

use super::{ResolvedConfig, ServedSandbox, bind_listeners, child::ProxyChild, listen_on};
use crate::{
    pki::run_trust,
    records::{Recorder, Vitals},
    secrets::{self, Event, SecretStore},
    state::account,
};
use anyhow::{Context, Error, Result};
use egress_api::Question;
use egress_audit::Record;
use egress_common::{Role, Sandbox};
use egress_config::Config;
use egress_ipc::{
    Listeners, Redirection,
    ca::Ca,
    proxy::{NodeSetup, PROXY_MAPS, Port, ProxyCommand, Report, RuleSource},
};
use egress_kernel::{Cgroup, Links, NetNs, Programs};
use egress_policy::{Mode, SandboxName};
use egress_sys as sys;
use std::{
    collections::BTreeMap,
    mem,
    net::{SocketAddr, TcpListener},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};
use tracing::debug;

/// So that a proxy that keeps dying does not take a whole core.
const MIN_LIFE: Duration = Duration::from_millis(100);
const MAX_STARTS_IN_A_ROW: usize = 5;

pub struct ProxyManager {
    pub recorder: Arc<Recorder>,
    pub secrets: Arc<SecretStore>,
    /// Why the agent's last repair of its enforcement failed.
    pub trouble: Option<String>,
    /// When the current CA expires.
    pub ca_expiry: jiff::Timestamp,
    child: ProxyChild,
    /// The journal, its doorbell and the eBPF maps.
    shared: Vec<OwnedFd>,
    node: NodeSetup,
    sandboxes: BTreeMap<u32, ServedSandbox>,
    listeners: Vec<(u32, Listeners)>,
    node_listeners: [NodeListener; 2],
    /// Whether [`Self::begin`] has been called.
    has_begun: bool,
    /// Why a key of each of these sandboxes could not be revoked.
    unrevoked: BTreeMap<SandboxName, String>,
}

const PORTS: [Port; 2] = [Port::Explicit, Port::Metrics];

/// The listener of a [`Port`], if it has one.
#[derive(Clone, Default)]
pub struct NodeListener(Option<Arc<TcpListener>>);

impl NodeListener {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd).collect()
    }

    /// This one if it is at `address`, and else a new one.
    fn at(&self, address: Option<SocketAddr>) -> Result<Self> {
        if self.0.as_ref().and_then(|open| open.local_addr().ok()) == address {
            Ok(self.clone())
        } else {
            Ok(Self(address.map(listen_on).transpose()?.map(Arc::new)))
        }
    }
}

impl ProxyManager {
    pub fn start(
        resolved: &ResolvedConfig,
        ca: &Ca,
        programs: &mut Programs,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        secrets::revoke_left_behind(&resolved.context, &resolved.secrets)?;

        let (node, secrets) = (resolved.node.clone(), resolved.secrets.clone());
        let journal =
            recorder.with(|writer| writer.drain.descriptors().map(|one| one.try_clone_to_owned()));
        let mut shared = journal.into_iter().collect::<Result<Vec<_>, _>>()?;
        shared.extend(programs.share_maps(&PROXY_MAPS)?);

        let mut proxy = Self {
            recorder,
            secrets,
            trouble: None,
            child: ProxyChild::spawn()?,
            ca_expiry: ca.expiry(),
            shared,
            node,
            sandboxes: BTreeMap::new(),
            listeners: Vec::new(),
            node_listeners: Default::default(),
            has_begun: false,
            unrevoked: BTreeMap::new(),
        };
        proxy.sync_state().flatten().context("cannot start the proxy")?;
        Ok(proxy)
    }

    /// Call it once the sandboxes that are older than this process have been put. Until then the
    /// kernel's refusals wait, since the proxy could not tell whose they are.
    pub fn begin(&mut self) -> Result<()> {
        self.has_begun = true;
        self.command(&ProxyCommand::Begin, &[])
    }

    pub fn node(&self) -> &NodeSetup {
        &self.node
    }

    pub fn sandboxes(&self) -> &BTreeMap<u32, ServedSandbox> {
        &self.sandboxes
    }

    pub fn ports(&self) -> BTreeMap<u32, Vec<u32>> {
        self.sandboxes.iter().map(|(id, one)| (*id, one.ports.clone())).collect()
    }

    /// `sandboxes` are all that there are. If it fails, the old config is in force.
    pub fn configure(&mut self, node: NodeSetup, sandboxes: Vec<ServedSandbox>) -> Result<()> {
        self.pass_on_news()?;
        for served in &sandboxes {
            run_trust::follow(&served.setup.name, &served.rules);
        }
        let sandboxes = sandboxes.into_iter().map(|one| (one.setup.id, one)).collect();
        let before =
            (mem::replace(&mut self.node, node), mem::replace(&mut self.sandboxes, sandboxes));
        let told = self.send_config().unwrap_or_else(|failure| self.restart(Some(failure)));
        if told.is_err() {
            (self.node, self.sandboxes) = before;
            self.restart(None)?;
        }
        told
    }

    pub fn put(&mut self, mut served: ServedSandbox) -> Result<()> {
        self.pass_on_news()?;
        served.read_spent_tokens(&self.recorder)?;
        run_trust::follow(&served.setup.name, &served.rules);
        debug!(sandbox = %served.setup.name, id = served.setup.id, "giving the proxy its config");
        self.command(&put(&served, self.sandboxes.values()), &[])?;
        self.sandboxes.insert(served.setup.id, served);
        Ok(())
    }

    /// Gives the proxy the keys as they are now, and records what their sources have done.
    pub fn pass_on_news(&mut self) -> Result<()> {
        let (events, has_new_keys) = self.secrets.take_news();
        if has_new_keys {
            let keys = self.secrets.keys();
            self.recorder.with(|writer| writer.hide(&keys.guarded));
            self.command(&ProxyCommand::Keys(keys), &[])?;
        }
        for event in &events {
            self.note(event);
        }
        Ok(())
    }

    /// Changes nothing yet.
    pub fn prepare_node_listeners(&self, config: &Config) -> Result<[NodeListener; 2]> {
        let [explicit, metrics] = &self.node_listeners;
        Ok([
            explicit.at(config.listen).context("proxy.listen")?,
            metrics.at(config.metrics).context("metrics.listen")?,
        ])
    }

    pub fn open_node_listeners(&mut self, node_listeners: [NodeListener; 2]) -> Result<()> {
        for (port, listener) in PORTS.into_iter().zip(node_listeners) {
            if listener.0.as_ref().map(Arc::as_ptr)
                != self.node_listeners[port as usize].0.as_ref().map(Arc::as_ptr)
            {
                self.command(&ProxyCommand::Open(port), &listener.descriptors())?;
                self.node_listeners[port as usize] = listener;
            }
        }
        Ok(())
    }

    pub fn listens(&self, sandbox: u32, redirection: Redirection) -> bool {
        self.listeners
            .iter()
            .any(|(id, listeners)| *id == sandbox && listeners.redirection == redirection)
    }

    pub fn listen(&mut self, sandbox: u32, listeners: Listeners) -> Result<()> {
        self.command(
            &ProxyCommand::Listen { sandbox, redirection: listeners.redirection },
            &listeners.descriptors().collect::<Vec<_>>(),
        )?;
        self.listeners.push((sandbox, listeners));
        Ok(())
    }

    /// Serves and confines the workers of `cgroup`, which have `network` to themselves.
    pub fn put_alone(
        &mut self,
        served: ServedSandbox,
        programs: &mut Programs,
        cgroup: &Cgroup,
        network: &NetNs,
    ) -> Result<Links> {
        let id = served.setup.id;
        let listeners = network.enter(|| bind_listeners(Redirection::Ebpf, id))?;
        let sandbox = Sandbox::new(
            id,
            Role::Alone,
            sys::namespace_cookie(&listeners.proxy)?,
            NetNs::OWN_ADDRESS,
        );
        self.put(served)?;
        self.listen(id, listeners)?;
        programs.set_ports(&self.ports())?;
        programs.attach(cgroup, sandbox)
    }

    pub fn remove(&mut self, sandbox: u32) -> Result<()> {
        let name = self.sandboxes.remove(&sandbox).map(|served| served.setup.name);
        self.listeners.retain(|(id, _)| *id != sandbox);
        self.command(&ProxyCommand::Remove(sandbox), &[])?;
        if let Some(name) = name {
            self.recorder.with(|writer| writer.close(&name));
        }
        Ok(())
    }

    /// What to wait on for [`Self::handle_events`].
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.child.as_fd(), self.recorder.as_fd(), self.secrets.as_fd()]
    }

    /// Replaces a proxy that has died, passes on new keys, and answers a request for metrics.
    pub fn handle_events(&mut self) -> Result<()> {
        if sys::wait_readable([self.child.as_fd()], Some(Duration::ZERO))? == [true] {
            self.restart(None)?;
        }
        self.pass_on_news()?;
        if self.recorder.take_report_request() {
            self.report()?;
        }
        Ok(())
    }

    fn report(&mut self) -> Result<()> {
        let is_log_writable = self.recorder.with(|writer| writer.write(false)).is_ok();
        let failing_credentials = self.secrets.troubles(None).len();
        let signers = self.sandboxes.values().map(|one| &one.setup.ca);
        let vitals = Vitals {
            is_healthy: is_log_writable && failing_credentials == 0 && self.trouble.is_none(),
            is_log_writable,
            failing_credentials,
            sandboxes: self.sandboxes.len(),
            learning_sandboxes: self
                .sandboxes
                .values()
                .filter(|one| one.rules.mode == Mode::Learn)
                .count(),
            ca_expiry: signers.map(Ca::expiry).fold(self.ca_expiry, Ord::min),
        };
        let metrics = self
            .recorder
            .with(|writer| writer.metrics.as_ref().map(|metrics| metrics.render(&vitals)))
            .transpose()?;
        let report = Report { metrics: metrics.unwrap_or_default(), is_healthy: vitals.is_healthy };
        self.command(&ProxyCommand::Report(report), &[])
    }

    /// Keeps the proxy and its keys going while `work` is done on another thread.
    pub fn handle_events_during<T: Send>(
        &mut self,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let (done, working) = std::io::pipe()?;
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| (work(), drop(working)).0);
            loop {
                let [proxy, report, news] = self.descriptors();
                if let [true, ..] = sys::wait_readable([done.as_fd(), proxy, report, news], None)? {
                    break;
                }
                self.handle_events()?;
            }
            thread.join().unwrap_or_else(|_| anyhow::bail!("a thread panicked"))
        })
    }

    /// Returns once what was leased has been revoked.
    pub fn stop(&mut self) -> Result<()> {
        let stopped = self.child.stop();
        if stopped.is_ok() {
            self.recorder.with(|writer| writer.store.proxy_ended());
        }
        self.sandboxes.clear();
        self.secrets.wait_until_settled();
        for event in &self.secrets.take_news().0 {
            self.note(event);
        }
        stopped
    }

    /// For a sandbox that has ended and settled. A failure is told only once.
    pub fn check_revoked(&mut self, sandbox: &SandboxName) -> Result<()> {
        self.unrevoked.remove(sandbox).map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))
    }

    fn note(&mut self, Event { name, credential, sandbox, trouble }: &Event) {
        let (credential, error) = (credential.as_str(), trouble.as_deref());
        self.recorder.add(
            sandbox.as_ref(),
            &Record { credential: Some(credential), error, ..Record::event(name) },
        );
        let Some(said) = error.map(|trouble| format!("credential {credential}: {trouble}")) else {
            return;
        };
        sys::warn(&said);
        self.unrevoked
            .extend(sandbox.clone().filter(|_| *name == "credential-not-revoked").zip(Some(said)));
    }

    /// Returns the open questions of one sandbox, or of all.
    pub fn questions(&mut self, only: Option<u32>) -> Result<Vec<Question>> {
        self.exchange(&ProxyCommand::Questions(only), &[])
    }

    pub fn approve_once(&mut self, sandbox: u32, question: String) -> Result<()> {
        self.command(&ProxyCommand::ApproveOnce { sandbox, question }, &[])
    }

    fn command(&mut self, command: &ProxyCommand, descriptors: &[BorrowedFd]) -> Result<()> {
        self.exchange(command, descriptors).map(drop)
    }

    fn exchange(
        &mut self,
        command: &ProxyCommand,
        descriptors: &[BorrowedFd],
    ) -> Result<Vec<Question>> {
        self.child.command(command, descriptors).unwrap_or_else(|failure| {
            self.restart(Some(failure))?;
            self.child.command(command, descriptors).flatten()
        })
    }

    /// Connections that arrive meanwhile wait in the listeners' queues.
    fn restart(&mut self, failure: Option<Error>) -> Result<()> {
        let cause = self.child.describe_end(failure);
        sys::warn(format_args!("{cause}; starting another"));
        self.recorder.add(None, &Record { error: Some(&cause), ..Record::event("proxy-restart") });
        for _ in 0..MAX_STARTS_IN_A_ROW {
            std::thread::sleep(MIN_LIFE.saturating_sub(self.child.started.elapsed()));
            self.child = ProxyChild::spawn()?;
            self.recorder.with(|writer| {
                writer.store.proxy_ended();
                // This counts what the old proxy had open. While it fails, nothing is forwarded.
                let _ = writer.write(false);
            });
            for served in self.sandboxes.values_mut() {
                served.read_spent_tokens(&self.recorder)?;
            }
            if let Ok(answer) = self.sync_state() {
                return answer;
            }
        }
        anyhow::bail!("the proxy keeps dying")
    }

    /// Tells a new proxy everything. The errors are those of [`ProxyChild::command`].
    fn sync_state(&mut self) -> Result<Result<()>> {
        let start = ProxyCommand::Start { user: account::user()? };
        let first = [
            (start, self.shared.iter().map(AsFd::as_fd).collect()),
            (ProxyCommand::Keys(self.secrets.keys()), Vec::new()),
        ];
        let ports = PORTS.map(|port| {
            (ProxyCommand::Open(port), self.node_listeners[port as usize].descriptors())
        });
        let listen = self.listeners.iter().map(|(sandbox, listeners)| {
            (
                ProxyCommand::Listen { sandbox: *sandbox, redirection: listeners.redirection },
                listeners.descriptors().collect(),
            )
        });
        let commands = first
            .into_iter()
            .chain(config_commands(&self.node, &self.sandboxes))
            .chain(self.has_begun.then_some((ProxyCommand::Begin, Vec::new())));
        self.child.command_all(commands.chain(ports).chain(listen))
    }

    fn send_config(&mut self) -> Result<Result<()>> {
        self.child.command_all(config_commands(&self.node, &self.sandboxes))
    }
}

/// One command for each sandbox, since all together could be any size.
fn config_commands<'a>(
    node: &NodeSetup,
    sandboxes: &'a BTreeMap<u32, ServedSandbox>,
) -> impl Iterator<Item = (ProxyCommand, Vec<BorrowedFd<'a>>)> + use<'a> {
    let each =
        sandboxes.iter().map(|(id, one)| put(one, sandboxes.range(..id).map(|(_, told)| told)));
    [ProxyCommand::Configure(node.clone().into())]
        .into_iter()
        .chain(each)
        .map(|command| (command, Vec::new()))
}

/// `told` are those whose configs the proxy has.
fn put<'a>(
    served: &ServedSandbox,
    mut told: impl Iterator<Item = &'a ServedSandbox>,
) -> ProxyCommand {
    let rules = match told.find(|other| Arc::ptr_eq(&other.rules, &served.rules)) {
        Some(other) => RuleSource::SameAs(other.setup.id),
        None => RuleSource::Own(served.rules.clone()),
    };
    ProxyCommand::Put(served.setup.clone().into(), rules)
}
