//! The roles in which egress starts itself. They are no interface for anyone else.

use super::elevate;
use anyhow::Result;
use clap::Subcommand;
use egress_files as files;
use egress_helpers::{api, docker, fetcher, probe, publish, relay};
use egress_init as init;
use egress_proxy as proxy;
use egress_supervisor::{commands::pod, daemon, lifecycle, run, state::Locations};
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
    Api,
    Cni,
    Gate,
}

impl Role {
    pub fn play(self, locations: &Locations) -> Result<()> {
        let named = |name: &CStr, main: fn() -> Result<()>| {
            rustix::thread::set_name(name)?;
            tracing::debug!(process = %name.to_string_lossy(), pid = std::process::id(), "started");
            main()
        };
        match self {
            Self::Elevated { socket } => elevate::answer(&socket),
            Self::Keeper => named(c"egress-keeper", run::keep),
            Self::Supervisor => named(c"egress-super", run::main),
            Self::Agent => named(c"egress-agent", daemon::in_background),
            Self::Seal => lifecycle::seal(locations),
            Self::SealUnit => lifecycle::seal_own_cgroup(locations),
            Self::Proxy => named(c"egress-proxy", proxy::main),
            Self::Fetcher => named(c"egress-fetcher", fetcher::main),
            Self::Probe => named(c"egress-probe", probe::main),
            Self::DockerFilter => named(c"egress-docker", docker::main),
            Self::Relay => named(c"egress-relay", relay::main),
            Self::Publisher => named(c"egress-publish", publish::main),
            Self::Api => named(c"egress-api", api::main),
            Self::Cni => pod::plugin(),
            Self::Gate => pod::open_gate(&probe::await_capture()),
            Self::Files => named(c"egress-files", files::main),
            Self::Init => named(c"egress-init", init::main),
        }
    }
}
