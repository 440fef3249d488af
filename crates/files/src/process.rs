//! The life of `egress-files`. If the supervisor is killed, it still brings the job's work home.

use crate::{
    Order, Prepared, Report, Setup,
    gate::{self, Gate, Loading, Watch},
    git::{HeldFile, Layer, Synchronizer},
    home::Home,
    masks,
    secrets::Secrets,
    stage::Stage,
    store::{self, Claimed},
    view::View,
};
use anyhow::{Context, Result, anyhow, bail};
use egress_kernel::notifications::{Call, Notifications, RefusedSocket};
use egress_sys::{self as sys, Channel};
use rustix::event::{PollFd, PollFlags};
use std::{
    collections::BTreeSet,
    os::fd::AsFd,
    path::Path,
    sync::mpsc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

/// How often changes are carried between the job and the host.
const TICK: Duration = Duration::from_millis(300);
/// Each change on the file system would otherwise wake this process.
const WATCH_PAUSE: Duration = Duration::from_millis(2);
const MAX_NOTES: usize = 12;

type Supervisor = Channel<Report, Order>;

/// A thread that keeps one repository in step, as the worker's user.
struct Carrier {
    /// The one message says that the job has ended, and what was held back.
    running: mpsc::Sender<Vec<HeldFile>>,
    thread: JoinHandle<Result<BTreeSet<String>>>,
}

pub fn main() -> Result<()> {
    let supervisor = Supervisor::from_stdin()?;
    let Some((order, _client)) = supervisor.receive()? else { return Ok(()) };
    let (mut notes, mut hints) = (Vec::new(), Vec::new());
    let failure = carry_out(order, &supervisor, &mut notes, &mut hints)
        .err()
        .map(|error| format!("{error:#}"));
    if notes.len() > MAX_NOTES {
        let more = notes.drain(MAX_NOTES..).count();
        notes.push(format!("and {more} more like these"));
    }
    if supervisor
        .send(&Report::Finished { notes: notes.clone(), hints, failure: failure.clone() }, &[])
        .is_err()
    {
        notes.into_iter().chain(failure).for_each(sys::warn);
    }
    Ok(())
}

fn carry_out(
    order: Order,
    supervisor: &Supervisor,
    notes: &mut Vec<String>,
    hints: &mut Vec<String>,
) -> Result<()> {
    rustix::thread::set_thread_groups(&[])?;
    rustix::process::umask(crate::OWN_UMASK);
    rustix::process::chdir("/")?;
    sys::allow_many_files()?;
    let mut stage = Stage::enter()?;
    let mut finished = Vec::new();
    let outcome = match &order {
        Order::Recover(state_dir) => recover(state_dir, true, &mut stage, &mut finished, notes),
        Order::Prepare(setup) => {
            let recovered = recover(&setup.state_dir, false, &mut stage, &mut finished, notes);
            notes.extend(recovered.err().map(|error| format!("{error:#}")));
            run(setup, supervisor, &mut stage, &mut finished, notes, hints)
        }
        Order::Serve { .. } => bail!("there is nothing to serve yet"),
    };
    stage.clear()?;
    finished.into_iter().map(Claimed::remove).fold(outcome, Result::and)
}

/// Brings home the work of runs that were killed. Their directories go to `finished`.
///
/// Each run would otherwise wait for one that cannot be finished, so a run tries it only once.
fn recover(
    state_dir: &Path,
    tries_again: bool,
    stage: &mut Stage,
    finished: &mut Vec<Claimed>,
    notes: &mut Vec<String>,
) -> Result<()> {
    let mut outcome = Ok(());
    for job in store::abandoned_jobs(state_dir)? {
        if std::fs::File::create_new(job.path.join("tried")).is_err() && !tries_again {
            continue;
        }
        let entries = job.path.join("git").read_dir().into_iter().flatten();
        let layers = entries.filter_map(|entry| {
            entry
                .map_err(Into::into)
                .and_then(|entry| Layer::reopen(&entry.path(), stage))
                .transpose()
        });
        let carriers = layers.map(|layer| layer.map(Carrier::start)).collect();
        let put_back = gate::recover(&job.path, stage, notes);
        outcome = outcome.and(finish(job, put_back, carriers, &[], finished, notes));
    }
    outcome
}

fn run(
    setup: &Setup,
    supervisor: &Supervisor,
    stage: &mut Stage,
    finished: &mut Vec<Claimed>,
    notes: &mut Vec<String>,
    hints: &mut Vec<String>,
) -> Result<()> {
    let id = sys::random_hex::<2>()?;
    let job = store::new_job(
        &setup.state_dir,
        &format!("{}-{}", setup.sandbox, sys::random_hex::<4>()?),
    )?;
    let (mut carriers, mut held_files) = (Vec::new(), Vec::new());
    let mut attend = || {
        let loading = Loading::start();
        let View { mut mounts, bound, layers, writes_as_another } =
            View::prepare(setup, &job.path, &id, stage)?;
        let home = Home::prepare(setup, &job.path, stage, &mut mounts)?;
        masks::place(setup, &bound)?;
        let secrets = Secrets::find(setup, &bound, &mounts);
        let mut gate =
            Gate::new(setup, bound, &layers, secrets, &job.path, home.kept_holds(), stage)?;
        gate.writes_as_another = writes_as_another;
        carriers.extend(layers.into_iter().map(|(layer, _)| Ok(Carrier::start(layer))));
        let scratch = job.path.join("scratch");
        std::fs::create_dir(&scratch)?;
        let served = supervisor
            .send(&Report::Prepared(Prepared { mounts, scratch, writes_as_another }), &[])
            .and_then(|()| serve(supervisor, &mut gate, loading));
        held_files = gate.held_files();
        hints.extend(gate.hints());
        let held = gate.finish(notes);
        notes.extend(home.discarded(setup));
        served.and(held)
    };
    let attended = attend();
    // It finds nothing unless something could not be put back just now.
    let put_back = gate::recover(&job.path, stage, notes);
    attended.and(finish(job, put_back, carriers, &held_files, finished, notes))
}

/// Returns once the supervisor has hung up and the job has no process left.
fn serve(supervisor: &Supervisor, gate: &mut Gate, loading: Loading) -> Result<()> {
    let mut loading = Some(loading);
    let (mut listeners, mut watch) = (Vec::<Notifications>::new(), None::<Watch>);
    let (mut next_tick, mut next_look) = (Instant::now() + TICK, Instant::now());
    loop {
        let now = Instant::now();
        let changes = watch.iter().filter(|_| now >= next_look).flat_map(Watch::descriptors);
        let watched = listeners.iter().map(AsFd::as_fd).chain([supervisor.as_fd()]).chain(changes);
        let mut polled: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let wake = if now >= next_look { next_tick } else { next_look };
        sys::poll(&mut polled, Some(wake.saturating_duration_since(now)))?;
        let mut events = polled.iter().map(PollFd::revents).collect::<Vec<_>>().into_iter();
        let of_listeners: Vec<_> = events.by_ref().take(listeners.len()).collect();
        for (listener, events) in listeners.iter().zip(&of_listeners) {
            if events.contains(PollFlags::IN) {
                answer(listener, supervisor, gate, watch.as_mut())?;
            }
        }
        let mut of_listeners = of_listeners.iter();
        listeners
            .retain(|_| of_listeners.next().is_some_and(|events| !events.contains(PollFlags::HUP)));
        if events.next().is_some_and(|events| !events.is_empty()) {
            match supervisor.receive() {
                Ok(Some((Order::Serve { cgroup, sources }, descriptors))) => {
                    // No worker starts before its first call is answered.
                    if let Some(loading) = loading.take() {
                        gate.confine_sockets(loading, &cgroup);
                        gate.secrets.clone().guard(cgroup.clone())?;
                        watch = Some(Watch::new(gate.trees(), cgroup)?);
                    }
                    gate.allow_mounted_sockets(&sources)?;
                    listeners.extend(descriptors.into_iter().map(Notifications::new));
                }
                _ => return watch.map_or(Ok(()), |watch| watch.finish(gate)),
            }
        }
        if let Some(watch) = watch.as_mut().filter(|_| events.any(|events| !events.is_empty())) {
            next_look = if watch.look(gate) { Instant::now() + WATCH_PAUSE } else { now };
        }
        if now >= next_tick {
            gate.tick();
            if let Some(watch) = &mut watch {
                watch.tick(gate);
            }
            next_tick = now + TICK;
        }
    }
}

fn answer(
    listener: &Notifications,
    supervisor: &Supervisor,
    gate: &mut Gate,
    watch: Option<&mut Watch>,
) -> Result<()> {
    let Ok(notification) = listener.receive() else { return Ok(()) };
    let answer = match notification.call {
        Call::File(call) => {
            gate.answer(notification.thread, call, || listener.is_waiting(&notification))
        }
        Call::Socket { is_raw } => {
            let socket = RefusedSocket::by(notification.thread, is_raw);
            let answer = socket.answer();
            // Without a supervisor, the job is being killed.
            let _ = supervisor.send(&Report::RefusedSocket(socket), &[]);
            answer
        }
    };
    watch.map(|watch| watch.extend(gate.trees())).transpose()?;
    listener.answer(notification, answer);
    Ok(())
}

/// A job whose work could not all be brought home keeps its directory.
fn finish(
    job: Claimed,
    mut outcome: Result<()>,
    carriers: Vec<Result<Carrier>>,
    held_files: &[HeldFile],
    finished: &mut Vec<Claimed>,
    notes: &mut Vec<String>,
) -> Result<()> {
    for carrier in carriers {
        outcome = outcome.and(
            carrier
                .and_then(|one| one.finish(held_files))
                .map(|said| drop(notes.splice(..0, said))),
        );
    }
    let path = job.path.clone();
    outcome.map(|()| finished.push(job)).with_context(|| {
        format!(
            "a job's work is kept in {}; mend the cause and run `egress clean`, or remove that",
            path.display()
        )
    })
}

impl Carrier {
    fn start(layer: Layer) -> Self {
        let (running, ended) = mpsc::channel::<Vec<HeldFile>>();
        let thread = std::thread::spawn(move || {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(layer.note.umask));
            sys::become_user(layer.note.worker.ids)?;
            let mut synchronizer = Synchronizer::new(layer);
            loop {
                match ended.recv_timeout(TICK) {
                    Err(mpsc::RecvTimeoutError::Timeout) => synchronizer.tick(),
                    held_files => return synchronizer.finish(&held_files.unwrap_or_default()),
                }
            }
        });
        Self { running, thread }
    }

    fn finish(self, held_files: &[HeldFile]) -> Result<BTreeSet<String>> {
        // It fails if the thread has, which shows next.
        let _ = self.running.send(held_files.into());
        self.thread.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked")))
    }
}
