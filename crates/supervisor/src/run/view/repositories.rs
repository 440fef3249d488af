//! The git repositories that a job works in, and what the host's git takes from its trees.

use super::{
    toolchains::{Places, is_within},
    workspace,
};
use egress_files::{
    Tree,
    git::{Discovery, Found, Repository, config, read_file},
};
use egress_sys as sys;
use std::path::{Path, PathBuf};

/// Git follows includes this deep.
const MAX_INCLUDE_DEPTH: usize = 10;
/// An earlier job may have filled that directory.
const MAX_SUBMODULE_ENTRIES: usize = 10_000;
/// Nothing may walk a whole workspace, so the search for nested repositories stops at these.
const MAX_NESTING: usize = 3;
const MAX_SEARCHED: usize = 2000;

#[derive(Default)]
pub struct Repositories {
    /// Those that the job gets private copies of.
    pub private: Vec<Repository>,
    /// What else git needs that lies outside the job's trees.
    pub trees: Vec<Tree>,
    /// Hooks and included settings in the writable trees.
    pub obeyed: Vec<PathBuf>,
    /// The settings of those that the job works in directly, and of submodules.
    pub direct_configs: Vec<PathBuf>,
    /// The git directories of those that are nested in the trees.
    pub nested: Vec<PathBuf>,
    /// The workspace's own.
    pub own: Option<Repository>,
    /// Why one is not shown.
    pub withheld: Vec<String>,
}

impl Repositories {
    /// `given` is all that the job can write, the workspace first. `homes` are no project's.
    pub fn find(
        given: &[PathBuf],
        visible: &[PathBuf],
        homes: &[PathBuf],
        places: Places,
        state_dir: &Path,
    ) -> Self {
        let (discovery, mut all) = (Discovery { writable: given, visible }, Self::default());
        let mut configs: Vec<_> = ["~/.gitconfig", "$XDG_CONFIG_HOME/git/config", "/etc/gitconfig"]
            .iter()
            .filter_map(|path| places.expand(path))
            .collect();
        let (mut tops, mut own_configs, mut own_hooks) = (given.to_vec(), Vec::new(), Vec::new());
        for (index, tree) in given.iter().enumerate() {
            let above = tree.ancestors().take(if index == 0 { usize::MAX } else { 1 });
            // A repository of a whole home has that user's secrets in its history.
            let found = above
                .take_while(|top| {
                    top == tree || workspace::objection(top, homes, state_dir).is_none()
                })
                .find_map(|top| discovery.at(top));
            let (repository, is_private) = match found {
                Some(Found::Private(repository)) => (repository, true),
                Some(Found::InPlace(repository)) => (repository, false),
                Some(Found::Withheld(why)) => {
                    all.withheld.push(why);
                    continue;
                }
                None => continue,
            };
            let Repository { common, own, top, .. } = &repository;
            own_hooks.push(common.join("hooks"));
            own_configs.extend([common.join("config"), common.join(own).join("config.worktree")]);
            tops.push(top.clone());
            all.direct_configs.extend((!is_private).then(|| common.join("config")));
            all.direct_configs.extend(submodule_configs(&common.join(own)));
            if !is_within(top, visible) && top.join(".git").is_file() {
                all.trees.push(Tree { path: top.join(".git"), is_writable: false });
            }
            if !is_private && !is_within(common, given) {
                all.trees.push(Tree { path: common.clone(), is_writable: true });
            }
            if !is_private {
                all.trees.extend(
                    repository
                        .borrowed
                        .iter()
                        .filter(|store| !is_within(store, visible))
                        .map(|store| Tree { path: store.clone(), is_writable: false }),
                );
            }
            if is_private && all.private.iter().all(|other| other.common != *common) {
                all.private.push(repository.clone());
            }
            if index == 0 {
                all.own = Some(repository);
            }
        }
        all.nested = given.iter().flat_map(|tree| nested_in(tree)).collect();
        all.nested.retain(|git_dir| !own_configs.contains(&git_dir.join("config")));
        for git_dir in &all.nested {
            all.direct_configs.push(git_dir.join("config"));
            all.direct_configs.extend(submodule_configs(git_dir));
        }
        configs.extend(own_configs.iter().cloned());
        let obeyed =
            configs.iter().flat_map(|config| obeyed_by(config, &tops, places, MAX_INCLUDE_DEPTH));
        let in_hooks = own_hooks
            .iter()
            .flat_map(|hooks| hooks.read_dir().into_iter().flatten().flatten())
            .map(|entry| entry.path());
        let links = own_hooks.iter().cloned().chain(in_hooks).filter(|path| path.is_symlink());
        let obeyed = obeyed.chain(links.filter_map(|link| Some(sys::trace(&link)?.0)));
        let is_gits_own = |path: &Path| {
            all.private.iter().any(|one| path.starts_with(&one.common))
                || own_configs.iter().any(|own| own == path)
        };
        all.obeyed = obeyed
            .filter(|path| is_within(path, given) && !given.contains(path) && !is_gits_own(path))
            .collect();
        all
    }
}

/// The git directories of the checkouts near the top of `tree`, the nearest first.
fn nested_in(tree: &Path) -> Vec<PathBuf> {
    let (mut level, mut found, mut room) = (vec![tree.to_owned()], Vec::new(), MAX_SEARCHED);
    for _ in 0..MAX_NESTING {
        let entries = level.iter().flat_map(|directory| directory.read_dir()).flatten().flatten();
        let entries = entries.take(room).inspect(|_| room -= 1);
        let directories = entries.filter(|entry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir())
                && !matches!(entry.file_name().to_str(), Some(".git" | "node_modules"))
        });
        level = directories.map(|entry| entry.path()).collect();
        let git_dirs = level.iter().map(|directory| directory.join(".git"));
        found.extend(git_dirs.filter(|path| path.symlink_metadata().is_ok_and(|one| one.is_dir())));
    }
    found
}

/// Those of the submodules of this git directory, at any depth.
fn submodule_configs(git_dir: &Path) -> Vec<PathBuf> {
    let is_on_the_way = |entry: &walkdir::DirEntry| {
        let is_in_repository = entry.path().with_file_name("HEAD").exists();
        !is_in_repository || entry.file_name() == "modules" || entry.file_name() == "config"
    };
    let entries =
        walkdir::WalkDir::new(git_dir.join("modules")).follow_root_links(false).into_iter();
    let entries = entries.filter_entry(is_on_the_way).flatten().take(MAX_SUBMODULE_ENTRIES);
    entries
        .filter(|entry| entry.file_name() == "config")
        .map(walkdir::DirEntry::into_path)
        .collect()
}

/// The file itself, those that it includes on any condition, and the hooks and programs that they name.
fn obeyed_by(file: &Path, tops: &[PathBuf], places: Places, depth: usize) -> Vec<PathBuf> {
    let real =
        |path: &Path| [Some(sys::normalize(path)), path.canonicalize().ok()].into_iter().flatten();
    let text = file
        .canonicalize()
        .ok()
        .and_then(|file| read_file(&file, config::MAX_BYTES).ok().flatten());
    let settings = text.and_then(|text| config::parse(&text).ok()).unwrap_or_default();
    let mut paths: Vec<_> = real(file).collect();
    for (key, value) in settings
        .iter()
        .flat_map(|(key, values)| values.iter().map(move |value| (key.as_str(), value)))
    {
        let path = value.strip_prefix("~/").map_or(value.into(), |rest| places.home.join(rest));
        if key == "core.hookspath" || key == "core.fsmonitor" && value.contains('/') {
            paths.extend(tops.iter().flat_map(|top| real(&top.join(&path))));
        } else if depth > 0 && key.starts_with("include") && key.ends_with(".path") {
            paths.extend(obeyed_by(&file.with_file_name(path), tops, places, depth - 1));
        }
    }
    paths
}
