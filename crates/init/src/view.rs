//! The file system as the worker sees it: an empty root, and what it is given mounted in that.

use crate::{Access, Mount, Spec};
use anyhow::{Context, Result};
use egress_kernel::{UserMode, mount};
use egress_sys::{self as sys, Ids};
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::{MountFlags, MountPropagationFlags, UnmountFlags},
};
use std::{
    fs::{self, File},
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    },
    path::{Path, PathBuf},
};

/// Where the root is put together. It is `egress-files`' own, in this namespace.
const ASSEMBLY: &str = "/run/egress";
/// Root's own corner of the private `/run`, for the files that are mounted elsewhere.
const STAGING: &str = "/run/egress/staging";
const DEVICES: [&str; 6] =
    ["/dev/full", "/dev/null", "/dev/random", "/dev/tty", "/dev/urandom", "/dev/zero"];
const LINKS: [(&str, &str); 6] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/stderr", "fd/2"),
    ("/dev/stdin", "fd/0"),
    ("/dev/stdout", "fd/1"),
    ("/var/run", "../run"),
];
/// Only a Docker daemon writes there, and then little.
const RUN_OPTIONS: &str = "mode=755,size=64m,nr_inodes=64k";

enum Source {
    Tree(OwnedFd, Access),
    New(&'static str, MountFlags, String),
    /// A directory that has only the way to the mounts beneath it, so that a write there fails.
    Redirection(Ids),
}

/// Takes [`Spec::shown`]. Call it while still in the supervisor's mount namespace.
pub fn take_shown(spec: &Spec) -> Result<Option<OwnedFd>> {
    let Some((source, _)) = &spec.shown else { return Ok(None) };
    let tree = File::open(source).and_then(mount::copy);
    let tree = tree.with_context(|| format!("cannot open {}", source.display()))?;
    mount::make_read_only(&tree)?;
    Ok(Some(tree))
}

/// Call it in a new copy of the mount namespace of `egress-files`.
pub fn build(spec: &Spec, shown: Option<OwnedFd>) -> Result<()> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // What is mounted over the shared trees later on arrives here, and nothing goes back.
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    let mut sources = sources(spec)?;
    if let Some(((_, target), tree)) = spec.shown.clone().zip(shown) {
        sources.push((target, Source::Tree(tree, Access::ReadOnly)));
    }
    sources.sort_by(|a, b| a.0.cmp(&b.0));
    mount::empty_directory(ASSEMBLY.as_ref(), 0o755)?;
    let mut root =
        Root { top: File::open(ASSEMBLY)?, user: spec.user, mounts: Vec::new(), ways: Vec::new() };
    for (target, source) in sources {
        root.mount(&target, source)
            .with_context(|| format!("cannot mount {}", target.display()))?;
    }
    for (path, target) in
        spec.links.iter().cloned().chain(LINKS.map(|(path, target)| (path.into(), target.into())))
    {
        // One that cannot be made is in a mount that has it already.
        let _ = root.link(&path, &target);
    }
    rustix::process::fchdir(&root.top)?;
    rustix::process::pivot_root(".", ".").context("cannot change to the sandbox's root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    fs::create_dir_all(STAGING)?;
    if matches!(spec.user_mode, UserMode::Daemon { .. }) {
        furnish_for_daemon(spec).context("cannot give the Docker daemon /dev/net/tun")?;
    }
    for (index, (path, text)) in spec.files.iter().enumerate() {
        provide(path, text, &Path::new(STAGING).join(index.to_string()))
            .with_context(|| format!("cannot give the worker its own {}", path.display()))?;
    }
    let read_only = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    for way in root.ways.into_iter().chain([root.top.into()]) {
        rustix::mount::mount_remount(sys::path_of(&way), read_only, "")?;
    }
    Ok(())
}

fn sources(spec: &Spec) -> Result<Vec<(PathBuf, Source)>> {
    let hardened = MountFlags::NODEV | MountFlags::NOEXEC;
    let shared_memory = format!("mode=1777,size={},nr_inodes=64k", spec.shared_memory_bytes);
    let new = [
        ("/proc", Source::New("proc", hardened, String::new())),
        ("/run", Source::New("tmpfs", MountFlags::NODEV, RUN_OPTIONS.into())),
        ("/dev/pts", Source::New("devpts", MountFlags::NOEXEC, "ptmxmode=0666".into())),
        ("/dev/shm", Source::New("tmpfs", MountFlags::NODEV, shared_memory)),
    ];
    let mut sources: Vec<_> =
        new.into_iter().map(|(target, source)| (target.into(), source)).collect();
    sources.extend(spec.ways.iter().map(|way| (way.clone(), Source::Redirection(spec.user))));
    let scratch = tempfile::tempdir_in(&spec.scratch)?.keep();
    let mut own = Vec::new();
    for (name, target) in [("tmp", "/tmp"), ("var-tmp", "/var/tmp")] {
        let directory = scratch.join(name);
        fs::create_dir(&directory)?;
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o1777))?;
        own.push(Mount::own(directory, target.as_ref()));
    }
    // A user may own some of the cgroups in `/sys`.
    own.extend(
        DEVICES.iter().chain(&["/sys"]).map(|path| Mount::read_only(path.into(), path.as_ref())),
    );
    for Mount { source, target, access } in own.iter().chain(&spec.mounts) {
        let open = || {
            let tree = mount::copy(mount::locate(source)?)?;
            (*access == Access::ReadOnly)
                .then(|| mount::make_read_only(&tree))
                .transpose()
                .map(|_| tree)
        };
        let tree = open().with_context(|| format!("cannot open {}", target.display()))?;
        sources.push((target.clone(), Source::Tree(tree, *access)));
    }
    Ok(sources)
}

struct Root {
    top: File,
    user: Ids,
    /// Each so far, and whether it is the job's own.
    mounts: Vec<(PathBuf, bool)>,
    ways: Vec<OwnedFd>,
}

impl Root {
    fn mount(&mut self, target: &Path, source: Source) -> Result<()> {
        self.open_the_way(target)?;
        let is_own = matches!(source, Source::Tree(_, Access::Own));
        match source {
            Source::Tree(tree, _) => {
                let tree = File::from(tree);
                mount::attach(&tree, self.make_place(target, tree.metadata()?.is_dir())?)?
            }
            Source::New(kind, flags, options) => {
                mount::new(kind, &sys::path_of(&self.make_place(target, true)?), flags, &options)?
            }
            // Git uses no checkout whose top belongs to another user.
            Source::Redirection(Ids { uid, gid }) => {
                let options = format!("mode=755,uid={uid},gid={gid}");
                mount::new(
                    "tmpfs",
                    &sys::path_of(&self.make_place(target, true)?),
                    MountFlags::NODEV,
                    &options,
                )?;
                self.ways.push(self.make_place(target, true)?);
            }
        }
        self.mounts.push((target.into(), is_own));
        Ok(())
    }

    /// The worker could see nothing in a parent that it may not enter, so an empty one will do.
    fn open_the_way(&mut self, target: &Path) -> Result<()> {
        let user = self.user;
        let is_closed = |parent: &&Path| {
            let found = mount::locate_beneath(&self.top, relative(parent))
                .and_then(|place| File::from(place).metadata());
            found.is_ok_and(|found| {
                found.uid() != user.uid
                    && found.mode() & 0o001 == 0
                    && (found.gid() != user.gid || found.mode() & 0o010 == 0)
            })
        };
        let parents: Vec<_> = target.ancestors().skip(1).collect();
        parents
            .into_iter()
            .rev()
            .find(is_closed)
            .map_or(Ok(()), |closed| self.mount(closed, Source::Redirection(user)))
    }

    fn make_place(&self, target: &Path, is_directory: bool) -> std::io::Result<OwnedFd> {
        let is_in_own = self
            .mounts
            .iter()
            .rfind(|(above, _)| target.starts_with(above))
            .is_some_and(|(_, is_own)| *is_own);
        mount::make_place(&self.top, relative(target), is_directory, is_in_own.then_some(self.user))
    }

    fn link(&self, path: &Path, target: &Path) -> std::io::Result<()> {
        let parent = self.make_place(path.parent().unwrap_or(path), true)?;
        symlink(target, sys::path_of(&parent).join(path.file_name().unwrap_or_default()))
    }
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
}

/// The host's own device may be for root alone.
fn furnish_for_daemon(spec: &Spec) -> Result<()> {
    fs::create_dir_all("/dev/net")?;
    mount::new("tmpfs", Path::new("/dev/net"), MountFlags::NOEXEC, "mode=755")?;
    rustix::fs::mknodat(
        CWD,
        "/dev/net/tun",
        FileType::CharacterDevice,
        Mode::empty(),
        rustix::fs::makedev(10, 200),
    )?;
    fs::set_permissions("/dev/net/tun", fs::Permissions::from_mode(0o666))?;
    Ok(chown("/run", Some(spec.user.uid), Some(spec.user.gid))?)
}

fn provide(path: &Path, text: &[u8], staged: &Path) -> Result<()> {
    fs::write(staged, text)?;
    let place = mount::make_place(File::open("/")?, relative(path), false, None)?;
    Ok(mount::cover(mount::locate(staged)?, place)?)
}
