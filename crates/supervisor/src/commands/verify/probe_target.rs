//! The ways for a probe to get into a sandbox.

use crate::{
    enforce::{Targets, containers},
    pki::trust::CA_FILE,
};
use anyhow::{Context, Result, bail};
use egress_api::Container;
use egress_kernel::{Cgroup, NetNs, VethPair, VethSpec, netlink};
use egress_policy::InterfacePattern;
use procfs_core::{FromRead, process::Status};
use std::{
    fmt, fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

/// The probe's own, where it needs a link of its own.
const ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 252)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0xe6, 0, 0, 0, 0, 0xfc)),
];
const MAX_INTERFACE_NAME_BYTES: usize = 15;

pub enum ProbeTarget {
    Run(PathBuf),
    Cgroup(PathBuf),
    Interface(InterfacePattern),
    Container(Container),
}

/// Whatever was made for it goes when it is dropped.
#[derive(Default)]
pub struct ProbeEnvironment {
    pub cgroup: Option<Cgroup>,
    /// As the sandbox's workers get it.
    pub ca_file: PathBuf,
    network: Option<NetNs>,
    veth: Option<VethPair>,
    made: Option<PathBuf>,
}

impl ProbeTarget {
    pub fn all_of(targets: &Targets) -> Vec<Self> {
        // systemd removes the cgroup that Docker's daemon was first found in.
        let daemons = targets.daemon_cgroups.iter().filter(|path| path.exists());
        let cgroups = targets.cgroups.iter().chain(daemons).cloned().map(Self::Cgroup);
        let interfaces = targets.all_interfaces().cloned().map(Self::Interface);
        cgroups.chain(interfaces).chain(targets.container.clone().map(Self::Container)).collect()
    }

    /// A run's process 1, which is the only one of root's there.
    pub fn init_of(cgroup: &Path) -> Option<u32> {
        Cgroup::processes(cgroup).into_iter().find(|pid| {
            let status = Status::from_file(format!("/proc/{pid}/status"));
            status.is_ok_and(|status| {
                status.ruid == 0 && status.nspid.is_some_and(|ids| ids.ends_with(&[1]))
            })
        })
    }

    pub fn open(&self) -> Result<ProbeEnvironment> {
        let mut environment = ProbeEnvironment::default();
        environment.ca_file = CA_FILE.into();
        match self {
            Self::Run(cgroup) => {
                let init = Self::init_of(cgroup).context("it has ended, or has yet to start")?;
                environment.ca_file = format!("/proc/{init}/root{CA_FILE}").into();
                environment.network = Some(NetNs::open(format!("/proc/{init}/ns/net"))?);
                environment.cgroup =
                    Some(Cgroup::from(std::os::fd::OwnedFd::from(fs::File::open(cgroup)?)));
            }
            // One that has controllers for its children can hold no process itself.
            Self::Cgroup(parent) => {
                environment.cgroup =
                    Some(Cgroup::create(environment.made.insert(parent.join("egress-verify")))?);
            }
            Self::Container(container) => {
                let link = containers::link_of(container)?.context("its veth has gone")?;
                environment.network = Some(NetNs::behind(&link)?);
            }
            Self::Interface(pattern) => {
                let links = netlink::links()?;
                let create = |name: &str, bridge| {
                    VethPair::create(&VethSpec { name, bridge, near: &[], far: &ADDRESSES })
                        .map(Some)
                };
                match links.iter().find(|link| Some(link.name.as_str()) == pattern.exact()) {
                    // The rules go by name, so a link that is given such a name meets the same ones.
                    None => {
                        let name = pattern.as_str().replace('*', "verify");
                        environment.veth =
                            create(&name[..name.len().min(MAX_INTERFACE_NAME_BYTES)], None)?;
                    }
                    Some(link) => match link.kind.as_deref() {
                        Some("bridge") => environment.veth = create("egress-probe", Some(link))?,
                        Some("veth") => environment.network = Some(NetNs::behind(link)?),
                        _ => bail!(
                            "only a bridge or a veth can be entered; verify before {pattern} is made, or attach a pattern or its bridge"
                        ),
                    },
                }
            }
        }
        Ok(environment)
    }
}

impl ProbeEnvironment {
    pub fn network(&self) -> Option<&NetNs> {
        self.network.as_ref().or(self.veth.as_ref().map(|veth| &veth.far))
    }
}

impl Drop for ProbeEnvironment {
    fn drop(&mut self) {
        // An empty cgroup that stays is used again next time.
        let _ = self.made.as_deref().map(Cgroup::remove);
    }
}

impl fmt::Display for ProbeTarget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Run(_) => f.write_str("a run"),
            Self::Cgroup(path) => write!(f, "cgroup {}", path.display()),
            Self::Interface(pattern) => write!(f, "interface {pattern}"),
            Self::Container(container) => write!(f, "container {}", container.address),
        }
    }
}
