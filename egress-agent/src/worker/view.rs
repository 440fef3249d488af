//! The file system as the worker sees it.

use super::{
    PRIVATE_DIRECTORIES, PRIVATE_HOME, Rank, Spec, Tree, guard::Guards, home, tree::Detached,
};
use crate::kernel::mount;
use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::{MountFlags, MountPropagationFlags},
};
use std::{
    fs,
    os::unix::fs::{DirBuilderExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

/// Root's own corner of the private `/run`, for the files that are mounted elsewhere.
pub(super) const STAGING: &str = "/run/egress/staging";

pub struct View {
    pub guards: Guards,
    /// The workspace's files are stored under another ID than the worker's.
    pub writes_as_another: bool,
}

/// Call it in a new mount namespace.
pub fn build(spec: &Spec) -> Result<View> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // A mount that the host made later would arrive writable.
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // What the worker could write outside its workspace, the host would later run. This covers the
    // cgroups too, some of which a user may own. The workspace is taken first, to stay as it is.
    let workspace =
        Tree { source: spec.workspace.clone(), target: spec.workspace.clone(), is_writable: true };
    let trees: Vec<_> =
        spec.trees.iter().chain([&workspace]).map(Detached::new).collect::<Result<_>>()?;
    mount::make_read_only(mount::locate(Path::new("/"))?)
        .context("cannot make the host's files read-only")?;
    mount::new("proc", Path::new("/proc"), MountFlags::NODEV | MountFlags::NOEXEC, "")?;
    let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    for (directory, mode) in
        PRIVATE_DIRECTORIES.map(|(directory, mode)| (Path::new(directory), mode))
    {
        if is_directory(directory) {
            mount::empty_directory(directory, mode)?;
        }
    }
    for (kind, directory, options) in
        [("devpts", "/dev/pts", "ptmxmode=0666"), ("mqueue", "/dev/mqueue", "")]
    {
        if is_directory(Path::new(directory)) {
            mount::new(kind, Path::new(directory), MountFlags::NOEXEC, options)?;
        }
    }
    fs::create_dir_all(PRIVATE_HOME)?;
    chown(PRIVATE_HOME, Some(spec.user.uid), Some(spec.user.gid))?;
    fs::DirBuilder::new().mode(0o700).create(STAGING)?;
    if let Some(home) = &spec.home {
        home::overlay(home, &spec.key_files).with_context(|| {
            format!(
                "cannot overlay {}; pass `--env HOME={PRIVATE_HOME}` to do without it",
                home.display()
            )
        })?;
        // Beside the workspace, as in `../.git`, a write should fail and not seem to work.
        let top = spec.workspace.ancestors().skip(1).find(|parent| parent.parent() == Some(home));
        top.map(mount::locate).transpose()?.map(|top| mount::cover(&top, &top)).transpose()?;
    }
    // Of a directory of keys, only the part that was asked for is shown.
    let is_wanted = |keys: &&PathBuf| {
        spec.trees.iter().chain([&workspace]).any(|tree| tree.target.starts_with(keys))
    };
    let (mut opened, keys): (Vec<_>, Vec<_>) = spec.key_files.iter().partition(is_wanted);
    let mut writes_as_another = false;
    for tree in trees {
        // Any earlier, a tree above it would bring its keys back.
        for directory in opened.extract_if(.., |keys| tree.target().starts_with(keys)) {
            if is_directory(directory) {
                mount::empty_directory(directory, 0o755)?;
            }
        }
        writes_as_another |= tree.attach(spec)?;
    }
    if matches!(spec.rank, Rank::Daemon { .. }) {
        furnish_for_daemon(spec).context("cannot give the Docker daemon /dev/net/tun")?;
    }
    for (index, (path, text)) in spec.files.iter().enumerate() {
        provide(path, text, &Path::new(STAGING).join(index.to_string()))
            .with_context(|| format!("cannot give the worker its own {}", path.display()))?;
    }
    // In a home that `--rw` names, it would outlast the job.
    let is_copy = |home: &&PathBuf| !spec.trees.iter().any(|tree| home.starts_with(&tree.target));
    for home in
        spec.home.iter().filter(is_copy).map(PathBuf::as_path).chain([Path::new(PRIVATE_HOME)])
    {
        home::provide_nss(home, spec).context("cannot give the worker its NSS database")?;
    }
    // Where a link leads is listed too.
    let hidden: Vec<_> = spec
        .hidden
        .iter()
        .chain(keys.into_iter().filter(|path| !path.is_symlink()))
        .cloned()
        .collect();
    Ok(View { guards: Guards::place(spec, &hidden, Path::new(STAGING))?, writes_as_another })
}

/// The host's own device may be for root alone.
fn furnish_for_daemon(spec: &Spec) -> Result<()> {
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
    if path.starts_with("/run") {
        path.parent().map(fs::create_dir_all).transpose()?;
        return Ok(fs::write(path, text)?);
    }
    fs::write(staged, text)?;
    Ok(mount::cover(mount::locate(staged)?, mount::locate(path)?)?)
}
