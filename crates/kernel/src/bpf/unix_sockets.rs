//! Has the kernel refuse a job every unix socket with a path that another cgroup has made.
//!
//! The two programs are hooks of the BPF security module, on the job's cgroup alone. They run once the
//! kernel has found the other socket, so no address can be swapped behind them.

use super::{
    assembly::{self, Code, KEPT},
    btf::{self, Btf},
};
use crate::{Cgroup, mount};
use anyhow::{Context, Result};
use aya::maps::{HashMap, IterableMap, MapData};
use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

const MAX_ALLOWED: u32 = 1024;

/// From the kernel's `linux/bpf.h`.
const PROGRAM_TYPE: u32 = 29;
const ATTACH_TYPE: u32 = 43;

/// The number of a socket's inode, and its file system's device.
type Key = [u64; 2];

pub struct UnixSockets {
    programs: Vec<OwnedFd>,
    allowed: HashMap<MapData, Key, u8>,
}

impl UnixSockets {
    /// It fails on a kernel that is built without the module.
    pub fn load() -> Result<Self> {
        // No kernel takes a program without a hook. One that forbids them all says so, which spares reading its types.
        if let Err(error) = Code::default().load(PROGRAM_TYPE, ATTACH_TYPE, 0)
            && error.kind() == io::ErrorKind::PermissionDenied
        {
            return Err(error.into());
        }
        let bytes = btf::read()?;
        let (btf, allowed) = (Btf::new(&bytes)?, HashMap::create(MAX_ALLOWED, 0)?);
        let map = allowed.map().fd().as_fd();
        // The second hook is given the objects that hold the sockets.
        let hooks = [
            ("bpf_lsm_unix_stream_connect", None),
            ("bpf_lsm_unix_may_send", Some(btf.field("socket", "sk")?)),
        ];
        let load = |(hook, inner)| {
            Ok(assemble(&btf, inner, map)?.load(PROGRAM_TYPE, ATTACH_TYPE, btf.function(hook)?)?)
        };
        Ok(Self { programs: hooks.into_iter().map(load).collect::<Result<_>>()?, allowed })
    }

    /// They stay for as long as the cgroup does.
    pub fn attach(&self, cgroup: &Cgroup) -> Result<()> {
        Ok(self.programs.iter().try_for_each(|one| assembly::attach(one, cgroup, ATTACH_TYPE))?)
    }

    /// Keep the socket's file open until it is [forbidden](Self::forbid), or another could get its number.
    pub fn allow(&mut self, socket: impl AsFd) -> Result<()> {
        Ok(self.allowed.insert(key_of(socket)?, 1, 0)?)
    }

    pub fn forbid(&mut self, socket: impl AsFd) -> Result<()> {
        Ok(self.allowed.remove(&key_of(socket)?)?)
    }
}

/// On an overlay and on Btrfs, `stat` gives other numbers than the kernel's own.
fn key_of(file: impl AsFd) -> Result<Key> {
    let details = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_fd().as_raw_fd()))?;
    let inode = details.lines().find_map(|line| line.strip_prefix("ino:"));
    let mount = mount::describe("self", &file)?.context("it is on no mount")?;
    let (major, minor) = mount.majmin.split_once(':').context("its mount has no device")?;
    let device = major.parse::<u64>()? << 20 | minor.parse::<u64>()?;
    Ok([inode.context("it has no inode")?.trim().parse()?, device])
}

/// A call passes if the other socket is of the same cgroup, has no path, or is in `map`.
fn assemble(btf: &Btf, inner: Option<u32>, map: impl AsFd) -> Result<Code> {
    let (mut code, [own, other, found]) = (Code::default(), KEPT);
    let cgroup = btf.field("sock", "sk_cgrp_data.cgroup")?;
    code.take(own, 0);
    code.take(other, 8);
    if let Some(offset) = inner {
        code.read(own, own, offset, 8);
        code.read(other, other, offset, 8);
    }
    code.read(own, own, cgroup, 8);
    code.read(found, other, cgroup, 8);
    code.pass_if_same(own, found);
    code.read(found, other, btf.field("unix_sock", "path.dentry")?, 8);
    code.pass_if_zero(found);
    code.read(found, found, btf.field("dentry", "d_inode")?, 8);
    code.read_key(0, found, btf.field("inode", "i_ino")?, 8);
    code.read(found, found, btf.field("inode", "i_sb")?, 8);
    code.read_key(8, found, btf.field("super_block", "s_dev")?, 4);
    code.set_key(12, 0);
    let allowed = code.look_up(map);
    code.pass_unless_zero(allowed);
    Ok(code)
}
