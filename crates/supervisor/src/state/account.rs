//! The user that the proxy and the other helpers run as.

use anyhow::{Result, bail};
use egress_sys::Ids;
use nix::unistd::{Group, User};
use std::ops::RangeInclusive;

/// The account that `egress install` makes.
pub const ACCOUNT: &str = "egress-proxy";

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
