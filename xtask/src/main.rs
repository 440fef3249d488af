//! `cargo xtask`: builds, tests and measures egress.

mod cargo;
mod ebpf;
mod lab;
mod packages;
mod shell;
mod vm;

use anyhow::Result;
use clap::Parser;
use std::path::{Path, PathBuf};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build egress and show it at work, offline in a sealed lab
    Demo,
    /// Run every test
    Test {
        /// Passed to the test programs, such as part of a test's name
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Measure egress beside nginx and Squid
    Bench {
        /// Passed to the benchmark; see `cargo xtask bench -- --help`
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Rebuild the committed eBPF object from its source
    Ebpf {
        /// Change nothing, and fail if the committed object differs
        #[arg(long)]
        check: bool,
    },
    /// Run the end-to-end tests in QEMU on Debian's kernel
    Vm {
        /// A linux-image package to boot [default: the current one of this Debian release]
        #[arg(long, value_name = "FILE.deb")]
        kernel: Option<PathBuf>,
        /// Use KVM, which is much faster than emulation but hangs inside some virtual machines
        #[arg(long)]
        kvm: bool,
        /// Boot systemd, and run the tests that need it in place of the others
        #[arg(long)]
        systemd: bool,
        /// Passed to the test program, such as part of a test's name
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> Result<()> {
    std::env::set_current_dir(workspace())?;
    match Task::parse() {
        Task::Demo => lab::demo(),
        Task::Test { arguments } => lab::test(&arguments),
        Task::Bench { arguments } => lab::bench(&arguments),
        Task::Ebpf { check } => ebpf::rebuild(check),
        Task::Vm { kernel, kvm, systemd, arguments } => vm::test(kernel, kvm, systemd, &arguments),
    }
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}
