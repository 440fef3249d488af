//! Installs egress in each way that there is, and has each do its job in the lab.

use crate::{
    cargo::{self, Built},
    dist::Packages,
    lab, shell, workspace,
};
use anyhow::Result;
use std::{fs, path::Path, process::Command};

/// The checkout itself may have changes that are not committed, or be no repository at all.
const COMMIT_A_COPY: &str = r#"mkdir "$1"; tar -c --exclude=./target --exclude=./.git . | tar -x --no-same-owner -C "$1"; cd "$1"
    git init --quiet; git add --all; git -c user.name=xtask -c user.email=xtask@example.com commit --quiet --message copy"#;

pub fn check(Packages { deb, tarball }: &Packages) -> Result<()> {
    lab::prepare()?;
    let built = Built::everything()?;
    let packages = [deb, tarball].map(|path| path.display().to_string());
    lab::in_lab(&built.program("egress")?, &built.program("packages")?, &packages)?;

    // Away from the checkout, so that none of its files can help. What is built already is used again.
    let (scratch, target) = (tempfile::tempdir()?, workspace().join("target"));
    let install = |source: &[String]| {
        let mut install = cargo::command();
        install.args(["install", "--quiet", "--debug", "--force", "--root", "."]).args(source);
        install.arg("--target-dir").arg(&target).env("CARGO_PROFILE_DEV_DEBUG", "false");
        shell::run(install.current_dir(&scratch))?;
        lab::in_lab(&scratch.path().join("bin/egress"), &built.program("demo")?, &[])
    };
    shell::say("installing with cargo install --git");
    let repository = scratch.path().join("repository");
    shell::run(Command::new("sh").args(["-ec", COMMIT_A_COPY, "sh"]).arg(&repository))?;
    let url = format!("file://{}", repository.display());
    install(&["--locked", "--git", &url, "egress-agent"].map(String::from))?;
    shell::say("installing what cargo package makes");
    install(&unpack_crates(&target, scratch.path())?)
}

/// Returns the arguments that install them. The patches stand in for a registry that has the libraries.
fn unpack_crates(target: &Path, place: &Path) -> Result<Vec<String>> {
    let crates = cargo::published_crates()?;
    let each = crates.iter().flat_map(|name| ["--package", name]);
    shell::run(
        cargo::command().args(["package", "--quiet", "--no-verify", "--allow-dirty"]).args(each),
    )?;
    for name in &crates {
        let whole = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        let archive = target.join(format!("package/{whole}.crate"));
        shell::run(Command::new("tar").arg("-xf").arg(archive).current_dir(place))?;
        fs::rename(place.join(whole), place.join(name))?;
    }
    let patch = |name: &String| {
        format!("--config=patch.crates-io.{name}.path='{}'", place.join(name).display())
    };
    let libraries = crates.iter().filter(|name| *name != "egress-agent");
    Ok(libraries.map(patch).chain(["--path=egress-agent".into()]).collect())
}
