//! Which of the host's paths a job's flags and the config have it given, or kept from.

use super::{toolchains::is_within, workspace};
use crate::{
    run::{Job, identity::Identity},
    state::{RUN_DIR, directory},
};
use anyhow::{Context, Result, bail, ensure};
use egress_config::{Config, DEFAULT_PATH, Document, SourceKind, Stored};
use egress_files::{Names, Tree};
use egress_sys::{self as sys, Environment, Ids};
use nix::unistd::User;
use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// What the flags name. Every path has its symlinks resolved.
pub struct Named {
    /// The workspace, and then what `--rw` names.
    pub writable: Vec<PathBuf>,
    pub read_only: Vec<PathBuf>,
}

/// The homes that the workspace may not be, nor be above.
pub fn homes(job: &Job, user: &Identity) -> Result<Vec<PathBuf>> {
    let shown = job.workspace.display();
    let found =
        job.workspace.metadata().with_context(|| format!("cannot use {shown} as the workspace"))?;
    let owners_home = User::from_uid(found.uid().into())?.map(|owner| owner.dir);
    // A `$HOME` that was made for the job may lie inside its workspace.
    let stated_home = resolved(job.environment.get("HOME"))
        .into_iter()
        .filter(|home| job.workspace.starts_with(home));
    Ok(resolved(stated_home.chain(owners_home).chain(user.home.clone())))
}

pub fn check_workspace(job: &Job, homes: &[PathBuf]) -> Result<()> {
    let state_dir =
        job.locations.state_dir.canonicalize().unwrap_or_else(|_| job.locations.state_dir.clone());
    match workspace::objection(&job.workspace, homes, &state_dir) {
        Some(objection) => bail!(
            "the worker can write the current directory, and {} is {objection}; \
             change to the project's own directory, or to a new one",
            job.workspace.display()
        ),
        None => Ok(()),
    }
}

/// A credential's command runs on the host again and again, and the hook afterwards. The worker could
/// change one that is within its reach, or whatever that loads from beside itself.
pub fn check_commands(job: &Job, config: &Config, writable: &[PathBuf]) -> Result<()> {
    let directory = job.locations.config_path().parent().unwrap_or(Path::new("/"));
    let sources = config.all_credentials().filter_map(|one| match &one.value.source.kind {
        SourceKind::Command(words) => Some((one.describe(), words)),
        _ => None,
    });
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

impl Named {
    /// Makes what `--rw` names, if it is missing.
    pub fn read(job: &Job, user: &Identity) -> Result<Self> {
        let (mut writable, mut read_only) = (vec![job.workspace.clone()], Vec::new());
        let reachable = resolved(job.options.writable.iter().chain([&job.workspace]));
        for path in job.options.writable.iter().chain(&job.options.read_only) {
            let (real, links) = sys::trace(path).unwrap_or_default();
            // An earlier job could have made it, to be given some other directory.
            if let Some((link, _)) = links.iter().find(|(link, _)| is_within(link, &reachable)) {
                bail!(
                    "{link:?} is a symlink that a job can change; if {real:?} is what you mean to give, name that"
                );
            }
        }
        for path in &job.options.writable {
            make_if_missing(path, user)
                .with_context(|| format!("--rw: cannot make {}", path.display()))?;
            let real = checked("--rw", path)?;
            // Who may write to a device goes by its mode, and not by its mount.
            if is_device(&real) { &mut read_only } else { &mut writable }.push(real);
        }
        read_only.extend(
            job.options
                .read_only
                .iter()
                .map(|path| checked("--ro", path))
                .collect::<Result<Vec<_>>>()?,
        );
        Ok(Self { writable, read_only })
    }

    /// Those that need a mount of their own. The rest are in a tree that is shown in the same way,
    /// or are read-only in a writable one.
    pub fn trees(&self) -> Vec<Tree> {
        let is_outermost = |path: &&PathBuf, all: &[PathBuf]| {
            all.iter().all(|other| other == *path || !path.starts_with(other))
        };
        let writable = self
            .writable
            .iter()
            .filter(|path| *path == &self.writable[0] || is_outermost(path, &self.writable));
        let read_only = self
            .read_only
            .iter()
            .filter(|path| !is_within(path, &self.writable) && is_outermost(path, &self.read_only));
        let trees = writable.map(|path| (path, true)).chain(read_only.map(|path| (path, false)));
        let trees: std::collections::BTreeMap<_, _> = trees.collect();
        trees
            .into_iter()
            .map(|(path, is_writable)| Tree { path: path.clone(), is_writable })
            .collect()
    }

    pub fn all(&self) -> Vec<PathBuf> {
        [&self.writable[..], &self.read_only].concat()
    }
}

fn is_device(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm")
}

/// Whether no flag can give a job this path.
pub fn is_kernels(path: &Path) -> bool {
    ["/proc", "/sys", "/dev/pts", RUN_DIR]
        .iter()
        .any(|own| path.starts_with(own) || Path::new(own).starts_with(path))
}

fn checked(flag: &str, path: &Path) -> Result<PathBuf> {
    let real =
        path.canonicalize().with_context(|| format!("{flag}: cannot use {}", path.display()))?;
    let shown = real.display();
    ensure!(
        !is_kernels(&real),
        "{flag}: {shown} would give the worker power over the host; name a narrower path"
    );
    ensure!(real.to_str().is_some(), "{flag}: {shown} is not UTF-8; rename it");
    Ok(real)
}

/// As the caller, or for root as the owner of the directory above.
fn make_if_missing(path: &Path, user: &Identity) -> io::Result<()> {
    let Some(above) = path
        .ancestors()
        .find_map(|part| part.metadata().ok())
        .filter(|_| path.symlink_metadata().is_err())
    else {
        return Ok(());
    };
    let maker =
        if user.caller.uid == 0 { Ids { uid: above.uid(), gid: above.gid() } } else { user.caller };
    sys::as_user(maker, || match path.parent().filter(|_| Names::is_file(path)) {
        Some(parent) => fs::create_dir_all(parent).and_then(|()| File::create_new(path)).map(drop),
        None => fs::create_dir_all(path),
    })
}

/// The config, the secret files, the logins and the state. That goes for the node's own config and state too,
/// where this run uses others.
pub fn hidden(
    job: &Job,
    config: &Config,
    environment: &Environment,
    logins: &[PathBuf],
) -> Vec<PathBuf> {
    let default = Path::new(DEFAULT_PATH);
    let nodes = job
        .locations
        .config
        .as_ref()
        .and_then(|_| Config::parse(&Document::read(default).ok()?, environment).ok());
    let stored: Vec<_> = nodes.iter().chain([config]).flat_map(Config::stored).collect();
    let own = [job.locations.state_dir.as_path(), Path::new(directory::DEFAULT_PATH)];
    let paths = stored
        .iter()
        .filter_map(Stored::file)
        .chain(own)
        .chain(logins.iter().chain(&job.user_files).map(PathBuf::as_path))
        .chain(job.locations.config.as_deref())
        .chain(default.parent());
    // A device or a pipe, as in `--config /dev/null`, holds nothing to hide.
    let mut hidden: Vec<_> =
        paths.filter(|path| !is_device(path) && !is_kernels(path)).flat_map(places_of).collect();
    hidden.sort();
    hidden.dedup_by(|later, earlier| later.starts_with(earlier));
    hidden
}

/// Where a file is, and where its next version may be.
fn places_of(path: &Path) -> Vec<PathBuf> {
    let above = path
        .ancestors()
        .skip(1)
        .find_map(|parent| Some(parent.canonicalize().ok()?.join(path.strip_prefix(parent).ok()?)));
    let real = path.canonicalize().ok();
    // Kubernetes and its like put each version in a new directory beside the link, such as `..2027_01_04`.
    let version = real.iter().flat_map(|real| real.ancestors()).find(|part| {
        part.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".."))
    });
    let versions = version.and_then(Path::parent).map(Path::to_owned);
    [above, real, versions].into_iter().flatten().collect()
}

/// What the next run would trust, and what `--ro` names, where the worker could otherwise write it.
pub fn read_only(job: &Job, config: &Config, named: &Named) -> Vec<PathBuf> {
    let roots = config.ca_files.iter().map(|file| file.value.as_path());
    let trusted = roots
        .chain(job.policy.file.iter().chain(&job.policy.added).map(Document::path))
        .chain([Path::new("/proc/self/exe")]);
    let paths = resolved(trusted).into_iter().filter(|path| is_within(path, &named.writable));
    paths.chain(named.read_only.iter().cloned()).collect()
}

/// The home whose tools and settings the job gets, and at whose path it finds its own, with its owner.
pub fn home(job: &Job, user: &Identity, client: Ids) -> Option<(PathBuf, Ids)> {
    // Root's jobs run as `nobody`, who has none.
    let whose = if user.caller.uid == 0 && job.user.is_none() { user.caller } else { user.ids };
    let stated = job.environment.get("HOME").filter(|_| client.uid == whose.uid).map(PathBuf::from);
    let home = stated
        .or_else(|| Some(User::from_uid(whose.uid.into()).ok()??.dir))?
        .canonicalize()
        .ok()?;
    let found = home.metadata().ok().filter(|found| found.is_dir())?;
    let is_own = found.uid() == whose.uid
        && (home == Path::new("/root") || home.iter().count() > 2 || whose.uid != 0)
        && !is_kernels(&home);
    (home.starts_with(&job.workspace) || is_own).then_some((home, whose))
}

/// Those of `paths` that exist, without symlinks.
pub fn resolved(paths: impl IntoIterator<Item: AsRef<Path>>) -> Vec<PathBuf> {
    paths.into_iter().filter_map(|path| path.as_ref().canonicalize().ok()).collect()
}
