//! The proxy's life: leave root, and serve as it is ordered to until it is stopped or its supervisor dies.

use crate::{
    dns::Responder,
    explicit_listener::{ExplicitListener, TokenTable},
    gauge::Gauge,
    inject::{Keyring, SecretCache},
    kernel_events::{Denials, IssuedNames, ProxyMaps, SharedMaps},
    metrics::MetricsServer,
    request::Searches,
    sandbox::{AddressBook, Sandbox, SandboxConfig, TokenCounter},
    shards::{Shards, Shared},
};
use anyhow::{Context, Result, bail};
use egress_api::Question;
use egress_audit::{Audit, Format, Ring};
use egress_common::Denial;
use egress_ipc::{
    Listeners,
    proxy::{NodeSetup, Port, ProxyAnswer, ProxyCommand, RuleSource, SandboxSetup},
};
use egress_net::{Descriptors, Dialler, Held};
use egress_policy::{Limits, Policy};
use egress_scan::MemoryBudget;
use egress_sys::{
    self as sys, Account, Channel, Ids,
    jail::{self, Jail},
};
use foldhash::HashMap;
use rustix::process::{Resource, getrlimit};
use std::{
    num::NonZero,
    os::fd::OwnedFd,
    rc::Rc,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};
use tokio::{net::TcpListener, runtime::LocalRuntime, sync::mpsc, task::JoinSet};

/// How soon the records that a full disk has kept back follow, if no other record brings them along.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(5);

const TABLE_IS_FULL: &str = "the kernel's table of addresses is full; open fewer private addresses";

type Supervisor = Channel<ProxyAnswer, ProxyCommand>;

struct Proxy {
    sandboxes: HashMap<u32, Served>,
    node: Option<Node>,
    tokens: Rc<TokenTable>,
    metrics: Rc<MetricsServer>,
    /// The task that serves each [`Port`].
    ports: [JoinSet<()>; 2],
    ring: Arc<Ring>,
    secret_cache: Arc<SecretCache>,
    maps: SharedMaps,
    /// What an earlier proxy has issued, until [`ProxyCommand::Begin`].
    inherited: Option<HashMap<u32, IssuedNames>>,
    /// Counts the shards of all sandboxes.
    all_shards: Gauge,
    denials: Denials,
    /// Those that belong to no sandbox.
    descriptors: Arc<Descriptors>,
    cores: usize,
}

struct Served {
    shards: Shards,
    thread: JoinHandle<()>,
    _maps: Held,
}

/// What the configs of all sandboxes have in common.
struct Node {
    dialler: Dialler,
    limits: Limits,
}

pub fn main() -> Result<()> {
    let supervisor = Arc::new(Supervisor::from_stdin()?);
    let Some((ProxyCommand::Start { user }, descriptors)) = supervisor.receive()? else {
        return Ok(());
    };
    let started = start(user, descriptors);
    answer(&supervisor, &started)?;
    let Ok((runtime, proxy)) = started else { return Ok(()) };
    runtime.block_on(proxy.serve(supervisor))
}

fn start(user: Ids, descriptors: Vec<OwnedFd>) -> Result<(LocalRuntime, Proxy)> {
    sys::allow_many_files()?;
    sys::leave_root(user).context("cannot become the proxy's user")?;

    let runtime = sys::runtime()?;
    let proxy = runtime.block_on(async { Proxy::new(descriptors) })?;
    jail::enter(Jail::Proxy)?;
    Ok((runtime, proxy))
}

fn answer<T>(supervisor: &Supervisor, outcome: &Result<T>) -> Result<()> {
    supervisor
        .send(&outcome.as_ref().map(|_| Vec::new()).map_err(|error| format!("{error:#}")), &[])
}

impl Proxy {
    fn new(descriptors: Vec<OwnedFd>) -> Result<Self> {
        let mut descriptors = descriptors.into_iter();
        let ring = Arc::new(Ring::open(sys::take(&mut descriptors)?)?);
        let ProxyMaps { shared, denials } = ProxyMaps::open(sys::take(&mut descriptors)?)?;
        Ok(Self {
            sandboxes: HashMap::default(),
            node: None,
            tokens: Rc::default(),
            metrics: MetricsServer::new(ring.clone()),
            ports: Default::default(),
            ring,
            secret_cache: SecretCache::new(),
            inherited: Some(shared.for_sandbox()?.1.issued()),
            maps: shared,
            denials,
            all_shards: Gauge::default(),
            descriptors: Descriptors::new(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)),
            cores: thread::available_parallelism().map_or(1, NonZero::get),
        })
    }

    async fn serve(mut self, supervisor: Arc<Supervisor>) -> Result<()> {
        let ((sender, mut commands), reader) = (mpsc::unbounded_channel(), supervisor.clone());
        let ring = self.ring.clone();
        thread::Builder::new().spawn(move || {
            while let Ok(Some(command)) = reader.receive()
                && sender.send(command).is_ok()
            {}
            ring.abandon();
        })?;
        let mut catching_up = tokio::time::interval(CATCH_UP_INTERVAL);
        let is_stopped = loop {
            tokio::select! {
                // Until then, it could not tell whose they are.
                denials = self.denials.next(), if self.inherited.is_none() => self.record(denials?),
                command = commands.recv() => match command {
                    None => break false,
                    Some((ProxyCommand::Stop, _)) => break true,
                    Some((ProxyCommand::Questions(only), _)) => supervisor.send(&Ok(self.questions(only)), &[])?,
                    Some((command, descriptors)) => {
                        answer(&supervisor, &self.handle(command, descriptors).await)?
                    }
                },
                _ = catching_up.tick() => {
                    self.ring.catch_up();
                    for served in self.sandboxes.values() {
                        served.shards.shared().searches.drop_idle();
                    }
                    // The allocator gives memory back only as it is called, which an idle proxy does not do.
                    mimalloc::collect(true);
                }
            }
        };
        let last = self.denials.last(|_| true);
        self.record(last);
        // Otherwise what is open stays so in the journal, and is logged as interrupted.
        if is_stopped {
            self.sandboxes.values().for_each(|served| served.shards.close());
            self.sandboxes.into_values().for_each(|served| drop(served.thread.join()));
            self.ring.catch_up();
        }
        Ok(())
    }

    async fn handle(&mut self, command: ProxyCommand, descriptors: Vec<OwnedFd>) -> Result<()> {
        match command {
            ProxyCommand::Start { .. } | ProxyCommand::Stop | ProxyCommand::Questions(_) => {
                bail!("the proxy is running")
            }
            ProxyCommand::ApproveOnce { sandbox, question } => {
                self.shards_of(sandbox)?.shared().sandbox.questions.approve_once(&question);
                Ok(())
            }
            ProxyCommand::Keys(keys) => {
                self.secret_cache.update(keys);
                Ok(())
            }
            ProxyCommand::Configure(node) => Node::new(*node).map(|node| self.node = Some(node)),
            ProxyCommand::Put(setup, rules) => self.put(*setup, rules),
            ProxyCommand::Begin => {
                let (_, synthetic) = self.maps.for_sandbox()?;
                // These sandboxes went while there was no proxy, and their IDs will be used again.
                for (id, issued) in self.inherited.take().unwrap_or_default() {
                    synthetic.withdraw(id, issued.into_iter().map(|(address, _)| address));
                }
                Ok(())
            }
            ProxyCommand::Listen { sandbox, redirection } => {
                let listeners =
                    Listeners::from_descriptors(redirection, &mut descriptors.into_iter())?;
                self.shards_of(sandbox)?.listen(listeners).await
            }
            ProxyCommand::Open(port) => self.open(port, descriptors).await,
            ProxyCommand::Report(report) => {
                self.metrics.post(report);
                Ok(())
            }
            ProxyCommand::Remove(id) => {
                let last = self.denials.last(|sandbox| sandbox == id);
                self.record(last);
                if let Some(Served { shards, thread, .. }) = self.sandboxes.remove(&id) {
                    self.tokens.set(&shards, None);
                    shards.close();
                    shards.closed().await;
                    drop(thread.join());
                    shards.shared().responder.withdraw_all();
                }
                Ok(())
            }
        }
    }

    async fn open(&mut self, port: Port, descriptors: Vec<OwnedFd>) -> Result<()> {
        let serving = &mut self.ports[port as usize];
        serving.shutdown().await;
        for listener in descriptors {
            let listener = TcpListener::from_std(listener.into())?;
            match port {
                Port::Explicit => {
                    let audit = Audit::new(
                        Format::new(self.secret_cache.scanner.clone()),
                        self.ring.clone(),
                    );
                    let explicit = ExplicitListener {
                        tokens: self.tokens.clone(),
                        descriptors: self.descriptors.clone(),
                        audit,
                    };
                    serving.spawn_local(explicit.serve(listener))
                }
                Port::Metrics => serving.spawn_local(self.metrics.clone().serve(listener)),
            };
        }
        Ok(())
    }

    fn put(&mut self, setup: SandboxSetup, rules: RuleSource) -> Result<()> {
        let node = self.node.as_ref().context("the proxy is not configured")?;
        let SandboxSetup {
            id,
            name,
            ca,
            credentials,
            proxy_token,
            max_tokens,
            spent,
            rejected,
            mut openings,
            container,
        } = setup;
        openings.search.splice(..0, container.search.iter().cloned());
        let known = self.sandboxes.get(&id).map(|served| &served.shards);
        let descriptors = known.map_or_else(
            || self.descriptors.neighbour(),
            |shards| shards.shared().sandbox.descriptors.clone(),
        );
        let format = Format::new(self.secret_cache.scanner.clone()).named(name.as_str());
        let policy: Arc<Policy> = match rules {
            RuleSource::Own(rules) => Policy::new(Arc::unwrap_or_clone(rules)).into(),
            RuleSource::SameAs(other) => {
                self.shards_of(other)?.shared().sandbox.config.load().policy.clone()
            }
        };
        let config = SandboxConfig {
            policy: policy.clone(),
            limits: node.limits,
            memory_budget: MemoryBudget::new(node.limits.memory_bytes() / 2),
            keyring: Keyring::new(credentials, self.secret_cache.clone()),
            max_tokens,
            dialler: node
                .dialler
                .for_sandbox(&node.limits, descriptors.clone(), policy, openings)?
                .into(),
            container,
            rejected,
            audit: Audit::new(format, self.ring.clone()),
        };
        let pinned = config.pinned_addresses()?;
        Account::of(id).set_limit(node.limits.memory_bytes());
        if let Some(shards) = known {
            shards.shared().sandbox.reconfigure(config, &ca)?;
            self.tokens.set(shards, proxy_token.as_deref());
            shards.review();
            return shards.shared().responder.pin(pinned).context(TABLE_IS_FULL);
        }
        let (callers, synthetic) = self.maps.for_sandbox()?;
        let _maps = descriptors.count(SharedMaps::COUNT);
        let issued = self.inherited.as_mut().and_then(|all| all.remove(&id)).unwrap_or_default();
        let sandbox = Arc::new(Sandbox::new(
            id,
            config,
            &ca,
            AddressBook::new(issued),
            descriptors,
            TokenCounter::new(spent),
        )?);
        let shared = Shared {
            responder: Responder::new(sandbox.clone(), synthetic).into(),
            sandbox,
            callers: callers.into(),
            searches: Searches::new().into(),
            all_shards: self.all_shards.clone(),
        };
        shared
            .responder
            .pin(pinned)
            .inspect_err(|_| shared.responder.withdraw_all())
            .context(TABLE_IS_FULL)?;
        let (shards, thread) = Shards::start(shared.into(), self.cores)?;
        self.tokens.set(&shards, proxy_token.as_deref());
        self.sandboxes.insert(id, Served { shards, thread, _maps });
        Ok(())
    }

    fn questions(&self, only: Option<u32>) -> Vec<Question> {
        let chosen = self.sandboxes.iter().filter(|(id, _)| only.is_none_or(|only| only == **id));
        chosen.flat_map(|(_, served)| served.shards.shared().sandbox.questions.list()).collect()
    }

    fn shards_of(&self, sandbox: u32) -> Result<&Shards> {
        Ok(&self.sandboxes.get(&sandbox).context("there is no such sandbox")?.shards)
    }

    fn record(&self, denials: Vec<(Denial, u64)>) {
        for (denial, count) in denials {
            if let Some(served) = self.sandboxes.get(&denial.sandbox) {
                let Shared { sandbox, callers, .. } = served.shards.shared();
                sandbox.record_denial(callers, denial, count);
            }
        }
    }
}

impl Node {
    fn new(setup: NodeSetup) -> Result<Self> {
        let mut dialler = Dialler::new(setup.route, setup.ranges)?;
        Account::set_node_limit(setup.limits.node_memory_bytes());
        dialler.hosts = setup.hosts.into();
        Ok(Self { dialler, limits: setup.limits })
    }
}
