//! What an attached sandbox confines.

use egress_common::{HardwareAddress, Role};
use egress_policy::{InterfacePattern, UnitName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Targets {
    /// Directories, those of the units' slice among them.
    pub cgroups: BTreeSet<PathBuf>,
    pub units: BTreeSet<UnitName>,
    pub interfaces: BTreeSet<InterfacePattern>,
    /// Each with its bridge.
    pub docker_networks: BTreeMap<String, InterfacePattern>,
    /// Where the Docker daemon of those networks runs.
    pub daemon_cgroups: BTreeSet<PathBuf>,
    /// The socket of the Docker daemon that it has a filter for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub docker_socket: Option<PathBuf>,
    /// It comes to the explicit proxy, and nothing here forces it to.
    #[serde(default)]
    pub explicit: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Container>,
}

/// A container that is captured at the host's end of its veth. A new veth is another container.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Container {
    /// The name and the index of the host's end.
    pub interface: String,
    pub index: u32,
    /// The bridge that this is a port of.
    pub bridge: Option<String>,
    pub address: Ipv4Addr,
    pub hardware_address: HardwareAddress,
}

impl Container {
    fn is(&self, other: &Self) -> bool {
        (&self.interface, self.index) == (&other.interface, other.index)
    }
}

impl Targets {
    pub fn add(&mut self, more: Self) {
        self.cgroups.extend(more.cgroups);
        self.units.extend(more.units);
        self.interfaces.extend(more.interfaces);
        self.docker_networks.extend(more.docker_networks);
        self.daemon_cgroups.extend(more.daemon_cgroups);
        self.docker_socket = more.docker_socket.or(self.docker_socket.take());
        self.explicit |= more.explicit;
        // A container that has been captured may since have given itself a neighbour's address.
        let is_new = |new: &Container| !self.container.as_ref().is_some_and(|own| own.is(new));
        self.container = more.container.filter(is_new).or(self.container.take());
    }

    pub fn all_cgroups(&self) -> impl Iterator<Item = (&Path, Role)> {
        let workers = self.cgroups.iter().map(|path| (path.as_path(), Role::OnHost));
        workers.chain(self.daemon_cgroups.iter().map(|path| (path.as_path(), Role::Daemon)))
    }

    pub fn all_interfaces(&self) -> impl Iterator<Item = &InterfacePattern> {
        self.interfaces.iter().chain(self.docker_networks.values())
    }

    pub fn need_sealing(&self) -> bool {
        self.all_cgroups().next().is_some() || self.has_interfaces() || self.container.is_some()
    }

    pub fn has_interfaces(&self) -> bool {
        self.all_interfaces().next().is_some()
    }

    pub fn has_interface(&self, name: &str) -> bool {
        self.all_interfaces().any(|pattern| pattern.matches(name))
    }

    pub fn holds(&self, cgroup: &Path) -> bool {
        self.all_cgroups().any(|(path, _)| cgroup.starts_with(path))
    }

    /// Something that is in both. A flow must belong to one sandbox only.
    pub fn overlap(&self, other: &Self) -> Option<String> {
        let nested = |a: &Self, b: &Self| {
            a.all_cgroups()
                .find(|(path, _)| b.holds(path))
                .map(|(path, _)| path.display().to_string())
        };
        let shared = |a: &Self, b: &Self| {
            a.all_interfaces()
                .find(|pattern| b.has_interface(pattern.as_str()))
                .map(ToString::to_string)
                .or_else(|| {
                    a.container
                        .as_ref()
                        .filter(|own| b.holds_container(own))
                        .map(|own| own.interface.clone())
                })
        };
        let unit = self.units.intersection(&other.units).next().map(ToString::to_string);
        unit.or(nested(self, other))
            .or(nested(other, self))
            .or(shared(self, other))
            .or(shared(other, self))
    }

    fn holds_container(&self, container: &Container) -> bool {
        let mut links = container.bridge.iter().chain([&container.interface]);
        links.any(|link| self.has_interface(link))
            || self.container.as_ref().is_some_and(|own| own.is(container))
    }

    /// A cgroup that lies within another of these, and so would meet the programs twice.
    pub fn nested_cgroup(&self) -> Option<&Path> {
        let mut all = self.all_cgroups().map(|(path, _)| path);
        all.find(|path| self.all_cgroups().filter(|(other, _)| path.starts_with(other)).count() > 1)
    }
}
