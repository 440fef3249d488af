//! What each sandbox holds, stored apart from the rest of it.
//!
//! A sandbox whose own files are damaged or lost cannot be served, but by this it stays sealed. One
//! copy is in the state directory, to last through a reboot. The other lasts as long as the pins
//! do, in case that whole directory is lost.

use super::Targets;
use crate::state::{
    RUN_DIR,
    directory::{SEAL_ENDING, StateDir},
};
use anyhow::Result;
use egress_sys as sys;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

/// All that can be read, by sandbox ID.
pub fn load(state: &StateDir) -> Result<BTreeMap<u32, Targets>> {
    let lasting = state.names_ending_in(SEAL_ENDING)?.into_iter().filter_map(|id| {
        Some((id.parse().ok()?, state.read_private(&format!("{id}{SEAL_ENDING}")).ok()??))
    });
    Ok(lasting.filter_map(parse).chain(in_force()).collect())
}

/// Returns what has been sealed since the host booted, from whichever state directory.
pub fn in_force() -> impl Iterator<Item = (u32, Targets)> {
    running().filter_map(|(id, path)| parse((id, fs::read_to_string(path).ok()?)))
}

/// It writes only a copy that differs.
pub fn store(state: &StateDir, id: u32, targets: &Targets) -> Result<()> {
    if !targets.need_sealing() {
        return forget(state, id);
    }
    let (name, text) = (format!("{id}{SEAL_ENDING}"), serde_json::to_string(targets)?);
    let path = Path::new(RUN_DIR).join(&name);
    if fs::read_to_string(&path).ok().as_ref() != Some(&text) {
        sys::write_atomically(&path, text.as_bytes(), 0o600)?;
    }
    if state.read_private(&name).ok().flatten().as_ref() != Some(&text) {
        state.write_private(&name, &text)?;
    }
    Ok(())
}

pub fn forget(state: &StateDir, id: u32) -> Result<()> {
    let name = format!("{id}{SEAL_ENDING}");
    sys::if_found(fs::remove_file(Path::new(RUN_DIR).join(&name)))?;
    state.remove(&name)
}

pub fn forget_all(state: Option<&StateDir>) -> Result<()> {
    running().try_for_each(|(_, path)| fs::remove_file(path))?;
    let Some(state) = state else { return Ok(()) };
    let names = state.names_ending_in(SEAL_ENDING)?;
    names.iter().try_for_each(|id| state.remove(&format!("{id}{SEAL_ENDING}")))
}

fn parse((id, text): (u32, String)) -> Option<(u32, Targets)> {
    Some((id, serde_json::from_str(&text).ok()?))
}

fn running() -> impl Iterator<Item = (u32, PathBuf)> {
    fs::read_dir(RUN_DIR).into_iter().flatten().flatten().filter_map(|entry| {
        Some((entry.file_name().to_str()?.strip_suffix(SEAL_ENDING)?.parse().ok()?, entry.path()))
    })
}
