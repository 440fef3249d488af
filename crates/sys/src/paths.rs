//! Where paths lead.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

/// The kernel's own limit.
const MAX_SYMLINKS: usize = 40;

/// `path` without `.` and `..`, as if it had no symlink.
pub fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normal, part| {
        match part {
            Component::ParentDir => drop(normal.pop()),
            part => normal.push(part),
        }
        normal
    })
}

/// Where `path` leads, and each symlink on the way with its contents.
pub fn trace(path: &Path) -> Option<(PathBuf, Vec<(PathBuf, PathBuf)>)> {
    let (mut real, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), Vec::new());
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Some((real, links)) };
        let mut later = parts.as_path().to_owned();
        match part {
            Component::ParentDir => drop(real.pop()),
            Component::CurDir => {}
            part => real.push(part),
        }
        if let Ok(target) = fs::read_link(&real) {
            later = target.join(later);
            links.push((real.clone(), target));
            real.pop();
        }
        if links.len() > MAX_SYMLINKS {
            return None;
        }
        rest = later;
    }
}
