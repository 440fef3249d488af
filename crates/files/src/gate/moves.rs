//! Renames and hard links, which give a file another name.

use super::{
    Bound, Gate,
    caller::{Entry, Named},
    calls::Site,
    deputy::{Deputy, Wanted},
    held,
    rules::{self, Kind},
    writes::{self, overwrite},
};
use crate::git::read_file;
use egress_kernel::{mount, notifications::Answer};
use egress_sys as sys;
use rustix::{
    fs::{Access, AtFlags, CWD, RenameFlags, linkat, renameat_with, unlinkat},
    io::Errno,
};
use std::{
    fs::{self, Metadata},
    io::{self, Write},
    path::Path,
};

/// A directory that has more than this is copied, and so checked file by file.
const MAX_SEARCHED: usize = 200_000;

impl Gate {
    pub(super) fn link(
        &mut self,
        deputy: &Deputy,
        [from, to]: [&Named; 2],
        follows: bool,
    ) -> io::Result<Answer> {
        let from = Wanted { named: from, follows, nameless: Errno::PERM };
        let to = Wanted { named: to, follows: false, nameless: Errno::EXIST };
        let [from, to] = self.place(deputy, [from, to])?;
        // Programs take this error as a reason to copy.
        let across = |_: &mut Self, _: &Site, _| Err(Errno::XDEV.into());
        let old = self.site_of(&from)?;
        self.check_source(&from, old.as_ref())?;
        old.map(|site| self.change_at(&site, across)).transpose()?;
        self.site_of(&to)?.map(|site| self.change_at(&site, across)).transpose()?;
        let (old, new) = (from.as_written(), to.as_written());
        // Any other file that the caller has open is linked by the name that was judged.
        let unnamed = from
            .reopened
            .as_ref()
            .filter(|file| rustix::fs::fstat(file).is_ok_and(|found| found.st_nlink == 0));
        self.perform(deputy, &[&from, &to], Some(0), || match unnamed {
            Some(file) => {
                linkat(CWD, sys::path_of(file), &to.directory, &new, AtFlags::SYMLINK_FOLLOW)
            }
            None => linkat(&from.directory, &old, &to.directory, &new, AtFlags::empty()),
        })
    }

    pub(super) fn rename(
        &mut self,
        deputy: &Deputy,
        names: [&Named; 2],
        flags: RenameFlags,
    ) -> io::Result<Answer> {
        let wanted = names.map(|named| Wanted { named, follows: false, nameless: Errno::BUSY });
        let [from, to] = self.place(deputy, wanted)?;
        let (old, new) = (self.site_of(&from)?, self.site_of(&to)?);
        if old.iter().chain(&new).any(|site| self.rules.is_above_guarded(&site.path)) {
            return Err(Errno::XDEV.into());
        }
        let exchanges = flags.contains(RenameFlags::EXCHANGE);
        self.check_source(&from, old.as_ref())?;
        if let Some(old) = &old {
            self.change_at(old, |gate, site, kind| match gate.exists(site) {
                true if kind == Kind::Settings && !exchanges => Ok(Answer::Continue),
                true => Err(Errno::XDEV.into()),
                false => Err(Errno::NOENT.into()),
            })?;
        }
        // The host's own file stays where it is, so only the job's text can move.
        let held = old.as_ref().filter(|old| {
            old.own_kind().is_some() && (self.held_at(old).is_some() || !from.is_mount_point())
        });
        if held.is_some_and(|old| new.as_ref().is_some_and(|new| new.path == old.path)) {
            return Ok(Answer::Done);
        }
        if flags.is_empty() && held.is_none() && self.replace_named(&from, &to)? {
            return Ok(Answer::Done);
        }
        old.iter().try_for_each(|old| self.spare_moved(old, &to))?;
        if let Some(new) = &new {
            self.check_contents(&from, old.as_ref(), new)?;
            if let Some(old) = old.as_ref().filter(|_| exchanges) {
                self.check_source(&to, Some(new))?;
                self.check_contents(&to, Some(new), old)?;
            }
            let answer = self.change_at(new, |gate, site, kind| {
                // A mount point cannot be replaced, so the contents are moved.
                if from.is_directory() && kind == Kind::Settings {
                    return gate.move_directory_in(deputy, &from, site, flags);
                }
                let (text, found) = contents(&from, flags)?;
                if flags.contains(RenameFlags::NOREPLACE) && gate.exists(site) {
                    return Err(Errno::EXIST.into());
                }
                gate.write(deputy.caller, site, kind, &text, &found).map(|()| Answer::Done)
            })?;
            if !matches!(answer, Answer::Continue) {
                return self.remove_source(deputy, &from, held);
            }
        }
        // The kernel looks for mounts only in the namespace of the thread that makes the call.
        if from.is_mount_point() && held.is_none() || to.is_mount_point() {
            let refuses = flags.contains(RenameFlags::NOREPLACE) && to.is_mount_point();
            return Err(if refuses { Errno::EXIST } else { Errno::BUSY }.into());
        }
        let is_in_settings = |entry: &Entry| {
            self.rules.may_apply(&entry.path)
                && self.guard(&entry.path).is_some_and(|(_, kind)| kind == Kind::Settings)
        };
        let crosses = (is_in_settings(&from) || is_in_settings(&to))
            && mount::id(&from.directory)? != mount::id(&to.directory)?;
        if held.is_some() || crosses {
            self.copy(deputy, &from, &to, flags)?;
            return self.remove_source(deputy, &from, held);
        }
        let (old, new) = (from.as_written(), to.as_written());
        let whiteout = flags.contains(RenameFlags::WHITEOUT).then_some(0);
        self.perform(deputy, &[&from, &to], whiteout, || {
            renameat_with(&from.directory, &old, &to.directory, &new, flags)
        })
    }

    /// Some programs, such as `git mv`, do not copy a file that cannot be moved to another mount.
    fn copy(
        &mut self,
        deputy: &Deputy,
        from: &Entry,
        to: &Entry,
        flags: RenameFlags,
    ) -> io::Result<Answer> {
        if from.is_directory() {
            return self.copy_directory(deputy, from, to, flags);
        }
        self.perform(deputy, &[from, to], None, || {
            let (text, found) = contents(from, flags).map_err(plain)?;
            let make = || {
                let mut file = tempfile::NamedTempFile::new_in(sys::path_of(&to.directory))?;
                file.write_all(&text)?;
                writes::make_like(file.as_file(), &found).map(|()| file)
            };
            renameat_with(CWD, make().map_err(plain)?.path(), &to.directory, to.as_written(), flags)
        })
    }

    fn copy_directory(
        &mut self,
        deputy: &Deputy,
        from: &Entry,
        to: &Entry,
        flags: RenameFlags,
    ) -> io::Result<Answer> {
        let is_ordinary = self.check_copyable(deputy, from, flags)?;
        self.perform(deputy, &[from, to], None, || {
            let copy = tempfile::tempdir_in(sys::path_of(&to.directory)).map_err(plain)?;
            let like = from.reachable().metadata().map_err(plain)?;
            held::copy_tree(&from.reachable(), copy.path(), &is_ordinary)
                .and_then(|()| fs::set_permissions(&copy, like.permissions()))
                .map_err(plain)?;
            renameat_with(CWD, copy.path(), &to.directory, to.as_written(), flags)
        })
    }

    /// Makes the job's own version of a guarded directory from another.
    fn move_directory_in(
        &mut self,
        deputy: &Deputy,
        from: &Entry,
        site: &Site,
        flags: RenameFlags,
    ) -> io::Result<Answer> {
        let is_ordinary = self.check_copyable(deputy, from, flags)?;
        let copy = |own: &Path| held::copy_tree(&from.reachable(), own, &is_ordinary);
        if !self.exists(site) {
            return self.create(deputy.caller, site, Kind::Settings, copy).map(|_| Answer::Done);
        }
        let index = self.hold_existing(deputy.caller, site, Kind::Settings)?;
        let own = &self.holds.all[index].own;
        match own.read_dir()?.next() {
            _ if flags.contains(RenameFlags::NOREPLACE) => Err(Errno::EXIST.into()),
            Some(_) => Err(Errno::NOTEMPTY.into()),
            None => copy(own).map(|()| Answer::Done),
        }
    }

    /// A directory is moved by way of a copy only if that is whole, and has no name that may be guarded.
    /// Returns the test for such a name, since the job can make files meanwhile.
    fn check_copyable(
        &self,
        deputy: &Deputy,
        from: &Entry,
        flags: RenameFlags,
    ) -> io::Result<impl Fn(&Path) -> bool + Sync + use<>> {
        let (rules, top) = (self.rules.clone(), from.reachable());
        let is_ordinary = move |relative: &Path| !rules.may_apply(relative);
        let is_whole = || {
            rustix::fs::accessat(&from.directory, ".", Access::WRITE_OK, AtFlags::EACCESS)?;
            Ok(RenameFlags::NOREPLACE.contains(flags) && held::can_be_moved(&top, &is_ordinary))
        };
        if deputy.act(is_whole)? { Ok(is_ordinary) } else { Err(Errno::XDEV.into()) }
    }

    fn remove_source(
        &mut self,
        deputy: &Deputy,
        from: &Entry,
        held: Option<&Site>,
    ) -> io::Result<Answer> {
        match held {
            Some(site) => self.change_at(site, |gate, site, kind| {
                let is_directory = from.is_directory();
                if is_directory {
                    let index = gate.hold_existing(deputy.caller, site, kind)?;
                    gate.holds.all[index].empty()?;
                }
                gate.remove_guarded(deputy.caller, site, kind, is_directory)
            }),
            None if from.is_directory() => self.perform(deputy, &[from], None, || {
                fs::remove_dir_all(from.reachable()).map_err(plain)
            }),
            None => self.perform(deputy, &[from], None, || {
                unlinkat(&from.directory, &from.name, AtFlags::empty())
            }),
        }
    }

    /// The mount over a secret goes when the host replaces it, which may be just after this look.
    /// So it gets no second name, even while it is covered.
    fn check_source(
        &self,
        Entry { directory, name, .. }: &Entry,
        site: Option<&Site>,
    ) -> io::Result<()> {
        if site.is_some_and(|site| self.rules.is_protected(&site.path))
            || self.secrets.is_draft(directory, name)
        {
            return Err(Errno::PERM.into());
        }
        // The caller then copies it, and so waits until it has settled.
        if self.secrets.is_unsettled(directory, name) { Err(Errno::XDEV.into()) } else { Ok(()) }
    }

    /// Refuses to move a directory that has a file which would be guarded only under its new name.
    fn check_contents(&self, from: &Entry, old: Option<&Site>, new: &Site) -> io::Result<()> {
        let file = rules::guarded_in(&new.entry.name).map(|file| Path::new(&from.name).join(file));
        let has_gits =
            file.is_some_and(|file| mount::locate_beneath(&from.directory, &file).is_ok());
        let depth = |site: &Site| rules::packages_depth(Bound::holding(&self.trees, &site.path)?.1);

        let leaves_packages = old
            .and_then(depth)
            .is_some_and(|before| depth(new).is_none_or(|after| after == 0 && before > 0));
        let has_settings = || {
            let entries =
                walkdir::WalkDir::new(from.reachable()).follow_root_links(false).min_depth(1);
            entries.into_iter().enumerate().any(|(count, entry)| {
                count > MAX_SEARCHED
                    || entry.map_or(true, |entry| rules::Names::has(entry.file_name()))
            })
        };
        if has_gits || leaves_packages && has_settings() { Err(Errno::XDEV.into()) } else { Ok(()) }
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

fn plain(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::XDEV)
}

/// Only a regular file can be moved by way of its contents.
fn contents(from: &Entry, flags: RenameFlags) -> io::Result<(Vec<u8>, Metadata)> {
    let (path, is_plain) = (from.reachable(), RenameFlags::NOREPLACE.contains(flags));
    let found = path.symlink_metadata()?;
    // What `/proc` and `/sys` say depends on who reads them.
    let is_stored = !mount::is_read_only(&from.directory)
        && rustix::fs::fstatfs(&from.directory)?.f_type != rustix::fs::PROC_SUPER_MAGIC;
    let is_movable = is_plain && is_stored && found.is_file() && found.len() <= held::MAX_BYTES;
    let text = is_movable.then(|| read_file(&path, held::MAX_BYTES)).transpose()?.flatten();
    Ok((text.ok_or(Errno::XDEV)?, found))
}
