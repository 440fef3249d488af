//! Tests an upgrade from the last release, which is built from the repository's history.

use crate::{
    cargo::{self, Built},
    lab, shell,
};
use anyhow::{Result, ensure};
use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
};

/// The commit of 0.1.0.
const OLD_RELEASE: &str = "bc7ef7b319a941c02243da67c9b0345ea75c4bcd";

pub fn test(name: Option<String>) -> Result<()> {
    lab::prepare()?;
    let built = Built::everything()?;
    let egress = built.program("egress")?;
    build_old_release(&lab::tools_beside(&egress)?.join("old-release"))?;
    let arguments = ["--ignored".into(), format!("agent::upgrade::{}", name.unwrap_or_default())];
    lab::in_lab(&egress, &built.test("e2e")?, &arguments)
}

/// Leaves its `egress` in `directory`, unless that is there already.
fn build_old_release(directory: &Path) -> Result<()> {
    let stamp = directory.join("commit");
    if fs::read_to_string(&stamp).is_ok_and(|built| built == OLD_RELEASE) {
        return Ok(());
    }
    let mut look_up = Command::new("git");
    look_up.args(["cat-file", "-e", OLD_RELEASE]).stderr(Stdio::null());
    ensure!(
        look_up.status().is_ok_and(|status| status.success()),
        "git cannot find commit {OLD_RELEASE}, which the upgrade starts from; \
         run `git fetch --unshallow` in a shallow clone, or use a clone in place of a tarball"
    );
    shell::say(&format!("building commit {OLD_RELEASE:.7} in {}", directory.display()));
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let source = tempfile::tempdir()?;
    let archive = source.path().join("source.tar");
    shell::run(Command::new("git").args(["archive", OLD_RELEASE, "--output"]).arg(&archive))?;
    shell::run(Command::new("tar").arg("-xf").arg(archive).current_dir(&source))?;
    // In the workspace's own target directory, it would take the place of the new binary.
    let target = directory.join("target");
    let egress = Built::by(
        cargo::command()
            .args(["build", "--locked", "--package=egress-agent", "--target-dir"])
            .arg(&target)
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .env("CARGO_INCREMENTAL", "0")
            .current_dir(&source),
    )?
    .program("egress")?;
    fs::rename(egress, directory.join("egress"))?;
    fs::remove_dir_all(target)?;
    Ok(fs::write(stamp, OLD_RELEASE)?)
}
