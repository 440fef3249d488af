//! Which name stands behind an address that a sandbox was given.

use egress_policy::HostName;
use foldhash::{HashMap, fast::FixedState};
use lru::LruCache;
use std::{collections::BTreeSet, hash::BuildHasher, net::Ipv4Addr, num::NonZeroUsize};

/// 198.18.0.0/15 is set aside for benchmarks, so it is no real host's. Its last /22 holds the gateways.
const POOL_START: u32 = egress_common::SYNTHETIC_START.to_bits();
const POOL_SIZE: u32 = (1 << 17) - (1 << 10);

/// Of each kind. Past this, the name that has gone unused the longest gives up its place.
const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// For one address.
const MAX_SEARCHED: usize = 16;

pub struct AddressBook {
    synthetic: LruCache<HostName, Ipv4Addr>,
    by_synthetic: HashMap<Ipv4Addr, HostName>,
    by_real: LruCache<Ipv4Addr, HostName>,
    /// The names in search domains that each real address was given for.
    searched: LruCache<Ipv4Addr, Vec<HostName>>,
    /// Real addresses in denied ranges, which the worker knows without asking egress's DNS.
    pinned: BTreeSet<Ipv4Addr>,
}

impl AddressBook {
    /// Starts from the synthetic addresses that an earlier proxy issued.
    pub fn new(issued: impl IntoIterator<Item = (Ipv4Addr, Option<HostName>)>) -> Self {
        let mut names = Self {
            synthetic: LruCache::unbounded(),
            by_synthetic: HashMap::default(),
            by_real: LruCache::sparse(MAX_NAMES),
            searched: LruCache::sparse(MAX_NAMES),
            pinned: BTreeSet::new(),
        };
        for (address, name) in issued {
            match name {
                Some(name) => names.insert(address, name),
                None => drop(names.pinned.insert(address)),
            }
        }
        names
    }

    /// The address of `name`. `store` must make each change known to the kernel: a new address with
    /// its name, or one that is withdrawn.
    pub fn synthesise<E>(
        &mut self,
        name: &HostName,
        mut store: impl FnMut(Ipv4Addr, Option<&HostName>) -> Result<(), E>,
    ) -> Result<Ipv4Addr, E> {
        if let Some(address) = self.synthetic.get(name) {
            return Ok(*address);
        }
        if self.synthetic.len() >= MAX_NAMES.get() {
            self.withdraw_oldest(&mut store)?;
        }
        // Starting from the name's hash, a withdrawn address seldom comes to mean another name.
        let mut offset = FixedState::default().hash_one(name) as u32;
        let address = loop {
            let address = Ipv4Addr::from_bits(POOL_START + offset % POOL_SIZE);
            if !matches!(address.octets(), [.., 0 | 255])
                && !self.by_synthetic.contains_key(&address)
                && !self.pinned.contains(&address)
            {
                break address;
            }
            offset = offset.wrapping_add(1);
        };
        // The kernel's table is shared, and may be full.
        store(address, Some(name)).or_else(|_| {
            self.withdraw_oldest(&mut store)?;
            store(address, Some(name))
        })?;
        self.insert(address, name.clone());
        Ok(address)
    }

    /// Returns all that the kernel has been told of.
    pub fn synthetic_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.by_synthetic.keys().chain(&self.pinned).copied()
    }

    pub fn note_real(&mut self, address: Ipv4Addr, name: &HostName, is_searched: bool) {
        self.by_real.put(address, name.clone());
        if is_searched {
            let names = self.searched.get_or_insert_mut(address, Vec::new);
            names.retain(|other| other != name);
            names.insert(0, name.clone());
            names.truncate(MAX_SEARCHED);
        }
    }

    /// Returns the names that a client's search may have ended at, if it has come to `address`.
    pub fn searched_names(&self, address: Ipv4Addr) -> Vec<HostName> {
        self.synthetic_name(address)
            .into_iter()
            .chain(self.searched.peek(&address).into_iter().flatten())
            .cloned()
            .collect()
    }

    /// Returns the earlier ones.
    pub fn replace_pinned(&mut self, addresses: BTreeSet<Ipv4Addr>) -> BTreeSet<Ipv4Addr> {
        std::mem::replace(&mut self.pinned, addresses)
    }

    pub fn synthetic_name(&self, address: Ipv4Addr) -> Option<&HostName> {
        self.by_synthetic.get(&address)
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<&HostName> {
        self.synthetic_name(address).or_else(|| self.by_real.peek(&address))
    }

    fn withdraw_oldest<E>(
        &mut self,
        store: &mut impl FnMut(Ipv4Addr, Option<&HostName>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some((_, oldest)) = self.synthetic.pop_lru() else { return Ok(()) };
        self.by_synthetic.remove(&oldest);
        store(oldest, None)
    }

    fn insert(&mut self, address: Ipv4Addr, name: HostName) {
        self.synthetic.put(name.clone(), address);
        self.by_synthetic.insert(address, name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spray_of_names_is_bounded_and_leaves_a_name_in_use_its_address() {
        let (mut names, mut kernel) = (AddressBook::new([]), HashMap::default());
        let mut synthesise = |name: &str| {
            let store = |address, name: Option<&HostName>| match name {
                Some(name) => kernel.insert(address, name.clone()).map_or(Ok(()), |_| Err("taken")),
                None => kernel.remove(&address).map(drop).ok_or("never issued"),
            };
            names.synthesise(&name.parse().unwrap(), store).unwrap()
        };
        let kept = synthesise("kept.example");
        for n in 0..20_000 {
            assert!(matches!(
                synthesise(&format!("n{n}.example")).octets(),
                [198, 18 | 19, _, 1..=254]
            ));
            assert_eq!(synthesise("kept.example"), kept);
        }
        assert_eq!(kernel.len(), MAX_NAMES.get());
        assert_eq!(names.by_synthetic, kernel);
        assert_eq!(
            AddressBook::new(kernel.into_iter().map(|(address, name)| (address, Some(name))))
                .name_of(kept)
                .unwrap()
                .as_str(),
            "kept.example"
        );
    }
}
