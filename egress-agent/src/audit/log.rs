//! The file, which several supervisors may share.

use std::{
    fs::File,
    io::{self, Write},
};

pub struct Log(File);

impl Log {
    /// `file` is open for appending.
    pub fn new(file: File) -> Self {
        Self(file)
    }

    /// Appends all of `lines` or, as on a full disk, none: a torn line would spoil the next one too.
    pub fn append(&mut self, lines: &[&[u8]]) -> io::Result<()> {
        self.0.lock()?;
        let appended = self.0.metadata().and_then(|before| {
            let written = lines.iter().try_for_each(|lines| self.0.write_all(lines));
            written.or_else(|error| self.0.set_len(before.len()).and(Err(error)))
        });
        self.0.unlock().and(appended)
    }
}
