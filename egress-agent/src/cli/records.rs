//! What `logs`, `suggest` and the live view have in common: the records of one sandbox or of all.

use crate::report;
use anyhow::{Error, Result};
use egress_audit::{LogLine, Reader, Verdict};
use egress_policy::SandboxName;
use egress_supervisor::{node::Connection, state::directory::recover_records};
use egress_sys as sys;
use memchr::memmem::Finder;
use std::{
    io,
    path::{Path, PathBuf},
};

pub struct Records {
    pub reader: Reader,
    state_dir: PathBuf,
    sandbox: Option<SandboxName>,
    only_denied: bool,
    /// Lines that were no record, such as one that a power cut tore.
    pub damaged: u64,
}

impl Records {
    pub fn new(state_dir: &Path, sandbox: Option<SandboxName>, only_denied: bool) -> Self {
        catch_up(state_dir);
        Self {
            reader: Reader::new(state_dir),
            state_dir: state_dir.into(),
            sandbox,
            only_denied,
            damaged: 0,
        }
    }

    /// Hands `each` those that are new, with their lines.
    pub fn read(&mut self, mut each: impl FnMut(&LogLine, &[u8]) -> io::Result<()>) -> Result<()> {
        // Searching a line is far quicker than parsing it.
        let quoted = self.sandbox.iter().map(|name| format!("\"{name}\""));
        let words: Vec<_> = quoted.chain(self.only_denied.then(|| "deny\"".into())).collect();
        let words: Vec<_> = words.iter().map(Finder::new).collect();
        let mut failure = None;
        let read = self.reader.read(|line| {
            if line.is_empty() || words.iter().any(|word| word.find(line).is_none()) {
                return Ok(());
            }
            let Some(record) = LogLine::parse(line) else {
                self.damaged += 1;
                return Ok(());
            };
            let is_wanted =
                self.sandbox.as_ref().is_none_or(|name| record.sandbox == name.as_str())
                    && !(self.only_denied && record.verdict == Verdict::Allow);
            if is_wanted { each(&record, line) } else { Ok(()) }
                .map_err(|error| failure.insert(error).kind().into())
        });
        read.map_err(|error| {
            failure.map_or_else(|| unreadable(&self.state_dir, error), Error::from)
        })
    }

    /// Says what it has had to pass over since the last call.
    pub fn own_up(&mut self) {
        if let damaged @ 1.. = std::mem::take(&mut self.damaged) {
            sys::warn(format_args!(
                "passed over {} of the audit log",
                report::counted(damaged, "damaged line")
            ));
        }
        if std::mem::take(&mut self.reader.has_gap) {
            sys::warn(
                "the log filled faster than it was read, so records may be missing or repeated here",
            );
        }
    }
}

/// Has the log and the counters brought up to date, by the agent and from what was left by a kill.
pub fn catch_up(state_dir: &Path) {
    Connection::nudge();
    recover_records(state_dir);
}

pub fn unreadable(state_dir: &Path, error: io::Error) -> Error {
    let fix =
        if error.kind() == io::ErrorKind::PermissionDenied { "; run this with sudo" } else { "" };
    anyhow::anyhow!("cannot read {}: {error}{fix}", state_dir.display())
}
