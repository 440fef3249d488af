//! The flags that several commands share.

use anyhow::{Result, ensure};
use clap::Args;
use egress_config::{Document, PolicyFlags};
use egress_policy::{PrivateEntry, Repository, RuleEntry, VariableName};
use egress_supervisor::state::{Locations, directory::DEFAULT_PATH as DEFAULT_STATE_DIR};
use jiff::Timestamp;
use std::{
    env,
    path::{Path, PathBuf, absolute},
};

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct NodeOptions {
    /// The config file [default: /etc/egress/egress.toml, if it exists]
    #[arg(long, global = true, env = "EGRESS_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the CA, the sandboxes and the audit log are kept
    #[arg(long, global = true, env = "EGRESS_STATE_DIR", value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
}

#[derive(Args)]
pub struct PolicyOptions {
    /// Allow GET, HEAD, OPTIONS, git fetches and their like; '*' is any public host
    #[arg(long, value_name = "RULE")]
    read: Vec<RuleEntry>,
    /// Allow writes and reads
    #[arg(long, value_name = "RULE")]
    write: Vec<RuleEntry>,
    /// Allow any protocol to this port, unread; this is a write grant
    #[arg(long, value_name = "HOST:PORT")]
    tcp: Vec<RuleEntry>,
    /// Let a name or *.DOMAIN lead into a denied range, or open one address; it needs a rule too
    #[arg(long, value_name = "NAME=RANGE")]
    private: Vec<PrivateEntry>,
    /// A file whose allow lists replace the config's, and whose denies add to it
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Refuse what lacks a rule, whatever mode the config has
    #[arg(long, conflicts_with_all = ["learn", "ask"])]
    enforce: bool,
    /// Allow and record what only lacks a read or write rule, for `egress suggest`
    #[arg(long)]
    learn: bool,
    /// Hold what only lacks a rule, until a person allows or rejects it
    #[arg(long, conflicts_with = "learn")]
    ask: bool,
    /// Offer only this credential [default: all of them]
    #[arg(long, value_name = "NAME")]
    credential: Vec<VariableName>,
    /// The job's one repository; a GitHub token goes to no other
    #[arg(long, value_name = "OWNER/NAME")]
    repo: Option<Repository>,
    /// The most tokens that models may read and write for the job
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
}

#[derive(Args)]
pub struct Output {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl NodeOptions {
    pub fn locations(self) -> Result<Locations> {
        Ok(Locations {
            config: self.config.map(absolute).transpose()?,
            state_dir: absolute(self.state_dir)?,
        })
    }
}

impl PolicyOptions {
    pub fn file(&self) -> Option<&Path> {
        self.policy.as_deref()
    }

    pub fn read(self) -> Result<PolicyFlags> {
        let file = self.policy.map(|path| Document::read(&absolute(path)?)).transpose()?;
        Ok(PolicyFlags {
            file,
            read: self.read,
            write: self.write,
            tcp: self.tcp,
            private: self.private,
            enforce: self.enforce,
            learn: self.learn,
            ask: self.ask,
            credentials: self.credential,
            repository: self.repo,
            max_tokens: self.max_tokens,
            ..PolicyFlags::default()
        })
    }
}

/// Fails if `path` goes through a symlink in the current directory, where a worker may have put one.
pub fn refuse_planted_link(path: &Path) -> Result<()> {
    let workspace = env::current_dir().unwrap_or_default();
    let is_planted = |part: &Path| {
        let parent = part.parent().and_then(|parent| parent.canonicalize().ok());
        part.is_symlink() && parent.is_some_and(|parent| parent.starts_with(&workspace))
    };
    ensure!(
        !workspace.join(path).ancestors().any(is_planted),
        "{} goes through a symlink in the workspace; remove it",
        path.display()
    );
    Ok(())
}

/// Reads a time, or a duration that stands for the time that long ago.
pub fn parse_since(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || Timestamp::now().checked_sub(egress_api::parse_duration(text)?).ok();
    let day = || format!("{text}T00:00:00Z").parse().ok();
    text.parse()
        .ok()
        .or_else(ago)
        .or_else(day)
        .ok_or("expected a duration such as 10m, or a time such as 2027-01-31T09:00:00Z")
}
