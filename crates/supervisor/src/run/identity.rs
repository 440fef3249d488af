//! Who the worker runs as.

use crate::state::account;
use anyhow::{Context, Result, ensure};
use egress_sys::{Environment, Ids};
use nix::unistd::{Group, User, getgrouplist};
use std::{ffi::CString, path::PathBuf};

const NOBODY: Ids = Ids { uid: 65534, gid: 65534 };

pub struct Identity {
    pub ids: Ids,
    /// Whoever ran `egress`, looking through sudo.
    pub caller: Ids,
    /// If this is the user who ran `egress`: all the groups of their account.
    pub callers_groups: Option<Vec<u32>>,
    /// From the account, if there is one.
    pub name: Option<String>,
    pub home: Option<PathBuf>,
}

/// `--user`, or else whoever ran `egress` (looking through sudo), or else `nobody`. Never root.
pub fn worker(wanted: Option<&str>, client: Ids, environment: &Environment) -> Result<Identity> {
    let number = |variable| environment.get(variable)?.to_str()?.parse().ok();
    let caller = match (client.uid, number("SUDO_UID"), number("SUDO_GID")) {
        (0, Some(uid), Some(gid)) => Ids { uid, gid },
        _ => client,
    };
    let mut ids = match wanted {
        Some(wanted) => look_up(wanted)?,
        None if caller.uid == 0 => NOBODY,
        None => caller,
    };
    ensure!(ids.uid != 0, "the worker never runs as root; pass another --user, or none");
    ensure!(ids.uid != u32::MAX && ids.gid != u32::MAX, "{} is not a user or group ID", u32::MAX);
    ensure!(
        ids.uid != account::user()?.uid,
        "user {} is the proxy's; pass another --user",
        ids.uid
    );
    if ids.gid == 0 {
        ids.gid = NOBODY.gid;
    }
    let (name, home) = User::from_uid(ids.uid.into())?.map(|user| (user.name, user.dir)).unzip();
    let groups = || {
        let groups = getgrouplist(&CString::new(name.clone()?).ok()?, ids.gid.into()).ok()?;
        Some(groups.into_iter().map(|group| group.as_raw()).collect())
    };
    let callers_groups = (ids.uid == caller.uid).then(|| groups().unwrap_or_default());
    Ok(Identity { ids, caller, callers_groups, name, home })
}

/// `NAME`, `UID` or either with `:GROUP`.
fn look_up(wanted: &str) -> Result<Ids> {
    let (user, group) =
        wanted.split_once(':').map_or((wanted, None), |(user, group)| (user, Some(group)));
    let (uid, own_group) = match user.parse::<u32>() {
        Ok(uid) => (uid, User::from_uid(uid.into())?.map_or(uid, |user| user.gid.as_raw())),
        Err(_) => {
            let found = User::from_name(user)?.with_context(|| {
                format!("--user: there is no user {user:?}; pass a name or a number")
            })?;
            (found.uid.as_raw(), found.gid.as_raw())
        }
    };
    let gid = match group.map(|group| group.parse().or(Err(group))) {
        None => own_group,
        Some(Ok(gid)) => gid,
        Some(Err(name)) => Group::from_name(name)?
            .with_context(|| format!("--user: there is no group {name:?}"))?
            .gid
            .as_raw(),
    };
    Ok(Ids { uid, gid })
}
