//! Keeps set-ID programs and file capabilities out of a tree whose files are stored as another user's.
//!
//! Seccomp refuses the modes that it can see. These are the other ways, most of which are open only to
//! root of a user namespace. So a job may have one, as programs that sandbox themselves need.

use super::{
    Bound, Gate,
    caller::{Caller, Named},
    deputy::Deputy,
};
use egress_kernel::{
    MountInNamespace,
    notifications::{Answer, FileArgument, NewMount, SetAttribute},
};
use egress_sys as sys;
use rustix::{
    fs::{Access, AtFlags, XattrFlags, accessat, getxattr, removexattr, setxattr},
    io::Errno,
    mount::MountFlags,
};
use std::{
    ffi::CString,
    fs::{self, File, Metadata, Permissions},
    io,
    os::unix::{
        ffi::OsStringExt,
        fs::{MetadataExt, PermissionsExt},
    },
    path::Path,
};

pub const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
/// An overlay is not among them, since it would copy a set-ID file into the tree.
const MOUNTED_WITH_OPTIONS: [&str; 3] = ["devpts", "ramfs", "tmpfs"];
/// Roughly what the kernel needs for an empty file system.
const MOUNT_BYTES: u64 = 8 << 10;
/// The kernel's own limit.
const MAX_VALUE_BYTES: u64 = 64 << 10;
const CAPABILITIES: &str = "security.capability";
const ACL_PREFIX: &[u8] = b"system.posix_acl_";

impl Gate {
    /// The job could swap the type after it was read, so the gate makes the mount.
    pub(super) fn mount_for(&mut self, deputy: &Deputy, call: NewMount) -> io::Result<Answer> {
        let Some(flags) = flags_of_new_mount(call.flags) else { return Ok(Answer::Continue) };
        let caller = deputy.caller;
        let text = |address| {
            let text = if address == 0 { "none".into() } else { caller.read_text(address)? };
            io::Result::Ok(CString::new(text.into_os_string().into_vec())?)
        };
        let kind = text(call.kind)?;
        if !deputy.may_mount() {
            return Err(Errno::PERM.into());
        }
        if !MOUNTED_WITH_OPTIONS.iter().any(|known| known.as_bytes() == kind.as_bytes()) {
            self.note(format!("refused to mount {kind:?} with options, since the job writes files as another user; to let it, pass their owner as --user"));
            return Err(Errno::PERM.into());
        }
        let mount = MountInNamespace {
            user_namespace: caller.namespace("user")?,
            mount_namespace: caller.namespace("mnt")?,
            owner: deputy.ids,
            place: deputy.locate(FileArgument::Path { path: call.target, follows: true })?,
            source: text(call.source)?,
            options: text(call.options)?,
            kind,
            flags,
        };
        let charged = self.afford(MOUNT_BYTES)?;
        mount.make()?;
        self.charged = charged;
        Ok(Answer::Done)
    }

    /// The deputy never has the power to give a file capabilities.
    pub(super) fn set_attribute(
        &mut self,
        deputy: &Deputy,
        SetAttribute { file, name, value, length, flags }: SetAttribute,
    ) -> io::Result<Answer> {
        if length > MAX_VALUE_BYTES {
            return Err(Errno::TOOBIG.into());
        }
        let name = deputy.caller.read_text(name)?.into_os_string();
        let mut bytes = vec![0; length as usize];
        deputy.caller.read_bytes(value as usize, &mut bytes)?;
        let file = deputy.locate(file)?;
        let path = sys::path_of(&file);
        if name.as_encoded_bytes().starts_with(ACL_PREFIX) {
            // An ACL can make a file executable, and leaves its set-ID bits as they are.
            if is_set_id(&path.metadata()?) {
                return Err(Errno::PERM.into());
            }
            map_acl(&mut bytes, |table, id| deputy.on_host(table, id)).ok_or(Errno::INVAL)?;
        }
        let set = || setxattr(&path, &name, &bytes, XattrFlags::from_bits_retain(flags));
        deputy.act(|| deputy.insist(|| Ok(vec![rustix::fs::fstat(&file)?]), set))?;
        Ok(Answer::Done)
    }

    /// The kernel takes a file's privileges when it is written, except through a mapping. So they
    /// go before the job has it open to read and write.
    pub(super) fn prepare_for_mapping(
        &mut self,
        caller: Caller,
        named: &Named,
        follows: bool,
    ) -> io::Result<()> {
        self.mapping_threads.insert(caller.0);
        let Some(entry) = self.resolve(caller, named, follows)? else { return Ok(()) };
        let may_write =
            || accessat(&entry.directory, &entry.name, Access::WRITE_OK, AtFlags::EACCESS).is_ok();
        if !is_privileged(&entry.reachable()) || !sys::as_user(self.user, may_write) {
            return Ok(());
        }
        let file = self.site_of(&entry)?.and_then(|site| self.privileged_file(&site.path));
        file.map_or(Ok(()), |file| take_privileges(&file))
    }

    /// Returns the host's file at `path`, if it is in a writable tree and running it gives privileges.
    pub(super) fn privileged_file(&self, path: &Path) -> Option<File> {
        Bound::holding(&self.trees, path).filter(|(tree, _)| tree.is_writable)?;
        Bound::open_raw(&self.trees, path).ok().filter(|file| is_privileged(&sys::path_of(file)))
    }

    /// A job that swaps the mode of an `openat2` can make a set-ID file. The kernel takes the bits
    /// that count from it when the job fills it, but would not if root did.
    pub(super) fn clear_set_id(&self, path: &Path) -> Option<()> {
        let file = Bound::open_raw(&self.trees, path).ok()?;
        let is_left = |found: &Metadata| found.len() == 0 || found.mode() & libc::S_IXGRP == 0;
        let found = file.metadata().ok().filter(is_set_id).filter(is_left)?;
        let is_new = found.created().map_or(true, |made| made >= self.started);
        let mode = Permissions::from_mode(found.mode() & !SET_ID);
        is_new.then(|| fs::set_permissions(sys::path_of(&file), mode).ok())?
    }
}

pub fn take_privileges(file: &File) -> io::Result<()> {
    let path = sys::path_of(file);
    fs::set_permissions(&path, Permissions::from_mode(file.metadata()?.mode() & !SET_ID))?;
    match removexattr(&path, CAPABILITIES) {
        Ok(()) | Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn is_privileged(path: &Path) -> bool {
    let has_capabilities = || getxattr(path, CAPABILITIES, &mut [0u8; 0]).is_ok();
    path.metadata().is_ok_and(|found| is_set_id(&found) || found.is_file() && has_capabilities())
}

fn is_set_id(found: &Metadata) -> bool {
    found.is_file() && found.mode() & SET_ID != 0
}

/// `None` if the call only moves a mount or changes its propagation.
fn flags_of_new_mount(flags: u64) -> Option<MountFlags> {
    const NOT_NEW: u64 =
        libc::MS_MOVE | libc::MS_SHARED | libc::MS_PRIVATE | libc::MS_SLAVE | libc::MS_UNBINDABLE;
    // The kernel drops this old mark before it looks at the flags.
    let is_marked = flags & libc::MS_MGC_MSK == libc::MS_MGC_VAL;
    let flags = if is_marked { flags & !libc::MS_MGC_MSK } else { flags };
    (flags & NOT_NEW == 0).then(|| MountFlags::from_bits_retain(flags as u32))
}

/// Replaces each user and group that an ACL names with what `on_host` finds for it in that table.
fn map_acl(acl: &mut [u8], on_host: impl Fn(&str, u32) -> Option<u32>) -> Option<()> {
    const HEADER_BYTES: usize = 4;
    const USER: u16 = 0x02;
    const GROUP: u16 = 0x08;
    let (entries, _) = acl.get_mut(HEADER_BYTES..).unwrap_or_default().as_chunks_mut::<8>();
    for [low, high, _, _, id @ ..] in entries {
        let table = match u16::from_le_bytes([*low, *high]) {
            USER => "uid_map",
            GROUP => "gid_map",
            _ => continue,
        };
        *id = on_host(table, u32::from_le_bytes(*id))?.to_le_bytes();
    }
    Some(())
}
