//! Our nftables table, as the kernel has it. It has a twin of one rule for ARP, which goes with it.

pub use super::table::Table;

use super::{log_group::subscribe, ruleset};
use anyhow::{Context, Result, anyhow};
use egress_sys as sys;
use ipnet::Ipv4Net;
use nftables::helper::{self, NftablesError};
use serde_json::{Value, json};
use std::{collections::BTreeMap, net::Ipv4Addr, process::Command};

pub const TABLE: &str = "egress";
const FAMILIES: [&str; 2] = ["inet", "arp"];
pub const GATEWAYS: Ipv4Net =
    Ipv4Net::new_assert(Ipv4Addr::from_octets(egress_common::gateway(0).0), 22);

/// The agent has no PATH.
const PROGRAMS: [&str; 4] = ["/usr/sbin/nft", "/sbin/nft", "/usr/bin/nft", "/usr/local/sbin/nft"];

pub struct SandboxInterfaces<'a> {
    pub sandbox: u32,
    /// Names, which may end in `*`.
    pub interfaces: Vec<&'a str>,
    pub ports: Vec<u16>,
    /// What its count of rejected packets starts from.
    pub rejected: u64,
}

impl SandboxInterfaces<'_> {
    pub(super) fn has_pattern(&self) -> bool {
        self.interfaces.iter().any(|name| name.ends_with('*'))
    }
}

/// The interfaces that the routing rules have by name, with their indexes. It is empty unless a
/// pattern ends in `*`, since only then do those rules hold back what comes from any other.
pub type Known = BTreeMap<String, u32>;

/// Replaces the table in one transaction, or removes it if nothing is guarded.
pub fn apply(guarded: &[SandboxInterfaces], denied: &[Ipv4Net], known: &Known) -> Result<()> {
    submit(replacement(guarded, denied, known), &[])
}

/// Whether `nft` and the kernel have all that the table needs. Nothing changes.
pub fn check_support() -> Result<()> {
    let example = SandboxInterfaces {
        sandbox: 1,
        interfaces: vec!["example*"],
        ports: Vec::new(),
        rejected: 0,
    };
    submit(replacement(&[example], &[], &Known::new()), &["--check"])?;
    subscribe(0).map(drop)
}

fn replacement(guarded: &[SandboxInterfaces], denied: &[Ipv4Net], known: &Known) -> Vec<Value> {
    let tables = FAMILIES.map(|family| json!({"table": {"family": family, "name": TABLE}}));
    let remove = |table| [json!({"add": table}), json!({"delete": table})];
    let mut commands: Vec<_> = tables.iter().flat_map(remove).collect();
    if !guarded.is_empty() {
        let contents =
            ruleset::contents(guarded, denied).into_iter().chain(ruleset::arp_contents());
        commands.extend(tables.into_iter().chain(contents).map(|object| json!({"add": object})));
        commands.extend(ruleset::fill_known(known));
    }
    commands
}

pub(super) fn submit(commands: Vec<Value>, arguments: &[&str]) -> Result<()> {
    let ruleset = json!({"nftables": commands}).to_string();
    helper::apply_ruleset_raw(&ruleset, program(), arguments).map(drop).map_err(explain)
}

/// The table as it stands, without its counts and its known interfaces. `None` if it is missing.
pub fn snapshot() -> Option<Vec<Value>> {
    let tables = FAMILIES.map(|family| list(&["list", "table", family, TABLE]));
    let mut objects: Vec<_> = tables.into_iter().flatten().flatten().collect();
    let is_known = |set: &Value| ruleset::KNOWN_SETS.iter().any(|name| set["name"] == *name);
    objects.retain(|object| object.get("counter").is_none() && !is_known(&object["set"]));
    (!objects.is_empty()).then_some(objects)
}

/// The packets that each sandbox has had rejected.
pub fn rejected() -> Result<BTreeMap<u32, u64>> {
    let counters = objects(&["list", "counters", "table", "inet", TABLE], "counter")?;
    let read = |counter: &Value| {
        Some((
            counter["name"].as_str()?.strip_prefix("rejected_")?.parse().ok()?,
            counter["packets"].as_u64()?,
        ))
    };
    Ok(counters.iter().filter_map(read).collect())
}

/// A drop in another table's input chain is final. This returns the problem and its fix for each chain that drops
/// by default and whose table has no rule that could be meant for us.
pub fn openings_needed() -> Result<Vec<String>> {
    let (mut chains, mut rules) = (Vec::new(), Vec::new());
    // Ours drops nothing by default, and is long.
    for table in objects(&["list", "tables"], "table")? {
        let [family, name] = ["family", "name"].map(|key| table[key].as_str().unwrap_or_default());
        if ["ip", "inet"].contains(&family) && (family, name) != ("inet", TABLE) {
            let listed = match list(&["--terse", "list", "table", family, name]) {
                Ok(listed) => listed,
                // It has just gone, or nft's commands cannot spell its name.
                Err(_) => list(&["--terse", "list", "ruleset", family])?,
            };
            let own = |kind| {
                let objects = listed.iter().filter_map(move |object| object.get(kind));
                objects.filter(|object| object["table"] == name).cloned()
            };
            chains.extend(own("chain"));
            rules.extend(own("rule"));
        }
    }
    let is_for_us = |rule: &Value| {
        let text = rule["expr"].to_string();
        text.contains("accept")
            && (text.contains(&GATEWAYS.network().to_string())
                || text.contains(r#""right":"dnat""#))
    };
    let closed = chains
        .iter()
        .filter(|chain| chain["hook"] == "input" && chain["policy"] == "drop")
        .filter(|chain| {
            let in_table = |rule: &&Value| {
                rule["family"] == chain["family"] && rule["table"] == chain["table"]
            };
            !rules.iter().filter(in_table).any(is_for_us)
        });
    let command = |chain: &Value| match ["family", "table", "name"]
        .map(|key| chain[key].as_str().unwrap_or_default())
    {
        ["ip", "filter", "INPUT"] => format!("iptables -I INPUT -d {GATEWAYS} -j ACCEPT"),
        [family, table, name] => {
            format!("nft insert rule {family} {table} {name} ip daddr {GATEWAYS} accept")
        }
    };
    let problem = |command| {
        format!(
            "the host's firewall drops what attached interfaces send to egress; run `{command}`"
        )
    };
    Ok(closed.map(command).map(problem).collect())
}

/// What `nft list` says of `subject`, as text.
pub(crate) fn describe(subject: &[&str]) -> Result<String> {
    let mut nft = Command::new(program().unwrap_or("nft"));
    sys::output(nft.args(["--terse", "list"]).args(subject))
        .context("attaching an interface needs the nftables package")
}

fn program() -> Option<&'static str> {
    PROGRAMS.into_iter().find(|path| std::path::Path::new(path).exists())
}

fn list(arguments: &[&str]) -> Result<Vec<Value>> {
    let mut listing: Value = serde_json::from_str(
        &helper::get_current_ruleset_raw(program(), arguments).map_err(explain)?,
    )?;
    serde_json::from_value(listing["nftables"].take()).context("nft listed no objects")
}

fn objects(arguments: &[&str], kind: &str) -> Result<Vec<Value>> {
    Ok(list(arguments)?.iter().filter_map(|object| object.get(kind).cloned()).collect())
}

fn explain(error: NftablesError) -> anyhow::Error {
    match error {
        NftablesError::NftFailed { stderr, .. } => {
            anyhow!(
                "nft failed: {}",
                stderr.lines().find(|line| !line.is_empty()).unwrap_or_default()
            )
        }
        error => anyhow!("{error}; attaching an interface needs the nftables package"),
    }
}
