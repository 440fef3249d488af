//! Where an agent that `egress start` has left in the background says what happens to it.

use crate::state::directory::{MESSAGES, OLDER_MESSAGES, StateDir};
use anyhow::Result;
use egress_sys::diagnostics;
use rustix::stdio::dup2_stderr;
use std::{
    fs::File,
    io::{self, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

const JOURNAL_SOCKET: &str = "/run/systemd/journal/stdout";
/// The stream's identifier, an empty unit, the priority "info", and four options that are off.
const JOURNAL_HEADER: &[u8] = b"egress\n\n6\n0\n0\n0\n0\n";
const MAX_FILE_BYTES: u64 = 8 << 20;

/// `agent.log` in the state directory.
pub struct MessageFile {
    file: File,
    state_dir: PathBuf,
}

/// Points standard error, which every helper inherits, at the journal or else at a file.
pub fn redirect(state_dir: &Path) -> Result<Option<MessageFile>> {
    if let Ok(mut journal) = UnixStream::connect(JOURNAL_SOCKET)
        && journal.write_all(JOURNAL_HEADER).is_ok()
    {
        dup2_stderr(journal)?;
        return Ok(None);
    }
    // The start itself says what is wrong with the directory, and must seal the sandboxes on a full disk too.
    let Ok(file) = StateDir::open(state_dir).and_then(|state| state.message_file(MESSAGES)) else {
        dup2_stderr(File::options().write(true).open("/dev/null")?)?;
        return Ok(None);
    };
    dup2_stderr(&file)?;
    diagnostics::add_time_to_messages();
    Ok(Some(MessageFile { file, state_dir: state_dir.into() }))
}

impl MessageFile {
    /// The helpers keep the file open, so it is copied and emptied in place.
    pub fn rotate_if_full(&self) {
        if self.file.metadata().is_ok_and(|found| found.len() > MAX_FILE_BYTES) {
            // The file must not grow, even if there is no room for the copy.
            let _ = self.copy_aside();
            let _ = self.file.set_len(0);
        }
    }

    fn copy_aside(&self) -> Result<()> {
        let state = StateDir::open(&self.state_dir)?;
        let mut older = state.message_file(OLDER_MESSAGES)?;
        older.set_len(0)?;
        io::copy(&mut state.message_file(MESSAGES)?, &mut older)?;
        Ok(())
    }
}
