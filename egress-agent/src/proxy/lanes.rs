//! One thread for each core, each with a runtime and a pool of its own.
//!
//! A connection stays on its lane for life, so a request takes no lock but the audit log's and
//! wakes no other thread.

use super::{Shared, connection, pool::Pool};
use crate::{
    audit::{Kind, Record},
    net,
    policy::Reason,
};
use anyhow::Result;
use std::{
    cell::Cell,
    io,
    net::{SocketAddr, TcpStream},
    num::NonZero,
    rc::Rc,
    sync::Arc,
    thread::{self, JoinHandle},
};
use tokio::{
    net::TcpListener,
    runtime::{Builder, LocalOptions, LocalRuntime},
    sync::mpsc,
    task::spawn_local,
};

/// Each needs a second descriptor towards its origin; both fit a hard limit of 20,000 files.
const MAX_CONNECTIONS: usize = 8192;

/// A lane takes this many connections before another is started. A light job then keeps one warm
/// pool, and costs one thread however many cores there are.
const CONNECTIONS_BEFORE_SPREADING: usize = 2;

/// What the connections of one thread share.
pub struct Lane {
    pub shared: Arc<Shared>,
    pub pool: Rc<Pool>,
    pub open_requests: Cell<usize>,
}

pub struct Lanes {
    shared: Arc<Shared>,
    doors: Vec<Door>,
    threads: Vec<JoinHandle<()>>,
    cores: usize,
}

struct Door {
    sender: mpsc::UnboundedSender<Accepted>,
    /// Each open connection holds a clone, so the number of references is the lane's load.
    load: Arc<()>,
}

struct Accepted {
    stream: TcpStream,
    peer: SocketAddr,
    load: Arc<()>,
}

pub fn runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}

impl Lanes {
    pub fn new(shared: Arc<Shared>) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Self { shared, doors: Vec::new(), threads: Vec::new(), cores }
    }

    pub async fn accept_from(&mut self, listener: &TcpListener) -> Result<()> {
        loop {
            let (stream, peer) = net::accept(listener).await;
            if self.doors.iter().map(Door::connections).sum::<usize>() >= MAX_CONNECTIONS {
                let denied = Some(Reason::LimitReached);
                self.shared.audit.record(&Record {
                    denied,
                    protocol: Some("tcp"),
                    ..Record::new(Kind::Connect)
                });
                continue;
            }
            let is_busy = |door: &Door| door.connections() >= CONNECTIONS_BEFORE_SPREADING;
            if self.doors.len() < self.cores && self.doors.iter().all(is_busy) {
                self.open_lane()?;
            }
            let quietest = self
                .doors
                .iter()
                .min_by_key(|door| door.connections() / CONNECTIONS_BEFORE_SPREADING);
            let door = quietest.unwrap_or(&self.doors[0]);
            door.sender.send(Accepted { stream, peer, load: door.load.clone() })?;
        }
    }

    /// The first lane is the thread that accepts.
    fn open_lane(&mut self) -> io::Result<()> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let shared = self.shared.clone();
        if self.doors.is_empty() {
            spawn_local(run_lane(shared, receiver));
        } else {
            // Without a runtime the lane's door closes, which ends this proxy and starts another.
            let run = || match runtime() {
                Ok(runtime) => runtime.block_on(run_lane(shared, receiver)),
                Err(error) => eprintln!("egress: cannot start a thread of the proxy: {error}"),
            };
            self.threads.push(thread::Builder::new().name("egress-lane".into()).spawn(run)?);
        }
        self.doors.push(Door { sender, load: Arc::default() });
        Ok(())
    }
}

impl Door {
    fn connections(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }
}

/// Waits until the lanes have recorded the requests that were still open.
impl Drop for Lanes {
    fn drop(&mut self) {
        self.doors.clear();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

async fn run_lane(shared: Arc<Shared>, mut door: mpsc::UnboundedReceiver<Accepted>) {
    let pool = Pool::new(shared.dialler.clone());
    let lane = Rc::new(Lane { shared, pool, open_requests: Cell::new(0) });
    while let Some(Accepted { stream, peer, load }) = door.recv().await {
        let lane = lane.clone();
        spawn_local(async move {
            connection::serve(lane, stream, peer).await;
            drop(load);
        });
    }
}
