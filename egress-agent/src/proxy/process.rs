//! The proxy's life: leave root, and serve as it is ordered to until the supervisor hangs up.

use super::{
    CaFiles, NodeSetup, Order, Port, SandboxSetup,
    certificates::Certificates,
    connection::Arrival,
    explicit::{Door, Guests},
    lanes::{self, Lanes},
    metrics::Desk,
    sandbox::Sandbox,
};
use crate::{
    audit::{Audit, Format, Ring, Writer},
    credentials::{Keyring, Vault},
    dns::{self, Responder},
    kernel::{Callers, Denials, Listeners, ProxyMaps, Rejections, SyntheticMap},
    net::{self, Dialler},
    policy::{HostName, Policy},
    sys::{self, Channel, Ids},
    terms::Terms,
};
use anyhow::{Context, Result, bail};
use arc_swap::ArcSwap;
use egress_common::Denial;
use foldhash::HashMap;
use std::{cell::RefCell, os::fd::OwnedFd, rc::Rc, sync::Arc};
use tokio::{
    net::{TcpListener, UdpSocket},
    sync::mpsc,
    task::JoinSet,
};

type Supervisor = Channel<Result<(), String>, Order>;

struct Proxy {
    sandboxes: HashMap<u32, Served>,
    node: Option<Node>,
    lanes: Rc<RefCell<Lanes>>,
    guests: Rc<Guests>,
    desk: Rc<Desk>,
    /// The task that serves each [`Port`].
    ports: [JoinSet<()>; 2],
    writer: Arc<Writer>,
    vault: Arc<Vault>,
    certificates: Arc<Certificates>,
    callers: Arc<Callers>,
    synthetic: Arc<SyntheticMap>,
    denials: Denials,
}

struct Served {
    sandbox: Arc<Sandbox>,
    listening: JoinSet<()>,
}

/// What the terms of all sandboxes have in common.
struct Node {
    dialler: Arc<Dialler>,
    search: Vec<HostName>,
}

pub fn main() -> Result<()> {
    let supervisor = Arc::new(Supervisor::from_stdin()?);
    let Some((Order::Start { user, ca }, descriptors)) = supervisor.receive()? else {
        return Ok(());
    };
    let started = leave_root(user).and_then(|()| {
        let runtime = lanes::runtime()?;
        let proxy = runtime.block_on(async { Proxy::new(&ca, descriptors) })?;
        Ok((runtime, proxy))
    });
    answer(&supervisor, &started)?;
    let Ok((runtime, proxy)) = started else { return Ok(()) };
    // Dropping the runtime then drops each open request, which records it.
    runtime.block_on(proxy.serve(supervisor))
}

fn leave_root(user: Ids) -> Result<()> {
    sys::allow_many_files()?;
    sys::leave_root(user).context("cannot become the proxy's user")
}

fn answer<T>(supervisor: &Supervisor, outcome: &Result<T>) -> Result<()> {
    supervisor.send(&outcome.as_ref().map(drop).map_err(|error| format!("{error:#}")), &[])
}

impl Proxy {
    fn new(ca: &CaFiles, descriptors: Vec<OwnedFd>) -> Result<Self> {
        let mut descriptors = descriptors.into_iter();
        let writer = Writer::new(Ring::open(sys::take(&mut descriptors)?)?);
        let maps = ProxyMaps::open(sys::take(&mut descriptors)?)?;
        Ok(Self {
            sandboxes: HashMap::default(),
            node: None,
            lanes: Rc::new(Lanes::new().into()),
            guests: Rc::default(),
            desk: Desk::new(writer.clone()),
            ports: Default::default(),
            writer,
            vault: Vault::new(),
            certificates: Arc::new(Certificates::new(ca)?),
            callers: maps.callers.into(),
            synthetic: maps.synthetic.into(),
            denials: maps.denials,
        })
    }

    async fn serve(mut self, supervisor: Arc<Supervisor>) -> Result<()> {
        let ((sender, mut orders), reader) = (mpsc::unbounded_channel(), supervisor.clone());
        std::thread::Builder::new().spawn(move || {
            while let Ok(Some(order)) = reader.receive()
                && sender.send(order).is_ok()
            {}
        })?;
        loop {
            tokio::select! {
                // Until then, it could not tell whose they are.
                denials = self.denials.next(), if self.node.is_some() => self.record(denials?),
                order = orders.recv() => {
                    let Some((order, descriptors)) = order else { break };
                    answer(&supervisor, &self.obey(order, descriptors).await)?;
                }
            }
        }
        let last = self.denials.last(|_| true);
        self.record(last);
        self.lanes.borrow_mut().close();
        Ok(())
    }

    async fn obey(&mut self, order: Order, descriptors: Vec<OwnedFd>) -> Result<()> {
        match order {
            Order::Start { .. } => bail!("the proxy has started already"),
            Order::Keys(keys) => {
                self.vault.update(keys);
                Ok(())
            }
            Order::Configure { node, sandboxes } => {
                // Those that come with the first may have had a proxy before this one.
                let is_resumed = self.node.replace(Node::new(node)?).is_none();
                sandboxes.into_iter().try_for_each(|setup| self.put(setup, is_resumed))
            }
            Order::Put(setup) => self.put(setup, false),
            Order::Listen { sandbox, way } => self
                .listen(sandbox, Listeners::from_descriptors(way, &mut descriptors.into_iter())?),
            Order::Open(port) => self.open(port, descriptors).await,
            Order::Report(report) => {
                self.desk.post(report);
                Ok(())
            }
            Order::Remove(id) => {
                let last = self.denials.last(|sandbox| sandbox == id);
                self.record(last);
                if let Some(mut served) = self.sandboxes.remove(&id) {
                    self.guests.set(&served.sandbox, None);
                    served.listening.shutdown().await;
                    served.sandbox.responder.withdraw_all();
                    let evicted = self.lanes.borrow().evict(id);
                    evicted.await;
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
                    let audit =
                        Audit::new(Format::new(self.vault.scanner.clone()), self.writer.clone());
                    let door =
                        Door { guests: self.guests.clone(), lanes: self.lanes.clone(), audit };
                    serving.spawn_local(door.serve(listener))
                }
                Port::Metrics => serving.spawn_local(self.desk.clone().serve(listener)),
            };
        }
        Ok(())
    }

    fn put(&mut self, setup: SandboxSetup, is_resumed: bool) -> Result<()> {
        let node = self.node.as_ref().context("the proxy is not configured")?;
        let terms = Arc::new(Terms {
            policy: Policy::new(setup.rules),
            keyring: Keyring::new(setup.credentials, self.vault.clone()),
            dialler: node.dialler.clone(),
            search: node.search.clone(),
            audit: Audit::new(
                Format::new(self.vault.scanner.clone()).named(setup.name.as_str()),
                self.writer.clone(),
            ),
        });
        if let Some(served) = self.sandboxes.get(&setup.id) {
            served.sandbox.terms.store(terms);
            self.guests.set(&served.sandbox, setup.proxy_token.as_deref());
            self.lanes.borrow().review(setup.id);
            return Ok(());
        }
        let (id, terms) = (setup.id, Arc::new(ArcSwap::new(terms)));
        let responder =
            Arc::new(Responder::new(id, terms.clone(), self.synthetic.clone(), is_resumed));
        let (certificates, callers) = (self.certificates.clone(), self.callers.clone());
        let sandbox = Arc::new(Sandbox {
            id,
            terms,
            responder,
            certificates,
            callers,
            connections: Arc::default(),
        });
        self.guests.set(&sandbox, setup.proxy_token.as_deref());
        self.sandboxes.insert(id, Served { sandbox, listening: JoinSet::new() });
        Ok(())
    }

    fn listen(&mut self, id: u32, listeners: Listeners) -> Result<()> {
        let Served { sandbox, listening } =
            self.sandboxes.get_mut(&id).context("there is no such sandbox")?;
        let callers = self.callers.clone();
        let asker = move |peer| callers.asker(id, listeners.way, peer);
        listening.spawn_local(dns::serve_tcp(
            TcpListener::from_std(listeners.dns_tcp)?,
            sandbox.responder.clone(),
            asker.clone(),
        ));
        if let Some(socket) = listeners.rejections {
            listening.spawn_local(sandbox.clone().watch_interfaces(Rejections::new(socket)?));
        }
        for socket in listeners.dns_udp {
            listening.spawn_local(dns::serve_udp(
                UdpSocket::from_std(socket)?,
                sandbox.responder.clone(),
                asker.clone(),
            ));
        }
        let (listener, lanes, sandbox) =
            (TcpListener::from_std(listeners.proxy)?, self.lanes.clone(), sandbox.clone());
        listening.spawn_local(async move {
            loop {
                let (stream, peer) = net::accept(&listener).await;
                lanes.borrow_mut().admit(
                    &sandbox,
                    Arrival::Steered { way: listeners.way, peer },
                    stream,
                );
            }
        });
        Ok(())
    }

    fn record(&self, denials: Vec<(Denial, u64)>) {
        for (denial, count) in denials {
            if let Some(served) = self.sandboxes.get(&denial.sandbox) {
                served.sandbox.record_denial(denial, count);
            }
        }
    }
}

impl Node {
    fn new(setup: NodeSetup) -> Result<Self> {
        let dialler = Dialler::new(setup.route, setup.ranges)?;
        Ok(Self { dialler: dialler.into(), search: setup.search })
    }
}
