//! Runs the fuzz targets, on stable Rust.

use crate::{cargo, packages, shell};
use anyhow::Result;
use std::fs;

pub fn run(seconds: u32, mut targets: Vec<String>) -> Result<()> {
    packages::install(&[("g++", "g++")])?;
    let fuzz = || {
        let mut command = cargo::command();
        // Linking all ten with LTO would take longer than running them.
        command.arg("fuzz").env("CARGO_PROFILE_RELEASE_LTO", "off");
        command
    };
    if !fuzz().arg("--version").output()?.status.success() {
        shell::say("installing cargo-fuzz");
        shell::run(cargo::command().args(["install", "--locked", "cargo-fuzz@0.13.2"]))?;
    }
    if targets.is_empty() {
        targets = shell::output(fuzz().arg("list"))?.lines().map(String::from).collect();
    }
    for target in targets {
        let corpus = format!("target/fuzz/{target}");
        fs::create_dir_all(&corpus)?;
        // The parsers have no `unsafe`, and a sanitizer would need nightly Rust.
        let options = ["run", "--sanitizer=none", "--features=libfuzzer", "--codegen-units=16"];
        shell::run(
            (fuzz().args(options).args([&target, &corpus, &format!("fuzz/seeds/{target}"), "--"]))
                .args([&format!("-max_total_time={seconds}"), "-timeout=10", "-verbosity=0"])
                .args(["-print_final_stats=1", "-print_funcs=0"]),
        )?;
    }
    Ok(())
}
