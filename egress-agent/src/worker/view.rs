//! The file system as the worker sees it.

use super::{PRIVATE_DIRECTORIES, PRIVATE_HOME, Spec, guard::Guards, mount, workspace::Workspace};
use anyhow::{Context, Result};
use rustix::{
    fs::Mode,
    mount::{MountFlags, MountPropagationFlags},
};
use std::{
    fs,
    os::unix::fs::{DirBuilderExt, chown},
    path::Path,
};

/// Root's own corner of the private `/run`, for the files that are mounted elsewhere.
const STAGING: &str = "/run/egress/staging";

pub struct View {
    pub guards: Guards,
    /// The workspace's files are stored under another ID than the worker's.
    pub writes_as_another: bool,
}

/// Call it in a new mount namespace.
pub fn build(spec: &Spec) -> Result<View> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // The host's later mounts and unmounts still arrive here, and none of these reach the host.
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
    )?;
    mount::new("proc", Path::new("/proc"), MountFlags::NODEV | MountFlags::NOEXEC, "")?;
    // Taken first, since it may lie in a directory that is about to be covered.
    let workspace = Workspace::detach(spec)?;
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
    // A user may own cgroups, and could move a process to one of them.
    mount::make_read_only(mount::locate(Path::new("/sys"))?)
        .context("cannot make /sys read-only")?;
    let writes_as_another = workspace.attach(spec)?;

    fs::create_dir_all(PRIVATE_HOME)?;
    chown(PRIVATE_HOME, Some(spec.user.uid), Some(spec.user.gid))?;
    fs::DirBuilder::new().mode(0o700).create(STAGING)?;
    for (index, (path, text)) in spec.files.iter().enumerate() {
        provide(path, text, &Path::new(STAGING).join(index.to_string()))
            .with_context(|| format!("cannot give the worker its own {}", path.display()))?;
    }
    Ok(View { guards: Guards::place(spec, Path::new(STAGING))?, writes_as_another })
}

fn provide(path: &Path, text: &str, staged: &Path) -> Result<()> {
    if path.starts_with("/run") {
        path.parent().map(fs::create_dir_all).transpose()?;
        return Ok(fs::write(path, text)?);
    }
    fs::write(staged, text)?;
    Ok(mount::cover(mount::locate(staged)?, mount::locate(path)?)?)
}
