//! A sandbox's lists of rules, from the config, a policy file and the flags.

use crate::{Config, Credential, Document, Located, file, spanned::Spanned};
use anyhow::{Result, anyhow, bail, ensure};
use egress_common::{DNS_PORT, PROXY_PORT};
use egress_policy::{
    ContainerRules, DenyRanges, Effect, HostName, McpRule, Mode, Openings, Presets, PrivateEntry,
    Repository, Rule, RuleEntry, Rules, Tunnel, VariableName,
};
use egress_sys::Environment;
use serde::{Deserialize, Serialize};
use std::{borrow::Cow, collections::BTreeSet};

/// For each sandbox. The kernel's table of 16,384 is shared.
const MAX_PORTS: usize = 1_000;

const MAX_RULES: usize = 200_000;

/// Each is checked against every deny rule.
const MAX_TUNNELS: usize = 1_000;

/// Each is checked against every tunnel.
const MAX_MCP_SERVERS: usize = 1_000;

/// What the command line adds to the config for one sandbox.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyFlags {
    pub file: Option<Document>,
    /// Files whose lists add to all the others: a profile, and what is saved for a project.
    pub added: Vec<Document>,
    pub read: Vec<RuleEntry>,
    pub write: Vec<RuleEntry>,
    pub tcp: Vec<RuleEntry>,
    pub private: Vec<PrivateEntry>,
    pub enforce: bool,
    pub learn: bool,
    pub ask: bool,
    /// Only these of the node's credentials; all of them if empty.
    pub credentials: Vec<VariableName>,
    pub repository: Option<Repository>,
    /// The most tokens that models may read and write for it.
    pub max_tokens: Option<u64>,
    /// A file with `[credentials]` tables, which take the place of the node's.
    pub own_credentials: Option<Document>,
    pub container: ContainerRules,
}

#[derive(Clone, Copy, PartialEq)]
enum List {
    Read,
    Tunnel(Tunnel),
    Other,
}

impl PolicyFlags {
    /// One that is minted for a repository cannot be had without one. Asked for by name, it is an error.
    pub fn leaves_out(&self, credential: &Credential) -> bool {
        credential.is_minted() && self.repository.is_none() && self.credentials.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.file.is_none()
            && self.added.is_empty()
            && self.read.is_empty()
            && self.write.is_empty()
            && self.tcp.is_empty()
            && self.private.is_empty()
            && !self.enforce
            && !self.learn
            && !self.ask
            && self.credentials.is_empty()
            && self.repository.is_none()
            && self.max_tokens.is_none()
            && self.own_credentials.is_none()
            && self.container == ContainerRules::default()
    }
}

impl Config {
    /// Returns the credentials that a sandbox with these flags chooses from.
    pub fn credentials_for(&self, flags: &PolicyFlags) -> Result<Cow<'_, [Located<Credential>]>> {
        let Some(document) = &flags.own_credentials else {
            return Ok(Cow::Borrowed(&self.credentials));
        };
        document.parse::<file::Credentials>()?;
        Ok(Self::parse(document, &Environment::default())?.credentials.into())
    }

    /// Returns the denied ranges as they are for a sandbox with these flags and rules.
    pub fn ranges_for(
        &self,
        flags: &PolicyFlags,
        rules: &Rules,
        search: &[HostName],
    ) -> DenyRanges {
        DenyRanges { private: self.openings_for(flags, rules, search), ..self.ranges.clone() }
    }

    pub fn openings_for(
        &self,
        flags: &PolicyFlags,
        rules: &Rules,
        search: &[HostName],
    ) -> Openings {
        let (mut host_ports, own) = (rules.host_ports(), self.own_ports());
        host_ports.retain(|port| !own.contains(port));
        Openings {
            entries: [&self.ranges.private.entries[..], &flags.private].concat(),
            host_ports,
            search: search.into(),
        }
    }

    /// Fails if one of a sandbox's rules could never allow anything. Stored flags are not put to
    /// this, so that no later config keeps their sandbox from being served.
    pub fn check_applicable(&self, flags: &PolicyFlags) -> Result<()> {
        let (rules, own_ports) = (self.rules_for(flags)?, self.own_ports());
        let ranges = self.ranges_for(flags, &rules, &[]);
        let Some((rule, objection)) =
            rules.allowing().find_map(|rule| Some((rule, ranges.objection(rule, &own_ports)?)))
        else {
            return Ok(());
        };
        let effects = [
            Effect::Read,
            Effect::Write,
            Effect::Tunnel(Tunnel::Tcp),
            Effect::Tunnel(Tunnel::Passthrough),
            Effect::Mcp(0),
        ];
        let written =
            effects.into_iter().find_map(|effect| self.provenance(flags, &(rule.clone(), effect)));
        bail!("{}{objection}", written.map(|written| written.place + ": ").unwrap_or_default())
    }

    fn own_ports(&self) -> Vec<u16> {
        let listeners = self.listen.iter().chain(&self.metrics).map(|address| address.port());
        listeners.chain([PROXY_PORT, DNS_PORT]).collect()
    }

    /// One sandbox's rules, without those that its credentials bring.
    pub fn rules_for(&self, flags: &PolicyFlags) -> Result<Rules> {
        let mut rules = match &flags.file {
            None => self.rules.clone(),
            Some(document) => {
                let file: file::Policy = document.parse()?;
                let mut own = expand_rules(
                    document,
                    &file.http,
                    &file.network.tcp,
                    &file.mcp,
                    &self.presets,
                )?;
                own.deny.extend_from_slice(&self.rules.deny);
                own.quiet.extend_from_slice(&self.rules.quiet);
                own
            }
        };
        for document in &flags.added {
            let file::Lists { http, network, mcp } = document.parse()?;
            rules.extend(expand_rules(document, &http, &network.tcp, &mcp, &self.presets)?);
        }

        rules.mode = match (flags.enforce, flags.learn, flags.ask) {
            (false, false, false) => self.rules.mode,
            (true, false, false) => Mode::Enforce,
            (false, true, false) => Mode::Learn,
            (false, false, true) => Mode::Ask,
            _ => bail!("a sandbox has one mode; choose one of enforce, learn and ask"),
        };
        for (flag, entries, rules, list) in [
            ("--read", &flags.read, &mut rules.read, List::Read),
            ("--write", &flags.write, &mut rules.write, List::Other),
            ("--tcp", &flags.tcp, &mut rules.tcp, List::Tunnel(Tunnel::Tcp)),
        ] {
            let added = entries.iter().try_for_each(|entry| add(rules, entry, list, &self.presets));
            added.map_err(|error| anyhow!("{flag}: {error}"))?;
        }
        flags.container.check().map_err(anyhow::Error::msg)?;
        let credentials = self.credentials_for(flags)?;
        let hosts = credentials.iter().flat_map(|one| &one.value.hosts);
        let ports: BTreeSet<_> =
            hosts.filter_map(|rule| rule.port).map(u32::from).chain(rules.named_ports()).collect();
        ensure!(ports.len() <= MAX_PORTS, "the rules name over {MAX_PORTS} ports; name fewer");
        Ok(rules)
    }
}

pub fn check_tunnels<'c>(
    rules: &Rules,
    credentials: impl Iterator<Item = &'c Credential> + Clone,
) -> Result<()> {
    rules
        .check_tunnels(credentials.map(|one| (one.name.as_str(), &one.hosts[..])))
        .map_err(anyhow::Error::msg)
}

pub(super) fn expand_rules(
    document: &Document,
    http: &file::Http,
    tcp: &[Spanned<RuleEntry>],
    mcp: &file::McpTable,
    presets: &Presets,
) -> Result<Rules> {
    if let Some(extra) = mcp.keys().nth(MAX_MCP_SERVERS) {
        return Err(
            document.error(extra, format!("at most {MAX_MCP_SERVERS} servers fit; use wildcards"))
        );
    }
    let expand = |entries: &[Spanned<RuleEntry>], list| {
        let mut rules = Vec::new();
        for entry in entries {
            add(&mut rules, entry.get_ref(), list, presets)
                .map_err(|e| document.error(entry, e))?;
        }
        anyhow::Ok(rules)
    };
    Ok(Rules {
        read: expand(&http.read, List::Read)?,
        write: expand(&http.write, List::Other)?,
        deny: expand(&http.deny, List::Other)?,
        quiet: expand(&http.quiet, List::Other)?,
        passthrough: expand(&http.passthrough, List::Tunnel(Tunnel::Passthrough))?,
        tcp: expand(tcp, List::Tunnel(Tunnel::Tcp))?,
        mcp: mcp
            .iter()
            .map(|(server, own)| McpRule {
                server: server.get_ref().clone(),
                tools: own.tools.clone(),
            })
            .collect(),
        ..Rules::default()
    })
}

fn add(
    rules: &mut Vec<Rule>,
    entry: &RuleEntry,
    list: List,
    presets: &Presets,
) -> Result<(), String> {
    let mut added = presets.expand(entry)?.to_vec();
    // A built-in preset has a path only to keep to one tenant of a host, which no tunnel can.
    if list == List::Tunnel(Tunnel::Passthrough) && Presets::is_built_in(entry) {
        added.retain(|rule| Tunnel::Passthrough.objection(rule).is_none());
    }
    if let Some(rule) = added.iter().find(|rule| list == List::Read && !rule.can_be_read()) {
        return Err(format!("\"{rule}\" is a write; list it under `write`"));
    }
    let mut limit = MAX_RULES;
    if let List::Tunnel(kind) = list {
        if let Some((rule, objection)) =
            added.iter().find_map(|rule| Some((rule, kind.objection(rule)?)))
        {
            return Err(format!("\"{rule}\" is no {kind} rule: {objection}"));
        }
        limit = MAX_TUNNELS;
    }
    if rules.len() + added.len() > limit {
        return Err(format!("this list holds at most {limit} rules; use wildcards"));
    }
    rules.extend(added);
    Ok(())
}
