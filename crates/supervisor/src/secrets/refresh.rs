//! A thread that keeps one credential's value fresh. It alone asks the source, so however many
//! requests wait for a value, it is fetched once.

use super::{Board, Surroundings, Tap, schedule};
use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use egress_config::{SourceKind, Stored};
use egress_ipc::{FeedId, Secret};
use egress_policy::VariableName;
use egress_sys as sys;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use std::{
    io::{self, PipeReader, PipeWriter},
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

/// For a change that gives no event, as on a network file system.
const FILE_INTERVAL: Duration = Duration::from_secs(2);
/// Expiry goes by the wall clock, which may jump, and goes on while the machine sleeps.
const CLOCK_INTERVAL: Duration = Duration::from_secs(5);

/// When this is dropped, the value is withdrawn, and revoked if it was leased.
pub struct Feed {
    pub id: FeedId,
    board: Arc<Board>,
    /// Closing it ends the thread. A variable never changes, and has none.
    running: Option<PipeWriter>,
    around: Arc<ArcSwap<Surroundings>>,
}

struct Keeper {
    id: FeedId,
    board: Arc<Board>,
    tap: Tap,
    around: Arc<ArcSwap<Surroundings>>,
    stop: PipeReader,
    file: Option<(PathBuf, Inotify)>,
}

impl Feed {
    /// The first value comes later; the board tells when.
    pub fn start(mut tap: Tap, board: &Arc<Board>) -> Result<Self> {
        let sandbox = tap.job.as_ref().map(|job| job.sandbox.clone());
        let id =
            board.open(tap.credential.name.clone(), sandbox, tap.parents()?, tap.must_finish());
        let around = Arc::new(ArcSwap::new(tap.around.clone()));
        let mut feed = Self { id, board: board.clone(), running: None, around: around.clone() };
        let file = match &tap.credential.source.kind {
            SourceKind::Stored(Stored::Env(_)) => {
                board.post(id, tap.fetch(), Vec::new(), Duration::ZERO);
                return Ok(feed);
            }
            SourceKind::Stored(Stored::File(path)) => {
                let changes = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK);
                Some((
                    path.clone(),
                    changes.context("cannot watch files; raise fs.inotify.max_user_instances")?,
                ))
            }
            _ => None,
        };
        let (stop, running) = io::pipe()?;
        let keeper = Keeper { id, board: board.clone(), tap, around, stop, file };
        std::thread::Builder::new().name("egress-feed".into()).spawn(move || keeper.run())?;
        feed.running = Some(running);
        Ok(feed)
    }

    /// One with no value, which only has `secret` guarded.
    pub fn guarding(secret: Secret, board: &Arc<Board>) -> Self {
        let id = board.open(VariableName::known("proxy_login"), None, vec![secret], false);
        Self { id, board: board.clone(), running: None, around: Arc::default() }
    }

    /// For a feed that outlasts a reload.
    pub fn move_to(&self, around: Arc<Surroundings>) {
        self.around.store(around);
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        match self.running {
            Some(_) => self.board.withdraw(self.id),
            None => self.board.close(self.id, Ok(false)),
        }
    }
}

impl Keeper {
    fn run(mut self) {
        let interval = self
            .tap
            .credential
            .source
            .refresh_seconds
            .map(|seconds| Duration::from_secs(seconds.get().into()));
        let mut failures = 0;
        loop {
            self.watch_file();
            let fetched = self.tap.fetch();
            failures = if fetched.is_ok() { 0 } else { failures + 1 };
            let wait = match &fetched {
                _ if self.file.is_some() => FILE_INTERVAL,
                Ok(fetched) => schedule::after_success(fetched, interval, SystemTime::now()),
                Err(_) => schedule::after_failure(failures),
            };
            let grace = interval.unwrap_or(schedule::DEFAULT_INTERVAL);
            self.board.post(self.id, fetched, self.tap.parents().unwrap_or_default(), grace);
            let goes_on = self.sleep(wait);
            self.tap.around = self.around.load_full();
            if !goes_on {
                return self.board.close(self.id, self.tap.revoke());
            }
        }
    }

    /// The directories, since the file may be replaced, or be a link that is.
    fn watch_file(&self) {
        let Some((path, changes)) = &self.file else { return };
        let events =
            AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_DELETE;
        let real = path.canonicalize().ok();
        for directory in
            [Some(path), real.as_ref()].into_iter().flatten().filter_map(|path| Path::parent(path))
        {
            // One that is missing now is tried again with the next look at the file.
            let _ = changes.add_watch(directory, events);
        }
    }

    /// Returns false once the feed has been dropped.
    fn sleep(&self, time: Duration) -> bool {
        let started = SystemTime::now();
        // A clock that was set back ends the wait too.
        while let Some(left) = started.elapsed().ok().and_then(|passed| time.checked_sub(passed)) {
            let changes =
                self.file.as_ref().map_or(self.stop.as_fd(), |(_, changes)| changes.as_fd());
            match sys::wait_readable([self.stop.as_fd(), changes], Some(left.min(CLOCK_INTERVAL))) {
                Ok([false, false]) => {}
                Ok([false, true]) if self.may_have_changed() => break,
                Ok([false, true]) => {}
                Ok([true, _]) | Err(_) => return false,
            }
        }
        true
    }

    /// A busy neighbour is no reason to read the file, which might be half written just then.
    fn may_have_changed(&self) -> bool {
        let Some((path, changes)) = &self.file else { return false };
        let events = changes.read_events().unwrap_or_default();
        let is_ours = |name: Option<&std::ffi::OsStr>| name.is_none() || name == path.file_name();
        !events.is_empty()
            && (path.is_symlink() || events.iter().any(|event| is_ours(event.name.as_deref())))
    }
}
