//! The agent's process, and its config.

use super::STATE_DIRECTORY;
use crate::ADMIN_CONFIG;
use anyhow::{Context, Result, ensure};
use egress_config::{DEFAULT_PATH, Document};
use egress_policy::Cidr;
use egress_sys as sys;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use std::{
    cell::RefCell,
    fs, io,
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

const PROGRAM: &str = "/usr/bin/egress";
const RESTART_PAUSE: Duration = Duration::from_millis(200);
/// An agent that ends this often within its first seconds has a fault that the kubelet should show.
const MAX_EARLY_ENDS: usize = 10;
const EARLY: Duration = Duration::from_secs(2);

/// Dropping it stops the agent, which leaves its sandboxes sealed.
pub struct Agent(RefCell<Child>);

impl Agent {
    pub fn start() -> Result<Self> {
        // The ranges of last time hold until the controller has been heard from.
        write_config(&applied_ranges())?;
        spawn().map(|child| Self(child.into()))
    }

    pub async fn keep_running(&self) -> Result<()> {
        let mut early_ends = 0;
        loop {
            let (started, pid) = (tokio::time::Instant::now(), Pid::from_child(&self.0.borrow()));
            drop(sys::register_readable(pidfd_open(pid, PidfdFlags::empty())?)?.readable().await?);
            let status = self.0.borrow_mut().wait()?;
            early_ends = if started.elapsed() < EARLY && status.code().is_some() {
                early_ends + 1
            } else {
                0
            };
            ensure!(early_ends < MAX_EARLY_ENDS, "the agent cannot start, for the reason above");
            sys::warn(format_args!("the agent has ended ({status}); starting another"));
            tokio::time::sleep(RESTART_PAUSE).await;
            *self.0.borrow_mut() = spawn()?;
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let child = self.0.get_mut();
        if let Ok(None) = child.try_wait() {
            let _ = kill_process(Pid::from_child(child), Signal::TERM);
            let _ = child.wait();
        }
    }
}

/// Runs one of egress's commands.
pub fn command(arguments: &[&str]) -> Result<()> {
    let status = egress().args(arguments).status()?;
    ensure!(status.success(), "`egress {}` failed, for the reason above", arguments.join(" "));
    Ok(())
}

/// Returns the cluster's ranges that the agent has last been given.
pub fn applied_ranges() -> Vec<Cidr> {
    fs::read(ranges_file())
        .ok()
        .and_then(|text| serde_json::from_slice(&text).ok())
        .unwrap_or_default()
}

pub fn deny(ranges: &[Cidr]) -> Result<()> {
    write_config(ranges)?;
    command(&["reload"])?;
    Ok(sys::write_atomically(&ranges_file(), &serde_json::to_vec(ranges)?, 0o600)?)
}

fn ranges_file() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("ranges.json")
}

fn egress() -> Command {
    let mut command = Command::new(PROGRAM);
    // The standard output has the records, and nothing else.
    command.stdout(io::stderr());
    command
}

fn spawn() -> Result<Child> {
    egress().args(["start", "--foreground"]).spawn().context("cannot start the agent")
}

fn write_config(ranges: &[Cidr]) -> Result<()> {
    let admin = Document::read(Path::new(ADMIN_CONFIG))?;
    let upstream_ca = Path::new(ADMIN_CONFIG).with_file_name("upstream.crt");
    let mut config: toml::Table =
        admin.text().parse().context("the chart's value `config` is not TOML")?;
    extend(&mut config, "network", "deny_cidrs", ranges.iter().map(Cidr::to_string))?;
    extend(
        &mut config,
        "upstream",
        "ca_files",
        upstream_ca.exists().then(|| upstream_ca.display().to_string()),
    )?;
    sys::write_public(Path::new(DEFAULT_PATH), config.to_string().as_bytes())
}

fn extend(
    config: &mut toml::Table,
    table: &str,
    key: &str,
    more: impl IntoIterator<Item = String>,
) -> Result<()> {
    let found = config.entry(table).or_insert(toml::Table::new().into()).as_table_mut();
    let list = found.and_then(|found| {
        found.entry(key).or_insert(toml::Value::Array(Vec::new())).as_array_mut()
    });
    list.with_context(|| format!("in the chart's value `config`, {table}.{key} must be a list"))?
        .extend(more.into_iter().map(Into::into));
    Ok(())
}
