//! What is said at the end of a run.

use super::{Paint, counted};
use egress_audit::{Counts, Flow, Protocol, Rows, Verdict};
use egress_policy::{Host, List, Reason, Rule, SandboxName};
use egress_sys::Size;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    fmt::Write,
};

const MAX_LINES: usize = 8;
/// Of each table. A step summary may have 1 MiB.
const MAX_MARKDOWN_ROWS: usize = 200;

pub struct Summary<'a> {
    sandbox: &'a SandboxName,
    rows: &'a Rows,
    /// Real ones first, and then the most frequent.
    denials: Vec<(&'a Flow, u64)>,
    harmless: u64,
}

impl<'a> Summary<'a> {
    pub fn new(sandbox: &'a SandboxName, rows: &'a Rows) -> Self {
        let stopped =
            rows.iter().filter(|(flow, _)| flow.verdict != Verdict::Allow && !flow.is_proof());
        let (harmless, mut denials): (Vec<_>, Vec<_>) = stopped
            .map(|(flow, counts)| (flow, counts.attempts()))
            .partition(|(flow, _)| flow.is_harmless());
        // A look-up and the request that follows it are one story, and the request tells it better.
        let followed: HashSet<_> =
            (denials.iter().filter(|(flow, _)| flow.protocol != Protocol::Dns))
                .map(|(flow, _)| (&flow.host, flow.verdict))
                .collect();
        let is_followed = |flow: &Flow| {
            [flow.verdict, Verdict::Deny]
                .iter()
                .any(|verdict| followed.contains(&(&flow.host, *verdict)))
        };
        denials.retain(|(flow, _)| flow.protocol != Protocol::Dns || !is_followed(flow));
        denials.retain(|(flow, _)| flow.reason != Some(Reason::DeniedQuietly));
        // So are a refused request to a provider and the URL that it was refused for.
        let is_fetch = |flow: &Flow| {
            flow.reason == Some(Reason::ProviderFetch) && flow.verdict == Verdict::Deny
        };
        if denials.iter().any(|(flow, _)| is_fetch(flow) && flow.inference.is_none()) {
            denials.retain(|(flow, _)| !is_fetch(flow) || flow.inference.is_none());
        }
        denials.sort_by_key(|(flow, count)| (flow.verdict, Reverse(*count)));
        Self { sandbox, rows, denials, harmless: harmless.iter().map(|(_, count)| count).sum() }
    }

    pub fn total(&self, verdict: Verdict) -> u64 {
        self.denials
            .iter()
            .filter(|(flow, _)| flow.verdict == verdict)
            .map(|(_, count)| count)
            .sum()
    }

    /// Returns a sentence on the tokens that were used, and one on each change to a provider's tools.
    pub fn on_models(&self) -> Vec<String> {
        let (mut total, mut changes) = (Counts::default(), BTreeMap::<_, u64>::new());
        for (flow, counts) in self.rows {
            let Some(inference) = &flow.inference else { continue };
            total += *counts;
            for (is_removed, tools) in
                [(true, &inference.removed_tools), (false, &inference.narrowed_tools)]
            {
                for tool in tools.iter().flat_map(|tools| tools.split(',')) {
                    *changes.entry((tool, is_removed, &inference.credential)).or_default() +=
                        counts.requests;
                }
            }
        }
        let used = (total.tokens() > 0).then(|| {
            format!(
                "models used {} in and {} out",
                counted(total.tokens_in, "token"),
                total.tokens_out
            )
        });
        let changes = changes.into_iter().take(MAX_LINES).map(|((tool, is_removed, credential), count)| {
            let change = if is_removed { "was taken out of" } else { "was narrowed to the allowed hosts in" };
            format!(
                "the provider's tool `{tool}` {change} {}; to allow it, add it to `provider_tools` under `[credentials.{credential}]`",
                counted(count, "request")
            )
        });
        used.into_iter().chain(changes).collect()
    }

    /// `None` if nothing was denied. `options` are those that the commands it names would need.
    pub fn for_terminal(&self, options: &str, paint: Paint) -> Option<String> {
        let shown = self
            .denials
            .get(..self.denials.len().min(MAX_LINES))
            .filter(|shown| !shown.is_empty())?;
        let cells: Vec<_> = shown
            .iter()
            .map(|(flow, count)| (count.to_string(), what(flow), reason(flow)))
            .collect();
        let width =
            |cell: fn(&(String, String, &str)) -> usize| cells.iter().map(cell).max().unwrap_or(0);
        let (counts, places, reasons) =
            (width(|c| c.0.len()), width(|c| c.1.len()).min(48), width(|c| c.2.len()));
        let mut text = format!("{}: {}", self.sandbox, self.headline());
        for ((flow, _), (count, what, reason)) in shown.iter().zip(&cells) {
            let colour = paint.verdict(flow.verdict);
            let _ =
                write!(text, "\n  {count:>counts$}x  {what:places$}  {colour}{reason}{colour:#}");
            flag(flow)
                .map(|flag| write!(text, "{:1$}  allow with {flag}", "", reasons - reason.len()));
        }
        if let more @ 1.. = self.denials.len() - shown.len() {
            let _ = write!(text, "\n  and {}", counted(more as u64, "more destination"));
        }
        let sandbox = self.sandbox;
        let _ = match self.total(Verdict::WouldDeny) {
            0 => {
                write!(text, "\n  details: sudo egress logs --denied --sandbox {sandbox}{options}")
            }
            _ => write!(text, "\n  for a policy: sudo egress suggest --sandbox {sandbox}{options}"),
        };
        Some(text)
    }

    /// A [`Flow`] holds no backtick, bar or line break, so nothing in these cells is markup.
    pub fn as_markdown(&self) -> String {
        let mut text = format!("\n### egress: `{}`\n\n{}.\n", self.sandbox, self.headline());
        for sentence in self.on_models() {
            let _ = writeln!(text, "\n- {sentence}");
        }
        let denials = self.denials.iter().map(|(flow, count)| {
            let as_code =
                |flag: String| if flag.starts_with("--") { format!("`{flag}`") } else { flag };
            let (verdict, flag) = (<&str>::from(flow.verdict), flag(flow).map(as_code));
            format!(
                "| `{}` | {verdict} | {} | {count} | {} |",
                what(flow),
                reason(flow),
                flag.unwrap_or_default()
            )
        });
        markdown_table(
            &mut text,
            "| Destination | Verdict | Reason | Count | To allow it |",
            denials.collect(),
        );
        let mut allowed = egress_audit::rows(self.sandbox, self.rows);
        allowed.retain(|row| {
            row.flow.verdict == Verdict::Allow
                && row.flow.protocol != Protocol::Dns
                && !row.flow.is_proof()
        });
        let allowed = allowed.iter().map(|row| {
            let Counts { connections, requests, bytes_out, bytes_in, .. } = row.counts;
            format!(
                "| `{}` | {connections} | {requests} | {} | {} |",
                what(row.flow),
                Size(bytes_out),
                Size(bytes_in)
            )
        });
        markdown_table(
            &mut text,
            "| Allowed | Connections | Requests | Out | In |",
            allowed.collect(),
        );
        text
    }

    fn headline(&self) -> String {
        let mut headline =
            match [Verdict::Deny, Verdict::WouldDeny].map(|verdict| self.total(verdict)) {
                [0, 0] => "Nothing was denied".into(),
                [denied, 0] => counted(denied, "denial"),
                [0, learnt] => format!("{learnt} allowed only by learning"),
                [denied, learnt] => {
                    format!("{}, and {learnt} allowed only by learning", counted(denied, "denial"))
                }
            };
        if self.harmless > 0 {
            headline += &format!(
                ", besides {} (search domains, IPv6, QUIC, logins)",
                counted(self.harmless, "harmless fallback")
            );
        }
        headline
    }
}

fn markdown_table(text: &mut String, heading: &str, rows: Vec<String>) {
    if !rows.is_empty() {
        let _ = writeln!(text, "\n{heading}\n{}|", "| --- ".repeat(5));
        rows.iter().take(MAX_MARKDOWN_ROWS).for_each(|row| text.extend([row, "\n"]));
    }
    if let more @ 1.. = rows.len().saturating_sub(MAX_MARKDOWN_ROWS) {
        let _ = writeln!(text, "\n`egress flows` has {more} more.");
    }
}

fn what(flow: &Flow) -> String {
    format!("{} {}", <&str>::from(flow.protocol), flow.destination())
}

fn reason(flow: &Flow) -> &'static str {
    flow.reason.map_or("", |reason| reason.code())
}

/// Returns what would allow it.
fn flag(flow: &Flow) -> Option<String> {
    let setting = match flow.reason {
        Some(Reason::BudgetExhausted) => Some("a larger budget"),
        Some(Reason::EndpointNotAllowed) => Some("`endpoints` on the credential"),
        Some(Reason::ModelNotAllowed) => Some("`models` on the credential"),
        _ if flow.list == Some(List::Mcp) => Some("an `mcp` rule, which `egress suggest` writes"),
        _ => None,
    };
    if let Some(setting) = setting {
        return Some(setting.into());
    }
    let (list, port) =
        (flow.list?, flow.port.filter(|_| flow.protocol != Protocol::Dns).unwrap_or(443));
    let host = flow.parsed_host().filter(|host| !matches!(host, Host::Ip(ip) if ip.is_ipv6()))?;
    let flag = |list: List| format!("--{list} {}", Rule::for_target(host.clone(), port, list));
    // A tunnel is a grant to write, so it is not the first thing to try.
    if flow.reason == Some(Reason::PortNotAllowed) && List::usual_for(port).is_none() {
        return Some(format!("{} for HTTP, or else {}", flag(List::Read), flag(List::Tcp)));
    }
    Some(flag(list))
}
