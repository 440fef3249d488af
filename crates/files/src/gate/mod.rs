//! Keeps what a job writes in a shared tree from being run on the host.
//!
//! What is known to be there when the job starts is covered by a mount of the job's own version.
//! Nothing walks the tree for the rest: each call that could change a file is stopped, and if it
//! names a guarded path, that is covered first. The gate itself then makes, moves or removes the name.
//! Only an `open` goes on to the kernel, and [`Watch`] stands behind that.

mod aliases;
mod aside;
mod bound;
mod caller;
mod calls;
mod deletions;
mod deputy;
mod held;
mod holds;
mod moves;
mod privileges;
mod reachable;
mod repositories;
mod rules;
mod sharing;
mod sockets;
mod watch;
mod writes;

pub use aside::recover;
pub use bound::Bound;
pub use reachable::Loading;
pub use rules::Names;
pub use watch::Watch;

use self::{
    aliases::Aliases,
    deputy::Domains,
    held::{Held, MAX_BYTES},
    holds::Holds,
    reachable::Reachable,
    repositories::{Carried, Reach},
    rules::{Kind, Rules},
    sockets::OwnSockets,
};
use crate::{
    Setup,
    git::{Blob, HeldFile, Layer, config, logins, read_file},
    secrets::Secrets,
    stage::Stage,
};
use anyhow::{Context, Result};
use egress_kernel::mount;
use egress_sys::{self as sys, Ids};
use std::{
    collections::{BTreeSet, HashSet, VecDeque},
    fs::{self, File},
    io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

const MAX_NOTES: usize = 100;
const MAX_HINTS: usize = 3;
const MAX_HELD_FILES: usize = 1000;
/// Each is looked through at every tick. Those at the top of a tree come first.
const MAX_FOLLOWED: usize = 100;

pub struct Gate {
    trees: Vec<Bound>,
    rules: Rules,
    holds: Holds,
    /// The git directories that the job has private copies of.
    layers: Vec<PathBuf>,
    /// For each of those, the mounts of the host's directory and of the job's.
    layer_mounts: Vec<(PathBuf, PathBuf)>,
    aliases: Aliases,
    sockets: OwnSockets,
    reachable: Option<Reachable>,
    /// The host's sockets in the trees that a flag names.
    named_sockets: Vec<PathBuf>,
    domains: Domains,
    pub secrets: Arc<Secrets>,
    /// The last paths that the job tried to change on a read-only mount.
    read_only: VecDeque<PathBuf>,
    /// Roughly how much memory the names take that deputies have made.
    charged: u64,
    /// Those that have made a call, or acted for the job, and that [`Watch`] has not yet seen end.
    jobs_threads: HashSet<u32>,
    /// Those of them that have opened a file in a way that lets them write it through a mapping.
    mapping_threads: HashSet<u32>,
    /// A tree's files are stored under another ID than the worker's.
    pub writes_as_another: bool,
    /// The job has made a call whose mode seccomp cannot see.
    has_unseen_modes: bool,
    /// All that `--ro` and `--rw` name.
    named: Vec<PathBuf>,
    user: Ids,
    started: SystemTime,
    notes: BTreeSet<String>,
}

impl Gate {
    pub fn new(
        setup: &Setup,
        trees: Vec<Bound>,
        layers: &[(Layer, PathBuf)],
        secrets: Arc<Secrets>,
        job: &Path,
        kept: Option<PathBuf>,
        stage: &mut Stage,
    ) -> Result<Self> {
        let user = setup.worker.ids;
        let named = [&setup.given[..], &setup.read_only].concat();
        let is_socket = |path: &&PathBuf| {
            let found = Bound::open_raw(&trees, path).and_then(|file| file.metadata());
            found.is_ok_and(|found| found.file_type().is_socket())
        };
        let named_sockets: Vec<_> = named.iter().filter(is_socket).cloned().collect();
        let protected = setup
            .hidden
            .iter()
            .chain(&setup.read_only)
            // The job could otherwise move another socket there.
            .chain(&named_sockets)
            .filter(|path| Bound::holding(&trees, path).is_some());
        let mut gate = Self {
            rules: Rules::new(
                setup.obeyed.clone(),
                protected.cloned().collect(),
                setup.given.clone(),
            ),
            trees,
            holds: Holds::new(job, kept, &setup.worker, stage)?,
            layers: layers.iter().map(|(layer, _)| layer.note.repository.common.clone()).collect(),
            layer_mounts: layers
                .iter()
                .map(|(layer, shown)| (layer.host.0.clone(), shown.clone()))
                .collect(),
            aliases: Aliases::new(),
            sockets: OwnSockets::new(),
            domains: Domains::new(),
            charged: 0,
            secrets,
            read_only: VecDeque::new(),
            jobs_threads: HashSet::new(),
            mapping_threads: HashSet::new(),
            writes_as_another: false,
            has_unseen_modes: false,
            named,
            named_sockets,
            reachable: None,
            user,
            started: SystemTime::now(),
            notes: BTreeSet::new(),
        };
        sys::as_user(user, || {
            for (index, (layer, _)) in layers.iter().enumerate() {
                layer
                    .submodule_directories()
                    .iter()
                    .try_for_each(|name| gate.share_submodules(index, name))?;
            }
            for path in &setup.git_configs {
                gate.withhold_logins(path).with_context(|| {
                    format!(
                        "cannot keep the login in {path:?} from the job; name that file with --rw"
                    )
                })?;
            }
            gate.hold_from_start()
        })?;
        for (layer, _) in layers {
            let versions = |path: PathBuf| {
                let jobs =
                    Bound::open_shown(&gate.trees, &path).and_then(|file| file.metadata()).ok();
                let hosts = path.symlink_metadata().ok();
                (path, hosts, jobs)
            };
            let files: Vec<_> = layer.excused().into_iter().map(versions).collect();
            sys::as_user(user, || layer.excuse_jobs_copies(&files))?;
        }
        Ok(gate)
    }

    pub fn trees(&self) -> &[Bound] {
        &self.trees
    }

    /// Carries over the harmless part of what the job has written to its own versions of git's files,
    /// and gives it the host's changes to the others.
    pub fn tick(&mut self) {
        self.sockets.settle(&self.trees);
        self.allow_named_sockets();
        sys::as_user(self.user, || {
            for index in 0..self.holds.all.len() {
                // What fails here is reported as held back at the end.
                let _ = self.carry(index);
            }
            let settings = self.holds.all.iter_mut().filter(|held| held.kind == Kind::Settings);
            // A file that cannot be copied now is tried again.
            settings.take(MAX_FOLLOWED).for_each(|held| _ = held.follow_host());
        })
    }

    /// The settings of which the job has another version than the host.
    pub fn held_files(&self) -> Vec<HeldFile> {
        let settings = self.holds.all.iter().filter(|held| held.kind == Kind::Settings);
        let changed =
            settings.flat_map(|held| held.changes().into_iter().map(move |name| (held, name)));
        let blob = |path: PathBuf| {
            let link = fs::read_link(&path)
                .ok()
                .map(|target| target.into_os_string().into_encoded_bytes());
            link.or_else(|| read_file(&path, MAX_BYTES).ok()?).map(|text| Blob::new(&text))
        };
        let read = |(held, name): (&Held, PathBuf)| {
            let [path, own, hosts] =
                [&held.path, &held.own, &held.hosts()].map(|top| held::beneath(top, &name));
            let (jobs, hosts) = sys::as_user(self.user, || (blob(own), blob(hosts)));
            // By this path, it has the owner that the host's git sees.
            let hosts =
                hosts.filter(|_| !held.is_only_the_jobs()).zip(path.symlink_metadata().ok());
            Some(HeldFile { path, jobs: jobs?, hosts })
        };
        let changed: Vec<_> = sys::as_user(self.user, || changed.take(MAX_HELD_FILES).collect());
        changed.into_iter().filter_map(read).collect()
    }

    /// To be said if the job has failed.
    pub fn hints(&self) -> impl Iterator<Item = String> {
        self.read_only.iter().map(|path| {
        let directory = path.parent().unwrap_or(path);
        format!("the job could not write {path:?}, which is read-only for it; to let it, pass `--rw {directory:?}`")
    })
    }

    /// Call it once the job has no process left.
    pub fn finish(mut self, notes: &mut Vec<String>) -> Result<()> {
        self.tick();
        notes.extend(std::mem::take(&mut self.notes));
        sys::as_user(self.user, || {
            let mut outcome = Ok(());
            notes.extend(self.holds.lost.iter().map(|path| {
                format!("the host replaced {path:?}, and the job's changes to it were lost")
            }));
            while let Some(mut held) = self.holds.all.pop() {
                let changes = held.changes();
                notes.extend(self.describe(&held, &changes));
                let ended = self.holds.keep(&held, &changes).and(held.release());
                outcome = outcome.and(
                    ended.with_context(|| format!("cannot put away the job's {:?}", held.path)),
                );
            }
            let mut paths = Vec::new();
            outcome = outcome.and(self.holds.put_back(&mut |path| paths.push(path.to_owned())));
            notes.extend(paths.iter().map(|path| match self.guard(path) {
                Some(_) => deleted(path),
                None => format!(
                    "the job moved {path:?} to a place that is held back, so the host has it where it was"
                ),
            }));
            outcome
        })
    }

    fn describe(&self, held: &Held, changes: &[PathBuf]) -> Option<String> {
        let path = &held.path;
        let is_carried =
            || self.carried(held, &held.text().ok()?).ok().filter(|carried| carried.is_whole);
        let changed = match changes {
            _ if held.is_gone => {
                return Some(deleted(path));
            }
            [] => return None,
            _ if held.own.is_file() && is_carried().is_some() => return None,
            [one] => format!("{:?}", held::beneath(path, one)),
            several => format!("{} files in {path:?}", several.len()),
        };
        Some(format!(
            "held back the job's changes to {changed}, which could run on the host; to let them through, pass `--rw {path:?}`"
        ))
    }

    fn withhold_logins(&mut self, path: &Path) -> Result<()> {
        if self.guard(path) != Some((path.into(), Kind::GitConfig)) || !self.is_uncovered(path) {
            return Ok(());
        }
        let mut held = self.prepare(path, Kind::GitConfig)?;
        let hosts = read_file(&held.hosts(), config::MAX_BYTES)?.unwrap_or_default();
        if let Some(text) = logins::take_out(&hosts)? {
            held.start_as(text)?;
            self.holds.add(held)?;
        }
        Ok(())
    }

    fn hold_from_start(&mut self) -> Result<()> {
        let tops: Vec<_> = self
            .trees
            .iter()
            .filter(|tree| tree.is_writable)
            .map(|tree| tree.path.clone())
            .collect();
        let mut paths: Vec<_> =
            tops.iter().flat_map(|top| self.rules.held_from_start(top)).collect();
        // A tool reads a symlink's target, whatever that is called.
        for link in paths.clone().into_iter().filter(|path| path.is_symlink()) {
            let target = link
                .parent()
                .zip(fs::read_link(&link).ok())
                .map(|(parent, target)| sys::normalize(&parent.join(target)));
            if let Some(target) = link
                .canonicalize()
                .ok()
                .or(target)
                .filter(|target| !tops.iter().any(|top| top.starts_with(target)))
            {
                self.rules.add_obeyed(target.clone());
                paths.push(target);
            }
        }
        for path in paths {
            if let Some((path, kind)) = self.guard(&path).filter(|(path, _)| {
                Bound::open_raw(&self.trees, path).is_ok() && self.is_uncovered(path)
            }) {
                self.hold(&path, kind).with_context(|| {
                    format!(
                        "cannot give the job its own copy of {path:?}; name it with --ro or --rw"
                    )
                })?;
            }
        }
        for (path, files) in self.holds.kept() {
            // One whose place is gone or has changed its kind stays where it is kept.
            let _ = self.restore(&path, &files);
        }
        Ok(())
    }

    fn restore(&mut self, path: &Path, files: &Path) -> io::Result<()> {
        if self.guard(path) != Some((path.into(), Kind::Settings)) {
            return Ok(());
        }
        let parent = Bound::open_raw(&self.trees, path.parent().unwrap_or(path))?;
        let index = match self
            .holds
            .find(caller::identity(parent)?, path.file_name().unwrap_or_default())
        {
            Some(index) => index,
            None if Bound::open_raw(&self.trees, path).is_ok() => {
                self.hold(path, Kind::Settings)?
            }
            None => {
                return self
                    .hold_new(path, Kind::Settings, |own| held::copy_tree(files, own, |_| true))
                    .map(drop);
            }
        };
        let held = &mut self.holds.all[index];
        match (held.own.is_dir(), files.is_dir()) {
            (true, true) => held::copy_tree(files, &held.own, |_| true),
            (false, false) => {
                held::copy_tree(files, &held.own, |_| true).and_then(|()| held.mount())
            }
            _ => Ok(()),
        }
    }

    /// The part of the host's `path` that is held, if one is.
    fn guard(&self, path: &Path) -> Option<(PathBuf, Kind)> {
        let (tree, _) = Bound::holding(&self.trees, path).filter(|(tree, _)| tree.is_writable)?;
        self.rules.guard(&tree.path, path, |directory| self.reach().is_repository(directory))
    }

    /// Whether the sandbox has the host's own file at `path`, and could write it.
    fn is_uncovered(&self, path: &Path) -> bool {
        let open = |open: fn(&[Bound], &Path) -> io::Result<File>| open(&self.trees, path).ok();
        open(Bound::open_raw).zip(open(Bound::open_shown)).is_some_and(|(raw, shown)| {
            caller::identity(raw) == caller::identity(&shown) && !mount::is_read_only(&shown)
        })
    }

    fn reach(&self) -> Reach<'_> {
        Reach { trees: &self.trees, layers: &self.layers }
    }

    /// Gives the job a copy of what the host has at `path`.
    fn hold(&mut self, path: &Path, kind: Kind) -> io::Result<usize> {
        let (mut held, mut shared) = (self.prepare(path, kind)?, self.rules.shared_in(path));
        shared.retain(|path| Bound::open_raw(&self.trees, path).is_ok());
        held.copy_hosts()?;
        let index = self.holds.add(held)?;
        shared.iter().try_for_each(|path| self.share(path))?;
        Ok(index)
    }

    /// Gives the job a file or directory that the host does not have. `make` makes it.
    fn hold_new(
        &mut self,
        path: &Path,
        kind: Kind,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<usize> {
        let held = self.prepare(path, kind)?;
        make(&held.own)?;
        self.holds.add(held)
    }

    fn prepare(&mut self, path: &Path, kind: Kind) -> io::Result<Held> {
        let mut held = self.holds.prepare(&self.trees, path, kind)?;
        // What a mask hides from the job must not reach it in a copy.
        held.left_out = [self.rules.shared_in(path), self.rules.protected_in(path)].concat();
        Ok(held)
    }

    fn carried(&self, held: &Held, jobs: &[u8]) -> Result<Carried> {
        let hosts = read_file(&held.hosts(), MAX_BYTES)?.unwrap_or_default();
        self.reach().carry(held.kind, &held.path, &hosts, &held.carried, jobs)
    }

    fn carry(&mut self, index: usize) -> Result<()> {
        let held = &self.holds.all[index];
        if matches!(held.kind, Kind::Settings | Kind::GitHooks) || !held.own.is_file() {
            return Ok(());
        }
        let jobs = held.text()?;
        if jobs != held.carried && held.is_mounted() {
            writes::overwrite(&held.hosts(), &self.carried(held, &jobs)?.text)?;
            self.holds.all[index].carried = jobs;
        }
        Ok(())
    }

    fn note_read_only(&mut self, path: &Path) {
        // Programs try these in passing, and no flag gives them.
        let is_kernels = ["/dev", "/proc", "/sys"].iter().any(|top| path.starts_with(top));
        let is_optional =
            path.iter().any(|part| part == "__pycache__") || path.starts_with("/opt/containerd");
        let is_given = self.rules.is_protected(path) || path.parent() == Some("/".as_ref());
        if !is_kernels
            && !is_optional
            && !is_given
            && !self.read_only.iter().any(|seen| seen == path)
        {
            self.read_only.truncate(MAX_HINTS - 1);
            self.read_only.push_front(path.into());
        }
    }

    fn note(&mut self, text: String) {
        if self.notes.len() < MAX_NOTES {
            self.notes.insert(text);
        }
    }
}

fn deleted(path: &Path) -> String {
    format!(
        "the job deleted {path:?}, and the host's stays; to let a job change it, pass `--rw {path:?}`"
    )
}
