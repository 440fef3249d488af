//! Tells the job's own sockets in a shared tree from the host's, which it may not connect to.

use super::{Bound, Gate, Loading, caller::Caller};
use egress_kernel::{mount, notifications::Answer};
use egress_sys as sys;
use lru::LruCache;
use rustix::io::Errno;
use std::{
    fs::Metadata,
    io,
    num::NonZeroUsize,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_BEING_BOUND: usize = 64;
/// A call that has not made its socket by then has failed.
const BINDING_TIME: Duration = Duration::from_secs(2);

/// An inode's number is used again, but then with another time of birth.
type Identity = (u64, u64, Option<SystemTime>);

pub struct OwnSockets {
    known: LruCache<Identity, ()>,
    /// The host's paths that were free when the job last asked to bind them.
    being_bound: Vec<(PathBuf, Instant)>,
}

impl OwnSockets {
    pub fn new() -> Self {
        Self { known: LruCache::new(REMEMBERED), being_bound: Vec::new() }
    }

    /// Call it before each of the job's calls, since that may move a new socket.
    pub fn settle(&mut self, trees: &[Bound]) {
        self.being_bound.retain(|(path, asked)| {
            let found = Bound::open_raw(trees, path).and_then(|file| file.metadata());
            found.map(|found| self.known.put(identity(&found), ())).is_err()
                && asked.elapsed() < BINDING_TIME
        });
    }

    fn contains(&mut self, socket: &Metadata) -> bool {
        self.known.get(&identity(socket)).is_some()
    }
}

impl Gate {
    /// Call it before the job's first call is answered.
    pub fn confine_sockets(&mut self, loading: Loading, cgroup: &Path) {
        self.reachable = loading.attach(cgroup);
        self.allow_named_sockets();
    }

    /// `sources` are those of the mounts of a process 1.
    pub fn allow_mounted_sockets(&mut self, sources: &[PathBuf]) -> anyhow::Result<()> {
        self.reachable.iter_mut().try_for_each(|reachable| reachable.allow_mounted(sources))
    }

    pub(super) fn allow_named_sockets(&mut self) {
        if let Some(reachable) = &mut self.reachable {
            reachable.allow_named(&self.trees, &self.named_sockets);
        }
    }

    pub(super) fn bind(&mut self, caller: Caller, address: u64, length: u32) -> io::Result<Answer> {
        let entry = caller
            .read_socket_path(address, length)
            .ok()
            .flatten()
            .and_then(|named| self.resolve(caller, &named, false).ok()?);
        let Some(entry) = entry else { return Ok(Answer::Continue) };
        let Some(site) = self.site_of(&entry)? else { return Ok(Answer::Continue) };
        // Git takes even a socket for a repository's `refs`.
        self.check_new_repository(&site)?;
        let is_free = entry.reachable().symlink_metadata().is_err();
        if is_free && self.sockets.being_bound.len() < MAX_BEING_BOUND {
            self.sockets.being_bound.push((site.path, Instant::now()));
        }
        Ok(Answer::Continue)
    }

    pub(super) fn connect(
        &mut self,
        caller: Caller,
        address: u64,
        length: u32,
    ) -> io::Result<Answer> {
        match self.socket_at(caller, address, length)? {
            Some((_, None)) => Err(Errno::NOENT.into()),
            Some((path, Some(found))) if self.is_hosts_socket(&path, &found) => {
                self.note(format!("kept the job from the host's socket {path:?}; to let it connect, pass `--rw {path:?}`"));
                Err(Errno::ACCESS.into())
            }
            Some(_) => {
                self.allow_named_sockets();
                Ok(Answer::Continue)
            }
            None => Ok(Answer::Continue),
        }
    }

    /// One that a flag names is the job's to use.
    pub(super) fn is_hosts_socket(&mut self, path: &Path, found: &Metadata) -> bool {
        self.sockets.settle(&self.trees);
        found.file_type().is_socket()
            && !self.sockets.contains(found)
            && !self.named_sockets.iter().any(|named| named == path)
    }

    /// If the address is a path in a shared tree: the host's path, and what is there.
    fn socket_at(
        &self,
        caller: Caller,
        address: u64,
        length: u32,
    ) -> io::Result<Option<(PathBuf, Option<Metadata>)>> {
        let Some(named) = caller.read_socket_path(address, length)? else { return Ok(None) };
        let Some(entry) = self.resolve(caller, &named, true)? else { return Ok(None) };
        let directory = self.directory_of(&entry)?;
        let found = sys::path_of(&entry.directory).join(&entry.name).symlink_metadata().ok();
        // A mask answers for itself.
        let is_raw = |_: &PathBuf| !mount::is_mount_point(&entry.directory, &entry.name);
        Ok(directory.filter(is_raw).map(|directory| (directory.join(&entry.name), found)))
    }
}

fn identity(socket: &Metadata) -> Identity {
    (socket.dev(), socket.ino(), socket.created().ok())
}
