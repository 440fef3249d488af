//! Finds the repository that a directory is in, without walking any tree.

use super::{
    config::{self, Settings},
    directory::GitDir,
    ids::Hash,
    index,
};
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

const MAX_POINTER_BYTES: u64 = 64 << 10;
/// Git follows stores that borrow from others this deep.
const MAX_BORROWING_DEPTH: usize = 6;
/// From each store.
const MAX_BORROWED: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct Repository {
    /// The git directory that all of its worktrees share.
    pub common: PathBuf,
    /// The directory of this worktree beneath `common`, which is empty for the main one.
    pub own: PathBuf,
    pub top: PathBuf,
    /// If the job does not see all of `top`: the parts that it sees, relative to `top`.
    pub shown: Option<Vec<PathBuf>>,
    /// The object stores that it borrows from.
    pub borrowed: Vec<PathBuf>,
    pub(super) hash: Hash,
    pub(super) is_partial: bool,
}

pub enum Found {
    /// The job gets a private copy.
    Private(Repository),
    /// It is stored in a way that egress cannot merge, so the job works in the host's directory.
    InPlace(Repository),
    /// The job does not get it, for this reason.
    Withheld(String),
}

pub struct Discovery<'a> {
    /// The trees that the job can write.
    pub writable: &'a [PathBuf],
    /// Those, and the ones that it can read.
    pub visible: &'a [PathBuf],
}

impl Discovery<'_> {
    /// The repository whose checkout is `top`. `None` if it has none.
    pub fn at(&self, top: &Path) -> Option<Found> {
        let pointer = top.join(".git");
        let own = git_dir_of(top)?;
        let common =
            own.join(line_of(&own.join("commondir")).unwrap_or_default()).canonicalize().ok()?;
        let text = GitDir(common.clone()).read("config", config::MAX_BYTES).ok().flatten();
        let settings = text.and_then(|text| config::parse(&text).ok());
        let is_within =
            |path: &Path, trees: &[PathBuf]| trees.iter().any(|tree| path.starts_with(tree));
        let is_given = is_within(&common, self.writable) || common == pointer;
        let owner = |path: &Path| path.metadata().map(|found| found.uid()).ok();
        let is_related =
            is_given || owner(top) == owner(&common) && points_back(&own, top, settings.as_ref());
        let place =
            own.strip_prefix(&common).ok().filter(|_| is_related && common.to_str().is_some());
        let Some(place) = place.filter(|place| {
            *place == Path::new("") || place.parent() == Some("worktrees".as_ref())
        }) else {
            return Some(Found::Withheld(format!(
                "{pointer:?} leads to {common:?}, which does not have that directory as a checkout; to use it, pass `--rw {common:?}`"
            )));
        };
        let is_whole = is_within(top, self.visible);
        let parts =
            self.visible.iter().filter_map(|tree| Some(tree.strip_prefix(top).ok()?.to_owned()));
        let known = settings.clone().unwrap_or_default();
        let repository = Repository {
            own: place.into(),
            top: top.into(),
            shown: (!is_whole).then(|| parts.collect()),
            borrowed: borrowed_by(&common.join("objects"), MAX_BORROWING_DEPTH),
            hash: match config::last(&known, "extensions.objectformat") {
                Some("sha256") => Hash::Sha256,
                _ => Hash::Sha1,
            },
            is_partial: known
                .keys()
                .any(|key| key.ends_with(".promisor") || key == "extensions.partialclone"),
            common,
        };
        let is_named = self.writable.iter().any(|tree| tree.starts_with(&repository.common));
        Some(
            match settings.is_some_and(|settings| can_be_merged(&repository, &settings))
                && !is_named
            {
                true => Found::Private(repository),
                false if is_whole => Found::InPlace(repository),
                // Git would take the rest of the checkout for deleted, and could commit that.
                false => Found::Withheld(format!(
                    "to use the repository at {top:?} from a directory beneath it, pass `--ro {top:?}`"
                )),
            },
        )
    }
}

/// Where the `.git` of `top` leads.
pub(super) fn git_dir_of(top: &Path) -> Option<PathBuf> {
    let pointer = top.join(".git");
    let own = match line_of(&pointer) {
        Some(line) => top.join(line.to_str()?.strip_prefix("gitdir: ")?),
        None => pointer,
    };
    own.canonicalize().ok().filter(|own| own.join("HEAD").symlink_metadata().is_ok())
}

/// An earlier job may have written the `.git` file, to have another project shown to this one.
fn points_back(own: &Path, top: &Path, settings: Option<&Settings>) -> bool {
    let leads_to =
        |path: &Path, wanted: &Path| own.join(path).canonicalize().is_ok_and(|real| real == wanted);
    let setting = |key| settings.and_then(|settings| config::last(settings, key));
    match (line_of(&own.join("gitdir")), setting("core.worktree")) {
        (Some(pointer), _) => pointer.parent().is_some_and(|checkout| leads_to(checkout, top)),
        (None, Some(checkout)) => leads_to(checkout.as_ref(), top),
        // `--separate-git-dir` leaves no pointer, but such a directory is no other checkout's.
        (None, None) => !own.ends_with(".git") && setting("core.bare") == Some("false"),
    }
}

fn can_be_merged(Repository { common, own, .. }: &Repository, settings: &Settings) -> bool {
    let has_git =
        std::env::split_paths(sys::DEFAULT_SEARCH_PATH).any(|path| path.join("git").exists());
    let is_link = |name: &&str| {
        [common.join(name), common.join(own).join(name)].iter().any(|path| path.is_symlink())
    };
    let is_split = GitDir(common.join(own))
        .0
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| entry.file_name().as_bytes().starts_with(b"sharedindex."));
    has_git
        && !is_split
        && common
            .join(own)
            .join("index")
            .metadata()
            .map_or(true, |found| found.len() < index::MAX_BYTES / 2)
        && ![
            "HEAD",
            "index",
            "lfs",
            "logs",
            "modules",
            "objects",
            "objects/pack",
            "packed-refs",
            "refs",
            "worktrees",
        ]
        .iter()
        .any(is_link)
        && !["annex", "reftable", "svn"].iter().any(|name| common.join(name).exists())
        && !["core.sharedrepository", "extensions.compatobjectformat", "lfs.storage"]
            .iter()
            .any(|key| settings.contains_key(*key))
}

/// Git writes these paths without symlinks. One that has any may be a job's way to another project.
fn borrowed_by(store: &Path, depth: usize) -> Vec<PathBuf> {
    let plain = |path: PathBuf| {
        sys::trace(&path).filter(|(_, links)| links.is_empty()).map(|(real, _)| real)
    };
    let list = plain(store.join("info/alternates")).filter(|_| depth > 0);
    let text =
        list.and_then(|list| super::read_file(&list, MAX_POINTER_BYTES).ok()?).unwrap_or_default();
    let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    let stores = lines.filter_map(|line| plain(store.join(OsStr::from_bytes(line))));
    let stores = stores.filter(|other| other.join("pack").is_dir()).take(MAX_BORROWED);
    stores.flat_map(|other| [borrowed_by(&other, depth - 1), vec![other]]).flatten().collect()
}

/// The path that a file of one line holds.
pub(super) fn line_of(file: &Path) -> Option<PathBuf> {
    let text = super::read_file(file, MAX_POINTER_BYTES).ok()??;
    Some(OsStr::from_bytes(text.trim_ascii_end()).into())
}
