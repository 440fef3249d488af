//! The host's files that a job has taken away for as long as it runs.
//!
//! Each has a receipt beside its copy, so that the next run puts it back if this one is killed.

use super::held::{self, Held};
use crate::{Worker, stage::Stage, tree};
use anyhow::{Context, Result};
use egress_kernel::mount;
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

/// The directory of a job's that has its versions of files, and the copies of those that are set aside.
pub const DIRECTORY: &str = "held-now";
const RECEIPT: &str = "aside";

#[derive(Serialize, Deserialize)]
struct Receipt {
    worker: Worker,
    tree: OsString,
    path: OsString,
    is_guarded: bool,
}

/// Copies the host's version to the place of the job's, and has both that and a receipt on disk.
pub fn store(held: &Held, worker: &Worker) -> io::Result<()> {
    held::copy_tree(&held.hosts(), &held.own, |_| true)?;
    if held.own.is_dir() {
        let mode = held.hosts().metadata()?.permissions().mode();
        fs::set_permissions(&held.own, fs::Permissions::from_mode(mode & 0o777 | 0o700))?;
    }
    let receipt = Receipt {
        worker: worker.clone(),
        tree: held.tree.clone().into(),
        path: held.path.clone().into(),
        is_guarded: held.is_gone,
    };
    let path = held.own.with_added_extension(RECEIPT);
    fs::write(&path, serde_json::to_vec(&receipt)?)?;
    let copies = walkdir::WalkDir::new(&held.own).follow_root_links(false).into_iter().flatten();
    let copies = copies.filter(|entry| !entry.path_is_symlink()).map(walkdir::DirEntry::into_path);
    copies
        .chain(path.ancestors().take(2).map(Path::to_owned))
        .flat_map(File::open)
        .try_for_each(|file| file.sync_all())
}

/// Returns whether the host lacked it.
pub fn put_back(held: &Held) -> io::Result<bool> {
    let is_back = restore(&held.own, &held.hosts(), held.is_gone)?;
    discard(held).map(|()| is_back)
}

pub fn discard(held: &Held) -> io::Result<()> {
    fs::remove_file(held.own.with_added_extension(RECEIPT))
}

/// Puts back what the killed run of this directory had set aside.
pub fn recover(job: &Path, stage: &mut Stage, notes: &mut Vec<String>) -> Result<()> {
    let entries = job.join(DIRECTORY).read_dir().into_iter().flatten().flatten();
    let is_receipt = |path: &PathBuf| path.extension().is_some_and(|ending| ending == RECEIPT);
    for file in entries.map(|entry| entry.path()).filter(is_receipt) {
        // One that is not whole was being written, and then nothing had been taken away.
        let Ok(Receipt { worker, tree, path, is_guarded }) =
            serde_json::from_slice(&fs::read(&file)?)
        else {
            continue;
        };
        let (tree, path) = (Path::new(&tree), Path::new(&path));
        let mut bring = || {
            let top = File::open(stage.add(tree::open_writable(tree, &worker)?.0)?)?;
            let copies =
                stage.add(mount::copy_without_symlinks(mount::locate(&job.join(DIRECTORY))?)?)?;
            let relative = path.strip_prefix(tree)?;
            let (parent, name) =
                relative.parent().zip(relative.file_name()).context("it has no name")?;
            let Some(parent) = sys::if_found(mount::locate_beneath(top, parent))? else {
                return Ok(false);
            };
            let (copy, place) = (
                copies.join(file.file_stem().unwrap_or_default()),
                sys::path_of(&parent).join(name),
            );
            anyhow::Ok(sys::as_user(worker.ids, || restore(&copy, &place, is_guarded))?)
        };
        if tree.exists() && bring().with_context(|| format!("cannot put {path:?} back"))? {
            notes.push(format!(
                "put back {path:?}, which the job of a run that was killed had taken away"
            ));
        }
        fs::remove_file(file)?;
    }
    Ok(())
}

/// What the host has made at `place` meanwhile stays. Nothing is put back in a directory that is gone.
fn restore(copy: &Path, place: &Path, is_guarded: bool) -> io::Result<bool> {
    let found = |path: &Path| path.symlink_metadata().ok();
    let is_directory = |path: &Path| found(path).is_some_and(|found| found.is_dir());
    // A job may have made a directory anew under a name that is not guarded.
    let merges = is_guarded && is_directory(copy) && is_directory(place);
    let has_parent = place.parent().and_then(|parent| rustix::fs::stat(parent).ok());
    if found(place).is_some() && !merges && !held::is_placeholder_at(place)
        || has_parent.is_none_or(|parent| parent.st_nlink == 0)
    {
        return Ok(false);
    }
    let is_missing = |relative: &Path| {
        found(&place.join(relative)).is_none()
            || is_directory(&place.join(relative)) && is_directory(&copy.join(relative))
    };
    Ok(sys::if_found(held::copy_tree(copy, place, is_missing))?.is_some())
}
