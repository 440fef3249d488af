//! The only sockets of the host's that the kernel lets a job reach.

use super::{Bound, caller::identity};
use anyhow::{Context, Result};
use egress_kernel::{Cgroup, UnixSockets, mount};
use std::{
    collections::BTreeMap,
    fs::File,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    thread::JoinHandle,
};

pub struct Reachable {
    programs: UnixSockets,
    /// The host can make a socket anew in a tree, so each is known by its path.
    allowed: BTreeMap<PathBuf, File>,
}

/// The programs are loaded while the job's mounts are made.
pub struct Loading(JoinHandle<Result<UnixSockets>>);

impl Loading {
    pub fn start() -> Self {
        Self(std::thread::spawn(UnixSockets::load))
    }

    /// `None` on a kernel that cannot do this, where the gate's own checks are all that there is.
    pub fn attach(self, cgroup: &Path) -> Option<Reachable> {
        let programs = self
            .0
            .join()
            .ok()?
            .and_then(|programs| programs.attach(&Cgroup::create(cgroup)?).map(|()| programs));
        let programs =
            programs.inspect_err(|error| tracing::debug!("no hooks on sockets: {error:#}"));
        Some(Reachable { programs: programs.ok()?, allowed: BTreeMap::new() })
    }
}

impl Reachable {
    /// Allows the sockets that are mounted by themselves.
    pub fn allow_mounted(&mut self, sources: &[PathBuf]) -> Result<()> {
        sources.iter().try_for_each(|source| {
            self.allow(source, mount::locate(source)?.into())
                .with_context(|| format!("cannot let the job reach {source:?}"))
        })
    }

    /// Allows whatever sockets the trees have at these paths now.
    pub fn allow_named(&mut self, trees: &[Bound], paths: &[PathBuf]) {
        for path in paths {
            // What fails here is tried again, and until then the socket is refused.
            let _ = Bound::open_raw(trees, path).map(|file| self.allow(path, file));
        }
    }

    fn allow(&mut self, path: &Path, file: File) -> Result<()> {
        let is_it = |other: &File| identity(other) == identity(&file);
        if !file.metadata()?.file_type().is_socket() || self.allowed.values().any(is_it) {
            return Ok(());
        }
        self.allowed.remove(path).map(|old| self.programs.forbid(old)).transpose()?;
        self.programs.allow(&file)?;
        self.allowed.insert(path.into(), file);
        Ok(())
    }
}
