//! What must hold of this module's parsers, for the fuzz targets.

use super::{
    objects::{Commit, parse_tree},
    workflows::Workflow,
};

/// A commit, a tree or a workflow. No name in a tree leads out of it.
pub fn git_object(bytes: &[u8]) {
    if let Some(commit) = Commit::parse(bytes) {
        assert!(bytes.to_ascii_lowercase().starts_with(format!("tree {}", commit.tree).as_bytes()));
    }
    for name in parse_tree(bytes).unwrap_or_default().keys() {
        assert!(!name.is_empty() && !name.contains(&b'/') && name != b"..");
    }
    Workflow::parse(bytes);
}
