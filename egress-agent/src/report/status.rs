//! What `egress status` prints.

use super::Escaped;
use egress_api::{ListedRule, RuleSource, Sandbox, SandboxStatus, Status};
use egress_policy::Mode;
use jiff::Timestamp;
use std::time::Duration;

pub fn status(status: &Status) -> String {
    let mut lines = vec![match status.version.as_ref().zip(status.pid) {
        Some((version, pid)) => format!(
            "egress {version} (process {pid}) is {}",
            if status.healthy { "healthy" } else { "NOT healthy" }
        ),
        None => "egress is stopped".into(),
    }];
    lines.extend(status.problems.iter().map(|problem| format!("  problem: {problem}")));
    lines.extend(status.credentials.iter().map(|name| format!("  credential: {name}")));
    lines.extend(
        status.uncovered.iter().map(|name| format!("  not covered, so kept from workers: ${name}")),
    );
    lines.extend(status.sandboxes.iter().map(|one| format!("\n{}", outline(one))));
    lines.join("\n")
}

pub fn sandbox(Sandbox { status, rules }: &Sandbox, now: Timestamp) -> String {
    let width =
        rules.iter().map(|one| one.rule.len()).filter(|width| *width <= 48).max().unwrap_or(0);
    let line =
        |one: &ListedRule| format!("  {:14}  {:width$}  {}", one.list, one.rule, origin(one, now));
    let none = rules.is_empty().then(|| "  It has no rules, so it can reach nothing.".into());
    Vec::from_iter([outline(status)].into_iter().chain(rules.iter().map(line)).chain(none))
        .join("\n")
}

/// Says how long something lasts that ends at `until`, or else with the job.
pub fn lifetime(until: Option<Timestamp>, now: Timestamp) -> String {
    let Some(until) = until else { return "for the rest of the job".into() };
    let left = Duration::from_secs(until.duration_since(now).as_secs_f64().ceil() as u64);
    format!("for {}, until {until:.0}", humantime::format_duration(left))
}

fn origin(rule: &ListedRule, now: Timestamp) -> String {
    let text = |field: &Option<String>| Escaped(field.as_deref().unwrap_or_default()).to_string();
    match (rule.source, &rule.file, &rule.credential) {
        (RuleSource::Grant, ..) => {
            format!("grant {} by {}, {}", text(&rule.id), text(&rule.by), lifetime(rule.until, now))
        }
        (_, Some(file), _) => format!("from {}", file.display()),
        (_, _, Some(credential)) => format!("from the credential {credential}"),
        _ => format!("from --{}", rule.list),
    }
}

fn outline(sandbox: &SandboxStatus) -> String {
    let SandboxStatus { name, made_by, forced, mode, ended, targets, rejected_packets } = sandbox;
    let notes = [
        (*ended, "torn down", "it stays sealed, with no network"),
        (
            *mode == Some(Mode::Learn),
            "mode",
            "LEARNING: it may read and write hosts that no rule names",
        ),
        (
            *mode == Some(Mode::Ask),
            "mode",
            "asking: what only lacks a rule waits in `egress pending`",
        ),
        (!forced, "explicit proxy", "NOT FORCED: nothing here keeps it from going round the proxy"),
    ];
    let notes = notes.into_iter().filter(|(applies, ..)| *applies);
    let mut rows = Vec::from_iter(notes.map(|(_, label, text)| (label, text.to_owned())));
    rows.extend(targets.cgroups.iter().map(|path| ("cgroup", path.display().to_string())));
    rows.extend(targets.units.iter().map(|unit| ("unit", unit.to_string())));
    rows.extend(targets.interfaces.iter().map(|pattern| ("interface", pattern.to_string())));
    rows.extend(
        targets.container.iter().map(|one| {
            ("container", format!("{} behind {}", one.address, Escaped(&one.interface)))
        }),
    );
    rows.extend(
        targets
            .docker_networks
            .iter()
            .map(|(name, bridge)| ("Docker network", format!("{name} ({bridge})"))),
    );
    rows.extend(
        targets.daemon_cgroups.iter().map(|path| ("Docker daemon", path.display().to_string())),
    );
    rows.extend(
        targets
            .docker_socket
            .iter()
            .map(|path| ("Docker filter", format!("for {}", path.display()))),
    );
    rows.extend(rejected_packets.map(|count| ("rejected", format!("{count} packets"))));
    let rows =
        String::from_iter(rows.iter().map(|(label, text)| format!("\n  {label:14}  {text}")));
    format!("sandbox {name} (egress {made_by}){rows}")
}
