//! The files of Git LFS that a change points to, each checked against its ID.

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use egress_ipc::publisher::LargeFileId;
use egress_sys::{self as sys, Channel};
use std::{fs::File, io::Read};

/// Git LFS takes nothing longer for a pointer.
const MAX_POINTER_BYTES: usize = 1024;
const VERSIONS: [&str; 2] =
    ["https://git-lfs.github.com/spec/v1", "https://hawser.github.com/spec/v1"];
/// Each is held in memory, so that what is sent is what was searched.
const MAX_BYTES: u64 = 2 << 30;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pointer {
    pub id: LargeFileId,
    pub size: u64,
}

/// The supervisor opens them, since this process can open no file.
pub struct LargeFiles(pub Channel<LargeFileId, ()>);

impl Pointer {
    pub fn parse(blob: &[u8]) -> Option<Self> {
        let text = str::from_utf8(blob).ok().filter(|text| text.len() < MAX_POINTER_BYTES)?;
        let mut lines = text.trim().lines();
        lines.next()?.strip_prefix("version ").filter(|version| VERSIONS.contains(version))?;
        let id = lines.find_map(|line| line.strip_prefix("oid sha256:"))?.parse().ok()?;
        Some(Self { id, size: lines.next()?.strip_prefix("size ")?.parse().ok()? })
    }
}

impl LargeFiles {
    /// `None` if the repository lacks it.
    pub fn read(&self, Pointer { id, size }: &Pointer) -> Result<Option<Vec<u8>>> {
        self.0.send(id, &[])?;
        let Some(file) = self.0.expect("the supervisor")?.1.pop() else { return Ok(None) };
        ensure!(*size <= MAX_BYTES, "the LFS object {id} is over {} GiB", MAX_BYTES >> 30);
        let mut bytes = Vec::new();
        (File::from(file).take(size + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the LFS object {id}"))?;
        let sum = sys::hex(digest::digest(&digest::SHA256, &bytes).as_ref());
        ensure!(
            sum == id.to_string() && bytes.len() as u64 == *size,
            "the LFS object {id} is forged or damaged"
        );
        Ok(Some(bytes))
    }
}
