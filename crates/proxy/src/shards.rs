//! A sandbox's threads: up to one for each core, each with a runtime and a pool of its own.
//!
//! No thread serves two sandboxes, so it is the kernel that shares out the CPU between them, however
//! many connections one of them keeps busy. A connection stays on its lane for life, so a request
//! wakes no other thread.

use crate::{
    context::Tenant,
    dns,
    downstream::connection::{self, Arrival},
    kernel_events::Rejections,
    sandbox::{Sandbox, Seat},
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

/// A lane takes this many connections before another is started. A light job then keeps one warm
/// pool, and costs one thread however many cores there are.
const CONNECTIONS_BEFORE_SPREADING: usize = 2;
/// How often the bytes of open flows are added to the counters.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// Past this many on the node, no sandbox gets another. Each takes four of 65,530 memory mappings.
const MAX_LANES: usize = 4096;
/// Those of a runtime.
const LANE_DESCRIPTORS: usize = 3;

/// The way to a sandbox's first lane, which listens for it and starts the others.
#[derive(Clone)]
pub struct Lanes {
    sandbox: Arc<Sandbox>,
    first: Door,
}

#[derive(Clone)]
struct Door(mpsc::UnboundedSender<Message>);

enum Message {
    Listen(Listeners, oneshot::Sender<Result<()>>),
    /// For the lane with the least to do.
    Spread(Guest),
    /// With a clone of the lane's load.
    Serve(Guest, Arc<()>),
    Review,
    Close,
}

struct Guest {
    arrival: Arrival,
    stream: TcpStream,
    seat: Seat,
}

/// All of a sandbox's lanes, as its first one knows them.
struct Spreader {
    sandbox: Arc<Sandbox>,
    /// Each open connection holds a clone of its lane's `Arc`, so the references are the load.
    lanes: Vec<(Door, Arc<()>)>,
    threads: Vec<JoinHandle<()>>,
    cores: usize,
}

impl Lanes {
    /// The thread ends after [`Self::close`], once all that was open is on record.
    pub fn start(sandbox: Arc<Sandbox>, cores: usize) -> Result<(Self, JoinHandle<()>)> {
        let (first, thread) = start_lane(&sandbox, cores).context("cannot start its thread")?;
        Ok((Self { sandbox, first }, thread))
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        &self.sandbox
    }

    pub async fn listen(&self, listeners: Listeners) -> Result<()> {
        let (answer, outcome) = oneshot::channel();
        self.first.tell(Message::Listen(listeners, answer));
        outcome.await.context("its thread has ended")?
    }

    /// For a connection that did not come to one of its own listeners.
    pub fn admit(&self, arrival: Arrival, stream: TcpStream) {
        if let Some(seat) = self.sandbox.seat() {
            self.first.tell(Message::Spread(Guest { arrival, stream, seat }));
        }
    }

    /// Has the open requests judged by the new terms.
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

impl Door {
    fn tell(&self, message: Message) {
        // A lane that has ended has nothing to be told of, and a connection just closes.
        let _ = self.0.send(message);
    }
}

impl Spreader {
    fn spread(&mut self, guest: Guest) {
        let load = |(_, load): &(Door, Arc<()>)| {
            (Arc::strong_count(load) - 1) / CONNECTIONS_BEFORE_SPREADING
        };
        let may_grow =
            self.lanes.len() < self.cores && Arc::strong_count(&self.sandbox.all_lanes) < MAX_LANES;
        if may_grow && self.lanes.iter().all(|lane| load(lane) > 0) {
            match start_lane(&self.sandbox, 1) {
                Ok((door, thread)) => {
                    self.lanes.push((door, Arc::default()));
                    self.threads.push(thread);
                }
                // Those that there are will do.
                Err(_) => self.cores = self.lanes.len(),
            }
        }
        if let Some((door, load)) = self.lanes.iter().min_by_key(|lane| load(lane)) {
            door.tell(Message::Serve(guest, load.clone()));
        }
    }

    fn tell_others(&self, message: fn() -> Message) {
        self.lanes[1..].iter().for_each(|(door, _)| door.tell(message()));
    }
}

impl Drop for Spreader {
    fn drop(&mut self) {
        self.tell_others(|| Message::Close);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// It may start others, up to `cores` in all.
fn start_lane(sandbox: &Arc<Sandbox>, cores: usize) -> io::Result<(Door, JoinHandle<()>)> {
    let ((sender, messages), (started, outcome)) =
        (mpsc::unbounded_channel(), std::sync::mpsc::channel());
    let (door, sandbox) = (Door(sender), sandbox.clone());
    let lanes = vec![(door.clone(), Arc::default())];
    let thread = thread::Builder::new().name("egress-lane".into()).spawn(move || {
        Account::charge_this_thread_to(sandbox.id);
        let _counted = (sandbox.descriptors.count(LANE_DESCRIPTORS), sandbox.all_lanes.clone());
        match sys::runtime() {
            // Dropping the runtime then drops each open request, which records it.
            Ok(runtime) => {
                drop(started);
                runtime.block_on(run(
                    Spreader { sandbox, lanes, threads: Vec::new(), cores },
                    messages,
                ))
            }
            Err(error) => drop(started.send(error)),
        }
    })?;
    outcome.recv().map_or(Ok((door, thread)), Err)
}

async fn run(spreader: Spreader, mut messages: mpsc::UnboundedReceiver<Message>) {
    let (tenant, spreader) = (Tenant::new(spreader.sandbox.clone()), Rc::new(spreader.into()));
    let (mut listening, mut connections, mut counted) =
        (JoinSet::new(), JoinSet::new(), Vec::new());
    let mut progress = time::interval(PROGRESS_INTERVAL);
    progress.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            message = messages.recv() => message,
            _ = progress.tick(), if !connections.is_empty() => {
                while connections.try_join_next().is_some() {}
                tenant.open().iter().for_each(|entry| entry.count_progress());
                tenant.sandbox.record_lack_of_memory();
                continue;
            }
        };
        match message {
            Some(Message::Listen(listeners, answer)) => {
                let listens = listen(&spreader, listeners, &mut listening);
                drop(answer.send(listens.map(|held| counted.push(held))));
            }
            Some(Message::Spread(guest)) => spreader.borrow_mut().spread(guest),
            Some(Message::Serve(Guest { arrival, stream, seat }, load)) => {
                while connections.try_join_next().is_some() {}
                let tenant = tenant.clone();
                connections.spawn_local(async move {
                    connection::serve(tenant, arrival, stream).await;
                    drop((seat, load));
                });
            }
            Some(Message::Review) => {
                spreader.borrow().tell_others(|| Message::Review);
                drop(tenant.outfit());
            }
            Some(Message::Close) | None => break,
        }
    }
    listening.shutdown().await;
    tenant.open().iter().for_each(|entry| entry.put_on_record());
    tenant.sandbox.record_lack_of_memory();
}

fn listen(
    spreader: &Rc<RefCell<Spreader>>,
    listeners: Listeners,
    tasks: &mut JoinSet<()>,
) -> Result<Held> {
    let (sandbox, way) = (spreader.borrow().sandbox.clone(), listeners.way);
    let counted = sandbox.descriptors.count(listeners.descriptors().count());
    let (own, responder) = (sandbox.clone(), &sandbox.responder);
    let asker = move |peer| own.callers.asker(own.id, way, peer);
    let dns_tcp = TcpListener::from_std(listeners.dns_tcp)?;
    tasks.spawn_local(dns::serve_tcp(dns_tcp, responder.clone(), asker.clone()));
    for socket in listeners.dns_udp {
        let socket = UdpSocket::from_std(socket)?;
        tasks.spawn_local(dns::serve_udp(socket, responder.clone(), asker.clone()));
    }
    if let Some(socket) = listeners.rejections {
        tasks.spawn_local(sandbox.clone().watch_interfaces(Rejections::new(socket)?));
    }
    let (listener, spreader) = (TcpListener::from_std(listeners.proxy)?, spreader.clone());
    tasks.spawn_local(async move {
        loop {
            let (stream, peer) = sandbox.accept(&listener).await;
            if let Some(seat) = sandbox.seat() {
                let arrival = Arrival::Steered { way, peer };
                spreader.borrow_mut().spread(Guest { arrival, stream, seat });
            }
        }
    });
    Ok(counted)
}
