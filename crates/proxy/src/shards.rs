//! A sandbox's threads: up to one for each core, each with a runtime and a pool of its own.
//!
//! No thread serves two sandboxes, so it is the kernel that shares out the CPU between them, however
//! many connections one of them keeps busy. A connection stays on its shard for life, so a request
//! wakes no other thread.

use crate::{
    context::Shard,
    dns::{self, Responder},
    downstream::{Arrival, Server},
    gauge::{Counted, Gauge},
    kernel_events::{Callers, Rejections},
    request::{Handler, Searches},
    sandbox::{ConnectionPermit, Sandbox},
    upstream::Pools,
};
use anyhow::{Context, Result};
use egress_ipc::Listeners;
use egress_net::Held;
use egress_sys::{self as sys, Account};
use std::{
    cell::RefCell,
    io,
    net::TcpStream,
    rc::Rc,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};
use tokio::{
    net::{TcpListener, UdpSocket},
    sync::{mpsc, oneshot},
    task::JoinSet,
    time,
};

/// A shard takes this many connections before another is started. A light job then keeps one warm
/// pool, and costs one thread however many cores there are.
const CONNECTIONS_BEFORE_SPREADING: usize = 2;
/// How often the bytes of open flows are added to the counters.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// Past this many on the node, no sandbox gets another. Each takes four of 65,530 memory mappings.
const MAX_SHARDS: usize = 4096;
/// Those of a runtime.
const SHARD_DESCRIPTORS: usize = 3;

/// What the shards of one sandbox have in common.
pub struct Shared {
    pub sandbox: Arc<Sandbox>,
    pub callers: Arc<Callers>,
    pub responder: Arc<Responder>,
    pub searches: Arc<Searches>,
    /// Counts the shards of all sandboxes.
    pub all_shards: Gauge,
}

/// The way to a sandbox's first shard, which listens for it and starts the others.
#[derive(Clone)]
pub struct Shards {
    shared: Arc<Shared>,
    first: ShardHandle,
}

#[derive(Clone)]
struct ShardHandle(mpsc::UnboundedSender<Message>);

enum Message {
    Listen(Listeners, oneshot::Sender<Result<()>>),
    /// For the shard with the least to do.
    Balance(Accepted),
    /// For this shard, whose load counts it.
    Serve(Accepted, Counted),
    Review,
    Close,
}

struct Accepted {
    arrival: Arrival,
    stream: TcpStream,
    permit: ConnectionPermit,
}

/// All of a sandbox's shards, as its first one knows them.
struct Balancer {
    shared: Arc<Shared>,
    /// Each shard, with the count of its open connections.
    shards: Vec<(ShardHandle, Gauge)>,
    threads: Vec<JoinHandle<()>>,
    cores: usize,
}

impl Shards {
    /// The thread ends after [`Self::close`], once all that was open is on record.
    pub fn start(shared: Arc<Shared>, cores: usize) -> Result<(Self, JoinHandle<()>)> {
        let (first, thread) = start_shard(&shared, cores).context("cannot start its thread")?;
        Ok((Self { shared, first }, thread))
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    pub async fn listen(&self, listeners: Listeners) -> Result<()> {
        let (answer, outcome) = oneshot::channel();
        self.first.tell(Message::Listen(listeners, answer));
        outcome.await.context("its thread has ended")?
    }

    /// For a connection that did not come to one of its own listeners.
    pub fn admit(&self, arrival: Arrival, stream: TcpStream) {
        if let Some(permit) = self.shared.sandbox.admit_connection() {
            self.first.tell(Message::Balance(Accepted { arrival, stream, permit }));
        }
    }

    /// Has the open requests judged by the new config.
    pub fn review(&self) {
        self.first.tell(Message::Review);
    }

    pub fn close(&self) {
        self.first.tell(Message::Close);
    }

    /// Its thread is then about to end.
    pub async fn closed(&self) {
        self.first.0.closed().await
    }
}

impl ShardHandle {
    fn tell(&self, message: Message) {
        // A shard that has ended has nothing to be told of, and a connection just closes.
        let _ = self.0.send(message);
    }
}

impl Balancer {
    fn balance(&mut self, accepted: Accepted) {
        let load = |(_, load): &(ShardHandle, Gauge)| load.count() / CONNECTIONS_BEFORE_SPREADING;
        let may_grow =
            self.shards.len() < self.cores && self.shared.all_shards.count() < MAX_SHARDS;
        if may_grow && self.shards.iter().all(|shard| load(shard) > 0) {
            match start_shard(&self.shared, 1) {
                Ok((handle, thread)) => {
                    self.shards.push((handle, Gauge::default()));
                    self.threads.push(thread);
                }
                // Those that there are will do.
                Err(_) => self.cores = self.shards.len(),
            }
        }
        if let Some((handle, load)) = self.shards.iter().min_by_key(|shard| load(shard)) {
            handle.tell(Message::Serve(accepted, load.add_one()));
        }
    }

    fn tell_others(&self, message: fn() -> Message) {
        for (handle, _) in &self.shards[1..] {
            handle.tell(message());
        }
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.tell_others(|| Message::Close);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// It may start others, up to `cores` in all.
fn start_shard(shared: &Arc<Shared>, cores: usize) -> io::Result<(ShardHandle, JoinHandle<()>)> {
    let ((sender, messages), (started, outcome)) =
        (mpsc::unbounded_channel(), std::sync::mpsc::channel());
    let (handle, shared) = (ShardHandle(sender), shared.clone());
    let shards = vec![(handle.clone(), Gauge::default())];
    let thread = thread::Builder::new().name("egress-shard".into()).spawn(move || {
        Account::charge_this_thread_to(shared.sandbox.id);
        let _counted =
            (shared.sandbox.descriptors.count(SHARD_DESCRIPTORS), shared.all_shards.add_one());
        match sys::runtime() {
            // Dropping the runtime then drops each open request, which records it.
            Ok(runtime) => {
                drop(started);
                runtime.block_on(run(
                    Balancer { shared, shards, threads: Vec::new(), cores },
                    messages,
                ))
            }
            Err(error) => drop(started.send(error)),
        }
    })?;
    outcome.recv().map_or(Ok((handle, thread)), Err)
}

async fn run(balancer: Balancer, mut messages: mpsc::UnboundedReceiver<Message>) {
    let Shared { sandbox, callers, searches, .. } = &*balancer.shared;
    let shard = Shard::new(sandbox.clone());
    let handler =
        Rc::new(Handler { upstream: Pools::new(&shard.config()), searches: searches.clone() });
    let server = Rc::new(Server { shard: shard.clone(), handler, callers: callers.clone() });
    let balancer = Rc::new(RefCell::new(balancer));
    let (mut listening, mut connections, mut counted) =
        (JoinSet::new(), JoinSet::new(), Vec::new());
    let mut progress = time::interval(PROGRESS_INTERVAL);
    progress.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            message = messages.recv() => message,
            _ = progress.tick(), if !connections.is_empty() => {
                while connections.try_join_next().is_some() {}
                for context in &shard.open_requests() { context.count_progress(); }
                shard.sandbox.record_lack_of_memory();
                continue;
            }
        };
        match message {
            Some(Message::Listen(listeners, answer)) => {
                let listens = listen(&balancer, listeners, &mut listening);
                drop(answer.send(listens.map(|held| counted.push(held))));
            }
            Some(Message::Balance(accepted)) => balancer.borrow_mut().balance(accepted),
            Some(Message::Serve(Accepted { arrival, stream, permit }, load)) => {
                while connections.try_join_next().is_some() {}
                let server = server.clone();
                connections.spawn_local(async move {
                    server.serve(arrival, stream).await;
                    drop((permit, load));
                });
            }
            Some(Message::Review) => {
                balancer.borrow().tell_others(|| Message::Review);
                server.handler.upstream.follow(&shard.config());
            }
            Some(Message::Close) | None => break,
        }
    }
    listening.shutdown().await;
    for context in &shard.open_requests() {
        context.put_on_record();
    }
    shard.sandbox.record_lack_of_memory();
}

fn listen(
    balancer: &Rc<RefCell<Balancer>>,
    listeners: Listeners,
    tasks: &mut JoinSet<()>,
) -> Result<Held> {
    let (shared, redirection) = (balancer.borrow().shared.clone(), listeners.redirection);
    let (sandbox, responder) = (shared.sandbox.clone(), shared.responder.clone());
    let counted = sandbox.descriptors.count(listeners.descriptors().count());

    let callers = shared.callers.clone();
    let asker = move |peer| shared.callers.asker(shared.sandbox.id, redirection, peer);
    let dns_tcp = TcpListener::from_std(listeners.dns_tcp)?;
    tasks.spawn_local(dns::serve_tcp(dns_tcp, responder.clone(), asker.clone()));
    for socket in listeners.dns_udp {
        let socket = UdpSocket::from_std(socket)?;
        tasks.spawn_local(dns::serve_udp(socket, responder.clone(), asker.clone()));
    }
    if let Some(socket) = listeners.rejections {
        tasks.spawn_local(sandbox.clone().watch_interfaces(callers, Rejections::new(socket)?));
    }
    let (listener, balancer) = (TcpListener::from_std(listeners.proxy)?, balancer.clone());
    tasks.spawn_local(async move {
        loop {
            let (stream, peer) = sandbox.accept(&listener).await;
            if let Some(permit) = sandbox.admit_connection() {
                let arrival = Arrival::Steered { redirection, peer };
                balancer.borrow_mut().balance(Accepted { arrival, stream, permit });
            }
        }
    });
    Ok(counted)
}
