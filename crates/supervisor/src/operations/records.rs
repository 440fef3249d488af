//! Reads the audit log and the counters, with or without an agent.

use crate::{node::Connection, state::directory::recover_records};
use anyhow::{Error, Result};
use egress_api::RecordQuery;
use egress_audit::{self as audit, LogLine, Position, Rows, Selection};
use egress_policy::SandboxName;
use std::{
    collections::BTreeMap,
    io, mem,
    path::{Path, PathBuf},
};

pub struct Records {
    selection: Selection,
    state_dir: PathBuf,
}

impl Records {
    pub fn open(state_dir: &Path, query: &RecordQuery) -> Result<Self> {
        catch_up(state_dir);
        let mut selection = Selection::new(state_dir);
        (selection.sandbox, selection.only_denied) = (query.sandbox.clone(), query.denied);
        if let Some(time) = query.since {
            selection.start_at(time);
        }
        match (query.after, query.tail_bytes) {
            (Some(cursor), _) => selection.resume_after(cursor),
            (None, Some(bytes)) => selection.reader.skip_to_last(bytes),
            (None, None) => Ok(()),
        }
        .map_err(|error| unreadable(state_dir, error))?;
        Ok(Self { selection, state_dir: state_dir.into() })
    }

    /// Hands `each` the records that are new. Returns a sentence on each thing that it had to pass over.
    pub fn read(
        &mut self,
        mut each: impl FnMut(&LogLine, &[u8], Position) -> Result<()>,
    ) -> Result<Vec<String>> {
        let mut failure = None;
        let read = self.selection.read(|record, line, position| {
            each(record, line, position).map_err(|error| {
                failure = Some(error);
                io::ErrorKind::Other.into()
            })
        });
        read.map_err(|error| failure.unwrap_or_else(|| unreadable(&self.state_dir, error)))?;
        let mut warnings = Vec::new();
        if let damaged @ 1.. = mem::take(&mut self.selection.damaged) {
            warnings.push(format!(
                "passed over {damaged} damaged line{} of the audit log",
                if damaged == 1 { "" } else { "s" }
            ));
        }
        if mem::take(&mut self.selection.reader.has_gap) {
            warnings.push("the log filled faster than it was read, so records may be missing or repeated here".into());
        }
        Ok(warnings)
    }
}

pub(super) fn flows(
    state_dir: &Path,
    only: Option<SandboxName>,
) -> Result<BTreeMap<SandboxName, Rows>> {
    catch_up(state_dir);
    let read = match only {
        Some(name) => audit::read_rows(state_dir, &name).map(|rows| [(name, rows)].into()),
        None => audit::read_all_rows(state_dir),
    };
    read.map_err(|error| unreadable(state_dir, error))
}

/// Has the log and the counters brought up to date, by the agent and from what was left by a kill.
fn catch_up(state_dir: &Path) {
    Connection::nudge();
    recover_records(state_dir);
}

fn unreadable(state_dir: &Path, error: io::Error) -> Error {
    let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
    let fix = if is_denied {
        "; run this with sudo, or in the group `egress` while the agent runs"
    } else {
        ""
    };
    anyhow::anyhow!("cannot read {}: {error}{fix}", state_dir.display())
}
