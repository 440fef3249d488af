//! The proxy's side of the eBPF maps.

use super::{Denials, containers::Containers};
use anyhow::Result;
use aya::maps::{HashMap, Map, MapData, MapError, SkStorage};
use egress_audit::Actor;
use egress_common::{AddressKey, ClientKey, Ipv4, Origin, Process, StoredName};
use egress_ipc::{Redirection, proxy::PROXY_MAPS};
use egress_policy::HostName;
use egress_sys as sys;
use std::{
    net::{Ipv4Addr, SocketAddr, TcpStream},
    os::fd::OwnedFd,
    sync::Mutex,
};

pub struct ProxyMaps {
    pub shared: SharedMaps,
    pub denials: Denials,
}

/// Those of which each sandbox gets handles of its own, so that none waits for another's lock.
pub struct SharedMaps([OwnedFd; SharedMaps::COUNT]);

/// Who is behind each flow, by the kernel's word.
pub struct Callers {
    origins: Mutex<HashMap<MapData, ClientKey, Origin>>,
    accepted: SkStorage<MapData, Origin>,
    askers: HashMap<MapData, ClientKey, Process>,
    containers: Containers,
    recorded: Mutex<HashMap<MapData, u32, u64>>,
}

/// One sandbox's synthetic addresses with their names, and its pinned ones with none.
pub type IssuedNames = Vec<(Ipv4Addr, Option<HostName>)>;

pub struct SyntheticMap(Mutex<HashMap<MapData, AddressKey, StoredName>>);

impl ProxyMaps {
    pub fn open(descriptors: [OwnedFd; PROXY_MAPS.len()]) -> Result<Self> {
        let [shared @ .., denials, overflow, last_resort] = descriptors;
        let overflow = [open(overflow)?.try_into()?, open(last_resort)?.try_into()?];
        Ok(Self {
            shared: SharedMaps(shared),
            denials: Denials::new(open(denials)?.try_into()?, overflow)?,
        })
    }
}

impl SharedMaps {
    pub const COUNT: usize = 6;

    pub fn for_sandbox(&self) -> Result<(Callers, SyntheticMap)> {
        let [origins, accepted, askers, ancestors, recorded, synthetic] =
            self.0.each_ref().map(|map| open(map.try_clone()?));
        let callers = Callers {
            origins: Mutex::new(origins?.try_into()?),
            accepted: accepted?.try_into()?,
            askers: askers?.try_into()?,
            containers: Containers::new(ancestors?.try_into()?),
            recorded: Mutex::new(recorded?.try_into()?),
        };
        Ok((callers, SyntheticMap(Mutex::new(synthetic?.try_into()?))))
    }
}

fn open(descriptor: OwnedFd) -> Result<Map> {
    Ok(Map::from_map_data(MapData::from_fd(descriptor)?)?)
}

impl Callers {
    /// Where the connection from `peer` was going, and who opened it. The entry goes, so that nobody
    /// else on the host can connect from the same port and pass for the sandbox.
    pub fn take_origin(&self, sandbox: u32, peer: SocketAddr) -> Option<Origin> {
        let (key, mut map) = (client(sandbox, peer)?, sys::lock(&self.origins));
        map.get(&key, 0).ok().filter(|_| map.remove(&key).is_ok())
    }

    /// The same for a connection whose entry a flood has pushed out. `None` until its client has sent
    /// a packet after the handshake.
    pub fn origin_on(&self, stream: &TcpStream) -> Option<Origin> {
        self.accepted.get(stream, 0).ok()
    }

    /// Notes that this many more of the packets that nftables has rejected are on record.
    pub fn count_recorded(&self, sandbox: u32, packets: u64) {
        let mut map = sys::lock(&self.recorded);
        if let Ok(before) = map.get(&sandbox, 0) {
            // An entry that is there can always be replaced.
            let _ = map.insert(sandbox, before.saturating_add(packets), 0);
        }
    }

    /// Who sent a DNS query, or in a container opened a connection.
    pub fn asker(&self, sandbox: u32, redirection: Redirection, peer: SocketAddr) -> Option<Actor> {
        match redirection {
            Redirection::Ebpf | Redirection::Capture => {
                self.actor(self.askers.get(&client(sandbox, peer)?, 0).ok()?)
            }
            Redirection::Nat => Some(Actor::Machine(peer.ip())),
        }
    }

    pub fn actor(&self, process: Process) -> Option<Actor> {
        if process.pid == 0 {
            return self.containers.of(&process).map(Actor::Container);
        }
        let name = process.name.split(|byte| *byte == 0).next().unwrap_or_default();
        Some(Actor::Process {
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
    /// By sandbox.
    pub fn issued(&self) -> foldhash::HashMap<u32, IssuedNames> {
        let mut all = foldhash::HashMap::<_, IssuedNames>::default();
        for (key, name) in sys::lock(&self.0).iter().flatten() {
            let name = str::from_utf8(&name.0)
                .ok()
                .and_then(|name| name.trim_end_matches('\0').parse().ok());
            all.entry(key.sandbox).or_default().push((key.address.0.into(), name));
        }
        all
    }

    pub fn withdraw(&self, sandbox: u32, addresses: impl Iterator<Item = Ipv4Addr>) {
        // It fails only for one that is gone already.
        addresses.for_each(|address| drop(self.store(sandbox, address, None)));
    }

    /// Lets a real address pass as a synthetic one does.
    pub fn pin(&self, sandbox: u32, address: Ipv4Addr) -> Result<(), MapError> {
        sys::lock(&self.0).insert(
            AddressKey { sandbox, address: Ipv4(address.octets()) },
            StoredName([0; _]),
            0,
        )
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
