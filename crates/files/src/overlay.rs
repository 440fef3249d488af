//! Overlays of the host's directories. One has inodes of its own, so no socket in it leads to the
//! host's, and a file that is left out of it stays out, whatever the host does later.

use anyhow::Result;
use egress_kernel::mount;
use egress_sys as sys;
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::MountFlags,
};
use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
};

/// Where an overlay keeps what the job changes. Both are on one mount.
pub struct Changes {
    pub upper: PathBuf,
    pub work: PathBuf,
    /// They are thrown away, so they need never be flushed to disk.
    pub is_volatile: bool,
}

/// Mounts at `place` an overlay of `source` without the relative paths in `absent`. With no
/// `changes`, it is read-only.
pub fn mount(
    source: &Path,
    absent: &[&Path],
    changes: Option<&Changes>,
    place: &Path,
) -> Result<()> {
    let like_source = source.metadata()?;
    let top = place.with_added_extension("top");
    make_like(&like_source, &top)?;
    fs::create_dir_all(place)?;
    for relative in absent {
        leave_out(relative, source, &top)?;
    }
    // By descriptor, since a comma or a colon in a name would be taken for a separator.
    let mut layers = vec![mount::locate(source)?];
    let mut options = format!("lowerdir={}:{}", top.display(), sys::path_of(&layers[0]).display());
    if let Some(Changes { upper, work, is_volatile }) = changes {
        upper.parent().map(fs::create_dir_all).transpose()?;
        make_like(&like_source, upper)?;
        fs::create_dir_all(work)?;
        layers.extend([mount::locate(upper)?, mount::locate(work)?]);
        let [upper, work] = [1, 2].map(|index| sys::path_of(&layers[index]));
        options += &format!(",upperdir={},workdir={}", upper.display(), work.display());
        options += ",redirect_dir=on,index=off,metacopy=off";
        options += if *is_volatile { ",volatile" } else { "" };
    }
    // With more flags than the host's own mount has, a container could not bind a file of it.
    let options = std::ffi::CString::new(options)?;
    let flags = if changes.is_some() {
        MountFlags::NODEV | MountFlags::NOSUID
    } else {
        MountFlags::empty()
    };
    Ok(rustix::mount::mount("overlay", place, "overlay", flags, &*options)?)
}

/// Gives the top layer the mark for a removed file.
fn leave_out(relative: &Path, source: &Path, top: &Path) -> Result<()> {
    let mut marked = relative;
    let parents: Vec<_> = relative.ancestors().skip(1).collect();
    for parent in parents.into_iter().rev() {
        match (source.join(parent).symlink_metadata(), top.join(parent).symlink_metadata()) {
            (_, Ok(made)) if made.is_dir() => {}
            // It is left out itself.
            (_, Ok(_)) => return Ok(()),
            (Ok(lower), Err(_)) if lower.is_dir() => make_like(&lower, &top.join(parent))?,
            _ => {
                marked = parent;
                break;
            }
        }
    }
    let _ = fs::remove_dir_all(top.join(marked));
    match rustix::fs::mknodat(CWD, top.join(marked), FileType::CharacterDevice, Mode::empty(), 0) {
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}

fn make_like(like: &fs::Metadata, path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, like.permissions())?;
    chown(path, Some(like.uid()), Some(like.gid()))
}

/// An overlay has only the one file system, so each mount beneath these needs its own.
pub fn with_mounts_beneath(directories: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
    let points = mount::table("self")?.into_iter().map(|mount| mount.mount_point);
    let beneath =
        points.filter(|point| directories.iter().any(|directory| point.starts_with(directory)));
    let is_plain =
        |point: &PathBuf| mount::locate(point).is_ok() && (point.is_dir() || point.is_file());
    Ok(beneath.filter(is_plain).chain(directories.iter().cloned()).collect())
}
