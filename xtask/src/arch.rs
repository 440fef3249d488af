//! The architectures that egress is built for, and what it takes to build for another than this machine's.

use crate::{
    cargo, ebpf,
    packages::{self, Need},
    shell, workspace,
};
use anyhow::Result;
use std::{
    fmt, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// It is displayed by the name that Debian and container images have for it.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub fn is_native(self) -> bool {
        self == Self::NATIVE
    }

    /// As `uname -m` prints it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn gnu_triple(self) -> String {
        format!("{}-linux-gnu", self.machine())
    }

    /// Where Debian's cross compiler has the C library.
    pub fn cross_root(self) -> PathBuf {
        Path::new("/usr").join(self.gnu_triple())
    }

    pub fn strip(self) -> Command {
        let prefix = if self.is_native() { String::new() } else { self.gnu_triple() + "-" };
        Command::new(prefix + "strip")
    }

    /// `cargo build` for this architecture. It first installs what that needs.
    pub fn cargo_build(self) -> Result<Command> {
        let mut build = cargo::command();
        build.arg("build");
        if self.is_native() {
            return Ok(build);
        }
        packages::install(self.cross_compiler())?;
        let target = format!("{}-unknown-linux-gnu", self.machine());
        build.args(["--target", &target]);
        build.arg(format!("--config=target.{target}.linker='{}-gcc'", self.gnu_triple()));
        if let Some(sysroot) = standard_library(&target)? {
            let flag = format!("--sysroot={}", sysroot.display());
            build.arg(format!("--config=target.{target}.rustflags=['{flag}']"));
        }
        Ok(build)
    }

    /// Runs a program of this architecture under emulation, with the libraries beneath `root`.
    pub fn emulator(self, root: &Path) -> Result<Command> {
        // Installing it would register it with the machine's kernel.
        let tools = workspace().join("target/tools/qemu-user");
        packages::unpack("qemu-user-static", &tools)?;
        let mut qemu = Command::new(tools.join(format!("usr/bin/qemu-{}-static", self.machine())));
        qemu.arg("-L").arg(root);
        Ok(qemu)
    }

    fn cross_compiler(self) -> &'static [Need] {
        match self {
            Self::Amd64 => &[
                ("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu"),
                ("/usr/x86_64-linux-gnu/include/stdio.h", "libc6-dev-amd64-cross"),
            ],
            Self::Arm64 => &[
                ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
                ("/usr/aarch64-linux-gnu/include/stdio.h", "libc6-dev-arm64-cross"),
            ],
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}

/// Makes sure that there is one for `target`. Where rustup cannot fetch it, it is built from its
/// source, and this returns the sysroot that holds it.
fn standard_library(target: &str) -> Result<Option<PathBuf>> {
    let own = shell::output(Command::new("rustc").args([
        "--print",
        "target-libdir",
        "--target",
        target,
    ]))?;
    if Path::new(&own).exists() {
        return Ok(None);
    }
    let version = ebpf::rust_version()?;
    let sysroot = workspace().join(format!("target/tools/rust-{version}-{target}"));
    let libraries = sysroot.join(format!("lib/rustlib/{target}/lib"));
    if !libraries.exists() {
        if shell::run(Command::new("rustup").args(["target", "add", target])).is_ok() {
            return Ok(None);
        }
        shell::say(&format!("building the standard library for {target} from its source"));
        build_standard_library(&ebpf::rust_source(&version)?, target, &libraries)?;
    }
    Ok(Some(sysroot))
}

/// As Rust's own releases do it. With `-Z build-std`, the whole build would need `RUSTC_BOOTSTRAP`,
/// and some dependencies would then switch to unstable features.
fn build_standard_library(source: &Path, target: &str, libraries: &Path) -> Result<()> {
    let scratch = libraries.with_file_name("build");
    shell::run(
        cargo::command()
            .args(["build", "--locked", "--profile=dist", "--features=backtrace"])
            .args(["--target", target, "--manifest-path"])
            .arg(source.join("sysroot/Cargo.toml"))
            .arg("--target-dir")
            .arg(&scratch)
            .env("RUSTC_BOOTSTRAP", "1")
            // Keeps its own copies of libc and the like apart from those that egress uses.
            .env("RUSTFLAGS", "-Zforce-unstable-if-unmarked")
            .env("__CARGO_DEFAULT_LIB_METADATA", "std"),
    )?;
    fs::rename(scratch.join(target).join("dist/deps"), libraries)?;
    Ok(fs::remove_dir_all(scratch)?)
}
