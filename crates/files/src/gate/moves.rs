//! Renames and hard links, which give a file another name.

use super::{
    Gate,
    caller::{Entry, Named},
    calls::Site,
    deputy::Deputy,
    held, rules,
    writes::overwrite,
};
use crate::git::read_file;
use egress_kernel::{mount, notifications::Answer};
use egress_sys as sys;
use rustix::{
    fs::{AtFlags, CWD, RenameFlags, linkat, renameat_with},
    io::Errno,
};
use std::{fs, io, path::Path};

impl Gate {
    pub(super) fn link(
        &mut self,
        deputy: &Deputy,
        [from, to]: [&Named; 2],
        follows: bool,
    ) -> io::Result<Answer> {
        let from = self.place(deputy, from, follows, Errno::PERM)?;
        let to = self.place(deputy, to, false, Errno::EXIST)?;
        // Programs take this error as a reason to copy.
        let across = |_: &mut Self, _: &Site, _| Err(Errno::XDEV.into());
        if let Some(site) = self.site_of(&from)? {
            self.check_source(&site)?;
            self.change_at(&site, across)?;
        }
        self.site_of(&to)?.map(|site| self.change_at(&site, across)).transpose()?;
        let (old, new) = (from.as_written(), to.as_written());
        // Any other file that the caller has open is linked by the name that was judged.
        let unnamed = from
            .reopened
            .as_ref()
            .filter(|file| rustix::fs::fstat(file).is_ok_and(|found| found.st_nlink == 0));
        self.perform(deputy, &[from.parts(), to.parts()], Some(0), || match unnamed {
            Some(file) => {
                linkat(CWD, sys::path_of(file), &to.directory, &new, AtFlags::SYMLINK_FOLLOW)
            }
            None => linkat(&from.directory, &old, &to.directory, &new, AtFlags::empty()),
        })
    }

    pub(super) fn rename(
        &mut self,
        deputy: &Deputy,
        [from, to]: [&Named; 2],
        flags: RenameFlags,
    ) -> io::Result<Answer> {
        let from = self.place(deputy, from, false, Errno::BUSY)?;
        let to = self.place(deputy, to, false, Errno::BUSY)?;
        let (old, new) = (self.site_of(&from)?, self.site_of(&to)?);
        if old.iter().chain(&new).any(|site| self.rules.is_above_guarded(&site.path)) {
            return Err(Errno::XDEV.into());
        }
        if let Some(old) = &old {
            self.check_source(old)?;
            self.change_at(old, |gate, site, _| {
                Err(if gate.exists(site) { Errno::XDEV } else { Errno::NOENT }.into())
            })?;
        }
        if flags.is_empty() && self.replace_named(&from, &to)? {
            return Ok(Answer::Done);
        }
        old.iter().try_for_each(|old| self.spare_moved(old, &to))?;
        let exchanges = flags.contains(RenameFlags::EXCHANGE);
        if let Some(new) = &new {
            check_contents(&from, &to)?;
            if exchanges {
                self.check_source(new)?;
                check_contents(&to, &from)?;
            }
            let answer = self.change_at(new, |gate, site, kind| {
                let source = from.reachable();
                let found = source.symlink_metadata()?;
                if flags.contains(RenameFlags::NOREPLACE) && gate.exists(site) {
                    return Err(Errno::EXIST.into());
                }
                // A mount point cannot be replaced, so the contents are moved.
                let text = (found.is_file() && !exchanges)
                    .then(|| read_file(&source, held::MAX_BYTES))
                    .transpose()?
                    .flatten();
                let text = text.ok_or(Errno::XDEV)?;
                gate.write(deputy.caller, site, kind, &text, found.permissions())?;
                fs::remove_file(source).map(|()| Answer::Done)
            })?;
            if !matches!(answer, Answer::Continue) {
                return Ok(answer);
            }
        }
        // The kernel looks for mounts only in the namespace of the thread that makes the call.
        if from.is_mount_point() || to.is_mount_point() {
            let refuses = flags.contains(RenameFlags::NOREPLACE) && to.is_mount_point();
            return Err(if refuses { Errno::EXIST } else { Errno::BUSY }.into());
        }
        let (old, new) = (from.as_written(), to.as_written());
        let whiteout = flags.contains(RenameFlags::WHITEOUT).then_some(0);
        self.perform(deputy, &[from.parts(), to.parts()], whiteout, || {
            renameat_with(&from.directory, &old, &to.directory, &new, flags)
        })
    }

    /// The mount over a secret goes when the host replaces it, which may be just after this look.
    /// So it gets no second name, even while it is covered.
    fn check_source(&self, site: &Site) -> io::Result<()> {
        if self.rules.is_protected(&site.path) { Err(Errno::PERM.into()) } else { Ok(()) }
    }

    /// A file that `--rw` names is a mount point, so a program that saves by renaming has its text
    /// written into it. Returns whether `to` was one.
    fn replace_named(&self, from: &Entry, to: &Entry) -> io::Result<bool> {
        if !self.named.contains(&to.path) || !to.is_mount_point() || from.is_mount_point() {
            return Ok(false);
        }
        let (from, to) = (from.reachable(), to.reachable());
        let is_file = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_file());
        if !is_file(&from) || !is_file(&to) {
            return Ok(false);
        }
        sys::as_user(self.user, || {
            let text = read_file(&from, held::MAX_BYTES)?.ok_or(Errno::NOENT)?;
            overwrite(&to, &text)?;
            fs::remove_file(from).map(|()| true)
        })
    }
}

/// Refuses to move a directory whose new name would have git obey a file in it.
fn check_contents(from: &Entry, to: &Entry) -> io::Result<()> {
    let file = rules::guarded_in(&to.name).map(|file| Path::new(&from.name).join(file));
    match file.is_some_and(|file| mount::locate_beneath(&from.directory, &file).is_ok()) {
        true => Err(Errno::XDEV.into()),
        false => Ok(()),
    }
}
