//! The supervisor's parent. It does nothing but wait, so that someone with root's rights is left
//! to remove the cgroup if the supervisor is killed.

use crate::run_lock;
use anyhow::Result;
use egress_sys as sys;
use nix::sys::signal::{SigSet, Signal::*};
use std::{io, os::fd::AsFd};

/// It keeps its copy of the client's socket open, so the client hears the end only once all is gone.
pub fn keep() -> Result<()> {
    // These are the client's to pass on, and the job ends when it does. Every helper inherits this.
    SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]).thread_block()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let client = io::stdin().as_fd().try_clone_to_owned()?;
    if !sys::spawn_detached("supervisor", client)?.wait()?.success() {
        run_lock::sweep()?;
    }
    Ok(())
}
