//! The proxy's side of the eBPF maps.

use crate::{policy::HostName, sys};
use anyhow::Result;
use aya::maps::{HashMap, Map, MapData, MapError, RingBuf};
use egress_common::{AddressKey, ClientKey, Denial, Ipv4, Origin, StoredName};
use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Mutex,
};
use tokio::io::{Interest, unix::AsyncFd};

pub struct ProxyMaps {
    pub origins: OriginMap,
    pub synthetic: SyntheticMap,
    pub denials: Denials,
}

pub struct OriginMap(Mutex<HashMap<MapData, ClientKey, Origin>>);

pub struct SyntheticMap(Mutex<HashMap<MapData, AddressKey, StoredName>>);

pub struct Denials(AsyncFd<RingBuf<MapData>>);

impl ProxyMaps {
    pub(super) const NAMES: [&str; 3] = ["ORIGINS", "SYNTHETIC", "DENIALS"];

    pub fn open([origins, synthetic, denials]: [OwnedFd; 3]) -> Result<Self> {
        let map = |descriptor| Map::from_map_data(MapData::from_fd(descriptor)?);
        Ok(Self {
            origins: OriginMap(Mutex::new(map(origins)?.try_into()?)),
            synthetic: SyntheticMap(Mutex::new(map(synthetic)?.try_into()?)),
            denials: Denials::new(map(denials)?.try_into()?)?,
        })
    }
}

impl OriginMap {
    /// Where the connection from `peer` was going, and who opened it. The entry goes, so that nobody
    /// else on the host can connect from the same port and pass for the sandbox.
    pub fn take(&self, sandbox: u32, peer: SocketAddr) -> Option<Origin> {
        let SocketAddr::V4(peer) = peer else { return None };
        let key =
            ClientKey { sandbox, address: Ipv4(peer.ip().octets()), port: peer.port().into() };
        let mut map = sys::lock(&self.0);
        map.get(&key, 0).ok().filter(|_| map.remove(&key).is_ok())
    }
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

impl Denials {
    #[expect(unsafe_code, reason = "tokio cannot tell that the ring buffer owns its descriptor")]
    fn new(ring: RingBuf<MapData>) -> Result<Self> {
        // SAFETY: the ring buffer keeps its one descriptor open for as long as it lives.
        let registered = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
        Ok(Self(registered.map_err(io::Error::from)?))
    }

    pub async fn next(&mut self) -> io::Result<Denial> {
        // A worker can fill the buffer as fast as this empties it.
        tokio::task::coop::consume_budget().await;
        loop {
            let mut ready = self.0.readable_mut().await?;
            match take(ready.get_inner_mut()) {
                Some(denial) => return Ok(denial),
                None => ready.clear_ready(),
            }
        }
    }

    pub fn waiting(&mut self) -> impl Iterator<Item = Denial> {
        std::iter::from_fn(|| take(self.0.get_mut()))
    }
}

#[expect(unsafe_code, reason = "the ring buffer yields bytes")]
fn take(ring: &mut RingBuf<MapData>) -> Option<Denial> {
    let bytes = ring.next().filter(|bytes| bytes.len() == size_of::<Denial>())?;
    // SAFETY: the length is checked, and a `Denial` is integers only, so any bytes are one.
    Some(unsafe { bytes.as_ptr().cast::<Denial>().read_unaligned() })
}
