//! The worker's home: a copy that is thrown away, without the user's keys.

use super::{Spec, view::STAGING};
use crate::kernel::mount;
use anyhow::Result;
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::MountFlags,
};
use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, chown},
    },
    path::{Path, PathBuf},
};

/// Lets tools write their caches to `home`, in memory and for this job only. The overlay also has
/// inodes of its own, so no socket there leads to the host's, whenever it was made.
pub fn overlay(home: &Path, absent: &[PathBuf]) -> Result<()> {
    let lower = File::from(mount::locate(home)?);
    let found = lower.metadata()?;
    let (upper, work) = (format!("{STAGING}/home"), format!("{STAGING}/work"));
    fs::create_dir(&work)?;
    copy_directory(&found, upper.as_ref())?;
    for relative in absent.iter().filter_map(|path| path.strip_prefix(home).ok()) {
        leave_out(relative, home, upper.as_ref())?;
    }
    // By descriptor, since a comma or a colon in its name would be taken for a separator.
    let options = format!(
        "lowerdir=/proc/self/fd/{},upperdir={upper},workdir={work},redirect_dir=on",
        lower.as_raw_fd()
    );
    mount::new("overlay", home, MountFlags::NODEV, &options)
}

/// In place of the user's own, whose private keys are then out of sight too.
pub fn provide_nss(home: &Path, Spec { user, nss_database, workspace, .. }: &Spec) -> Result<()> {
    let own = |path: &Path| chown(path, Some(user.uid), Some(user.gid));
    let (parent, directory) = (home.join(".pki"), home.join(".pki/nssdb"));
    for place in [&parent, &directory] {
        match place.symlink_metadata() {
            // It could lead anywhere, and what is made in the workspace would outlast the job.
            Ok(found) if !found.is_dir() || workspace.starts_with(place) => return Ok(()),
            Ok(_) => {}
            Err(_) => fs::create_dir(place).and_then(|()| own(place))?,
        }
    }
    mount::empty_directory(&directory, 0o700)?;
    let copy = directory.join(nss_database.file_name().unwrap_or_default());
    fs::copy(nss_database, &copy)?;
    Ok(own(&copy).and(own(&directory))?)
}

/// Gives the upper layer the mark for a removed file, which holds whatever the host does later.
fn leave_out(relative: &Path, home: &Path, upper: &Path) -> Result<()> {
    let parents: Vec<_> = relative.ancestors().skip(1).collect();
    for parent in parents.into_iter().rev() {
        let (lower, own) = (home.join(parent).symlink_metadata(), upper.join(parent));
        match (lower, own.symlink_metadata()) {
            (_, Ok(made)) if made.is_dir() => {}
            (Ok(lower), Err(_)) if lower.is_dir() => copy_directory(&lower, &own)?,
            // There is nothing beneath it, or it is left out itself.
            _ => return Ok(()),
        }
    }
    match rustix::fs::mknodat(
        CWD,
        upper.join(relative),
        FileType::CharacterDevice,
        Mode::empty(),
        0,
    ) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}

fn copy_directory(like: &fs::Metadata, path: &Path) -> std::io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, like.permissions())?;
    chown(path, Some(like.uid()), Some(like.gid()))
}
