//! Undoes what a job has left in a writable tree for git to run on the host: hooks and settings.
//!
//! git replaces its config by a rename, so a read-only mount would break `git remote add`. Instead
//! these files are noted before the job, and looked at again once all its processes are dead.
//! Nothing is deleted: what the job wrote is renamed to `NAME.disabled`.

use super::{
    git_config::{self, Setting},
    git_places::{self, Found},
    place::{Content, Place},
};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_with::{FromInto, serde_as};
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::{Component, Path, PathBuf},
};

const HOOKS: &str = "applypatch-msg commit-msg fsmonitor-watchman p4-changelist p4-post-changelist p4-pre-submit \
    p4-prepare-changelist post-applypatch post-checkout post-commit post-index-change post-merge post-receive \
    post-rewrite post-update pre-applypatch pre-auto-gc pre-commit pre-merge-commit pre-push pre-rebase pre-receive \
    prepare-commit-msg proc-receive push-to-checkout reference-transaction sendemail-validate update";

/// Disabling a directory moves the repositories in it, which only the next search finds.
const MAX_PASSES: usize = 16;

#[serde_as]
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    #[serde_as(as = "FromInto<OsString>")]
    pub root: PathBuf,
    /// Each file that git would obey, with what was there.
    #[serde_as(as = "Vec<(FromInto<OsString>, _)>")]
    files: BTreeMap<PathBuf, (Purpose, Content)>,
    /// Each value of `core.hooksPath`. It is taken to hold for every worktree.
    hooks_paths: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Purpose {
    Hook,
    Config,
    /// It names the repository whose hooks and config a linked worktree has.
    CommonDir,
    /// It is on the way to one of those, and must not become a symlink.
    Directory,
}

impl Snapshot {
    pub fn take(root: &Path, home: Option<&Path>) -> Result<Self> {
        let mut snapshot =
            Self { root: root.into(), files: BTreeMap::new(), hooks_paths: BTreeSet::new() };
        let found = Found::search(root, false)?;
        let outside =
            git_places::configs_outside(root, home).into_iter().map(|path| (path, Purpose::Config));
        snapshot.note(outside.chain(snapshot.obeyed(&found)).collect())?;
        // The configs have now said where else hooks are.
        snapshot.note(snapshot.obeyed(&found))?;
        Ok(snapshot)
    }

    fn note(&mut self, mut waiting: Vec<(PathBuf, Purpose)>) -> Result<()> {
        let mut seen = BTreeSet::new();
        while let Some((path, purpose)) = waiting.pop() {
            let is_inside = path.starts_with(&self.root);
            if !is_inside && purpose != Purpose::Config
                || self.files.contains_key(&path)
                || !seen.insert(path.clone())
            {
                continue;
            }
            let content = Place::open(&path).map_or(Ok(Content::Absent), |place| place.read())?;
            match (&content, purpose) {
                (Content::Link(_), Purpose::Directory) => {}
                (Content::Link(_), _) => {
                    waiting.extend(path.canonicalize().map(|real| (real, purpose)))
                }
                (Content::File { bytes, .. }, Purpose::Config) => {
                    let (included, hooks_paths) = git_config::paths_in(bytes);
                    let beside =
                        |name: &String| (without_dots(&path.with_file_name(name)), Purpose::Config);
                    waiting.extend(included.iter().map(beside));
                    self.hooks_paths.extend(hooks_paths);
                }
                _ => {}
            }
            if is_inside {
                waiting.extend(path.parent().map(|parent| (parent.into(), Purpose::Directory)));
                self.files.insert(path, (purpose, content));
            }
        }
        Ok(())
    }

    /// Those in this tree.
    fn obeyed(&self, Found { repositories, worktrees }: &Found) -> Vec<(PathBuf, Purpose)> {
        let linked = repositories.iter().filter_map(|one| one.join("hooks").canonicalize().ok());
        let named = (worktrees.iter().chain(repositories))
            .flat_map(|top| self.hooks_paths.iter().map(|path| without_dots(&top.join(path))));
        let elsewhere = linked.chain(named).flat_map(|directory| hooks_in(&directory));
        let all = repositories.iter().flat_map(|one| files_of(one)).chain(elsewhere);
        all.filter(|(path, _)| path.starts_with(&self.root)).collect()
    }

    /// Tells `undone` of each file that it has to change.
    pub fn restore(mut self, undone: &mut impl FnMut(&Path)) -> Result<()> {
        for _ in 0..MAX_PASSES {
            // One that cannot be searched must not keep the known ones from being restored.
            let (found, mut outcome) = match Found::search(&self.root, true) {
                Ok(found) => (found, Ok(())),
                Err(error) => (Found::search(&self.root, false)?, Err(error)),
            };
            for (path, purpose) in self.obeyed(&found) {
                if !self.files.contains_key(&path) && !self.is_copy(&path, &found) {
                    self.files.insert(path, (purpose, Content::Absent));
                }
            }
            let mut is_settled = true;
            // A directory sorts before what is in it.
            for (path, (purpose, before)) in &self.files {
                match self.restore_one(path, *purpose, before, &found.repositories) {
                    Ok(false) => {}
                    Ok(true) => {
                        is_settled = false;
                        undone(path);
                    }
                    Err(error) => {
                        outcome =
                            outcome.and(Err(error.context(format!("cannot restore {path:?}"))))
                    }
                }
            }
            if is_settled {
                return outcome;
            }
        }
        bail!(
            "the job has nested repositories in the hooks of others in {:?}; remove them",
            self.root
        )
    }

    /// Whether a new worktree has just what the top one had there. A checked-in repository can add
    /// to `hooks_paths`, so it must hold for each one that could lead there.
    fn is_copy(&self, hook: &Path, found: &Found) -> bool {
        let Some((directory, name)) = hook.parent().zip(hook.file_name()) else { return false };
        let relative = self.hooks_paths.iter().map(Path::new).filter(|path| path.is_relative());
        let is_plain =
            |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_)));
        let mut leading = relative.clone().filter(|path| directory.ends_with(path)).peekable();
        let is_same = |path: &Path| match self.files.get(&self.root.join(path).join(name)) {
            Some((Purpose::Hook, before @ Content::File { .. })) => {
                Place::open(hook).is_some_and(|place| place.read().is_ok_and(|now| now == *before))
            }
            _ => false,
        };
        !found.repositories.iter().any(|own| hook.starts_with(own))
            && relative.clone().all(is_plain)
            && leading.peek().is_some()
            && leading.all(is_same)
    }

    fn restore_one(
        &self,
        path: &Path,
        purpose: Purpose,
        before: &Content,
        repositories: &BTreeSet<PathBuf>,
    ) -> Result<bool> {
        // Without its directory, git will not find it either.
        let Some(place) = Place::open(path) else { return Ok(false) };
        let now = place.read()?;
        let beside = |text: &[u8]| {
            path.with_file_name(str::from_utf8(text).ok()?.trim_end_matches(['\n', '\r']))
                .canonicalize()
                .ok()
        };
        let wanted = match (purpose, &now) {
            _ if now == *before => return Ok(false),
            (Purpose::Hook, Content::Absent) if !matches!(before, Content::Other { .. }) => {
                before.clone()
            }
            (Purpose::Directory, Content::Absent)
                if path.ends_with("hooks")
                    && path.parent().is_some_and(|own| repositories.contains(own)) =>
            {
                before.clone()
            }
            (_, Content::Absent) => return Ok(false),
            (Purpose::Directory, now) if !matches!(now, Content::Link(_)) => return Ok(false),
            (Purpose::CommonDir, Content::File { bytes, .. })
                if beside(bytes).is_some_and(|real| repositories.contains(&real)) =>
            {
                return Ok(false);
            }
            (Purpose::Config, Content::File { bytes, mode }) => {
                let known = if let Content::File { bytes, .. } = before {
                    git_config::parse(bytes).unwrap_or_default()
                } else {
                    Vec::new()
                };
                // A submodule has one. Any other could have a checkout write hooks, or files outside.
                let is_worktree = |setting: &Setting| {
                    let real = setting
                        .value
                        .as_ref()
                        .filter(|_| setting.key == "core.worktree")
                        .and_then(|value| beside(value.as_bytes()));
                    real.is_some_and(|real| {
                        real.starts_with(&self.root)
                            && real.join(".git").is_file()
                            && !repositories.iter().any(|one| real.starts_with(one))
                    })
                };
                let is_kept = |setting: &Setting| {
                    setting.is_inert() || known.contains(setting) || is_worktree(setting)
                };
                match git_config::parse(bytes) {
                    Ok(all) if all.iter().all(is_kept) => return Ok(false),
                    Ok(all) => {
                        // One of the user's own that the job has overwritten comes back in its place.
                        let earlier = |new: &Setting| {
                            known.iter().find(|old| old.key == new.key && !all.contains(old))
                        };
                        let kept: Vec<_> = all
                            .iter()
                            .filter_map(|new| if is_kept(new) { Some(new) } else { earlier(new) })
                            .cloned()
                            .collect();
                        if kept == known {
                            before.clone()
                        } else {
                            Content::File { bytes: git_config::write(&kept).into(), mode: *mode }
                        }
                    }
                    Err(_) => before.clone(),
                }
            }
            _ => before.clone(),
        };
        place.replace(&now, &wanted).map(|()| true)
    }
}

fn files_of(repository: &Path) -> Vec<(PathBuf, Purpose)> {
    let own = [
        ("config", Purpose::Config),
        ("config.worktree", Purpose::Config),
        ("commondir", Purpose::CommonDir),
    ];
    own.map(|(name, purpose)| (repository.join(name), purpose))
        .into_iter()
        .chain(hooks_in(&repository.join("hooks")))
        .collect()
}

fn hooks_in(directory: &Path) -> Vec<(PathBuf, Purpose)> {
    let hooks = HOOKS.split_whitespace().map(|name| (directory.join(name), Purpose::Hook));
    hooks.chain([(directory.into(), Purpose::Directory)]).collect()
}

/// It need not exist.
fn without_dots(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| {
        path.components().fold(PathBuf::new(), |mut plain, part| {
            if part == Component::ParentDir {
                plain.pop();
            } else {
                plain.push(part);
            }
            plain
        })
    })
}
