//! Keeps a secret's file from a job while the host replaces it.
//!
//! The mount over a file goes when the file does, and the new version has another name at first. So the
//! kernel asks this process about each file that is opened beside a secret.

use crate::{Setup, gate::Bound};
use anyhow::{Context, Result};
use egress_init::Mount;
use egress_kernel::mount;
use egress_sys::{self as sys, Hierarchy};
use lru::LruCache;
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyEvent, FanotifyResponse, InitFlags, MarkFlags, MaskFlags,
    Response,
};
use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    fs::{self, Metadata},
    num::NonZeroUsize,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

/// A new file of the host's that is not renamed to a secret within this time is taken for no draft of one.
const DRAFT_TIME: Duration = Duration::from_secs(2);
/// A file's times come from a clock that lags by up to a tick.
const CLOCK_LAG: Duration = Duration::from_millis(20);
const DRAFT_WORDS: [&str; 9] =
    ["bak", "new", "next", "old", "part", "swp", "temp", "tmp", "writing"];
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Secrets {
    names: BTreeSet<OsString>,
    /// The directories that hold them, and whether each is in a shared tree.
    directories: Vec<(OwnedFd, bool)>,
    /// The names in those directories that were free when the job asked to make them.
    jobs_names: Mutex<LruCache<OsString, ()>>,
    started: SystemTime,
}

impl Secrets {
    pub fn find(setup: &Setup, trees: &[Bound], mounts: &[Mount]) -> Arc<Self> {
        let beside = |path: &Path| match Bound::holding(trees, path) {
            Some(_) => Some((Bound::open_raw(trees, path.parent()?).ok()?.into(), true)),
            None => {
                let around =
                    mounts.iter().filter(|one| path.starts_with(&one.target) && path.exists());
                let innermost = around.max_by_key(|one| one.target.as_os_str().len())?;
                let relative = path.parent()?.strip_prefix(&innermost.target).ok()?;
                let top = mount::locate(&innermost.source).ok()?;
                Some((mount::locate_beneath(top, relative).ok()?, false))
            }
        };
        let files = setup.hidden.iter().filter(|path| !path.is_dir());
        let (names, directories) =
            files.filter_map(|path| Some((path.file_name()?.to_owned(), beside(path)?))).unzip();
        let jobs_names = Mutex::new(LruCache::new(REMEMBERED));
        Arc::new(Self { names, directories, jobs_names, started: SystemTime::now() - CLOCK_LAG })
    }

    /// Starts to answer the kernel for the job in `cgroup`.
    pub fn guard(self: Arc<Self>, cgroup: PathBuf) -> Result<()> {
        if self.directories.is_empty() {
            return Ok(());
        }
        let (hierarchy, names) = (Hierarchy::find()?, &self.names);
        let group = self.watch().with_context(|| {
            format!("cannot keep {names:?} from the worker; move that out of the directories that the worker is given")
        })?;
        let is_jobs = move |event: &FanotifyEvent| {
            event.pid() != 0
                && hierarchy.directory_of(event.pid()).map_or(true, |own| own.starts_with(&cgroup))
        };
        std::thread::spawn(move || {
            let mut waiting = Vec::<(FanotifyEvent, Instant)>::new();
            loop {
                let due = waiting.iter().map(|(_, due)| *due).min();
                let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
                let _ = sys::wait_readable([group.as_fd()], timeout);
                // An event that cannot be read is refused by the kernel.
                for event in group.read_events().unwrap_or_default() {
                    let delay = self.delay_for(&event).filter(|_| is_jobs(&event));
                    waiting.push((event, Instant::now() + delay.unwrap_or_default()));
                }
                for (event, _) in waiting.extract_if(.., |(_, due)| *due <= Instant::now()) {
                    let is_secret = name_of(&event).is_none_or(|name| self.is_secrets(&name));
                    let is_refused = is_secret && is_jobs(&event);
                    let response =
                        if is_refused { Response::FAN_DENY } else { Response::FAN_ALLOW };
                    // It fails if the opener has been killed.
                    let _ = event
                        .fd()
                        .map(|file| group.write_response(FanotifyResponse::new(file, response)));
                }
            }
        });
        Ok(())
    }

    /// Call it for each name that the job asks to make, so that it need not wait for its own files.
    pub fn expect(&self, directory: impl AsFd, name: &OsStr) {
        if self.is_beside(&directory) && mount::locate_beneath(&directory, name.as_ref()).is_err() {
            sys::lock(&self.jobs_names).put(name.into(), ());
        }
    }

    /// Whether the host would give this name to a secret's next or last version.
    pub fn is_draft(&self, directory: impl AsFd, name: &OsStr) -> bool {
        self.names.iter().any(|secret| is_draft_of(secret, name)) && self.is_beside(directory)
    }

    /// Whether it is a new file of the host's, which could yet be renamed to a secret.
    pub fn is_unsettled(&self, directory: impl AsFd, name: &OsStr) -> bool {
        self.is_beside(&directory)
            && (sys::path_of(&directory).join(name).symlink_metadata())
                .is_ok_and(|found| self.delay(name, &found).is_some())
    }

    fn watch(&self) -> nix::Result<Fanotify> {
        // The kernel would wait for a pipe that it opens on this process's behalf.
        let opening = EventFFlags::O_RDONLY | EventFFlags::O_NONBLOCK | EventFFlags::O_CLOEXEC;
        let flags = InitFlags::FAN_CLASS_CONTENT
            | InitFlags::FAN_CLOEXEC
            | InitFlags::FAN_NONBLOCK
            | InitFlags::FAN_UNLIMITED_QUEUE;
        let group = Fanotify::init(flags, opening)?;
        let events = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_EVENT_ON_CHILD;
        for (directory, is_shared) in &self.directories {
            let path = sys::path_of(directory);
            match group.mark(MarkFlags::FAN_MARK_ADD, events, rustix::fs::CWD, Some(&path)) {
                // Some kernels have no such events, and an overlay leaves the secret itself out.
                Err(nix::errno::Errno::EINVAL) if !is_shared => {}
                marked => marked?,
            }
        }
        Ok(group)
    }

    fn is_beside(&self, directory: impl AsFd) -> bool {
        let identity =
            |file| rustix::fs::fstat(file).ok().map(|found| (found.st_dev, found.st_ino));
        self.directories.iter().any(|(own, _)| identity(own.as_fd()) == identity(directory.as_fd()))
    }

    fn is_secrets(&self, name: &OsStr) -> bool {
        self.names.iter().any(|secret| secret == name || is_draft_of(secret, name))
    }

    fn delay_for(&self, event: &FanotifyEvent) -> Option<Duration> {
        let name = name_of(event).filter(|name| !self.is_secrets(name))?;
        self.delay(&name, &sys::path_of(&event.fd()?).metadata().ok()?)
    }

    /// How long the job must wait for this file.
    fn delay(&self, name: &OsStr, found: &Metadata) -> Option<Duration> {
        let made =
            found.created().or(found.modified()).ok().filter(|made| *made >= self.started)?;
        let left = DRAFT_TIME.checked_sub(made.elapsed().unwrap_or_default())?;
        sys::lock(&self.jobs_names).get(name).is_none().then_some(left)
    }
}

/// The name that the file has now, or had last.
fn name_of(event: &FanotifyEvent) -> Option<OsString> {
    use std::os::unix::ffi::OsStrExt;
    let path = fs::read_link(sys::path_of(&event.fd()?)).ok()?;
    let name = path.file_name()?.as_bytes();
    Some(OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)).into())
}

/// A job could guess such a name, and be there before the host.
fn is_draft_of(secret: &OsStr, name: &OsStr) -> bool {
    let (secret, name) = (secret.to_string_lossy(), name.to_string_lossy());
    let Some((before, after)) = name.split_once(&*secret).filter(|_| name != secret) else {
        return false;
    };
    let words = [before, after].into_iter().flat_map(|part| part.split(['.', '-', '_', '~', '#']));
    words
        .into_iter()
        .all(|word| DRAFT_WORDS.contains(&word) || word.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_draft_has_the_secrets_name_and_nothing_that_means_more() {
        let is_draft = |name: &str| super::is_draft_of("token".as_ref(), name.as_ref());
        assert!(
            ["token.new", ".token.swp", "token~", "token.tmp.4711", "new-token"].map(is_draft)
                == [true; 5]
        );
        assert!(
            ["token", "tokenizer.py", "token.rs", "token.example", "new"].map(is_draft)
                == [false; 5]
        );
    }
}
