//! Links that keep enforcing when no process of egress is left.

use super::{Links, assembly};
use anyhow::{Context, Result};
use egress_sys as sys;
use rustix::mount::{self, MountFlags, UnmountFlags};
use std::{
    fs, io,
    path::{Path, PathBuf},
};

/// A file system of our own, since `/sys/fs/bpf` need not be mounted.
const ROOT: &str = "/run/egress/bpf";

/// It is part of a pinned map's name. Raise it when the layout of one changes, or what its numbers mean.
const MAP_VERSION: u32 = 1;
const _: () = assert!(size_of::<egress_common::Denial>() == 52, "raise MAP_VERSION");

/// The pins of one sandbox, by its ID. 0 stands for the host's.
pub struct Pins(PathBuf);

impl Pins {
    pub fn of(sandbox: u32) -> Self {
        Self(Path::new(ROOT).join(sandbox.to_string()))
    }

    /// Those of the programs that know cgroups by their paths.
    pub fn of_anchor() -> Self {
        Self(Path::new(ROOT).join("anchor"))
    }

    /// It exists while there are containers, whose programs need no pin.
    pub fn of_containers() -> Self {
        Self(Path::new(ROOT).join("containers"))
    }

    /// Those that belong to no one sandbox.
    pub fn shared() -> [Self; 3] {
        [Self::of(0), Self::of_anchor(), Self::of_containers()]
    }

    /// Where a map is pinned. It goes with the file system.
    pub(crate) fn path_of_map(name: &str) -> PathBuf {
        Path::new(ROOT).join(format!("{name}-{MAP_VERSION}"))
    }

    /// The sandboxes that have any.
    pub fn all() -> Vec<u32> {
        let entries = fs::read_dir(ROOT).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|id| *id != 0)
            .collect()
    }

    pub fn have_a_place() -> bool {
        nix::sys::statfs::statfs(ROOT)
            .is_ok_and(|found| found.filesystem_type() == nix::sys::statfs::BPF_FS_MAGIC)
    }

    pub fn exist(&self) -> bool {
        self.0.exists()
    }

    /// Returns the name of this set of pins, for [`Self::keep_only`].
    pub fn add(&self, links: Links) -> Result<String> {
        let name = sys::random_hex::<8>()?;
        let set = self.0.join(&name);
        let pin = || {
            if !Self::have_a_place() {
                fs::create_dir_all(ROOT)?;
                mount::mount(
                    "bpf",
                    ROOT,
                    "bpf",
                    MountFlags::NOSUID | MountFlags::NOEXEC,
                    c"mode=700",
                )?;
            }
            fs::create_dir_all(&set)?;
            for (index, link) in links.of_cgroups.into_iter().enumerate() {
                link.pin(set.join(index.to_string()))?;
            }
            for (index, link) in links.of_netfilter.iter().enumerate() {
                assembly::pin(link, &set.join(format!("netfilter-{index}")))?;
            }
            anyhow::Ok(name)
        };
        pin().with_context(|| format!("cannot pin the eBPF programs in {ROOT}"))
    }

    /// Detaches the programs of every other set.
    pub fn keep_only(&self, sets: &[&str]) -> io::Result<()> {
        for set in fs::read_dir(&self.0).into_iter().flatten() {
            let set = set?;
            if !sets.iter().any(|kept| set.file_name() == *kept) {
                for pin in fs::read_dir(set.path())? {
                    detach(&pin?.path())?;
                }
                fs::remove_dir_all(set.path())?;
            }
        }
        if sets.is_empty() && self.0.exists() { fs::remove_dir(&self.0) } else { Ok(()) }
    }

    /// Removes the file system, if no pin is left in it.
    pub fn tidy() -> io::Result<()> {
        let is_empty = Self::all().is_empty() && !Self::shared().iter().any(Self::exist);
        if Self::have_a_place() && is_empty {
            mount::unmount(ROOT, UnmountFlags::DETACH)?;
            fs::remove_dir(ROOT)?;
        }
        Ok(())
    }
}

/// Removing a pin alone leaves the link to a worker thread of the kernel, some milliseconds later.
/// Closing its last descriptor ends it at once, so this holds one while the pin goes.
fn detach(pin: &Path) -> io::Result<()> {
    aya::programs::links::PinnedLink::from_pin(pin).map_err(io::Error::other)?.unpin().map(drop)
}
