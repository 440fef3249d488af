//! Making, writing and replacing a guarded path.

use super::{
    Bound, Gate,
    caller::{Caller, identity},
    calls::Site,
    held,
    rules::{self, Kind},
};
use crate::git::read_file;
use egress_kernel::{mount, notifications::Answer};
use egress_sys as sys;
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

impl Gate {
    /// Refuses to complete a repository around settings or hooks that the job may have prepared.
    pub(super) fn check_new_repository(&mut self, site: &Site) -> io::Result<()> {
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

    /// Gives the job this text at `site`, and the host as much of it as is harmless.
    pub(super) fn write(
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
}

/// Keeps the inode, since replacing a file would take away a mount on it.
pub(super) fn overwrite(path: &Path, text: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    file.write_all(text).and_then(|()| file.set_len(text.len() as u64))
}

/// With a new inode, and the old file's mode.
fn replace(path: &Path, text: &[u8]) -> io::Result<()> {
    let permissions =
        path.metadata().map_or(fs::Permissions::from_mode(0o644), |found| found.permissions());
    let mut file = tempfile::Builder::new().tempfile_in(path.parent().unwrap_or(path))?;
    file.write_all(text)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(permissions.mode() & 0o777))?;
    file.persist(path)?;
    Ok(())
}
