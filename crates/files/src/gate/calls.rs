//! The answer to each call that could change a file.

use super::{
    Bound, Gate,
    aliases::Place,
    caller::{Caller, Entry, Named, identity},
    deputy::{Deputy, Wanted},
    privileges::SET_ID,
    rules::Kind,
};
use egress_kernel::{
    mount,
    notifications::{Answer, FileCall, Naming},
};
use egress_sys as sys;
use nix::sched::{self, CloneFlags};
use rustix::{
    fs::{
        Access, AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, accessat, mkdirat,
        mknodat, symlinkat,
    },
    io::Errno,
};
use std::{
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

/// A name of the host's own in a shared tree.
pub struct Site<'e> {
    pub entry: &'e Entry,
    /// On the host.
    pub path: PathBuf,
    /// The part of it that is guarded.
    pub guard: Option<(PathBuf, Kind)>,
}

impl Site<'_> {
    /// If it is the guarded path itself, and not one beneath it.
    pub(super) fn own_kind(&self) -> Option<Kind> {
        self.guard.as_ref().filter(|(guarded, _)| *guarded == self.path).map(|(_, kind)| *kind)
    }
}

impl Gate {
    /// `is_waiting` tells whether the ID of the thread still stands for the caller.
    pub fn answer(&mut self, thread: u32, call: FileCall, is_waiting: impl Fn() -> bool) -> Answer {
        self.jobs_threads.insert(thread);
        self.sockets.settle(&self.trees);
        // A path that cannot be followed now might lead somewhere a moment later, so it never goes on.
        self.decide(Caller(thread), call, is_waiting).unwrap_or_else(|error| {
            Answer::Fail(Errno::from_io_error(&error).unwrap_or(Errno::PERM))
        })
    }

    fn decide(
        &mut self,
        caller: Caller,
        call: FileCall,
        is_waiting: impl Fn() -> bool,
    ) -> io::Result<Answer> {
        match call {
            FileCall::Bind { address, length } => self.bind(caller, address, length),
            FileCall::Connect { address, length } => self.connect(caller, address, length),
            FileCall::Open { path, flags, mode } => {
                self.open_named(caller, &caller.read(path)?, flags, mode)
            }
            FileCall::OpenHow { path, how } => {
                let [flags, mode, rules] = caller.read_numbers(how)?;
                if self.writes_as_another && mode as u32 & SET_ID != 0 {
                    return Err(Errno::PERM.into());
                }
                self.has_unseen_modes = self.writes_as_another;
                // Its flags can be swapped too.
                self.mapping_threads.extend(self.writes_as_another.then_some(caller.0));
                let mut named = caller.read(path)?;
                named.is_rooted =
                    ResolveFlags::from_bits_retain(rules).contains(ResolveFlags::IN_ROOT);
                self.open_named(caller, &named, OFlags::from_bits_retain(flags as u32), mode as u32)
            }
            // Under another name, it would no longer be known.
            FileCall::BindMount { source } => self.change(
                caller,
                &caller.read(source)?.or_descriptor().0,
                true,
                |gate, site, kind| {
                    if gate.exists(site) {
                        gate.hold_existing(caller, site, kind).map(|_| Answer::Continue)
                    } else {
                        Err(Errno::NOENT.into())
                    }
                },
            ),
            FileCall::Remove { path, is_directory } => {
                let named = caller.read(path)?;
                let deputy = self.deputy_of(caller, is_waiting)?;
                self.remove(&deputy, &named, is_directory)
            }
            FileCall::EnterLandlock { ruleset } => self.domains.enter(caller, ruleset),
            FileCall::Name { path, call } => {
                let named = caller.read(path)?;
                let deputy = self.deputy_of(caller, is_waiting)?;
                self.act_for(&deputy, &named, call)
            }
            FileCall::NewMount(call) => {
                let deputy = self.deputy_of(caller, is_waiting)?;
                self.mount_for(&deputy, call)
            }
            FileCall::SetAttribute(call) => {
                let deputy = self.deputy_of(caller, is_waiting)?;
                self.set_attribute(&deputy, call)
            }
        }
    }

    fn deputy_of(&mut self, caller: Caller, is_waiting: impl Fn() -> bool) -> io::Result<Deputy> {
        let deputy = Deputy::new(caller, &mut self.domains)?;
        if is_waiting() { Ok(deputy) } else { Err(Errno::SRCH.into()) }
    }

    fn open_named(
        &mut self,
        caller: Caller,
        named: &Named,
        flags: OFlags,
        mode: u32,
    ) -> io::Result<Answer> {
        let writes =
            flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC);
        if !writes || flags.intersects(OFlags::PATH) || flags.contains(OFlags::TMPFILE) {
            return Ok(Answer::Continue);
        }
        let follows =
            !flags.contains(OFlags::NOFOLLOW) && !flags.contains(OFlags::CREATE | OFlags::EXCL);
        if self.writes_as_another && flags & OFlags::RWMODE == OFlags::RDWR {
            self.prepare_for_mapping(caller, named, follows)?;
        }
        self.change(caller, named, follows, |gate, site, kind| {
            gate.open(caller, site, kind, flags, mode)
        })
    }

    /// None of these calls goes on to the kernel.
    fn act_for(&mut self, deputy: &Deputy, named: &Named, call: Naming) -> io::Result<Answer> {
        let caller = deputy.caller;
        match call {
            Naming::Directory { mode } => {
                if self.make_shared_directory(caller, named)? {
                    return Ok(Answer::Done);
                }
                let at_guarded = |gate: &mut Self, site: &Site, kind| match kind {
                    Kind::Settings => gate
                        .create(caller, site, kind, |own| fs::create_dir_all(own))
                        .map(|_| Answer::Done),
                    // An empty directory runs nothing, and git makes one for each repository.
                    _ => Ok(Answer::Continue),
                };
                self.make(deputy, named, 0, at_guarded, |entry| {
                    mkdirat(&entry.directory, &entry.name, Mode::from_raw_mode(mode))
                })
            }
            Naming::Symlink { target } => {
                let target = caller.read_text(target)?;
                let at_guarded = |gate: &mut Self, site: &Site, kind| {
                    gate.create(caller, site, kind, |own| symlink(&target, own))
                        .map(|_| Answer::Done)
                };
                self.make(deputy, named, target.as_os_str().len(), at_guarded, |entry| {
                    symlinkat(&target, &entry.directory, entry.as_written())
                })
            }
            Naming::Node { mode, device } => {
                let kind = match mode & libc::S_IFMT {
                    0 => FileType::RegularFile,
                    _ => FileType::from_raw_mode(mode),
                };
                self.make(
                    deputy,
                    named,
                    0,
                    |_, _, _| Err(Errno::PERM.into()),
                    |entry| {
                        let (name, mode) = (entry.as_written(), Mode::from_raw_mode(mode));
                        mknodat(&entry.directory, name, kind, mode, device.into())
                    },
                )
            }
            Naming::Truncate { length } => self.truncate(deputy, named, length),
            Naming::Link { from, follows } => {
                let (from, is_descriptor) = caller.read(from)?.or_descriptor();
                self.link(deputy, [&from, named], follows || is_descriptor)
            }
            Naming::Rename { from, flags } => {
                let flags = RenameFlags::from_bits_retain(flags);
                self.rename(deputy, [&caller.read(from)?, named], flags)
            }
        }
    }

    /// Makes a new name with `call`, unless it is guarded and `at_guarded` has the answer.
    fn make(
        &mut self,
        deputy: &Deputy,
        named: &Named,
        bytes: usize,
        at_guarded: impl FnOnce(&mut Self, &Site, Kind) -> io::Result<Answer>,
        call: impl Fn(&Entry) -> rustix::io::Result<()> + Sync,
    ) -> io::Result<Answer> {
        let [entry] =
            self.place(deputy, [Wanted { named, follows: false, nameless: Errno::EXIST }])?;
        match self.site_of(&entry)?.map(|site| self.change_at(&site, at_guarded)).transpose()? {
            None | Some(Answer::Continue) => {
                self.perform(deputy, &[&entry], Some(bytes), || call(&entry))
            }
            Some(answer) => Ok(answer),
        }
    }

    /// Where a deputy is to act, once any guarded directory above it is covered.
    pub(super) fn place<const N: usize>(
        &mut self,
        deputy: &Deputy,
        names: [Wanted; N],
    ) -> io::Result<[Entry; N]> {
        let mut entries = deputy.find(names)?;
        for index in 0..N {
            if self.cover_above(&entries[index])? {
                entries = deputy.find(names)?;
            }
        }
        Ok(entries)
    }

    /// Lets a change to `named` go on once it cannot reach a guarded file of the host's.
    /// `at_guarded` answers if it names a guarded path itself.
    pub(super) fn change(
        &mut self,
        caller: Caller,
        named: &Named,
        follows: bool,
        at_guarded: impl FnOnce(&mut Self, &Site, Kind) -> io::Result<Answer>,
    ) -> io::Result<Answer> {
        let Some(entry) = self.resolve(caller, named, follows)? else {
            return Ok(Answer::Continue);
        };
        self.secrets.expect(&entry.directory, &entry.name);
        // Unlike `statvfs`, this never has to ask a file server.
        let access = accessat(&entry.directory, ".", Access::WRITE_OK, AtFlags::EACCESS);
        if access == Err(Errno::ROFS) && !entry.is_mount_point() {
            self.note_read_only(&entry.path);
        }
        if !self.rules.may_apply(&entry.path) {
            return Ok(Answer::Continue);
        }
        let again = |gate: &Self| {
            io::Result::Ok(gate.resolve(caller, named, follows)?.ok_or(Errno::NOENT)?)
        };
        let entry = if self.cover_above(&entry)? { again(self)? } else { entry };
        self.site_of(&entry)?.map_or(Ok(Answer::Continue), |site| self.change_at(&site, at_guarded))
    }

    /// If `entry` is in a guarded directory of the host's, this covers that. It must then be found again.
    fn cover_above(&mut self, entry: &Entry) -> io::Result<bool> {
        let site = self.rules.may_apply(&entry.path).then(|| self.site_of(entry)).transpose()?;
        let Some(site) = site.flatten().filter(|site| site.own_kind().is_none()) else {
            return Ok(false);
        };
        let Some((guarded, kind)) = site.guard.as_ref().filter(|_| !self.reopens_hosts(&site))
        else {
            return Ok(false);
        };
        self.cover(entry.caller, &site, guarded, *kind).map(|()| true)
    }

    /// `Answer::Continue` says that the change may be made at the host's own name.
    pub(super) fn change_at(
        &mut self,
        site: &Site,
        at_guarded: impl FnOnce(&mut Self, &Site, Kind) -> io::Result<Answer>,
    ) -> io::Result<Answer> {
        let (user, is_protected) = (self.user, self.is_protected(site));
        let is_covered = || site.entry.is_mount_point();
        match (&site.guard, site.own_kind()) {
            (guard, _) if (guard.is_some() || is_protected) && self.reopens_hosts(site) => {
                Err(self.refuse(site))
            }
            _ if is_protected && !is_covered() => Err(Errno::PERM.into()),
            (_, Some(_)) if is_covered() && self.held_at(site).is_none() => Ok(Answer::Continue),
            (_, Some(kind)) => sys::as_user(user, || at_guarded(self, site, kind)),
            // A process that was already in the directory does not come through the mount.
            (Some(_), None) => Err(self.refuse(site)),
            (None, _) => self.check_new_repository(site).map(|()| Answer::Continue),
        }
    }

    fn is_protected(&self, Site { entry, path, .. }: &Site) -> bool {
        self.rules.is_protected(path) || self.secrets.is_draft(&entry.directory, &entry.name)
    }

    /// The kernel would open that same file again, beneath whatever covers it.
    fn reopens_hosts(&self, Site { entry, path, .. }: &Site) -> bool {
        entry.reopened.is_some()
            && Bound::open_raw(&self.trees, path).is_ok_and(|file| entry.has_reopened(file))
    }

    fn refuse(&mut self, Site { path, guard, .. }: &Site) -> io::Error {
        let guarded = guard.as_ref().map_or(path, |(guarded, _)| guarded);
        self.note(format!("refused a change to {path:?} by a process that had it or its directory open; to allow it, pass `--rw {guarded:?}`"));
        Errno::PERM.into()
    }

    pub(super) fn site_of<'e>(&self, entry: &'e Entry) -> io::Result<Option<Site<'e>>> {
        if entry.path.is_relative() && self.rules.may_apply(&entry.path) {
            return Err(Errno::NAMETOOLONG.into());
        }
        let seen_at = entry.path.parent().unwrap_or(&entry.path);
        // A file that is open may be the host's, though a mount has covered its directory since.
        let is_reopened = |directory: &PathBuf| {
            Bound::open_raw(&self.trees, &directory.join(&entry.name))
                .is_ok_and(|file| entry.has_reopened(file))
        };
        let covered = || entry.reopened.as_ref().map(|_| seen_at.to_owned()).filter(is_reopened);
        let Some(directory) = self.directory_of(entry)?.or_else(covered) else { return Ok(None) };
        let path = directory.join(&entry.name);
        let guard = self.rules.may_apply(&path).then(|| self.guard(&path)).flatten();
        Ok(Some(Site { guard, entry, path }))
    }

    /// The host's path of the directory that `entry` is in, if that is one of a tree's.
    pub(super) fn directory_of(&self, entry: &Entry) -> io::Result<Option<PathBuf>> {
        let (directory, seen_at) = (&entry.directory, entry.path.parent().unwrap_or(&entry.path));
        let found = Bound::find(&self.trees, directory, seen_at);
        let mut devices = self.trees.iter().flat_map(|tree| &tree.without_handles);
        if found.is_some()
            || !devices.any(|device| identity(directory).is_ok_and(|own| own.0 == *device))
        {
            return Ok(found);
        }
        match self.aliases.find(&self.trees, entry.caller.0, directory, seen_at) {
            Place::InTree(path) => Ok(Some(path)),
            Place::Outside => Ok(None),
            Place::Unknown => Err(Errno::PERM.into()),
        }
    }

    /// Root can look anywhere, except on a network file system, where it is nobody.
    pub(super) fn resolve(
        &self,
        caller: Caller,
        named: &Named,
        follows: bool,
    ) -> io::Result<Option<Entry>> {
        Ok(match caller.resolve(named, follows, None) {
            Err(Errno::ACCESS) => sys::as_user(self.user, || caller.resolve(named, follows, None)),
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

    fn cover(&mut self, caller: Caller, site: &Site, guarded: &Path, kind: Kind) -> io::Result<()> {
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
        let namespace = sys::as_user(sys::Ids { uid: 0, gid: 0 }, || caller.namespace("mnt"))?;
        let attach = || {
            sched::unshare(CloneFlags::CLONE_FS)
                .and_then(|()| sched::setns(&namespace, CloneFlags::CLONE_NEWNS))?;
            Ok(mount::attach(&tree, &place)?)
        };
        sys::on_own_thread(attach).map_err(|_| Errno::PERM.into())
    }
}
