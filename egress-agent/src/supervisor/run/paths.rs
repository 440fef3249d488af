//! Which of the host's paths a worker is kept from, and which it is shown in another way.

use super::{Job, identity::Identity, workspace};
use crate::{
    config::{self, Config, Document, SourceKind, Stored},
    supervisor::{RUN_DIR, state},
    sys::{Environment, Ids},
    worker::{PRIVATE_DIRECTORIES, Tree},
};
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::User;
use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

pub fn check_workspace(job: &Job, user: &Identity) -> Result<()> {
    let shown = job.workspace.display();
    let owner = job
        .workspace
        .metadata()
        .with_context(|| format!("cannot use {shown} as the workspace"))?
        .uid();
    let owners_home = User::from_uid(owner.into())?.map(|owner| owner.dir);
    // A `$HOME` that was made for the job may lie inside its workspace.
    let stated_home =
        resolved(job.environment.get("HOME")).into_iter().filter(|home| *home == job.workspace);
    let homes = resolved(stated_home.chain(owners_home).chain(user.home.clone()));
    let state_dir =
        job.locations.state_dir.canonicalize().unwrap_or_else(|_| job.locations.state_dir.clone());
    match workspace::objection(&job.workspace, &homes, &state_dir) {
        Some(objection) => bail!(
            "the worker can write the current directory, and {shown} is {objection}; \
             change to the project's own directory, or to a new one"
        ),
        None => Ok(()),
    }
}

/// A credential's command runs on the host again and again, and the hook afterwards. The worker could
/// change one that is within its reach, or whatever that loads from beside itself.
pub fn check_commands(job: &Job, config: &Config) -> Result<()> {
    let directory = job.locations.config_path().parent().unwrap_or(Path::new("/"));
    let sources = config.all_credentials().filter_map(|one| match &one.value.source.kind {
        SourceKind::Command(words) => Some((one.describe(), words)),
        _ => None,
    });
    let writable = resolved(job.room.writable.iter().chain([&job.workspace]));
    for (what, words) in sources
        .chain(config.hook.iter().map(|hook| (format!("{}: the hook", hook.place), &hook.value)))
    {
        let files = words.iter().map(|word| directory.join(word)).filter(|path| path.is_file());
        let mut places = files.flat_map(|path| resolved(path.parent().into_iter().chain([&*path])));
        if let Some(tree) =
            places.find_map(|place| writable.iter().find(|tree| place.starts_with(tree)))
        {
            bail!(
                "{what}: its command uses a file in {}, which the worker can write; move the file out of there",
                tree.display()
            );
        }
    }
    Ok(())
}

/// What `--ro` and `--rw` name outside the workspace, each before those beneath it.
pub fn trees(job: &Job) -> Result<Vec<Tree>> {
    let named = |paths: &'_ [PathBuf], is_writable| {
        paths.iter().cloned().map(move |path| (path, is_writable)).collect::<Vec<_>>()
    };
    let mut trees = Vec::new();
    for (path, is_writable) in
        [named(&job.room.writable, true), named(&job.room.read_only, false)].concat()
    {
        let flag = if is_writable { "--rw" } else { "--ro" };
        let source = path
            .canonicalize()
            .with_context(|| format!("{flag}: cannot use {}", path.display()))?;
        let is_kernels = ["/proc", "/sys", "/dev", RUN_DIR]
            .iter()
            .any(|own| source.starts_with(own) || Path::new(own).starts_with(&source));
        ensure!(
            !is_kernels,
            "{flag}: {} would give the worker power over the host; name a narrower path",
            source.display()
        );
        ensure!(source.to_str().is_some(), "{flag}: {} is not UTF-8; rename it", source.display());
        trees.extend((!source.starts_with(&job.workspace)).then(|| Tree {
            target: source.clone(),
            source,
            is_writable,
        }));
    }
    trees.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(trees)
}

/// The config, the secret files, the state and the host's sockets. That goes for the node's own
/// config and state too, where this run uses others.
pub fn hidden(job: &Job, config: &Config, environment: &Environment) -> Result<Vec<PathBuf>> {
    let default = Path::new(config::DEFAULT_PATH);
    let nodes = job
        .locations
        .config
        .as_ref()
        .and_then(|_| Config::parse(&Document::read(default).ok()?, environment).ok());
    let stored: Vec<_> = nodes.iter().chain([config]).flat_map(Config::stored).collect();
    let own = [job.locations.state_dir.as_path(), Path::new(state::DEFAULT_PATH), default];
    let mut hidden = resolved(
        stored
            .iter()
            .filter_map(Stored::file)
            .chain(own)
            .chain(job.locations.config.as_deref())
            .chain(default.parent()),
    );
    hidden.extend(host_sockets()?);
    Ok(hidden)
}

/// What the next run would trust, and what `--ro` names, where the worker could otherwise write it.
pub fn read_only(job: &Job, config: &Config) -> Vec<PathBuf> {
    let roots = config.ca_files.iter().map(|file| file.value.as_path());
    let trusted = roots
        .chain(job.policy.file.as_ref().map(Document::path))
        .chain([Path::new("/proc/self/exe")])
        .chain(job.room.read_only.iter().map(PathBuf::as_path));
    let writable = resolved(job.room.writable.iter().chain([&job.workspace]));
    resolved(trusted)
        .into_iter()
        .filter(|path| writable.iter().any(|tree| path.starts_with(tree)))
        .collect()
}

/// The user's own home, where the sandbox can show it.
pub fn home(job: &Job, user: &Identity, client: Ids) -> Option<PathBuf> {
    let stated =
        job.environment.get("HOME").filter(|_| client.uid == user.ids.uid).map(PathBuf::from);
    let home = stated.or_else(|| user.home.clone())?.canonicalize().ok()?;
    let is_own = home.metadata().is_ok_and(|found| found.is_dir() && found.uid() == user.ids.uid);
    (home.starts_with(&job.workspace) || is_own && !is_private(&home)).then_some(home)
}

/// Version managers and NixOS put symlinks from `/run` on the PATH, and the sandbox has its own `/run`.
pub fn search_path(path: &OsStr) -> OsString {
    let outside = |entry: PathBuf| match is_private(&entry) {
        true => entry.canonicalize().unwrap_or(entry),
        false => entry,
    };
    env::join_paths(env::split_paths(path).map(outside)).unwrap_or_else(|_| path.into())
}

/// Those of `paths` that exist, without symlinks.
pub fn resolved(paths: impl IntoIterator<Item: AsRef<Path>>) -> Vec<PathBuf> {
    paths.into_iter().filter_map(|path| path.as_ref().canonicalize().ok()).collect()
}

fn is_private(path: &Path) -> bool {
    PRIVATE_DIRECTORIES.iter().any(|(private, _)| path.starts_with(private))
}

/// The sockets that the host's programs listen on. Most are in `/run` or `/tmp`, but not all.
fn host_sockets() -> Result<Vec<PathBuf>> {
    let table = fs::read("/proc/net/unix").context("cannot list the host's sockets")?;
    let rows = table.split(|byte| *byte == b'\n');
    let paths = rows.filter_map(|row| Some(&row[memchr::memmem::find(row, b" /")? + 1..]));
    // Every connection to a socket has a row of its own.
    let paths: BTreeSet<_> = paths.map(OsStr::from_bytes).collect();
    let is_socket =
        |path: &PathBuf| path.metadata().is_ok_and(|found| found.file_type().is_socket());
    Ok(resolved(paths).into_iter().filter(is_socket).collect())
}
