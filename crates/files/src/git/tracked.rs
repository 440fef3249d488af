//! Tells whether git has a file under its control.

use super::{
    discover::git_dir_of,
    ids::Hash,
    index::{self, Index},
    read_file,
};
use std::{os::unix::ffi::OsStrExt, path::Path};

/// By the host's index of the nearest repository above `path`.
pub fn is_tracked(path: &Path) -> bool {
    let in_nearest = path.ancestors().skip(1).find_map(|top| {
        let bytes = read_file(&git_dir_of(top)?.join("index"), index::MAX_BYTES).ok()??;
        let index = [Hash::Sha1, Hash::Sha256]
            .into_iter()
            .find_map(|hash| Index::parse(&bytes, hash).ok())?;
        Some(index.contains(path.strip_prefix(top).ok()?.as_os_str().as_bytes()))
    });
    in_nearest.unwrap_or(false)
}
