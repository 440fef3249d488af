//! Runs other programs.

use anyhow::{Context, Result, ensure};
use std::{
    ffi::OsStr,
    process::{Command, Stdio},
};

pub fn say(what: &str) {
    eprintln!("xtask: {what}");
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = (command.stderr(Stdio::inherit()).output())
        .with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

/// `program`, through sudo unless this is root already. `why` completes "using sudo to …".
pub fn as_root(program: impl AsRef<OsStr>, why: &str) -> Command {
    if rustix::process::geteuid().is_root() {
        return Command::new(program);
    }
    say(&format!("using sudo to {why}"));
    let mut sudo = Command::new("sudo");
    sudo.arg("--").arg(program);
    sudo
}
