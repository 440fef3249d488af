//! The roles in which egress starts itself. They are no interface for anyone else.

use super::elevate;
use crate::{
    docker, fetcher, filesystem, proxy, publish,
    supervisor::{Locations, agent, run, verify},
    sys, worker,
};
use anyhow::Result;
use clap::Subcommand;
use std::ffi::CStr;

#[derive(Subcommand)]
pub enum Role {
    Elevated { socket: String },
    Keeper,
    Supervisor,
    Agent,
    Seal,
    SealUnit,
    Proxy,
    Fetcher,
    Init,
    Files,
    Probe,
    DockerFilter,
    Relay,
    Publisher,
}

impl Role {
    pub fn play(self, locations: &Locations) -> Result<()> {
        sys::close_inherited_descriptors()?;
        let named = |name: &CStr, main: fn() -> Result<()>| {
            rustix::thread::set_name(name)?;
            main()
        };
        match self {
            Self::Elevated { socket } => elevate::answer(&socket),
            Self::Keeper => named(c"egress-keeper", run::keep),
            Self::Supervisor => named(c"egress-super", run::main),
            Self::Agent => named(c"egress-agent", agent::in_background),
            Self::Seal => agent::lifecycle::seal(locations),
            Self::SealUnit => agent::lifecycle::seal_own_cgroup(locations),
            Self::Proxy => named(c"egress-proxy", proxy::main),
            Self::Fetcher => named(c"egress-fetcher", fetcher::main),
            Self::Probe => named(c"egress-probe", verify::probe),
            Self::DockerFilter => named(c"egress-docker", docker::main),
            Self::Relay => named(c"egress-relay", worker::relay::main),
            Self::Publisher => named(c"egress-publish", publish::main),
            Self::Files => named(c"egress-files", filesystem::main),
            Self::Init => named(c"egress-init", worker::main),
        }
    }
}
