//! Asks cargo for executables, wherever its target directory is.

use crate::{arch::Arch, shell};
use anyhow::{Context, Result};
use serde_json::Value;
use std::{collections::BTreeSet, path::PathBuf, process::Command};

pub fn command() -> Command {
    Command::new(env!("CARGO"))
}

/// The crates of the workspace that the `egress` binary is made of, its own included.
pub fn published_crates() -> Result<Vec<String>> {
    let mut crates = dependencies_of("egress-agent")?;
    crates.retain(|name| name.starts_with("egress-"));
    Ok(crates.into_iter().collect())
}

/// All that is linked into a crate when it is built by itself, and the crate too.
pub fn dependencies_of(package: &str) -> Result<BTreeSet<String>> {
    let flags =
        ["--edges=normal,no-proc-macro", "--prefix=none", "--format={p}", "--package", package];
    let tree = shell::output(command().arg("tree").args(flags))?;
    Ok(tree.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect())
}

#[derive(Clone, Copy)]
pub enum Profile {
    Debug,
    Release,
}

impl Profile {
    pub fn debug_if(is_debug: bool) -> Self {
        if is_debug { Self::Debug } else { Self::Release }
    }

    pub fn build_egress(self) -> Result<PathBuf> {
        self.build(Arch::NATIVE, ["egress"]).map(|[egress]| egress)
    }

    pub fn build<const N: usize>(self, arch: Arch, programs: [&str; N]) -> Result<[PathBuf; N]> {
        let mut paths = programs.map(PathBuf::from);
        for (program, path) in programs.into_iter().zip(&mut paths) {
            let built = match self {
                Self::Debug => Built::everything_for(arch),
                // Each by itself, so that it gets none of the other's features.
                Self::Release => {
                    let package = if program == "egress" { "egress-agent" } else { program };
                    Built::by(arch.cargo_build()?.args([
                        "--locked",
                        "--release",
                        "--package",
                        package,
                    ]))
                }
            };
            *path = built?.program(program)?;
        }
        Ok(paths)
    }

    /// The relay is the benchmark's floor. Built together, the two share their libraries.
    pub fn build_egress_and_relay(self) -> Result<(PathBuf, PathBuf)> {
        let targets = ["-pegress-agent", "-pegress-net", "--bin=egress", "--example=relay"];
        let built = match self {
            Self::Debug => Built::everything(),
            Self::Release => {
                Built::by(command().args(["build", "--locked", "--release"]).args(targets))
            }
        }?;
        Ok((built.program("egress")?, built.program("relay")?))
    }
}

/// The executables that one cargo command built.
pub struct Built(Vec<Value>);

impl Built {
    /// Any other choice of targets would have other features, and so build much again.
    pub fn everything() -> Result<Self> {
        Self::everything_for(Arch::NATIVE)
    }

    pub fn everything_for(arch: Arch) -> Result<Self> {
        Self::by(arch.cargo_build()?.args(["--workspace", "--all-targets"]))
    }

    pub fn by(cargo: &mut Command) -> Result<Self> {
        let messages = shell::output(cargo.arg("--message-format=json-render-diagnostics"))?;
        Ok(Self(messages.lines().map(serde_json::from_str).collect::<Result<_, _>>()?))
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        self.executable(name, false)
    }

    pub fn test(&self, name: &str) -> Result<PathBuf> {
        self.executable(name, true)
    }

    fn executable(&self, name: &str, is_test: bool) -> Result<PathBuf> {
        (self.0.iter())
            .filter(|built| built["target"]["name"] == name && built["profile"]["test"] == is_test)
            .find_map(|built| built["executable"].as_str().map(PathBuf::from))
            .with_context(|| format!("cargo built no executable called {name}"))
    }
}
