//! Builds the eBPF object that `egress-kernel` embeds.

use crate::{
    cargo::{self, Built},
    shell, workspace,
};
use anyhow::{Context, Result, ensure};
use object::{
    build::elf::{Builder, SectionData},
    elf::{SHT_STRTAB, STB_LOCAL},
};
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

const OBJECT: &str = "crates/kernel/src/bpf/egress.bpf.o";

/// Later versions need a system LLVM; this one borrows rustc's.
const LINKER_VERSION: &str = "0.10.4";

pub fn rebuild(check_only: bool) -> Result<()> {
    let rust = rust_version()?;
    let wanted = env!("CARGO_PKG_RUST_VERSION");
    ensure!(
        rust.starts_with(&format!("{wanted}.")),
        "the committed object is built by Rust {wanted}, and {rust} would build another; \
         run `cargo +{wanted} xtask ebpf`"
    );
    install_linker()?;
    let object = reproducible(&fs::read(compile(&rust_source(&rust)?)?)?)?;
    if check_only {
        ensure!(fs::read(OBJECT)? == object, "{OBJECT} is stale; run `cargo xtask ebpf`");
        shell::say(&format!("{OBJECT} matches its source"));
    } else {
        fs::write(OBJECT, object)?;
        shell::say(&format!("wrote {OBJECT}"));
    }
    Ok(())
}

fn install_linker() -> Result<()> {
    let installed = shell::output(Command::new("bpf-linker").arg("--version"));
    if installed.is_ok_and(|version| version.ends_with(LINKER_VERSION)) {
        return Ok(());
    }
    shell::say(&format!("installing bpf-linker {LINKER_VERSION}"));
    let release = format!("bpf-linker@{LINKER_VERSION}");
    shell::run(cargo::command().args(["install", "--locked", &release]))
}

pub fn rust_version() -> Result<String> {
    let said = shell::output(Command::new("rustc").arg("--version"))?;
    Ok(said.split(' ').nth(1).context("rustc did not state its version")?.into())
}

/// The standard library's source: rustup's component, or conda-forge's copy where rustup cannot fetch it.
pub fn rust_source(version: &str) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot = PathBuf::from(shell::output(Command::new("rustc").args(["--print", "sysroot"]))?);
    // Inside the workspace, cargo would shorten its paths and the remapping would miss them.
    let conda = cargo_home()?.join(format!("rust-src-{version}"));
    let present =
        || [&sysroot, &conda].map(|root| root.join(LIBRARY)).into_iter().find(|p| p.exists());
    if present().is_none() {
        shell::say("installing rust-src");
        shell::run(Command::new("rustup").args(["component", "add", "rust-src"])).or_else(
            |_| {
                shell::run(
                    Command::new("micromamba")
                        .args([
                            "create",
                            "--yes",
                            "--quiet",
                            "--no-deps",
                            "-c",
                            "conda-forge",
                            "-p",
                        ])
                        .arg(&conda)
                        .arg(format!("rust-src={version}")),
                )
            },
        )?;
    }
    present().context("rust-src is missing; run `rustup component add rust-src`")
}

fn compile(library: &Path) -> Result<PathBuf> {
    // The programs touch no registers, so one object serves every little-endian machine.
    let mut flags = [r#"--cfg=bpf_target_arch="x86_64""#, "-Cdebuginfo=2", "-Clink-arg=--btf"]
        .map(String::from)
        .to_vec();
    let mut remap =
        |from: &Path, to| flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    remap(workspace(), "/egress");
    for registry in fs::read_dir(cargo_home()?.join("registry/src"))? {
        remap(&registry?.path(), "/crates");
    }
    remap(library, "/rust");
    Built::by(
        cargo::command()
            .args(["build", "--locked", "--package", "egress-ebpf", "--profile", "ebpf"])
            .args(["--target", "bpfel-unknown-none", "-Z", "build-std=core"])
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")),
    )?
    .program("egress-ebpf")
}

fn cargo_home() -> Result<PathBuf> {
    (env::var_os("CARGO_HOME").map(PathBuf::from))
        .or_else(|| Some(env::home_dir()?.join(".cargo")))
        .context("neither CARGO_HOME nor HOME is set")
}

/// Removes what varies with the directory that the build ran in: DWARF, which the kernel does not
/// read, and the hashes in the names of local symbols.
fn reproducible(object: &[u8]) -> Result<Vec<u8>> {
    let mut elf = Builder::read(object)?;
    for section in &mut elf.sections {
        section.delete =
            [&b".debug"[..], b".rel.debug"].iter().any(|p| section.name.starts_with(p));
    }
    for (index, symbol) in elf.symbols.iter_mut().enumerate() {
        if symbol.st_bind() == STB_LOCAL && !symbol.name.is_empty() {
            symbol.name = format!("local.{index}").into_bytes().into();
        }
    }
    // LLVM keeps section names among the symbol names; the writer wants a table for each.
    let names = elf.sections.add();
    (names.name, names.sh_type) = (b".shstrtab"[..].into(), SHT_STRTAB);
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    elf.write(&mut stripped)?;
    Ok(stripped)
}
