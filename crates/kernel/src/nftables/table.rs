//! What an agent has put in the table, so that one more sandbox costs only its own rules.
//!
//! The kernel numbers each change to any table. While that number is the one of our last change,
//! nobody has touched ours, and it need not be listed.

use super::{
    firewall::{self, Known, SandboxInterfaces},
    ruleset,
};
use anyhow::Result;
use ipnet::Ipv4Net;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use serde_json::Value;
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Table {
    /// The interfaces and ports of each sandbox.
    sandboxes: BTreeMap<u32, (Vec<String>, Vec<u16>)>,
    denied: Vec<Ipv4Net>,
    /// The last at which the table is known to have held just that.
    generation: Option<u32>,
    /// How it was listed then, if it was.
    listing: Option<Vec<Value>>,
}

/// How a table was listed that may have been changed.
pub struct Suspect(Option<Vec<Value>>);

impl Table {
    pub fn replace(
        &mut self,
        guarded: &[SandboxInterfaces],
        denied: &[Ipv4Net],
        known: &Known,
    ) -> Result<()> {
        *self = Self { denied: denied.into(), ..Self::default() };
        self.change(generation(), || firewall::apply(guarded, denied, known))?;
        self.sandboxes.extend(guarded.iter().map(entry));
        Ok(())
    }

    /// Adds the sandboxes that it lacks. Returns false if that is not all that it takes.
    pub fn extend(&mut self, guarded: &[SandboxInterfaces], denied: &[Ipv4Net]) -> bool {
        let (old, new): (Vec<_>, Vec<_>) =
            guarded.iter().partition(|one| self.sandboxes.contains_key(&one.sandbox));
        let keeps_all = !old.is_empty()
            && self.denied == denied
            && self.sandboxes == old.into_iter().map(entry).collect();
        // The first pattern brings rules that belong to no sandbox.
        if !keeps_all || new.iter().any(|one| one.has_pattern()) || !self.is_untouched() {
            return false;
        }
        if new.is_empty() {
            return true;
        }
        self.listing = None;
        self.sandboxes.extend(new.iter().copied().map(entry));
        let commands = new.into_iter().flat_map(ruleset::addition).collect();
        self.change(self.generation, || firewall::submit(commands, &[])).is_ok()
    }

    /// Changes only that part of the table, if there is one.
    pub fn set_known(&mut self, known: &Known) -> Result<()> {
        if self.sandboxes.is_empty() {
            return Ok(());
        }
        self.change(self.generation, || firewall::submit(ruleset::fill_known(known), &[]))
    }

    /// Returns `None` if the table is sure to be as it was applied.
    pub fn check(&mut self) -> Option<Suspect> {
        if self.is_untouched() {
            return None;
        }
        let (generation, listing) = (generation(), firewall::snapshot());
        if listing.is_none() || listing != self.listing {
            return Some(Suspect(listing));
        }
        self.generation = generation;
        None
    }

    /// Call it once the table has been replaced. Returns whether it had been changed indeed.
    pub fn differs_from(&mut self, Suspect(before): Suspect) -> bool {
        let listing = firewall::snapshot();
        let differs = contents(&listing) != contents(&before);
        self.listing = listing.filter(|_| self.is_untouched());
        differs
    }

    fn is_untouched(&self) -> bool {
        self.generation.is_some() && self.generation == generation()
    }

    /// `submit` makes one change, which leaves the table as it should be if it is the next after `from`.
    fn change(&mut self, from: Option<u32>, submit: impl FnOnce() -> Result<()>) -> Result<()> {
        self.generation = None;
        submit()?;
        self.generation = generation().filter(|now| from == Some(now.wrapping_sub(1)));
        Ok(())
    }
}

fn entry(one: &SandboxInterfaces) -> (u32, (Vec<String>, Vec<u16>)) {
    (one.sandbox, (one.interfaces.iter().map(|name| (*name).into()).collect(), one.ports.clone()))
}

/// Its objects, whatever order they were added in.
fn contents(listing: &Option<Vec<Value>>) -> Vec<String> {
    let objects =
        listing.iter().flatten().filter_map(Value::as_object).flat_map(|one| one.values());
    let mut contents = Vec::from_iter(objects.cloned().map(|mut fields| {
        fields.as_object_mut().map(|fields| fields.remove("handle"));
        fields.to_string()
    }));
    contents.sort_unstable();
    contents
}

/// `nft` has no command that prints it.
fn generation() -> Option<u32> {
    const NFT_MSG_GETGEN: u16 = 16;
    const NFT_MSG_NEWGEN: u16 = 15;
    /// Those of netlink and of netfilter. The number is the first attribute after them.
    const HEADER_BYTES: usize = 20;
    let kind = |message: u16| ((libc::NFNL_SUBSYS_NFTABLES as u16) << 8 | message).to_ne_bytes();
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::NETFILTER));
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol).ok()?;
    let (length, flags) = (HEADER_BYTES as u32, libc::NLM_F_REQUEST as u16);
    let request =
        [&length.to_ne_bytes()[..], &kind(NFT_MSG_GETGEN), &flags.to_ne_bytes(), &[0; 12]];
    net::send(&socket, &request.concat(), SendFlags::empty()).ok()?;
    let mut answer = [0; 256];
    net::recv(&socket, &mut answer, RecvFlags::DONTWAIT).ok()?;
    let number = answer[HEADER_BYTES + 4..].first_chunk().copied().map(u32::from_be_bytes);
    number.filter(|_| answer[4..6] == kind(NFT_MSG_NEWGEN))
}
