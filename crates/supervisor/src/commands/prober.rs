//! Sends the probe, which looks at the network for `verify` and `doctor` so that root need not.

use crate::state::account;
use anyhow::{Result, ensure};
use egress_ipc::probe::{Checks, ProbeRequest, Task};
use egress_kernel::{Cgroup, NetNs};
use egress_sys::{self as sys, Channel, Helper};
use std::{os::fd::AsFd, time::Duration};

/// A worker may share the probe's cgroup, and could starve it.
const PROBE_TIME: Duration = Duration::from_secs(60);

pub fn send(task: Task, cgroup: Option<&Cgroup>, network: Option<&NetNs>) -> Result<Checks> {
    let (channel, theirs) = Channel::<ProbeRequest, Checks>::pair()?;
    let _probe = match cgroup {
        Some(cgroup) => Helper::spawn_in("probe", theirs, cgroup.as_fd()),
        None => Helper::spawn("probe", theirs),
    }?;
    channel.send(
        &ProbeRequest { user: account::user()?, task },
        network.map(AsFd::as_fd).as_slice(),
    )?;
    ensure!(
        sys::wait_readable([channel.as_fd()], Some(PROBE_TIME))? == [true],
        "the probe does not answer"
    );
    Ok(channel.expect("the probe")?.0)
}
