//! The policy that allows what was recorded.
//!
//! Nothing of a record is copied into it: a host or method appears only as part of a parsed rule.

use super::counted;
use egress_audit::{Kind, LogLine, RECORDS_DROPPED, Verdict};
use egress_config::Credential;
use egress_policy::{
    Host, HostPattern, List, McpServer, Presets, Reason, Rule, RuleEntry, is_plain_name,
    verify_targets,
};
use http::Method;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

/// Of hosts, and of their ports.
const MAX_DESTINATIONS: usize = 10_000;
/// With more than this, a host's rule names none.
const MAX_METHODS: usize = 3;
/// A preset stands in for this many of its hosts, or more.
const MIN_PRESET_HOSTS: usize = 2;

#[derive(Default)]
pub struct Suggestion {
    hosts: foldhash::HashMap<String, Uses>,
    destinations: usize,
    pub records: u64,
    /// Some destinations are missing, because there were too many.
    pub is_cut_short: bool,
    /// The tools that were called at each MCP server.
    mcp: BTreeMap<McpServer, BTreeMap<String, Standing>>,
    /// The denials that no rule would lift.
    lasting: BTreeMap<Reason, u64>,
}

#[derive(Default)]
struct Uses {
    lookup: Option<Standing>,
    is_contacted: bool,
    needs: BTreeMap<(List, u16), Need>,
}

struct Need {
    standing: Standing,
    /// `None` for any.
    methods: Option<BTreeSet<String>>,
}

/// The most that it ever got.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Refused,
    OnlyLookedUp,
    Passed,
}

type Lists = BTreeMap<List, Vec<(RuleEntry, Standing)>>;

impl Suggestion {
    pub fn add(&mut self, record: &LogLine) {
        self.records += 1;
        let (reason, is_refused) =
            (record.reason.parse::<Reason>().ok(), record.verdict == Verdict::Deny);
        let is_lookup = record.kind == Some(Kind::Dns);
        let is_aside = reason == Some(Reason::SearchDomain) || record.error == "search_domain";
        self.is_cut_short |= record.event == RECORDS_DROPPED
            && record.host.is_empty()
            && (is_lookup || record.kind == Some(Kind::Http));
        if is_aside || record.host.is_empty() {
            return;
        }
        let has_room = self.destinations < MAX_DESTINATIONS;
        if !self.hosts.contains_key(&*record.host) {
            self.is_cut_short |= !has_room;
            if !has_room
                || record.host.parse::<Host>().is_ok_and(|host| verify_targets::is_target(&host))
                || record.host.len() > 253
            {
                return;
            }
            self.destinations += 1;
            self.hosts.insert(record.host.to_string(), Uses::default());
        }
        let Some(uses) = self.hosts.get_mut(&*record.host) else { return };
        uses.is_contacted |= !is_lookup;
        // The URL that a provider would have called has a record of its own, with the list that it needs.
        let is_fetch = reason == Some(Reason::ProviderFetch);
        if is_refused && !reason.is_some_and(Reason::wants_a_rule) && record.list.is_none() {
            if let Some(reason) = reason.filter(|_| !is_fetch || !record.via.is_empty()) {
                *self.lasting.entry(reason).or_default() +=
                    record.count.unwrap_or(1).min(u32::MAX.into());
            }
            return;
        }
        if is_lookup {
            uses.lookup = uses.lookup.max(Some(if is_refused {
                Standing::Refused
            } else {
                Standing::OnlyLookedUp
            }));
            return;
        }
        let Some(key) = list_of(record).zip(record.port) else { return };
        if key.0 == List::Mcp {
            return self.add_mcp(record, key.1, is_refused);
        }
        if !uses.needs.is_empty() && !uses.needs.contains_key(&key) {
            self.is_cut_short |= !has_room;
            if !has_room {
                return;
            }
            self.destinations += 1;
        }
        let need = uses
            .needs
            .entry(key)
            .or_insert(Need { standing: Standing::Refused, methods: Some(BTreeSet::new()) });
        if !is_refused {
            need.standing = Standing::Passed;
        }
        if key.0 == List::Write {
            need.add_method(&record.method, record.method_override);
        }
    }

    fn add_mcp(&mut self, record: &LogLine, port: u16, is_refused: bool) {
        let Ok(host) = record.host.parse() else { return };
        let path = record.path.trim_end_matches('/');
        let server = format!("{}{path}", Rule::for_target(host, port, List::Mcp)).parse();
        let Some(server) = server.ok().filter(|_| path.is_empty() || is_plain_name(path)) else {
            return;
        };
        let standing = if is_refused { Standing::Refused } else { Standing::Passed };
        let called = Vec::from_iter(record.tool.split(',').filter(|tool| is_plain_name(tool)));
        let known = self.mcp.get(&server);
        let is_new = |tool: &&&str| known.is_none_or(|tools| !tools.contains_key(**tool));
        let more = usize::from(known.is_none()) + called.iter().filter(is_new).count();
        if self.destinations + more > MAX_DESTINATIONS {
            self.is_cut_short = true;
            return;
        }
        self.destinations += more;
        let tools = self.mcp.entry(server).or_default();
        for tool in called {
            let own = tools.entry(tool.into()).or_insert(standing);
            *own = standing.max(*own);
        }
    }

    /// `keys` are the node's credentials.
    pub fn as_toml(&self, presets: &Presets, keys: &[Credential]) -> String {
        let mut text = format!(
            "# Allows what is in {}. Read it first: the job chose these hosts.\n",
            counted(self.records, "record")
        );
        if !self.lasting.is_empty() {
            let lasting: Vec<_> = self
                .lasting
                .iter()
                .map(|(reason, count)| format!("{count} {}", reason.code()))
                .collect();
            let _ = writeln!(text, "# No rule here lifts these denials: {}.", lasting.join(", "));
        }
        text += "# It has no `deny`, so carry over that of an earlier policy file.\n\n[http]\n";
        for (list, entries) in self.lists(presets) {
            let start = if list == List::Tcp {
                "\n[network]\n# Any protocol, unread. For HTTP, move the rule to `read` or `write`.\n"
            } else {
                ""
            };
            let _ = write!(text, "{start}{} = [", <&str>::from(list));
            for (entry, standing) in &entries {
                let _ = write!(text, "\n  \"{entry}\",{}", standing.comment());
                let is_there = |key: &&Credential| matches!(entry, RuleEntry::Rule(rule) if key.hosts.iter().any(|own| own.host.overlaps(&rule.host)));
                for key in keys.iter().filter(|_| list == List::Write).filter(is_there) {
                    let _ = write!(
                        text,
                        "  # CAUTION: lets it write with {}, or with any other key",
                        key.name
                    );
                }
            }
            text += if entries.is_empty() { "]\n" } else { "\n]\n" };
        }
        for (server, tools) in &self.mcp {
            let _ = write!(text, "\n[mcp.\"{server}\"]\ntools = [");
            for (tool, standing) in tools {
                let _ = write!(text, "\n  \"{tool}\",{}", standing.comment());
            }
            text += if tools.is_empty() { "]\n" } else { "\n]\n" };
        }
        text
    }

    pub fn as_json(&self, presets: &Presets) -> Value {
        let mut policy = json!({});
        for (list, entries) in self.lists(presets) {
            let table = if list == List::Tcp { "network" } else { "http" };
            policy[table][<&str>::from(list)] =
                entries.iter().map(|(entry, _)| entry.to_string()).collect();
        }
        for (server, tools) in &self.mcp {
            policy["mcp"][server.to_string()]["tools"] = tools.keys().cloned().collect();
        }
        policy
    }

    fn lists(&self, presets: &Presets) -> Lists {
        let mut lists = Lists::from([(List::Read, Vec::new()), (List::Write, Vec::new())]);
        let hosts: BTreeMap<Host, _> =
            self.hosts.iter().filter_map(|(host, uses)| Some((host.parse().ok()?, uses))).collect();
        for (host, uses) in hosts {
            let is_local = matches!(&host, Host::Name(name) if name.is_localhost());
            let looked_up = uses.lookup.filter(|_| !uses.is_contacted && !is_local);
            let looked_up =
                looked_up.map(|standing| (List::Read, Rule::for_host(host.clone()), standing));
            for (list, rule, standing) in uses.rules(&host).into_iter().chain(looked_up) {
                // Such as one for port 0.
                let entry = rule.to_string().parse::<RuleEntry>();
                lists.entry(list).or_default().extend(entry.map(|entry| (entry, standing)));
            }
        }
        lists.entry(List::Read).and_modify(|reads| use_presets(reads, presets));
        lists
    }
}

impl Uses {
    fn rules(&self, host: &Host) -> Vec<(List, Rule, Standing)> {
        let mut rules: Vec<(List, Rule, Standing)> = Vec::new();
        for (&(list, port), need) in self.needs.iter().rev() {
            let whole = Rule::for_target(host.clone(), port, list);
            // A write rule allows reads too, but one that was refused is likely to be struck out.
            let covers = |(other, rule, standing): &(List, Rule, Standing)| {
                *other == List::Write && rule.port == whole.port && *standing >= need.standing
            };
            // A tunnel would take the place of the rule for what did pass as HTTP there.
            let is_web =
                [List::Read, List::Write].iter().any(|web| self.needs.contains_key(&(*web, port)));
            if list == List::Read && rules.iter().any(covers)
                || list == List::Tcp && need.standing == Standing::Refused && is_web
            {
                continue;
            }
            let methods = match need.methods.as_ref().filter(|_| list == List::Write) {
                Some(methods) => {
                    methods.iter().rev().map(|method| method.parse::<Method>().ok()).collect()
                }
                None => vec![None],
            };
            for method in methods {
                let mut rule = whole.clone();
                rule.method = method;
                // Ports 80 and 443 share a rule.
                match rules.iter_mut().find(|(other, same, _)| *other == list && *same == rule) {
                    Some((.., standing)) => *standing = need.standing.max(*standing),
                    None => rules.push((list, rule, need.standing)),
                }
            }
        }
        rules.reverse();
        rules
    }
}

impl Standing {
    fn comment(self) -> &'static str {
        match self {
            Self::Refused => "  # was refused",
            Self::OnlyLookedUp => "  # was only looked up",
            Self::Passed => "",
        }
    }
}

impl Need {
    fn add_method(&mut self, method: &str, may_be_any: bool) {
        let Some(methods) = &mut self.methods else { return };
        if !may_be_any && methods.contains(method) {
            return;
        }
        let fits_a_rule = (1..=32).contains(&method.len())
            && method.bytes().all(|b| b.is_ascii_alphabetic() || b == b'-');
        methods.insert(method.to_ascii_uppercase());
        if may_be_any || !fits_a_rule || methods.len() > MAX_METHODS {
            self.methods = None;
        }
    }
}

/// `None` if a credential is all that it needs.
fn list_of(record: &LogLine) -> Option<List> {
    record.list.or(match (record.kind?, &*record.method) {
        (Kind::Http, _) if !record.credential.is_empty() => None,
        (Kind::Http, "GET" | "HEAD" | "OPTIONS") => Some(List::Read),
        (Kind::Http, _) => Some(List::Write),
        _ => None,
    })
}

/// Puts a preset in place of the hosts that it covers. A host that was refused keeps its own line.
fn use_presets(reads: &mut Vec<(RuleEntry, Standing)>, presets: &Presets) {
    let mut chosen = Vec::new();
    for (name, rules) in presets.iter() {
        let is_covered = |(entry, standing): &(RuleEntry, Standing)| {
            *standing == Standing::Passed
                && matches!(entry, RuleEntry::Rule(used) if rules.iter().any(|rule| rule.covers_reads_of(used)))
        };
        let is_modest =
            rules.iter().all(|rule| rule.can_be_read() && rule.host != HostPattern::Any);
        if is_modest && reads.iter().filter(|read| is_covered(read)).count() >= MIN_PRESET_HOSTS {
            reads.retain(|read| !is_covered(read));
            chosen.push((RuleEntry::Preset(name.clone()), Standing::Passed));
        }
    }
    reads.splice(..0, chosen);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suggest(records: impl IntoIterator<Item = Value>) -> Suggestion {
        let mut suggestion = Suggestion::default();
        for mut record in records {
            let fields = record.as_object_mut().unwrap();
            fields.entry("kind").or_insert("http".into());
            fields.entry("port").or_insert(443.into());
            suggestion.add(&LogLine::parse(record.to_string().as_bytes()).unwrap());
        }
        suggestion
    }

    #[test]
    fn each_kind_of_record_gets_the_least_rule_that_allows_it() {
        let suggestion = suggest([
            json!({"host": "github.com", "method": "POST", "list": "read"}),
            json!({"host": "codeload.github.com", "method": "GET"}),
            json!({"host": "ghcr.io", "method": "GET"}),
            json!({"host": "ghcr.io", "method": "GET", "port": 80}),
            json!({"host": "alt.example", "method": "GET", "port": 8443}),
            json!({"host": "ci.example", "method": "GET"}),
            json!({"host": "ci.example", "method": "put"}),
            json!({"host": "ci.example", "method": "POST"}),
            json!({"host": "any.example", "method": "POST", "method_override": true}),
            json!({"host": "odd.example", "method": "A\"]\n"}),
            json!({"host": "x\"]\nwrite = [\"*", "method": "GET"}),
            json!({"host": "*", "method": "GET"}),
            json!({"host": "api.example", "method": "POST", "credential": "KEY"}),
            json!({"host": "api.example", "kind": "dns", "query": "A"}),
            json!({"host": "srv.example", "kind": "dns", "query": "SRV"}),
            json!({"host": "a.corp.example", "kind": "dns", "query": "A", "error": "search_domain"}),
            json!({"host": "a.corp.example", "kind": "dns", "query": "AAAA", "error": "search_domain"}),
            json!({"host": "leak.example", "kind": "dns", "query": "A"}),
            json!({"host": "leak.example", "method": "GET", "verdict": "deny", "reason": "credential-leak"}),
            json!({"host": "db.example", "kind": "connect", "port": 5432, "list": "tcp", "verdict": "deny", "reason": "port-not-allowed"}),
            json!({"host": verify_targets::ALLOWED, "method": "GET"}),
        ]);
        let expected = json!({
            "http": {
                "read": ["@github", "alt.example:8443", "ghcr.io", "srv.example"],
                "write": ["any.example", "POST ci.example", "PUT ci.example", "odd.example"],
            },
            "network": {"tcp": ["db.example:5432"]},
        });
        assert_eq!(suggestion.as_json(&Presets::built_in()), expected);
        let text = suggestion.as_toml(&Presets::built_in(), &[]);
        assert_eq!(toml::from_str::<Value>(&text).unwrap(), expected, "{text}");
    }

    #[test]
    fn a_spray_is_cut_short() {
        let spray = (0..30_000).map(|n| json!({"host": format!("n{}.example", n / 3), "method": "GET", "port": 1000 + n % 3}));
        let suggestion = suggest(spray);
        let reads =
            suggestion.as_json(&Presets::built_in())["http"]["read"].as_array().unwrap().len();
        assert_eq!((suggestion.is_cut_short, reads), (true, MAX_DESTINATIONS));
    }
}
