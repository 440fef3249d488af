//! `egress attach`.

use super::flags::PolicyOptions;
use anyhow::Result;
use clap::Args;
use egress_api::{Attached, ListedRule, SandboxSpec};
use egress_policy::{InterfacePattern, SandboxName, Service};
use egress_supervisor::{commands::attach::attach, systemd::UnitName};
use egress_sys::warn as say;
use std::{
    num::NonZeroU16,
    path::{PathBuf, absolute},
};

const MAX_DROPPED_SHOWN: usize = 20;

const EXAMPLES: &str = "\
Run again for the same NAME, it adds targets. Policy flags, if there are any, replace the earlier ones.

Examples:
  egress attach ci --unit runner.service --read '*'
  egress attach job --cgroup /jobs/42 --policy job.toml
  egress attach web --netns /proc/4242/ns/net --ingress 8080 --service db=172.17.0.3:5432
  egress attach builds --docker-network bridge --interface 'br-*' --read @github";

/// Confine workers that egress does not start, now and after a reboot
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Attach {
    /// The sandbox
    name: SandboxName,
    /// A cgroup and all beneath it; it is made if it is missing
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<PathBuf>,
    /// A systemd service; it is restarted if it is running
    #[arg(long)]
    unit: Vec<UnitName>,
    /// The host's end of a bridge, veth or tap; the name may end in '*'
    #[arg(long, value_name = "PATTERN")]
    interface: Vec<InterfacePattern>,
    /// One container, by its network namespace, such as /proc/PID/ns/net
    #[arg(long, value_name = "PATH")]
    netns: Option<PathBuf>,
    /// A TCP port on which others may connect to that container
    #[arg(long, value_name = "PORT")]
    ingress: Vec<NonZeroU16>,
    /// A server that this container reaches without the proxy; this is a write grant
    #[arg(long, value_name = "[NAME=]ADDRESS:PORT")]
    service: Vec<Service>,
    /// A bridge network of the host's Docker daemon, and that daemon's own pulls
    #[arg(long, value_name = "NETWORK")]
    docker_network: Vec<String>,
    /// Give its workers a filter in front of the Docker daemon at this socket
    #[arg(long, value_name = "PATH")]
    docker_socket: Option<PathBuf>,
    /// A sandbox elsewhere, which is not forced but has a token for the explicit proxy
    #[arg(long, conflicts_with_all = ["cgroup", "unit", "interface", "netns", "docker_network", "docker_socket"])]
    explicit: bool,
    #[command(flatten)]
    policy: PolicyOptions,
}

impl Attach {
    pub fn execute(self) -> Result<()> {
        let spec = SandboxSpec {
            cgroups: self.cgroup,
            units: self.unit,
            interfaces: self.interface,
            netns: self.netns.map(absolute).transpose()?,
            docker_networks: self.docker_network,
            docker_socket: self.docker_socket,
            explicit: self.explicit,
            ..SandboxSpec::default()
        };
        let mut policy = self.policy.read()?;
        (policy.container.ingress, policy.container.services) = (self.ingress, self.service);
        let policy = Some(policy).filter(|policy| !policy.is_empty());
        let Attached { name, dropped, notes, .. } = attach(&self.name, &spec, policy)?;
        say(format_args!(
            "attached {name}; `egress env {name}` prints the variables that its workers need"
        ));
        for ListedRule { list, rule, .. } in dropped.iter().take(MAX_DROPPED_SHOWN) {
            say(format_args!("dropped the {list} rule \"{rule}\""));
        }
        if let more @ 1.. = dropped.len().saturating_sub(MAX_DROPPED_SHOWN) {
            say(format_args!("and {more} more"));
        }
        notes.iter().for_each(say);
        Ok(())
    }
}
