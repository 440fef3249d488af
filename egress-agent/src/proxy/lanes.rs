//! One thread for each core, each with a runtime and a pool of its own.
//!
//! A connection stays on its lane for life, so a request takes no lock but the audit log's and
//! wakes no other thread.

use super::{
    connection::{self, Arrival},
    sandbox::Sandbox,
    tenant::Tenant,
};
use crate::policy::Reason;
use foldhash::HashMap;
use std::{
    io,
    net::TcpStream,
    num::NonZero,
    rc::Rc,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};
use tokio::{
    runtime::{Builder, LocalOptions, LocalRuntime},
    sync::mpsc,
    task::{JoinSet, spawn_local},
    time,
};

/// For each sandbox. With a second descriptor towards the origin, they fit a limit of 20,000 files.
const MAX_CONNECTIONS: usize = 8192;

/// A lane takes this many connections before another is started. A light job then keeps one warm
/// pool, and costs one thread however many cores there are.
const CONNECTIONS_BEFORE_SPREADING: usize = 2;

/// How often the bytes of open flows are added to the counters.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub struct Lanes {
    doors: Vec<Door>,
    threads: Vec<JoinHandle<()>>,
    cores: usize,
}

struct Door {
    sender: mpsc::UnboundedSender<Message>,
    /// Each open connection holds a clone, so the number of references is the lane's load.
    load: Arc<()>,
}

enum Message {
    Serve {
        sandbox: Arc<Sandbox>,
        arrival: Arrival,
        stream: TcpStream,
        counted: [Arc<()>; 2],
    },
    Review(u32),
    /// The sender is dropped once it is done.
    Evict(u32, mpsc::Sender<()>),
}

pub fn runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}

impl Lanes {
    /// The first lane is the calling thread.
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        spawn_local(run_lane(receiver));
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Self { doors: vec![Door { sender, load: Arc::default() }], threads: Vec::new(), cores }
    }

    pub fn admit(&mut self, sandbox: &Arc<Sandbox>, arrival: Arrival, stream: TcpStream) {
        if Arc::strong_count(&sandbox.connections) > MAX_CONNECTIONS {
            return sandbox.record_closed(Reason::LimitReached);
        }
        self.doors.retain(|door| !door.sender.is_closed());
        let is_busy = |door: &Door| door.connections() >= CONNECTIONS_BEFORE_SPREADING;
        // Without another thread, those that there are will do.
        if self.threads.len() + 1 < self.cores
            && self.doors.iter().all(is_busy)
            && self.open_lane().is_err()
        {
            self.cores = 0;
        }
        if let Some(door) =
            self.doors.iter().min_by_key(|door| door.connections() / CONNECTIONS_BEFORE_SPREADING)
        {
            let counted = [door.load.clone(), sandbox.connections.clone()];
            door.tell(Message::Serve { sandbox: sandbox.clone(), arrival, stream, counted });
        }
    }

    /// Has a sandbox's open requests judged by its new terms.
    pub fn review(&self, sandbox: u32) {
        self.doors.iter().for_each(|door| door.tell(Message::Review(sandbox)));
    }

    /// Closes a sandbox's connections. The future ends once their requests are on record.
    pub fn evict(&self, sandbox: u32) -> impl Future + use<> {
        let (working, mut done) = mpsc::channel(1);
        self.doors.iter().for_each(|door| door.tell(Message::Evict(sandbox, working.clone())));
        async move { done.recv().await }
    }

    /// Waits until the other threads have recorded the requests that were still open.
    pub fn close(&mut self) {
        self.doors.clear();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }

    fn open_lane(&mut self) -> io::Result<()> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let run = || match runtime() {
            Ok(runtime) => runtime.block_on(run_lane(receiver)),
            Err(error) => {
                crate::sys::warn(format_args!("cannot start a thread of the proxy: {error}"))
            }
        };
        self.threads.push(thread::Builder::new().name("egress-lane".into()).spawn(run)?);
        self.doors.push(Door { sender, load: Arc::default() });
        Ok(())
    }
}

impl Door {
    fn connections(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }

    fn tell(&self, message: Message) {
        // A lane that could not start has nothing to be told of, and a connection just closes.
        let _ = self.sender.send(message);
    }
}

async fn run_lane(mut door: mpsc::UnboundedReceiver<Message>) {
    let mut tenants: HashMap<u32, (Rc<Tenant>, JoinSet<()>)> = HashMap::default();
    let mut progress = time::interval(PROGRESS_INTERVAL);
    progress.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            message = door.recv() => message,
            _ = progress.tick(), if !tenants.is_empty() => {
                tenants.values().flat_map(|(tenant, _)| tenant.open()).for_each(|entry| entry.count_progress());
                continue;
            }
        };
        let Some(message) = message else { return };
        match message {
            Message::Serve { sandbox, arrival, stream, counted } => {
                let (tenant, connections) = tenants
                    .entry(sandbox.id)
                    .or_insert_with(|| (Tenant::new(sandbox), JoinSet::new()));
                while connections.try_join_next().is_some() {}
                let tenant = tenant.clone();
                connections.spawn_local(async move {
                    connection::serve(tenant, arrival, stream).await;
                    drop(counted);
                });
            }
            Message::Review(sandbox) => {
                drop(tenants.get(&sandbox).map(|(tenant, _)| tenant.outfit()))
            }
            Message::Evict(sandbox, _working) => {
                let open = tenants.remove(&sandbox).map(|(tenant, _)| tenant.open());
                open.iter().flatten().for_each(|entry| entry.put_on_record());
            }
        }
    }
}
