//! Making, writing and replacing a guarded path.

use super::{
    Bound, Gate,
    caller::{Caller, Named, identity},
    calls::Site,
    deputy::{Deputy, Wanted},
    held, repositories,
    rules::Kind,
};
use crate::git::{index, read_file};
use egress_kernel::{mount, notifications::Answer};
use egress_sys as sys;
use rustix::{
    fs::{FileType, Mode, OFlags},
    io::Errno,
    process::{Resource, getrlimit},
};
use std::{
    fs::{self, File, Metadata},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

impl Gate {
    /// Refuses to complete a repository around settings or hooks that the job may have prepared.
    pub(super) fn check_new_repository(&mut self, site: &Site) -> io::Result<()> {
        let Some(directory) = site.path.parent() else { return Ok(()) };
        if !self.reach().is_completed_by(&site.path)
            || Bound::open_raw(&self.trees, &site.path).is_ok()
        {
            return Ok(());
        }
        let opened = Bound::open_raw(&self.trees, directory)?;
        // The job may still have the old files open, or hard links to them.
        for name in repositories::indexes_in(&opened).into_iter().chain(["config".into()]) {
            if mount::is_mount_point(&site.entry.directory, &name)
                || self.holds.find(identity(&opened)?, &name).is_some()
            {
                continue;
            }
            let path = sys::path_of(&opened).join(&name);
            sys::as_user(self.user, || {
                let Some(text) = read_file(&path, held::MAX_BYTES)? else { return Ok(()) };
                let vetted = (name != "config").then(|| index::vetted(&name, &text)).flatten();
                replace(&path, &vetted.unwrap_or(text), &path.metadata()?)
            })?;
        }
        if self.reach().is_harmless(directory) {
            return Ok(());
        }
        self.note(format!("refused to make {directory:?} a git directory, since it has hooks, settings or an index that could run on the host"));
        Err(Errno::PERM.into())
    }

    /// Makes what the job does not see yet.
    pub(super) fn create(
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
    pub(super) fn hold_existing(
        &mut self,
        caller: Caller,
        site: &Site,
        kind: Kind,
    ) -> io::Result<usize> {
        let index = self.held_at(site).map_or_else(|| self.hold(&site.path, kind), Ok)?;
        self.show(caller, &site.entry.directory, index).map(|()| index)
    }

    pub(super) fn open(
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

    pub(super) fn truncate(
        &mut self,
        deputy: &Deputy,
        named: &Named,
        length: u64,
    ) -> io::Result<Answer> {
        let [entry] =
            self.place(deputy, [Wanted { named, follows: true, nameless: Errno::ISDIR }])?;
        let hold = |gate: &mut Self, site: &Site, kind| {
            gate.open(deputy.caller, site, kind, OFlags::WRONLY, 0)
        };
        self.site_of(&entry)?.map(|site| self.change_at(&site, hold)).transpose()?;
        // The kernel would send this process a signal that ends it.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| length > limit) {
            return Err(Errno::FBIG.into());
        }
        self.perform(deputy, &[&entry], None, || {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let place =
                rustix::fs::openat(&entry.directory, entry.as_written(), flags, Mode::empty())?;
            match FileType::from_raw_mode(rustix::fs::fstat(&place)?.st_mode) {
                FileType::RegularFile => {}
                FileType::Directory => return Err(Errno::ISDIR),
                _ => return Err(Errno::INVAL),
            }
            // A job could otherwise hold up the gate with a lease.
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            rustix::fs::ftruncate(
                rustix::fs::open(sys::path_of(&place), flags, Mode::empty())?,
                length,
            )
        })
    }

    /// Gives the job this text at `site`, and the host as much of it as is harmless.
    pub(super) fn write(
        &mut self,
        caller: Caller,
        site: &Site,
        kind: Kind,
        text: &[u8],
        like: &Metadata,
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
                return replace(&path, &carried.text, like);
            }
        }
        let index = if self.exists(site) {
            self.hold_existing(caller, site, kind)?
        } else {
            self.create(caller, site, kind, |own| File::create_new(own).map(drop))?
        };
        let held = &mut self.holds.all[index];
        if held.own.is_symlink() {
            fs::remove_file(&held.own)
                .and_then(|()| File::create_new(&held.own))
                .and_then(|_| held.mount())?;
        }
        fs::set_permissions(&held.own, fs::Permissions::from_mode(0o700))?;
        fs::write(&held.own, text)?;
        fs::set_permissions(
            &held.own,
            fs::Permissions::from_mode(like.permissions().mode() & 0o777),
        )?;
        // What fails here is reported as held back at the end.
        let _ = self.carry(index);
        Ok(())
    }
}

/// Keeps the inode, since replacing a file would take away a mount on it.
pub(super) fn overwrite(path: &Path, text: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    file.write_all(text).and_then(|()| file.set_len(text.len() as u64))
}

/// Gives `file` the mode and the time of another. Git trusts an index by its time.
pub(super) fn make_like(file: &File, like: &Metadata) -> io::Result<()> {
    file.set_permissions(fs::Permissions::from_mode(like.permissions().mode() & 0o777))?;
    file.set_modified(like.modified()?)
}

/// Unlike [`overwrite`], it gives the name a new inode.
fn replace(path: &Path, text: &[u8], like: &Metadata) -> io::Result<()> {
    let mut file = tempfile::Builder::new().tempfile_in(path.parent().unwrap_or(path))?;
    file.write_all(text)?;
    make_like(file.as_file(), like)?;
    file.persist(path)?;
    Ok(())
}
