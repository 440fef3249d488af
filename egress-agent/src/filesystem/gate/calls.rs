//! The answer to each call that could change a file.

use super::{
    Bound, Gate,
    caller::{Caller, Entry, Named, identity},
    held,
    rules::{self, Kind},
};
use crate::{
    filesystem::git::{Layer, read_file},
    kernel::{
        mount,
        notifications::{Answer, FileCall},
    },
    sys,
};
use nix::sched::{self, CloneFlags};
use rustix::{
    fs::{Mode, OFlags, RenameFlags},
    io::Errno,
};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

/// A name of the host's own in a writable tree, to which a rule may apply.
struct Site {
    entry: Entry,
    /// On the host.
    path: PathBuf,
    /// The part of it that is guarded.
    guard: Option<(PathBuf, Kind)>,
}

impl Site {
    /// If it is the guarded path itself, and not one beneath it.
    fn own_kind(&self) -> Option<Kind> {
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
                self.change(caller, &caller.read(from)?, follows, across)?;
                self.change(caller, &caller.read(to)?, false, across)
            }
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
        match self.site(caller, named, follows)? {
            Some(site) => self.change_at(caller, named, follows, &site, at_guarded),
            None => Ok(Answer::Continue),
        }
    }

    fn change_at(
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
                    self.note(format!("refused a change to {:?} from within {guarded:?}; to allow it, pass `--rw {guarded:?}`", site.path));
                    return Err(Errno::PERM.into());
                }
                Ok(Answer::Continue)
            }
            (None, _) => self.check_new_repository(site).map(|()| Answer::Continue),
        }
    }

    fn site(&self, caller: Caller, named: &Named, follows: bool) -> io::Result<Option<Site>> {
        let Some(entry) =
            self.resolve(caller, named, follows)?.filter(|entry| self.rules.may_apply(&entry.path))
        else {
            return Ok(None);
        };
        if entry.path.is_relative() {
            return Err(Errno::NAMETOOLONG.into());
        }
        let seen_at = entry.path.parent().unwrap_or(&entry.path);
        let Some(directory) = Bound::find(&self.trees, &entry.directory, seen_at) else {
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

    fn held_at(&self, site: &Site) -> Option<usize> {
        self.holds.find(identity(&site.entry.directory).ok()?, &site.entry.name)
    }

    fn exists(&self, site: &Site) -> bool {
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
    fn show(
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

    /// Refuses to complete a repository around settings or hooks that the job may have prepared.
    fn check_new_repository(&mut self, site: &Site) -> io::Result<()> {
        let (Some(other), Some(directory)) =
            (rules::other_half_of_repository(&site.entry.name), site.path.parent())
        else {
            return Ok(());
        };
        let has = |path: &Path| Bound::open_raw(&self.trees, path).is_ok();
        if has(&site.path) || !has(&directory.join(other)) {
            return Ok(());
        }
        let opened = Bound::open_raw(&self.trees, directory)?;
        let config = sys::path_of(&opened).join("config");
        // The job may still have the old file open, or a hard link to it.
        if !mount::is_mount_point(&site.entry.directory, "config".as_ref())
            && self.holds.find(identity(&opened)?, "config".as_ref()).is_none()
        {
            sys::as_user(self.user, || {
                read_file(&config, held::MAX_BYTES)?.map_or(Ok(()), |text| replace(&config, &text))
            })?;
        }
        if self.reach().is_harmless(directory) {
            return Ok(());
        }
        self.note(format!("refused to make {directory:?} a git directory, since it has hooks or settings that could run on the host"));
        Err(Errno::PERM.into())
    }

    /// Makes what the job does not see yet.
    fn create(
        &mut self,
        caller: Caller,
        site: &Site,
        kind: Kind,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<usize> {
        if self.exists(site) {
            return Err(Errno::EXIST.into());
        }
        let index = match self.held_at(site) {
            None => self.hold_new(&site.path, kind, make)?,
            Some(index) => {
                let held = &mut self.holds.all[index];
                make(&held.own)?;
                held.is_gone = false;
                held.mount().map(|()| index)?
            }
        };
        self.show(caller, &site.entry.directory, index).map(|()| index)
    }

    /// Returns the hold on what the job does see.
    fn hold_existing(&mut self, caller: Caller, site: &Site, kind: Kind) -> io::Result<usize> {
        let index = self.held_at(site).map_or_else(|| self.hold(&site.path, kind), Ok)?;
        self.show(caller, &site.entry.directory, index).map(|()| index)
    }

    fn open(
        &mut self,
        caller: Caller,
        site: &Site,
        kind: Kind,
        flags: OFlags,
        mode: u32,
    ) -> io::Result<Answer> {
        match (self.exists(site), flags.contains(OFlags::CREATE)) {
            (true, true) if flags.contains(OFlags::EXCL) => Err(Errno::EXIST.into()),
            (true, _) => self.hold_existing(caller, site, kind).map(|_| Answer::Continue),
            (false, false) => Err(Errno::NOENT.into()),
            // The kernel would find the file there already.
            (false, true) => {
                let mut opened = None;
                let flags_here = flags | OFlags::EXCL | OFlags::CLOEXEC;
                self.create(caller, site, kind, |own| {
                    opened =
                        Some(rustix::fs::open(own, flags_here, Mode::from_raw_mode(mode & 0o777))?);
                    Ok(())
                })?;
                let file = opened.ok_or(Errno::IO)?;
                Ok(Answer::Opened { file, closes_on_exec: flags.contains(OFlags::CLOEXEC) })
            }
        }
    }

    fn rename(
        &mut self,
        caller: Caller,
        [from, to]: [Named; 2],
        flags: RenameFlags,
    ) -> io::Result<Answer> {
        let [old, new] = [self.site(caller, &from, false)?, self.site(caller, &to, false)?];
        if old.iter().chain(&new).any(|site| self.rules.is_above_guarded(&site.path)) {
            return Err(Errno::XDEV.into());
        }
        let exchanges = flags.contains(RenameFlags::EXCHANGE);
        if let Some(old) = &old {
            self.change_at(caller, &from, false, old, |gate, site, _| {
                Err(if gate.exists(site) { Errno::XDEV } else { Errno::NOENT }.into())
            })?;
        }
        let Some(new) = new else { return Ok(Answer::Continue) };
        let source =
            new.own_kind().map(|_| self.resolve(caller, &from, false)).transpose()?.flatten();
        self.change_at(caller, &to, false, &new, |gate, site, kind| {
            let source = source.ok_or(Errno::XDEV)?;
            let source = sys::path_of(&source.directory).join(&source.name);
            let found = source.symlink_metadata()?;
            if flags.contains(RenameFlags::NOREPLACE) && gate.exists(site) {
                return Err(Errno::EXIST.into());
            }
            // A mount point cannot be replaced, so the contents are moved.
            let text = (found.is_file() && !exchanges)
                .then(|| read_file(&source, held::MAX_BYTES))
                .transpose()?
                .flatten();
            gate.write(caller, site, kind, &text.ok_or(Errno::XDEV)?, found.permissions())?;
            fs::remove_file(source).map(|()| Answer::Done)
        })
    }

    /// Gives the job this text at `site`, and the host as much of it as is harmless.
    fn write(
        &mut self,
        caller: Caller,
        site: &Site,
        kind: Kind,
        text: &[u8],
        permissions: fs::Permissions,
    ) -> io::Result<()> {
        if self.held_at(site).is_none() && !matches!(kind, Kind::Settings | Kind::GitHooks) {
            let parent = Bound::open_raw(&self.trees, site.path.parent().unwrap_or(&site.path))?;
            let path = sys::path_of(&parent).join(&site.entry.name);
            let hosts = read_file(&path, held::MAX_BYTES)?.unwrap_or_default();
            if let Some(carried) = self
                .reach()
                .carry(kind, &site.path, &hosts, &hosts, text)
                .ok()
                .filter(|carried| carried.is_whole)
            {
                return replace(&path, &carried.text);
            }
        }
        let index = match self.exists(site) {
            true => self.hold_existing(caller, site, kind)?,
            false => self.create(caller, site, kind, |own| File::create_new(own).map(drop))?,
        };
        let held = &mut self.holds.all[index];
        if held.own.is_symlink() {
            fs::remove_file(&held.own)
                .and_then(|()| File::create_new(&held.own))
                .and_then(|_| held.mount())?;
        }
        fs::set_permissions(&held.own, fs::Permissions::from_mode(0o700))?;
        fs::write(&held.own, text)?;
        fs::set_permissions(&held.own, fs::Permissions::from_mode(permissions.mode() & 0o777))?;
        // What fails here is reported as held back at the end.
        let _ = self.carry(index);
        Ok(())
    }

    fn remove(&mut self, caller: Caller, named: &Named, is_directory: bool) -> io::Result<Answer> {
        if is_directory && self.holds.all.iter().any(|held| held.is_gone) {
            self.clear_deleted(caller, named)?;
        }
        // Deleting runs nothing, so the many calls that name no guarded path need not be followed.
        let Some(site) = self
            .rules
            .may_apply(&named.text)
            .then(|| self.site(caller, named, false))
            .transpose()?
            .flatten()
        else {
            return Ok(Answer::Continue);
        };
        let is_held = self.held_at(&site).is_some();
        let is_settings = site.guard.as_ref().is_some_and(|(_, kind)| *kind == Kind::Settings);
        if !is_held
            && !self.rules.is_protected(&site.path)
            && (!is_settings || is_directory && site.own_kind().is_some())
        {
            return Ok(Answer::Continue);
        }
        self.change_at(caller, named, false, &site, |gate, site, kind| {
            if !gate.exists(site) {
                return Err(Errno::NOENT.into());
            }
            let index = gate.hold_existing(caller, site, kind)?;
            let held = &mut gate.holds.all[index];
            match (is_directory, held.own.is_dir()) {
                (true, true) if held.own.read_dir()?.next().is_some() => {
                    return Err(Errno::NOTEMPTY.into());
                }
                (true, true) => {}
                (true, false) => return Err(Errno::NOTDIR.into()),
                (false, _) => fs::remove_file(&held.own)?,
            }
            held.is_gone = true;
            match kind != Kind::Settings || held.is_only_the_jobs() {
                true => gate.delete(index)?,
                false => held.mount()?,
            }
            Ok(Answer::Done)
        })
    }

    /// When a job removes a whole directory, the settings in it go for the host too.
    fn clear_deleted(&mut self, caller: Caller, named: &Named) -> io::Result<()> {
        let Some(entry) = self.resolve(caller, named, false)? else { return Ok(()) };
        let Ok(directory) = mount::locate_beneath(&entry.directory, entry.name.as_ref()) else {
            return Ok(());
        };
        let parent = identity(&directory)?;
        let deleted = |gate: &Self, name: &std::ffi::OsStr| {
            gate.holds.find(parent, name).filter(|index| gate.holds.all[*index].is_gone)
        };
        let names: Vec<_> = sys::path_of(&directory)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.file_name())
            .take(100)
            .collect();
        let stays = mount::is_mount_point(&entry.directory, &entry.name)
            || self.rules.is_above_guarded(&entry.path);
        if stays || !names.iter().all(|name| deleted(self, name).is_some()) {
            return Ok(());
        }
        sys::as_user(self.user, || {
            names
                .iter()
                .try_for_each(|name| deleted(self, name).map_or(Ok(()), |index| self.delete(index)))
        })
    }

    /// Ends a hold, and removes the host's version too.
    fn delete(&mut self, index: usize) -> io::Result<()> {
        let mut held = self.holds.all.remove(index);
        self.holds.keep(&held, &[])?;
        held.release()?;
        let hosts = held.hosts();
        sys::if_found(if hosts.is_dir() && !hosts.is_symlink() {
            fs::remove_dir_all(hosts)
        } else {
            fs::remove_file(hosts)
        })
        .map(drop)
    }

    /// Some directories in what is the job's own hold its work, and so are the host's. Returns
    /// whether `named` was one of those.
    fn make_shared_directory(&mut self, caller: Caller, named: &Named) -> io::Result<bool> {
        if !rules::Names::may_be_shared(&named.text) {
            return Ok(false);
        }
        let Some(Entry { directory, name, path }) = self.resolve(caller, named, false)? else {
            return Ok(false);
        };
        if mount::locate_beneath(&directory, name.as_ref()).is_ok() {
            return Ok(false);
        }
        let in_layer = |(index, common): (usize, &PathBuf)| {
            Some((
                index,
                path.strip_prefix(common).ok().filter(|name| Layer::is_for_submodules(name))?,
            ))
        };
        let parent = identity(&directory)?;
        let is_parent = |held: &&held::Held| {
            File::open(&held.own).is_ok_and(|own| identity(own) == Ok(parent))
                && self.rules.shared_in(&held.path).contains(&held.path.join(&name))
        };
        let (layer, held) = (
            self.layers.iter().enumerate().find_map(in_layer),
            self.holds.all.iter().find(is_parent),
        );
        let held = held.map(|held| (held.hosts().join(&name), held.path.join(&name)));
        sys::as_user(self.user, || match (layer, held) {
            (Some((layer, name)), _) => self.share_submodules(layer, name).map(|()| true),
            (_, Some((hosts, path))) => {
                fs::create_dir_all(hosts).and_then(|()| self.share(&path)).map(|()| true)
            }
            _ => Ok(false),
        })
    }
}

/// With a new inode, and the old file's mode.
fn replace(path: &Path, text: &[u8]) -> io::Result<()> {
    let permissions =
        path.metadata().map_or(fs::Permissions::from_mode(0o644), |found| found.permissions());
    let mut file = tempfile::Builder::new().tempfile_in(path.parent().unwrap_or(path))?;
    file.write_all(text)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(permissions.mode() & 0o777))?;
    Ok(drop(file.persist(path)?))
}
