//! Keeps each attached container captured, for as long as its veth exists.

use anyhow::{Context, Result, anyhow};
use egress_api::Container;
use egress_common::{Captured, HardwareAddress, Ipv4, Opening};
use egress_kernel::{
    Hub, NetNs, Programs, Uplink, capture,
    netlink::{self, Link},
};
use egress_policy::ContainerRules;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Containers {
    hub: Option<Hub>,
    /// By sandbox ID.
    live: BTreeMap<u32, Live>,
}

#[derive(Clone)]
struct Live {
    container: Container,
    rules: ContainerRules,
    /// The index of its bridge.
    bridge: Option<u32>,
    router: HardwareAddress,
}

/// Returns the container that has `network`.
pub fn find(network: &NetNs) -> Result<Container> {
    let Uplink { host_end, container_end, address } = Uplink::of(network)?;
    Ok(Container {
        bridge: bridge_of(&host_end)?.map(|bridge| bridge.name),
        interface: host_end.name,
        index: host_end.index,
        address: address.context("it has no IPv4 address; attach it once it has one")?,
        hardware_address: hardware_address(&container_end)?,
    })
}

/// Returns the host's end of its veth, unless that has gone.
pub fn link_of(container: &Container) -> Result<Option<Link>> {
    Ok(netlink::link(container.index)?.filter(|link| link.name == container.interface))
}

/// Releases every container, whoever has captured or held it.
pub fn release_all() -> Result<()> {
    Hub::remove_link();
    netlink::links()?.iter().try_for_each(capture::release)
}

impl Containers {
    /// Returns the namespace that their listeners go in.
    pub fn hub(&mut self, programs: &mut Programs) -> Result<&NetNs> {
        let hub = self.hub.take().map_or_else(|| Hub::create(programs), Ok)?;
        Ok(&self.hub.insert(hub).0)
    }

    pub fn is_live(&self, sandbox: u32) -> bool {
        self.live.contains_key(&sandbox)
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    /// Gives a sandbox this container with these rules, or with `None` releases the one that it has.
    pub fn set(
        &mut self,
        programs: &mut Programs,
        sandbox: u32,
        wanted: Option<(&Container, ContainerRules)>,
    ) -> Result<()> {
        let old = self.live.get(&sandbox).map(|old| &old.container);
        if old.is_none() && wanted.is_none() {
            return Ok(());
        }
        let index = wanted.as_ref().map(|(container, _)| container.index);
        let dropped = old.filter(|old| Some(old.index) != index).map(link_of).transpose()?;
        dropped.flatten().iter().try_for_each(capture::release)?;
        let link = wanted.as_ref().map(|(container, _)| link_of(container)).transpose()?.flatten();
        match wanted.zip(link.as_ref()) {
            Some(((container, rules), link)) => {
                let router = hardware_address(bridge_of(link)?.as_ref().unwrap_or(link))?;
                let live =
                    Live { container: container.clone(), rules, bridge: link.controller, router };
                self.live.insert(sandbox, live);
            }
            None => drop(self.live.remove(&sandbox)),
        }
        self.publish(programs)?;
        match link.map(|link| programs.capture(&link)) {
            Some(Err(error)) if link_of(&self.live[&sandbox].container)?.is_some() => Err(error),
            _ => Ok(()),
        }
    }

    /// Follows veths that have gone, and bridges whose address has changed. Returns the sandboxes
    /// whose programs had been removed or overtaken.
    pub fn review(&mut self, programs: &mut Programs) -> Result<Vec<u32>> {
        let bridges = BTreeSet::from_iter(self.live.values().filter_map(|live| live.bridge));
        let bridges = bridges.into_iter().filter_map(|index| netlink::link(index).transpose());
        let bridges = bridges.collect::<Result<Vec<_>>>()?;
        let has_new_router = |live: &Live| {
            bridges
                .iter()
                .any(|one| Some(one.index) == live.bridge && one.hardware_address != live.router)
        };
        let mut stale = Vec::new();
        for (id, live) in &self.live {
            let is_captured = programs.captures(&live.container.interface);
            if !is_captured || has_new_router(live) {
                stale.push((*id, live.clone(), is_captured));
            }
        }
        let (mut restored, mut outcome) = (Vec::new(), Ok(()));
        for (id, Live { container, rules, .. }, was_captured) in stale {
            outcome = outcome.and(self.set(programs, id, Some((&container, rules))));
            restored.extend((!was_captured && self.is_live(id)).then_some(id));
        }
        outcome.map(|()| restored)
    }

    fn publish(&self, programs: &mut Programs) -> Result<()> {
        let (mut captured, mut openings) = (Vec::new(), Vec::new());
        for (sandbox, Live { container, rules, router, .. }) in &self.live {
            let interface = container.index;
            captured.push(Captured {
                sandbox: *sandbox,
                interface,
                address: Ipv4(container.address.octets()),
                hardware_address: container.hardware_address,
                router: *router,
            });
            let ports = rules.ingress.iter().map(|port| ([0; 4], port.get()));
            let services =
                rules.services.iter().map(|one| (one.address.ip().octets(), one.address.port()));
            let all = ports.chain(services);
            openings.extend(all.map(|(address, port)| Opening {
                interface,
                address,
                port: port.into(),
            }));
        }
        programs.set_containers(&captured, openings)
    }
}

fn bridge_of(link: &Link) -> Result<Option<Link>> {
    Ok(link.controller.map(netlink::link).transpose()?.flatten())
}

fn hardware_address(link: &Link) -> Result<HardwareAddress> {
    (link.hardware_address[..].try_into())
        .map_err(|_| anyhow!("{} is not an Ethernet link", link.name.escape_debug()))
}
