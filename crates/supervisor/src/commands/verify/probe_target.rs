//! The ways for a probe to get into a sandbox.

use crate::{enforce::Targets, pki::trust::CA_FILE};
use anyhow::{Context, Result, bail};
use egress_kernel::{
    Cgroup, NetNs, VethPair, VethSpec,
    netlink::{self, Link},
};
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
        cgroups.chain(targets.all_interfaces().cloned().map(Self::Interface)).collect()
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
                        Some("veth") => environment.network = Some(behind(link)?),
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

/// The network namespace that has the other end of a veth.
fn behind(veth: &Link) -> Result<NetNs> {
    let entries = |directory| {
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let paths = entries("/run/netns").chain(entries("/proc").map(|process| process.join("ns/net")));
    let mut tried = std::collections::HashSet::new();
    let is_new = |path: &PathBuf| {
        path.metadata().is_ok_and(|found| tried.insert(std::os::unix::fs::MetadataExt::ino(&found)))
    };
    let is_other_end = |link: &Link| {
        Some(link.index) == veth.foreign_peer && link.foreign_peer == Some(veth.index)
    };
    let mut networks = paths.filter(is_new).filter_map(|path| NetNs::open(path).ok());
    networks
        .find(|network| {
            network.enter(netlink::links).is_ok_and(|links| links.iter().any(is_other_end))
        })
        .context("its other end is in no namespace that has a name or a process")
}

impl fmt::Display for ProbeTarget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Run(_) => f.write_str("a run"),
            Self::Cgroup(path) => write!(f, "cgroup {}", path.display()),
            Self::Interface(pattern) => write!(f, "interface {pattern}"),
        }
    }
}
