//! A thread that keeps one credential's value fresh. It alone asks the source, so however many
//! requests wait for a value, it is fetched once.

use super::{SecretStore, SourceClient, SourceContext, schedule};
use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use egress_config::{SourceKind, Stored};
use egress_ipc::{Secret, SecretId};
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
pub struct RefreshHandle {
    pub id: SecretId,
    secrets: Arc<SecretStore>,
    /// Closing it ends the thread. A variable never changes, and has none.
    running: Option<PipeWriter>,
    context: Arc<ArcSwap<SourceContext>>,
}

struct RefreshTask {
    id: SecretId,
    secrets: Arc<SecretStore>,
    client: SourceClient,
    context: Arc<ArcSwap<SourceContext>>,
    stop: PipeReader,
    file: Option<(PathBuf, Inotify)>,
}

impl RefreshHandle {
    /// The first value comes later; the store tells when.
    pub fn start(mut client: SourceClient, secrets: &Arc<SecretStore>) -> Result<Self> {
        let sandbox = client.job.as_ref().map(|job| job.sandbox.clone());
        let id = secrets.open(
            client.credential.name.clone(),
            sandbox,
            client.parents()?,
            client.must_finish(),
        );
        let context = Arc::new(ArcSwap::new(client.context.clone()));
        let mut refresh =
            Self { id, secrets: secrets.clone(), running: None, context: context.clone() };
        let file = match &client.credential.source.kind {
            SourceKind::Stored(Stored::Env(_)) => {
                secrets.post(id, client.fetch(), Vec::new(), Duration::ZERO);
                return Ok(refresh);
            }
            SourceKind::Stored(Stored::File(path)) => Some(path.clone()),
            SourceKind::Login(login) => Some(login.path.clone()),
            _ => None,
        };
        let watch = |path| {
            Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
                .map(|changes| (path, changes))
        };
        let file = file
            .map(watch)
            .transpose()
            .context("cannot watch files; raise fs.inotify.max_user_instances")?;
        let (stop, running) = io::pipe()?;
        let task = RefreshTask { id, secrets: secrets.clone(), client, context, stop, file };
        std::thread::Builder::new().name("egress-feed".into()).spawn(move || task.run())?;
        refresh.running = Some(running);
        Ok(refresh)
    }

    /// One with no value, which only has `secret` guarded.
    pub fn guarding(secret: Secret, secrets: &Arc<SecretStore>) -> Self {
        let id = secrets.open(VariableName::known("proxy_login"), None, vec![secret], false);
        Self { id, secrets: secrets.clone(), running: None, context: Arc::default() }
    }

    /// For a refresh task that outlasts a reload.
    pub fn move_to(&self, context: Arc<SourceContext>) {
        self.context.store(context);
    }
}

impl Drop for RefreshHandle {
    fn drop(&mut self) {
        match self.running {
            Some(_) => self.secrets.withdraw(self.id),
            None => self.secrets.close(self.id, Ok(false)),
        }
    }
}

impl RefreshTask {
    fn run(mut self) {
        let interval = self
            .client
            .credential
            .source
            .refresh_seconds
            .map(|seconds| Duration::from_secs(seconds.get().into()));
        let mut failures = 0;
        let is_login = matches!(self.client.credential.source.kind, SourceKind::Login(_));
        loop {
            self.watch_file();
            let fetched = self.client.fetch();
            failures = if fetched.is_ok() { 0 } else { failures + 1 };
            let wait = match &fetched {
                Ok(fetched) if is_login => fetched.refresh_in.unwrap_or(FILE_INTERVAL),
                _ if self.file.is_some() && !is_login => FILE_INTERVAL,
                Ok(fetched) => schedule::after_success(fetched, interval, SystemTime::now()),
                Err(_) => schedule::after_failure(failures),
            };
            let grace = interval.unwrap_or(schedule::DEFAULT_INTERVAL);
            self.secrets.post(self.id, fetched, self.client.parents().unwrap_or_default(), grace);
            let goes_on = self.sleep(wait);
            self.client.context = self.context.load_full();
            if !goes_on {
                return self.secrets.close(self.id, self.client.revoke());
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

    /// Returns false once the refresh task has been dropped.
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
