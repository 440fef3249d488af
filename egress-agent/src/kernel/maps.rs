//! The proxy's side of the eBPF maps.

use super::{Denials, Way, containers::Containers};
use crate::{audit::Actor, policy::HostName, sys};
use anyhow::Result;
use aya::maps::{HashMap, Map, MapData, MapError};
use egress_common::{AddressKey, ClientKey, Ipv4, Origin, Process, StoredName};
use std::{
    net::{Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Mutex,
};

pub struct ProxyMaps {
    pub callers: Callers,
    pub synthetic: SyntheticMap,
    pub denials: Denials,
}

/// Who is behind each flow, by the kernel's word.
pub struct Callers {
    origins: Mutex<HashMap<MapData, ClientKey, Origin>>,
    askers: HashMap<MapData, ClientKey, Process>,
    containers: Containers,
}

pub struct SyntheticMap(Mutex<HashMap<MapData, AddressKey, StoredName>>);

impl ProxyMaps {
    pub(super) const NAMES: [&str; 6] =
        ["ORIGINS", "ASKERS", "SYNTHETIC", "DENIALS", "OVERFLOW", "LAST_RESORT"];

    pub fn open(descriptors: [OwnedFd; Self::NAMES.len()]) -> Result<Self> {
        let [origins, askers, synthetic, denials, overflow, last_resort] =
            descriptors.map(|descriptor| Map::from_map_data(MapData::from_fd(descriptor)?));
        Ok(Self {
            callers: Callers {
                origins: Mutex::new(origins?.try_into()?),
                askers: askers?.try_into()?,
                containers: Containers::new(),
            },
            synthetic: SyntheticMap(Mutex::new(synthetic?.try_into()?)),
            denials: Denials::new(
                denials?.try_into()?,
                [overflow?.try_into()?, last_resort?.try_into()?],
            )?,
        })
    }
}

impl Callers {
    /// Where the connection from `peer` was going, and who opened it. The entry goes, so that nobody
    /// else on the host can connect from the same port and pass for the sandbox.
    pub fn take_origin(&self, sandbox: u32, peer: SocketAddr) -> Option<Origin> {
        let (key, mut map) = (client(sandbox, peer)?, sys::lock(&self.origins));
        map.get(&key, 0).ok().filter(|_| map.remove(&key).is_ok())
    }

    /// Who sent a DNS query.
    pub fn asker(&self, sandbox: u32, way: Way, peer: SocketAddr) -> Option<Actor> {
        match way {
            Way::Redirected => self.actor(self.askers.get(&client(sandbox, peer)?, 0).ok()?),
            Way::Translated => Some(Actor::Machine(peer.ip())),
        }
    }

    pub fn actor(&self, process: Process) -> Option<Actor> {
        let name = process.name.split(|byte| *byte == 0).next().unwrap_or_default();
        (process.pid != 0).then(|| Actor::Process {
            pid: process.pid,
            name: String::from_utf8_lossy(name).into(),
            container: self.containers.of(&process),
        })
    }
}

fn client(sandbox: u32, peer: SocketAddr) -> Option<ClientKey> {
    let SocketAddr::V4(peer) = peer else { return None };
    Some(ClientKey { sandbox, address: Ipv4(peer.ip().octets()), port: peer.port().into() })
}

impl SyntheticMap {
    pub fn issued(&self, sandbox: u32) -> Vec<(Ipv4Addr, HostName)> {
        let read = |(key, name): (AddressKey, StoredName)| {
            Some((
                key.address.0.into(),
                str::from_utf8(&name.0).ok()?.trim_end_matches('\0').parse().ok()?,
            ))
        };
        sys::lock(&self.0)
            .iter()
            .flatten()
            .filter(|(key, _)| key.sandbox == sandbox)
            .filter_map(read)
            .collect()
    }

    /// Issues `address` for a name, or withdraws it.
    pub fn store(
        &self,
        sandbox: u32,
        address: Ipv4Addr,
        name: Option<&HostName>,
    ) -> Result<(), MapError> {
        let (key, mut map) =
            (AddressKey { sandbox, address: Ipv4(address.octets()) }, sys::lock(&self.0));
        let Some(name) = name.map(HostName::as_str) else { return map.remove(&key) };
        let mut stored = StoredName([0; _]);
        stored.0[..name.len()].copy_from_slice(name.as_bytes());
        map.insert(key, stored, 0)
    }
}
