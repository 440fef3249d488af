//! Undoes what a job has left in a writable tree for git to run on the host: hooks and settings.
//!
//! git replaces its config by a rename, so a read-only mount would break `git remote add`. Instead
//! these files are noted before the job, and looked at again once all its processes are dead.
//! Nothing is deleted: what the job wrote is renamed to `NAME.disabled`.

use super::git_config::{self, Setting};
use crate::{kernel::mount, sys};
use anyhow::{Context, Result, bail};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink},
    },
    path::{Component, Path, PathBuf},
};
use walkdir::WalkDir;

const HOOKS: &str = "applypatch-msg commit-msg fsmonitor-watchman p4-changelist p4-post-changelist p4-pre-submit \
    p4-prepare-changelist post-applypatch post-checkout post-commit post-index-change post-merge post-receive \
    post-rewrite post-update pre-applypatch pre-auto-gc pre-commit pre-merge-commit pre-push pre-rebase pre-receive \
    prepare-commit-msg proc-receive push-to-checkout reference-transaction sendemail-validate update";

/// A larger file counts as unchanged only if its inode has not been touched.
const MAX_BYTES: u64 = 4 << 20;

pub struct Snapshot {
    root: PathBuf,
    /// Each file that git would obey, with what was there.
    files: BTreeMap<PathBuf, (Purpose, Content)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Hook,
    Config,
    /// It names the repository whose hooks and config a linked worktree has.
    CommonDir,
    /// It is on the way to one of those, and must not become a symlink.
    Directory,
}

#[derive(Clone, PartialEq)]
enum Content {
    Absent,
    Directory,
    File { bytes: Vec<u8>, mode: u32 },
    Link(PathBuf),
    Other { inode: u64, changed: (i64, i64) },
}

impl Snapshot {
    pub fn take(root: &Path) -> Result<Self> {
        let mut snapshot = Self { root: root.into(), files: BTreeMap::new() };
        for repository in repositories(root, false)? {
            let elsewhere =
                repository.join("hooks").canonicalize().ok().map(|real| hooks_in(&real));
            let mut waiting: Vec<_> =
                files_of(&repository).into_iter().chain(elsewhere.into_iter().flatten()).collect();
            while let Some((path, purpose)) = waiting.pop() {
                if path.starts_with(root) && !snapshot.files.contains_key(&path) {
                    let content =
                        Place::open(&path).map_or(Ok(Content::Absent), |place| place.read())?;
                    waiting.extend(named_by(&path, purpose, &content, &repository));
                    waiting.extend(path.parent().map(|parent| (parent.into(), Purpose::Directory)));
                    snapshot.files.insert(path, (purpose, content));
                }
            }
        }
        Ok(snapshot)
    }

    /// Returns the files that it has had to change.
    pub fn restore(mut self) -> Result<Vec<PathBuf>> {
        // One that cannot be searched must not keep the known ones from being restored.
        let (searched, mut undone) = (repositories(&self.root, true), Vec::new());
        let found = searched
            .as_ref()
            .map_or_else(|_| repositories(&self.root, false), |found| Ok(found.clone()))?;
        for (path, purpose) in found.iter().flat_map(|repository| files_of(repository)) {
            self.files.entry(path).or_insert((purpose, Content::Absent));
        }
        // A directory sorts before what is in it.
        let outcomes: Vec<_> = (self.files.iter())
            .map(|(path, (purpose, before))| {
                let has_changed = self.restore_one(path, *purpose, before, &found);
                undone.extend(matches!(has_changed, Ok(true)).then(|| path.clone()));
                has_changed.with_context(|| format!("cannot restore {path:?}"))
            })
            .collect();
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop)).and(searched).map(|_| undone)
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
            path.with_file_name(str::from_utf8(text).ok()?.trim_end_matches('\n'))
                .canonicalize()
                .ok()
        };
        let wanted = match (purpose, &now) {
            _ if now == *before => return Ok(false),
            (_, Content::Absent) if purpose != Purpose::Hook => return Ok(false),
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

/// The directories that git would take for a repository's own.
fn repositories(root: &Path, must_see_all: bool) -> Result<BTreeSet<PathBuf>> {
    let mut found = BTreeSet::new();
    for entry in WalkDir::new(root) {
        let entry = match entry {
            Err(error)
                if must_see_all
                    && error
                        .io_error()
                        .is_none_or(|cause| cause.kind() != io::ErrorKind::NotFound) =>
            {
                bail!(
                    "cannot search all of {root:?} for git hooks: {}",
                    io::Error::from(error).kind()
                );
            }
            Err(_) => continue,
            Ok(entry) => entry,
        };
        let has = |name| entry.path().with_file_name(name).symlink_metadata().is_ok();
        if entry.file_name().eq_ignore_ascii_case("HEAD")
            && (has("commondir") || has("objects") && has("refs"))
        {
            found.extend(entry.path().parent().map(Path::to_owned));
        }
    }
    Ok(found)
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

/// The further files that git obeys because of this one.
fn named_by(
    path: &Path,
    purpose: Purpose,
    content: &Content,
    repository: &Path,
) -> Vec<(PathBuf, Purpose)> {
    let bytes = match content {
        Content::Link(_) if purpose != Purpose::Directory => {
            return path.canonicalize().map(|real| (real, purpose)).into_iter().collect();
        }
        Content::File { bytes, .. } if purpose == Purpose::Config => bytes.to_ascii_lowercase(),
        _ => return Vec::new(),
    };
    // Most have neither, and so need not cost a process.
    let (Content::File { bytes: text, .. }, true) = (
        content,
        [&b"hookspath"[..], b"include"]
            .iter()
            .any(|word| memchr::memmem::find(&bytes, word).is_some()),
    ) else {
        return Vec::new();
    };
    let worktree =
        repository.parent().filter(|_| repository.ends_with(".git")).unwrap_or(repository);
    let named = |setting: Setting| match &setting.value {
        Some(value) if setting.key == "core.hookspath" => {
            hooks_in(&without_dots(&worktree.join(value)))
        }
        Some(value) if setting.is_include() => {
            vec![(without_dots(&path.with_file_name(value)), Purpose::Config)]
        }
        _ => Vec::new(),
    };
    git_config::parse(text).unwrap_or_default().into_iter().flat_map(named).collect()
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

/// A name in a directory that is held open, and that no symlink led to.
struct Place {
    directory: File,
    path: PathBuf,
}

impl Place {
    fn open(path: &Path) -> Option<Self> {
        let directory = File::from(mount::locate(path.parent()?).ok()?);
        let path = Path::new("/proc/self/fd")
            .join(directory.as_raw_fd().to_string())
            .join(path.file_name()?);
        directory.metadata().ok()?.is_dir().then_some(Self { directory, path })
    }

    fn read(&self) -> io::Result<Content> {
        Ok(match self.path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Content::Absent,
            Err(error) => return Err(error),
            Ok(found) if found.is_dir() => Content::Directory,
            Ok(found) if found.is_symlink() => Content::Link(fs::read_link(&self.path)?),
            Ok(found) if found.is_file() && found.len() <= MAX_BYTES => {
                let file = File::options()
                    .read(true)
                    .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                    .open(&self.path)?;
                let mut bytes = Vec::new();
                file.take(MAX_BYTES).read_to_end(&mut bytes)?;
                Content::File { bytes, mode: found.mode() & 0o777 }
            }
            Ok(found) => {
                Content::Other { inode: found.ino(), changed: (found.ctime(), found.ctime_nsec()) }
            }
        })
    }

    fn replace(&self, now: &Content, wanted: &Content) -> Result<()> {
        if *now != Content::Absent {
            let usual = self.path.with_added_extension("disabled");
            let is_taken = usual.symlink_metadata().is_ok();
            fs::rename(
                &self.path,
                if is_taken {
                    self.path.with_added_extension(format!("{}.disabled", sys::random_hex::<4>()?))
                } else {
                    usual
                },
            )?;
        }
        let owner = self.directory.metadata()?;
        match wanted {
            Content::Absent | Content::Other { .. } => return Ok(()),
            Content::Directory => fs::create_dir(&self.path)?,
            Content::Link(target) => symlink(target, &self.path)?,
            Content::File { bytes, mode } => {
                let mut file =
                    File::options().write(true).create_new(true).mode(0o600).open(&self.path)?;
                file.write_all(bytes)?;
                fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
                return Ok(file.set_permissions(Permissions::from_mode(*mode))?);
            }
        }
        Ok(std::os::unix::fs::lchown(&self.path, Some(owner.uid()), Some(owner.gid()))?)
    }
}
