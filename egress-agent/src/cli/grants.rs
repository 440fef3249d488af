//! `egress allow` and `egress revoke`.

use super::{client::Client, flags::Output, print};
use crate::report;
use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use egress_api::{Grant, GrantSpec, Lifetime, Operation, Reply};
use egress_config::PolicyFile;
use egress_policy::{List, RuleEntry, SandboxName};
use egress_supervisor::state::Locations;
use egress_sys::warn as say;
use jiff::Timestamp;
use std::path::{Path, PathBuf};

const ALLOW_EXAMPLES: &str = "\
Examples:
  egress allow job-42 --read docs.example.com
  egress allow job-42 --write 'POST ci.example.com/v1/builds' --for 10m
  egress allow job-42 --tcp db.example.com:5432 --save job.toml";

/// Give a running sandbox more rules, from its next request on
#[derive(Args)]
#[command(after_help = ALLOW_EXAMPLES, group = ArgGroup::new("rules").args(["read", "write", "tcp"]).required(true).multiple(true))]
pub struct Allow {
    /// The run or the attached sandbox
    name: SandboxName,
    #[command(flatten)]
    rules: RuleFlags,
    /// Take them back after this long, such as 10m [default: the rest of the job]
    #[arg(long = "for", value_name = "DURATION")]
    lifetime: Option<Lifetime>,
    /// Also add them to this policy file
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

/// Take back grants, and break off what they allowed
#[derive(Args)]
#[command(
    after_help = "Examples:\n  egress revoke job-42 --read docs.example.com\n  egress revoke job-42 3fa9c2d1",
    group = ArgGroup::new("grants").args(["ids", "read", "write", "tcp", "all"]).required(true).multiple(true),
)]
pub struct Revoke {
    /// The run or the attached sandbox
    name: SandboxName,
    /// Grants by their IDs, which `egress status NAME` shows
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    rules: RuleFlags,
    /// All of its grants
    #[arg(long)]
    all: bool,
}

#[derive(Args)]
struct RuleFlags {
    /// A rule for reads
    #[arg(long, value_name = "RULE")]
    read: Vec<RuleEntry>,
    /// A rule for writes and reads
    #[arg(long, value_name = "RULE")]
    write: Vec<RuleEntry>,
    /// A port for any protocol, unread
    #[arg(long, value_name = "HOST:PORT")]
    tcp: Vec<RuleEntry>,
}

impl Allow {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let file = self.save.as_deref().map(open_for_saving).transpose()?;
        let operation = Operation::Allow(self.name.clone(), self.rules.into_spec(self.lifetime));
        let grants = Client::direct(locations).call(operation, Reply::try_as_grants)?;
        if self.output.json {
            print(serde_json::to_string_pretty(&grants)?)?;
        }
        for Grant { id, list, rule, until, .. } in &grants {
            say(format_args!(
                "{} has the {list} rule \"{rule}\" {} (grant {id})",
                self.name,
                report::lifetime(*until, Timestamp::now())
            ));
        }
        file.map_or(Ok(()), |file| {
            save(&file, grants.iter().map(|grant| (grant.list, &grant.rule))).map(say)
        })
    }
}

impl Revoke {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let (client, name, spec) =
            (Client::direct(locations), self.name, self.rules.into_spec(None));
        let mut grants = client.call(Operation::Grants(name.clone()), Reply::try_as_grants)?;
        let is_of = |grant: &Grant, (list, rule): (List, &RuleEntry)| {
            (grant.list, &grant.rule) == (list, rule)
        };
        let hint = format!("`egress status {name}` shows its rules, and where each came from");
        for id in &self.ids {
            ensure!(
                grants.iter().any(|grant| grant.id == *id),
                "{name} has no grant {id:?}; {hint}"
            );
        }
        for named @ (list, rule) in spec.rules() {
            ensure!(
                grants.iter().any(|grant| is_of(grant, named)),
                "{name} has no grant of the {list} rule \"{rule}\"; {hint}"
            );
        }
        grants.retain(|grant| {
            self.all
                || self.ids.contains(&grant.id)
                || spec.rules().any(|named| is_of(grant, named))
        });
        for Grant { id, list, rule, .. } in grants {
            client.call(Operation::Revoke(name.clone(), id), Some)?;
            say(format_args!("revoked the {list} rule \"{rule}\""));
        }
        Ok(())
    }
}

impl RuleFlags {
    fn into_spec(self, lifetime: Option<Lifetime>) -> GrantSpec {
        GrantSpec { read: self.read, write: self.write, tcp: self.tcp, lifetime }
    }
}

/// Call it before the rule is granted, so that a bad file changes nothing.
pub fn open_for_saving(path: &Path) -> Result<PolicyFile> {
    PolicyFile::open(path).context("--save")
}

/// Returns a sentence on what it has done.
pub fn save<'r>(
    file: &PolicyFile,
    rules: impl IntoIterator<Item = (List, &'r RuleEntry)>,
) -> Result<String> {
    file.add(rules).context("it is granted, but not saved")?;
    Ok(format!("saved in {}", file.path().display()))
}
