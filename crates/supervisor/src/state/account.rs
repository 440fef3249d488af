//! The user that the proxy and the other helpers run as.

use anyhow::{Result, bail};
use egress_sys::Ids;
use nix::unistd::{Group, User};
use std::ops::RangeInclusive;

/// The account that `egress install` makes.
pub const ACCOUNT: &str = "egress-proxy";

/// The group whose members may read the status, the counters and the log.
pub const READERS: &str = "egress";
/// Neither Debian nor systemd hands these out, so without that account a proxy shares no one's.
const SPARE_IDS: RangeInclusive<u32> = 65520..=65529;

pub fn user() -> Result<Ids> {
    if let Some(user) = User::from_name(ACCOUNT)?.filter(|user| !user.uid.is_root()) {
        return Ok(Ids { uid: user.uid.as_raw(), gid: user.gid.as_raw() });
    }
    for id in SPARE_IDS {
        if User::from_uid(id.into())?.is_none() && Group::from_gid(id.into())?.is_none() {
            return Ok(Ids { uid: id, gid: id });
        }
    }
    bail!("the proxy needs a user of its own; run `egress install`")
}

pub fn readers() -> Option<u32> {
    Some(Group::from_name(READERS).ok()??.gid.as_raw())
}

/// Returns the name that the audit log has for a user. `sudo_user` is who has become root, if anyone has.
pub fn name_of(uid: u32, sudo_user: Option<String>) -> String {
    let own = || Some(User::from_uid(uid.into()).ok()??.name);
    sudo_user.filter(|_| uid == 0).or_else(own).unwrap_or(uid.to_string())
}
