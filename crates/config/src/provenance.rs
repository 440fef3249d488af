//! Where a rule was written.

use crate::{Config, Document, PolicyFlags, file, spanned::Spanned};
use egress_policy::{Effect, Rule, RuleEntry, Tunnel};
use std::path::PathBuf;

pub struct Provenance {
    /// Such as `http.read`.
    pub list: String,
    /// The rule as it was written, or the preset that holds it.
    pub entry: String,
    /// `FILE:LINE:COLUMN`, or a flag.
    pub place: String,
}

/// An entry of one of a sandbox's lists, as it was written.
pub struct WrittenRule {
    /// Such as `read` or `deny`.
    pub list: &'static str,
    pub entry: String,
    /// The file that it stands in, or `None` for a flag.
    pub file: Option<PathBuf>,
}

impl Config {
    /// Returns all that a sandbox with these flags has in its lists.
    pub fn written_rules(&self, flags: &PolicyFlags) -> Vec<WrittenRule> {
        let mut all = Vec::new();
        let replacing = [&self.document].into_iter().chain(&flags.file).map(|one| (one, true));
        for (document, replaces) in replacing.chain(flags.added.iter().map(|one| (one, false))) {
            let file::Lists { http, network, mcp } = document.parse().unwrap_or_default();
            // A policy file replaces the config's lists, and adds to its denies.
            all.retain(|rule: &WrittenRule| !replaces || matches!(rule.list, "deny" | "quiet"));
            let lists = [
                ("read", http.read),
                ("write", http.write),
                ("passthrough", http.passthrough),
                ("tcp", network.tcp),
                ("deny", http.deny),
                ("quiet", http.quiet),
            ];
            let entries = lists.into_iter().flat_map(|(list, entries)| {
                entries.into_iter().map(move |entry| (list, entry.get_ref().to_string()))
            });
            let servers = mcp.into_keys().map(|server| ("mcp", server.get_ref().to_string()));
            let file = Some(document.path().to_owned());
            all.extend(entries.chain(servers).map(|(list, entry)| WrittenRule {
                list,
                entry,
                file: file.clone(),
            }));
        }
        for (list, entries) in [("read", &flags.read), ("write", &flags.write), ("tcp", &flags.tcp)]
        {
            all.extend(entries.iter().map(|entry| WrittenRule {
                list,
                entry: entry.to_string(),
                file: None,
            }));
        }
        for (entries, file) in
            [(&self.ranges.private.entries, Some(self.document.path())), (&flags.private, None)]
        {
            all.extend(entries.iter().map(|entry| WrittenRule {
                list: "private",
                entry: entry.to_string(),
                file: file.map(Into::into),
            }));
        }
        all
    }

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
            Effect::Quiet => ("http.quiet", None),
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
        let is_replaced = flags.file.is_some() && !effect.denies();
        let mut files =
            flags.file.iter().chain((!is_replaced).then_some(&self.document)).chain(&flags.added);
        let (entry, place) = files.find_map(in_file).or_else(in_flags)?;
        Some(Provenance { list: list.into(), entry, place })
    }
}

fn entries(document: &Document, effect: Effect) -> Option<Vec<Spanned<RuleEntry>>> {
    let file::Lists { http, network, mcp } = document.parse().ok()?;
    match effect {
        Effect::Mcp(_) => {
            Some(mcp.into_keys().map(|server| server.map(|own| RuleEntry::Rule(own.0))).collect())
        }
        Effect::Read => Some(http.read),
        Effect::Write => Some(http.write),
        Effect::Deny => Some(http.deny),
        Effect::Quiet => Some(http.quiet),
        Effect::Tunnel(Tunnel::Passthrough) => Some(http.passthrough),
        Effect::Tunnel(Tunnel::Tcp) => Some(network.tcp),
        Effect::Mint(_) | Effect::Login { .. } | Effect::Credential { .. } => None,
    }
}
