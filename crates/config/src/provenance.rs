//! Where a rule was written.

use crate::{Config, Document, PolicyFlags, file, spanned::Spanned};
use egress_policy::{Effect, Rule, RuleEntry, Tunnel};

pub struct Provenance {
    /// Such as `http.read`.
    pub list: String,
    /// The rule as it was written, or the preset that holds it.
    pub entry: String,
    /// `FILE:LINE:COLUMN`, or a flag.
    pub place: String,
}

impl Config {
    /// For a rule of one of the lists. `None` for one that is built in or comes with a credential.
    pub fn provenance(
        &self,
        flags: &PolicyFlags,
        (rule, effect): &(Rule, Effect),
    ) -> Option<Provenance> {
        let (list, flag) = match effect {
            Effect::Mcp(_) => ("mcp", None),
            Effect::Read => ("http.read", Some(("--read", &flags.read))),
            Effect::Write => ("http.write", Some(("--write", &flags.write))),
            Effect::Deny => ("http.deny", None),
            Effect::Tunnel(Tunnel::Passthrough) => ("http.passthrough", None),
            Effect::Tunnel(Tunnel::Tcp) => ("network.tcp", Some(("--tcp", &flags.tcp))),
            Effect::Mint(_) | Effect::Login { .. } | Effect::Credential { .. } => return None,
        };
        let holds =
            |entry: &RuleEntry| self.presets.expand(entry).is_ok_and(|rules| rules.contains(rule));
        let in_file = |document: &Document| {
            let found =
                entries(document, *effect)?.into_iter().find(|entry| holds(entry.get_ref()))?;
            Some((found.get_ref().to_string(), document.place(found.span().start)))
        };
        let in_flags = || {
            let (flag, entries) = flag?;
            Some((entries.iter().find(|entry| holds(entry))?.to_string(), flag.into()))
        };
        let is_replaced = flags.file.is_some() && *effect != Effect::Deny;
        let mut files = flags.file.iter().chain((!is_replaced).then_some(&self.document));
        let (entry, place) = files.find_map(in_file).or_else(in_flags)?;
        Some(Provenance { list: list.into(), entry, place })
    }
}

/// A policy file is a config with fewer keys.
fn entries(document: &Document, effect: Effect) -> Option<Vec<Spanned<RuleEntry>>> {
    let file::Config { http, network, mcp, .. } = document.parse().ok()?;
    match effect {
        Effect::Mcp(_) => {
            Some(mcp.into_keys().map(|server| server.map(|own| RuleEntry::Rule(own.0))).collect())
        }
        Effect::Read => Some(http.read),
        Effect::Write => Some(http.write),
        Effect::Deny => Some(http.deny),
        Effect::Tunnel(Tunnel::Passthrough) => Some(http.passthrough),
        Effect::Tunnel(Tunnel::Tcp) => Some(network.tcp),
        Effect::Mint(_) | Effect::Login { .. } | Effect::Credential { .. } => None,
    }
}
