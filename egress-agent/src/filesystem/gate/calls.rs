//! The answer to each call that could change a file.

use super::{
    Bound, Gate,
    caller::{Caller, Entry, Named, identity},
    rules::Kind,
};
use crate::{
    kernel::{
        mount,
        notifications::{Answer, FileCall},
    },
    sys,
};
use nix::sched::{self, CloneFlags};
use rustix::{
    fs::{OFlags, RenameFlags},
    io::Errno,
};
use std::{
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

/// A name of the host's own in a writable tree, to which a rule may apply.
pub struct Site {
    pub entry: Entry,
    /// On the host.
    pub path: PathBuf,
    /// The part of it that is guarded.
    pub guard: Option<(PathBuf, Kind)>,
}

impl Site {
    /// If it is the guarded path itself, and not one beneath it.
    pub(super) fn own_kind(&self) -> Option<Kind> {
        self.guard.as_ref().filter(|(guarded, _)| *guarded == self.path).map(|(_, kind)| *kind)
    }
}

impl Gate {
    pub fn answer(&mut self, thread: u32, call: FileCall) -> Answer {
        let caller = Caller(thread);
        self.sockets.settle(&self.trees);
        // A path that cannot be followed now might lead somewhere a moment later, so it never goes on.
        self.decide(caller, call).unwrap_or_else(|error| {
            Answer::Fail(Errno::from_io_error(&error).unwrap_or(Errno::PERM))
        })
    }

    fn decide(&mut self, caller: Caller, call: FileCall) -> io::Result<Answer> {
        match call {
            FileCall::Bind { address, length } => self.bind(caller, address, length),
            FileCall::Connect { address, length } => self.connect(caller, address, length),
            FileCall::Open { flags, .. }
                if flags.intersects(OFlags::PATH) || flags.contains(OFlags::TMPFILE) =>
            {
                Ok(Answer::Continue)
            }
            FileCall::Open { path, flags, mode } => {
                let follows = !flags.contains(OFlags::NOFOLLOW)
                    && !flags.contains(OFlags::CREATE | OFlags::EXCL);
                self.change(caller, &caller.read(path)?, follows, |gate, site, kind| {
                    gate.open(caller, site, kind, flags, mode)
                })
            }
            FileCall::MakeDirectory { path } => {
                let named = caller.read(path)?;
                if self.make_shared_directory(caller, &named)? {
                    return Ok(Answer::Done);
                }
                self.change(caller, &named, false, |gate, site, kind| match kind {
                    // An empty directory runs nothing, and git makes one for each repository.
                    Kind::Settings => gate
                        .create(caller, site, kind, |own| fs::create_dir_all(own))
                        .map(|_| Answer::Done),
                    _ => Ok(Answer::Continue),
                })
            }
            FileCall::Symlink { path, target } => {
                let target = caller.read_text(target)?;
                self.change(caller, &caller.read(path)?, false, |gate, site, kind| {
                    gate.create(caller, site, kind, |own| symlink(&target, own))
                        .map(|_| Answer::Done)
                })
            }
            FileCall::MakeNode { path } => {
                self.change(caller, &caller.read(path)?, false, |_, _, _| Err(Errno::PERM.into()))
            }
            // Programs take this error as a reason to copy.
            FileCall::Link { from, to, follows } => {
                let across = |_: &mut Self, _: &Site, _| Err(Errno::XDEV.into());
                let (from, is_descriptor) = caller.read(from)?.or_descriptor();
                let follows = follows || is_descriptor;
                if let Some(site) = self.site(caller, &from, follows)? {
                    self.check_source(&site)?;
                    self.change(caller, &from, follows, across)?;
                }
                self.change(caller, &caller.read(to)?, false, across)
            }
            // Under another name, it would no longer be known.
            FileCall::BindMount { source } => self.change(
                caller,
                &caller.read(source)?.or_descriptor().0,
                true,
                |gate, site, kind| match gate.exists(site) {
                    true => gate.hold_existing(caller, site, kind).map(|_| Answer::Continue),
                    false => Err(Errno::NOENT.into()),
                },
            ),
            FileCall::Rename { from, to, flags } => self.rename(
                caller,
                [caller.read(from)?, caller.read(to)?],
                RenameFlags::from_bits_retain(flags),
            ),
            FileCall::Remove { path, is_directory } => {
                self.remove(caller, &caller.read(path)?, is_directory)
            }
        }
    }

    /// Lets a change to `named` go on once it cannot reach a guarded file of the host's.
    /// `at_guarded` answers if it names a guarded path itself.
    fn change(
        &mut self,
        caller: Caller,
        named: &Named,
        follows: bool,
        at_guarded: impl FnOnce(&mut Self, &Site, Kind) -> io::Result<Answer>,
    ) -> io::Result<Answer> {
        let Some(site) = self.site(caller, named, follows)? else { return Ok(Answer::Continue) };
        // The kernel would open that same file again, beneath whatever covers it.
        let hosts =
            || Bound::open_raw(&self.trees, &site.path).ok().and_then(|file| identity(file).ok());
        let is_guarded = site.guard.is_some() || self.rules.is_protected(&site.path);
        if is_guarded && site.entry.reopened.is_some_and(|reopened| hosts() == Some(reopened)) {
            return Err(self.refuse(&site));
        }
        self.change_at(caller, named, follows, &site, at_guarded)
    }

    pub(super) fn change_at(
        &mut self,
        caller: Caller,
        named: &Named,
        follows: bool,
        site: &Site,
        at_guarded: impl FnOnce(&mut Self, &Site, Kind) -> io::Result<Answer>,
    ) -> io::Result<Answer> {
        let user = self.user;
        let is_covered = || mount::is_mount_point(&site.entry.directory, &site.entry.name);
        match (&site.guard, site.own_kind()) {
            _ if self.rules.is_protected(&site.path) && !is_covered() => Err(Errno::PERM.into()),
            (_, Some(_)) if is_covered() && self.held_at(site).is_none() => Ok(Answer::Continue),
            (_, Some(kind)) => sys::as_user(user, || at_guarded(self, site, kind)),
            (Some((guarded, kind)), None) => {
                self.cover_above(caller, site, guarded, *kind)?;
                // A process that was already in the directory does not come through the mount.
                if self.site(caller, named, follows)?.is_some_and(|again| again.guard == site.guard)
                {
                    return Err(self.refuse(site));
                }
                Ok(Answer::Continue)
            }
            (None, _) => self.check_new_repository(site).map(|()| Answer::Continue),
        }
    }

    /// The mount over a secret goes when the host replaces it, which may be just after this look.
    /// So it gets no second name, even while it is covered.
    pub(super) fn check_source(&self, site: &Site) -> io::Result<()> {
        if self.rules.is_protected(&site.path) { Err(Errno::PERM.into()) } else { Ok(()) }
    }

    fn refuse(&mut self, Site { path, guard, .. }: &Site) -> io::Error {
        let guarded = guard.as_ref().map_or(path, |(guarded, _)| guarded);
        self.note(format!("refused a change to {path:?} by a process that had it or its directory open; to allow it, pass `--rw {guarded:?}`"));
        Errno::PERM.into()
    }

    pub(super) fn site(
        &self,
        caller: Caller,
        named: &Named,
        follows: bool,
    ) -> io::Result<Option<Site>> {
        self.site_of(self.resolve(caller, named, follows)?)
    }

    pub(super) fn site_of(&self, entry: Option<Entry>) -> io::Result<Option<Site>> {
        let Some(entry) = entry.filter(|entry| self.rules.may_apply(&entry.path)) else {
            return Ok(None);
        };
        if entry.path.is_relative() {
            return Err(Errno::NAMETOOLONG.into());
        }
        let seen_at = entry.path.parent().unwrap_or(&entry.path);
        // A file that is open may be the host's, though a mount has covered its directory since.
        let is_reopened = |directory: &PathBuf| {
            Bound::open_raw(&self.trees, &directory.join(&entry.name))
                .is_ok_and(|file| identity(file).ok() == entry.reopened)
        };
        let covered = || entry.reopened.map(|_| seen_at.to_owned()).filter(is_reopened);
        let Some(directory) = Bound::find(&self.trees, &entry.directory, seen_at).or_else(covered)
        else {
            return Ok(None);
        };
        let path = directory.join(&entry.name);
        Ok(Some(Site { guard: self.guard(&path), entry, path }))
    }

    /// Root can look anywhere, except on a network file system, where it is nobody.
    pub(super) fn resolve(
        &self,
        caller: Caller,
        named: &Named,
        follows: bool,
    ) -> io::Result<Option<Entry>> {
        Ok(match caller.resolve(named, follows) {
            Err(Errno::ACCESS) => sys::as_user(self.user, || caller.resolve(named, follows)),
            resolved => resolved,
        }?)
    }

    pub(super) fn held_at(&self, site: &Site) -> Option<usize> {
        self.holds.find(identity(&site.entry.directory).ok()?, &site.entry.name)
    }

    pub(super) fn exists(&self, site: &Site) -> bool {
        match self.held_at(site) {
            Some(index) => !self.holds.all[index].is_gone,
            None => Bound::open_raw(&self.trees, &site.path).is_ok(),
        }
    }

    fn cover_above(
        &mut self,
        caller: Caller,
        site: &Site,
        guarded: &Path,
        kind: Kind,
    ) -> io::Result<()> {
        let levels = site.path.iter().count() - guarded.iter().count();
        let parent = File::open(sys::path_of(&site.entry.directory).join("../".repeat(levels)))?;
        let name = guarded.file_name().unwrap_or_default();
        let index = match self.holds.find(identity(&parent)?, name) {
            Some(index) => index,
            None if self.is_uncovered(guarded) => {
                sys::as_user(self.user, || self.hold(guarded, kind))?
            }
            None => return Ok(()),
        };
        self.show(caller, &parent, index)
    }

    /// A mount reaches the sandbox by itself, but not a container or another namespace made in it.
    pub(super) fn show(
        &self,
        caller: Caller,
        parent: impl std::os::fd::AsFd + Sync,
        index: usize,
    ) -> io::Result<()> {
        let held = &self.holds.all[index];
        if mount::is_mount_point(&parent, &held.name) {
            return Ok(());
        }
        let (tree, place) =
            (held.copy_of_mount()?, mount::locate_beneath(&parent, held.name.as_ref())?);
        let namespace = sys::as_user(sys::Ids { uid: 0, gid: 0 }, || caller.mount_namespace())?;
        let attach = || {
            sched::unshare(CloneFlags::CLONE_FS)
                .and_then(|()| sched::setns(&namespace, CloneFlags::CLONE_NEWNS))?;
            Ok(mount::attach(&tree, &place)?)
        };
        sys::on_own_thread(attach).map_err(|_| Errno::PERM.into())
    }
}
