//! The host's mounts that make set-ID files harmless in a tree that containers can write.
//!
//! Runs can share a tree or nest theirs, and taking one mount away takes those in it too. So all are
//! in one list, and each stays until no run needs any that it overlaps.

use crate::state::lock_file;
use anyhow::{Context, Result};
use egress_kernel::mount;
use serde::{Deserialize, Serialize};
use serde_with::{FromInto, serde_as};
use std::{
    ffi::OsString,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

#[serde_as]
#[derive(Serialize, Deserialize)]
struct Mounted {
    #[serde_as(as = "FromInto<OsString>")]
    tree: PathBuf,
    id: u64,
    /// It is needed while this file exists.
    note: PathBuf,
}

pub fn add(tree: &Path, note: &Path) -> Result<()> {
    let add = || {
        let (list, place) = (open()?, mount::locate(tree)?);
        let copy = mount::copy_without_set_id(&place)?;
        append(&list, &Mounted { tree: tree.into(), id: mount::id(&copy)?, note: note.into() })?;
        anyhow::Ok(mount::attach(copy, place)?)
    };
    add().with_context(|| format!("cannot mount {tree:?} nosuid"))
}

pub fn remove_unneeded() -> Result<()> {
    let list = open()?;
    let all: Vec<Mounted> =
        serde_json::Deserializer::from_reader(&list).into_iter().collect::<Result<_, _>>()?;
    let overlaps = |a: &Path, b: &Path| a.starts_with(b) || b.starts_with(a);
    let is_needed = |one: &&Mounted| {
        all.iter().any(|other| overlaps(&one.tree, &other.tree) && other.note.exists())
    };
    let (needed, unneeded): (Vec<_>, Vec<_>) = all.iter().partition(is_needed);
    let remove = |Mounted { tree, id, .. }: &Mounted| match mount::locate(tree) {
        Ok(place) if mount::id(&place)? == *id => {
            mount::detach(place).with_context(|| format!("cannot unmount {tree:?}"))
        }
        // Someone else has taken it away, and what is there now is not ours.
        _ => Ok(()),
    };
    let removed = unneeded.into_iter().rev().map(remove).fold(Ok(()), Result::and);
    list.set_len(0)?;
    needed.into_iter().try_for_each(|one| append(&list, one)).and(removed)
}

/// Locked until it is dropped.
fn open() -> Result<File> {
    let list = lock_file("nosuid")?;
    list.lock()?;
    Ok(list)
}

fn append(mut list: &File, one: &Mounted) -> Result<()> {
    Ok(list.write_all(&serde_json::to_vec(one)?)?)
}
