//! Leaving root for good.

use rustix::{
    io::Errno,
    process::{self, DumpableBehavior, Gid, Signal, Uid},
    thread::{self, CapabilitySet, CapabilitySets},
};
use serde::{Deserialize, Serialize};
use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

/// For a helper that holds keys and reads the network. It ends with the thread that started it.
pub fn leave_root(user: Ids) -> io::Result<()> {
    process::chdir("/")?;
    become_user(user)?;
    // A change of user resets both of these.
    forbid_dumps()?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Does `work` with the file permissions of `ids`. Root's other powers, such as to mount, stay.
pub fn as_user<T>(ids: Ids, work: impl FnOnce() -> T) -> T {
    use nix::unistd::{setfsgid, setfsuid};
    let (gid, uid) = (setfsgid(ids.gid.into()), setfsuid(ids.uid.into()));
    let outcome = work();
    setfsuid(uid);
    setfsgid(gid);
    outcome
}

/// No core file is written of this process, and no other of its user may read its memory.
pub fn forbid_dumps() -> io::Result<()> {
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Becomes `ids`, with no other group, no capability and no way to gain one.
///
/// It changes the calling thread only, so call it before there is another. It does not allocate.
pub fn become_user(ids: Ids) -> io::Result<()> {
    thread::set_no_new_privs(true)?;
    for capability in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(
            1 << capability,
        )) {
            // Past the last one that this kernel knows.
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    let (uid, gid) = (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let none = CapabilitySet::empty();
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?)
}
