//! Deleting a guarded path.

use super::{
    Gate,
    caller::{Caller, Entry, Named, identity},
    calls::Site,
    deputy::{Deputy, Wanted},
    rules::{Kind, is_hook},
};

use egress_kernel::{mount, notifications::Answer};
use egress_sys as sys;
use rustix::{
    fs::{AtFlags, unlinkat},
    io::Errno,
};
use std::{fs, io};

impl Gate {
    pub(super) fn remove(
        &mut self,
        deputy: &Deputy,
        named: &Named,
        is_directory: bool,
    ) -> io::Result<Answer> {
        let caller = deputy.caller;
        if is_directory && self.holds.all.iter().any(|held| held.is_gone) {
            self.clear_deleted(caller, named)?;
        }
        let wanted = [Wanted { named, follows: false, nameless: nameless(named, is_directory) }];
        let [mut entry] = deputy.find(wanted)?;
        if self.is_kept_for_host(&entry, is_directory)? {
            [entry] = self.place(deputy, wanted)?;
            let at_guarded = |gate: &mut Self, site: &Site, kind| {
                gate.remove_guarded(caller, site, kind, is_directory)
            };
            match self.site_of(&entry)?.map(|site| self.change_at(&site, at_guarded)).transpose()? {
                None | Some(Answer::Continue) => {}
                Some(answer) => return Ok(answer),
            }
        }
        // The kernel looks for mounts only in the namespace of the thread that makes the call.
        if entry.is_mount_point() {
            return Err(match (is_directory, entry.is_directory()) {
                (false, true) => Errno::ISDIR,
                (true, false) => Errno::NOTDIR,
                _ => Errno::BUSY,
            }
            .into());
        }
        let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.perform(deputy, &[&entry], None, || {
            unlinkat(&entry.directory, entry.as_written(), flags)
        })
    }

    /// Deleting one of git's files runs nothing, and loses nothing that the job could not lose anyway.
    fn is_kept_for_host(&self, entry: &Entry, is_directory: bool) -> io::Result<bool> {
        let Some(site) = self.site_of(entry)? else { return Ok(false) };
        let is_settings = site.guard.as_ref().is_some_and(|(_, kind)| *kind == Kind::Settings);
        Ok(is_settings && !(is_directory && site.own_kind().is_some())
            || self.rules.is_protected(&site.path)
            || site.guard.is_some() && self.held_at(&site).is_some())
    }

    pub(super) fn remove_guarded(
        &mut self,
        caller: Caller,
        site: &Site,
        kind: Kind,
        is_directory: bool,
    ) -> io::Result<Answer> {
        if !self.exists(site) {
            return Err(Errno::NOENT.into());
        }
        let index = self.hold_existing(caller, site, kind)?;
        let held = &mut self.holds.all[index];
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
            true => self.delete(index)?,
            // It keeps the job from removing the directory around it, in which git would look again.
            false
                if site.path.parent().is_some_and(|parent| {
                    parent != held.tree && self.rules.is_above_guarded(parent)
                }) =>
            {
                held.mount_as_deleted(is_directory)?
            }
            false => self.holds.set_aside(index)?,
        }
        Ok(Answer::Done)
    }

    /// What the job moves to a held place would be lost to the host, which so gets it back at the end.
    pub(super) fn spare_moved(&mut self, from: &Site, to: &Entry) -> io::Result<()> {
        let guard = self.rules.may_apply(&to.path).then(|| self.guard(&to.path)).flatten();
        if guard.is_none_or(|(_, kind)| kind != Kind::Settings) {
            return Ok(());
        }
        // Under these names, it could come back into a directory that has become a repository's.
        let is_ordinary = !self.rules.may_apply(&from.path) && !is_hook(&from.entry.name);
        let found = from.entry.reachable().symlink_metadata();
        // The job's own temporary files are not missed.
        let is_older = found
            .and_then(|found| found.created().or(found.modified()))
            .is_ok_and(|made| made < self.started);
        if !is_ordinary || !is_older {
            return Ok(());
        }
        sys::as_user(self.user, || {
            let held = self.holds.prepare(&self.trees, &from.path, Kind::Settings)?;
            self.holds.spare(held)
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
        held.remove_hosts()
    }
}

/// The kernel's error for deleting a path that ends in `.` or `..`, or is `/`.
fn nameless(named: &Named, is_directory: bool) -> Errno {
    let mut parts = named.text.as_os_str().as_encoded_bytes().rsplit(|byte| *byte == b'/');
    match parts.find(|part| !part.is_empty()) {
        _ if !is_directory => Errno::ISDIR,
        Some(b".") => Errno::INVAL,
        Some(_) => Errno::NOTEMPTY,
        None => Errno::BUSY,
    }
}
