//! Which paths a job's changes are held back from. It does no I/O.

use serde::Deserialize;
use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::LazyLock,
};

static NAMES: LazyLock<Names> =
    LazyLock::new(|| toml::from_str(include_str!("names.toml")).expect("the names parse"));

/// The last names of what [`Kind`] has for git, and of the directories that make a repository.
const GIT_NAMES: [&str; 9] = [
    "commondir",
    "info",
    "rebase-merge",
    "alternates",
    "config",
    "config.worktree",
    "git-rebase-todo",
    "objects",
    "refs",
];

/// The files that git obeys only in a directory of a certain name.
const IN_DIRECTORIES: [(&str, &str); 2] =
    [("info", "alternates"), ("rebase-merge", "git-rebase-todo")];

const HOOK_STARTS: [&str; 8] =
    ["fsmonitor-", "p4-", "post-", "pre-", "proc-", "push-", "reference-", "sendemail-"];

#[derive(Deserialize)]
pub struct Names {
    directories: Vec<String>,
    files: Vec<String>,
    shared: Vec<PathBuf>,
    packages: Vec<String>,
    also_in_packages: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// One of the [`Names`], or a path that git is configured to obey.
    Settings,
    GitHooks,
    GitConfig,
    /// Git trusts its paths, and would check a file out to `.git/hooks` or to `..`.
    GitIndex,
    /// The steps of a rebase, which may be commands.
    GitTodo,
    /// The stores that a repository borrows from, which its next job would be shown.
    GitAlternates,
}

#[derive(Clone)]
pub struct Rules {
    /// In lower case. A path that has none of these parts is an ordinary one, and so is one that
    /// ends in none of `last_names`.
    names: HashSet<OsString>,
    last_names: HashSet<OsString>,
    /// The names of directories that are guarded at any depth, besides the built-in ones.
    hook_directories: Vec<OsString>,
    obeyed: Vec<PathBuf>,
    /// Neither to be changed nor to be held.
    protected: Vec<PathBuf>,
    given: Vec<PathBuf>,
}

impl Names {
    /// Whether `path` would be a file, if it is or lies in one of these names.
    pub fn is_file(path: &Path) -> bool {
        let is_in = |names: &[String], path: &Path| {
            path.file_name()
                .is_some_and(|own| names.iter().any(|name| own.eq_ignore_ascii_case(name)))
        };
        is_in(&NAMES.files, path)
            || path.extension().is_some()
                && path.parent().is_some_and(|parent| is_in(&NAMES.directories, parent))
    }

    /// A quick test that every directory passes which is shared though its parent is not.
    pub fn may_be_shared(path: &Path) -> bool {
        path.ends_with("modules")
            || NAMES.shared.iter().any(|shared| shared.file_name() == path.file_name())
    }

    /// Whether it is one of the names, in any letter case.
    pub fn has(name: &OsStr) -> bool {
        Self::all().any(|known| known.eq_ignore_ascii_case(name))
    }

    fn all() -> impl Iterator<Item = &'static OsStr> {
        NAMES.directories.iter().chain(&NAMES.files).map(OsStr::new)
    }
}

impl Rules {
    pub fn new(obeyed: Vec<PathBuf>, protected: Vec<PathBuf>, given: Vec<PathBuf>) -> Self {
        let lower = |path: &Path| path.file_name().map(OsStr::to_ascii_lowercase);
        let obeyed_names = obeyed.iter().filter_map(|path| lower(path));
        // Git looks for a relative `core.hooksPath` in every worktree, also in those that the job makes.
        let hook_directories =
            obeyed_names.clone().filter(|name| name.as_encoded_bytes().starts_with(b".")).collect();
        let parents = obeyed.iter().chain(&protected).flat_map(|path| path.ancestors());
        Self {
            names: Names::all()
                .map(Into::into)
                .chain(obeyed_names)
                .chain(["hooks".into()])
                .collect(),
            last_names: parents.filter_map(lower).chain(GIT_NAMES.map(Into::into)).collect(),
            hook_directories,
            obeyed,
            protected,
            given,
        }
    }

    pub fn add_obeyed(&mut self, path: PathBuf) {
        let obeyed = [&self.obeyed[..], &[path]].concat();
        *self =
            Self::new(obeyed, std::mem::take(&mut self.protected), std::mem::take(&mut self.given));
    }

    /// A quick test that every path passes to which any of the others could apply.
    pub fn may_apply(&self, path: &Path) -> bool {
        let lower = path.as_os_str().to_ascii_lowercase();
        let lower = Path::new(&lower);
        lower.iter().any(|part| self.names.contains(part))
            || lower
                .file_name()
                .is_some_and(|name| self.last_names.contains(name) || is_index(name))
    }

    /// The paths that are held from a job's start, if they exist, in the tree at `top`.
    pub fn held_from_start(&self, top: &Path) -> Vec<PathBuf> {
        let obeyed = self.obeyed.iter().filter(|path| path.starts_with(top)).cloned();
        Names::all().map(|name| top.join(name)).chain(obeyed).collect()
    }

    /// The paths beneath `held` that stay the host's own.
    pub fn shared_in(&self, held: &Path) -> Vec<PathBuf> {
        let name = held.file_name().unwrap_or_default();
        let known =
            NAMES.shared.iter().filter_map(|path| Some(held.join(path.strip_prefix(name).ok()?)));
        known.chain(self.given.iter().filter(|path| path.starts_with(held)).cloned()).collect()
    }

    /// The part of `path` that is held, if one is. Only its parts beneath `top` count.
    pub fn guard(
        &self,
        top: &Path,
        path: &Path,
        is_repository: impl Fn(&Path) -> bool,
    ) -> Option<(PathBuf, Kind)> {
        let parts: Vec<_> = path.ancestors().take_while(|part| *part != top).collect();
        parts.into_iter().rev().find_map(|part| {
            let (name, is_last) = (part.file_name()?.to_ascii_lowercase(), part == path);
            let in_repository = || part.parent().is_some_and(&is_repository);
            let kind = match name.to_str().unwrap_or_default() {
                _ if Names::has(&name) && !is_a_packages(part.strip_prefix(top).ok()?)
                    || self.hook_directories.contains(&name) =>
                {
                    Kind::Settings
                }
                "hooks" if could_be_run(part, path) && in_repository() => Kind::GitHooks,
                "config" if is_last && in_repository() => Kind::GitConfig,
                _ if is_last && is_index(&name) && in_repository() => Kind::GitIndex,
                "config.worktree" if is_last => Kind::GitConfig,
                "git-rebase-todo" if is_last && is_in_its_directory(part) => Kind::GitTodo,
                "alternates" if is_last && is_in_its_directory(part) => Kind::GitAlternates,
                _ if self.obeyed.iter().any(|obeyed| obeyed == part) => Kind::Settings,
                _ => return None,
            };
            let is_shared = self.shared_in(part).iter().any(|shared| path.starts_with(shared));
            (!is_shared).then(|| (part.into(), kind))
        })
    }

    pub fn is_protected(&self, path: &Path) -> bool {
        self.protected.iter().any(|protected| protected == path)
    }

    pub fn protected_in(&self, held: &Path) -> Vec<PathBuf> {
        self.protected.iter().filter(|path| path.starts_with(held)).cloned().collect()
    }

    /// Whether moving something to or from `path` would swap a guarded path beneath it.
    pub fn is_above_guarded(&self, path: &Path) -> bool {
        self.obeyed
            .iter()
            .chain(&self.protected)
            .any(|guarded| guarded != path && guarded.starts_with(path))
    }
}

/// The file that would be guarded in a directory that is given this name.
pub fn guarded_in(directory: &OsStr) -> Option<&'static str> {
    IN_DIRECTORIES
        .into_iter()
        .find(|(name, _)| directory.eq_ignore_ascii_case(name))
        .map(|(_, file)| file)
}

fn is_in_its_directory(file: &Path) -> bool {
    let guarded = file.parent().and_then(Path::file_name).and_then(guarded_in);
    guarded.zip(file.file_name()).is_some_and(|(guarded, name)| name.eq_ignore_ascii_case(guarded))
}

/// Whether it has the form of one of the names in githooks(5).
pub fn is_hook(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_ascii_lowercase();
    let is_named = HOOK_STARTS.iter().any(|start| name.starts_with(start))
        || name.ends_with("-msg")
        || name == "update";
    is_named && !name.contains('.')
}

/// A hook may call any file beside it. But `hooks` is also a common directory of source code, so
/// that counts only where the name says that this is a git directory.
fn could_be_run(hooks: &Path, path: &Path) -> bool {
    let Some(name) = path.strip_prefix(hooks).ok().and_then(|rest| rest.iter().next()) else {
        return true;
    };
    let is_in_git = hooks
        .parent()
        .is_some_and(|parent| parent.as_os_str().as_encoded_bytes().ends_with(b".git"));
    let is_sample = path.parent() == Some(hooks) && name.as_encoded_bytes().ends_with(b".sample");
    is_hook(name) || is_in_git && !is_sample
}

/// A split index has a second file.
pub fn is_index(name: &OsStr) -> bool {
    let start = name.as_encoded_bytes().get(.."sharedindex.".len());
    name.eq_ignore_ascii_case("index")
        || start.is_some_and(|start| start.eq_ignore_ascii_case(b"sharedindex."))
}

/// How far `path` lies beneath the outermost directory of installed packages. `None` if it is in none.
pub fn packages_depth(path: &Path) -> Option<usize> {
    let mut parts = path.iter();
    parts.find(|part| NAMES.packages.iter().any(|name| *part == name.as_str()))?;
    Some(parts.count())
}

/// Whether a guarded name is only something that an installed package has brought along.
fn is_a_packages(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    packages_depth(path).is_some_and(|depth| depth > 1)
        && !NAMES.also_in_packages.iter().any(|held| name.eq_ignore_ascii_case(held))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_and_hooks_are_guarded_at_any_depth_and_their_namesakes_are_not() {
        let paths = |paths: &[&str]| paths.iter().map(PathBuf::from).collect();
        let rules = Rules::new(
            paths(&["/.vscode/w/tools/git", "/.vscode/w/.own"]),
            Vec::new(),
            paths(&["/.vscode/w/.zed", "/.vscode/w/.idea/a.xml"]),
        );
        let top = Path::new("/.vscode/w");
        let guard = |path: &str| {
            let guard = rules.guard(top, &top.join(path), |directory| directory.ends_with(".git"));
            assert!(guard.is_none() || rules.may_apply(path.as_ref()), "{path}");
            guard.map(|(held, _)| held.strip_prefix(top).unwrap().to_str().unwrap().to_owned())
        };
        for (path, held) in [
            (".envrc", ".envrc"),
            ("a/b/.ENVRC", "a/b/.ENVRC"),
            (".claude/settings.local.json", ".claude"),
            (".claude/worktrees/x/.mcp.json", ".claude/worktrees/x/.mcp.json"),
            ("a/.git/hooks/pre-commit", "a/.git/hooks"),
            ("a/.git/hooks/b.sample/c", "a/.git/hooks"),
            ("a/.git/config", "a/.git/config"),
            ("tools/git/pre-push", "tools/git"),
            ("linked/.own/pre-push", "linked/.own"),
            (".idea/b.xml", ".idea"),
            ("a/.git/index", "a/.git/index"),
            ("vendor/.envrc", "vendor/.envrc"),
            ("node_modules/a/.husky/pre-commit", "node_modules/a/.husky"),
        ] {
            assert_eq!(guard(path).as_deref(), Some(held), "{path}");
        }
        for path in [
            "src/hooks/use.ts",
            "src/config",
            "src/index",
            "node_modules/a/.vscode/tasks.json",
            "fonts/alternates",
            "a/.git/config.lock",
            "a/.git/hooks/update.sample",
            ".claude/worktrees/x/main.rs",
            "a/tools/git",
            ".zed/tasks.json",
            ".idea/a.xml",
            "main.rs",
        ] {
            assert_eq!(guard(path), None, "{path}");
        }
    }
}
