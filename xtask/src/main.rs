//! `cargo xtask`: builds, tests and measures egress.

mod apt;
mod arch;
mod cargo;
mod containers;
mod dist;
mod ebpf;
mod fuzz;
mod image;
mod installs;
mod k8s;
mod lab;
mod layout;
mod packages;
mod shell;
mod upgrade;
mod vm;

use anyhow::{Result, bail};
use arch::Arch;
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
    /// Run the Docker tests on a current engine, CLI, buildx and compose, and the test of Podman
    Containers {
        /// Part of a test's name [default: all]
        name: Option<String>,
    },
    /// Run Claude Code, Codex, Gemini CLI and opencode under egress, against mock providers
    Agents {
        /// Part of a test's name [default: all]
        name: Option<String>,
    },
    /// Build the last release from git's history, and upgrade a node that runs it
    Upgrade {
        /// The start of a test's name [default: all]
        name: Option<String>,
    },
    /// Start Kubernetes clusters in the lab, install the chart, and test it
    K8s {
        /// Passed to the tests, such as part of a test's name
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Measure egress beside other proxies
    Bench {
        /// Passed to the benchmark; see `cargo xtask bench -- --help`
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run a hostile sandbox beside a quiet one for ten minutes
    Soak {
        /// Passed to it; see `cargo xtask soak -- --help`
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the fuzz targets
    Fuzz {
        /// For each target
        #[arg(long, default_value_t = 60)]
        seconds: u32,
        /// [default: all]
        targets: Vec<String>,
    },
    /// Build the .deb and the tarball
    Dist {
        /// The architecture to build for
        #[arg(long, default_value_t = Arch::NATIVE)]
        arch: Arch,
        /// Use a debug build, to see that it works
        #[arg(long)]
        debug: bool,
        /// Then install each, and from git and from `cargo package` too, and try it in the lab
        #[arg(long)]
        check: bool,
    },
    /// Build the container image for Kubernetes
    Image {
        /// The architecture to build for
        #[arg(long, default_value_t = Arch::NATIVE)]
        arch: Arch,
        #[arg(long, value_name = "NAME", default_value = image::DEFAULT_TAG)]
        tag: String,
        /// Use a debug build, to see that it works
        #[arg(long)]
        debug: bool,
    },
    /// Check that no crate or folder imports what it must not
    Layout,
    /// Rebuild the committed eBPF object from its source
    Ebpf {
        /// Change nothing, and fail if the committed object differs
        #[arg(long)]
        check: bool,
    },
    /// Run the kernel's tests, and those of systemd and a reboot, in QEMU on Debian's kernel
    Vm {
        /// The guest's architecture
        #[arg(long, default_value_t = Arch::NATIVE)]
        arch: Arch,
        /// A linux-image package to boot [default: the current one of this Debian release]
        #[arg(long, value_name = "FILE.deb")]
        kernel: Option<PathBuf>,
        /// Use KVM, which is much faster than emulation but hangs inside some virtual machines
        #[arg(long)]
        kvm: bool,
        /// Run only the tests that need systemd
        #[arg(long)]
        systemd: bool,
        /// Run these end-to-end tests instead, by part of their names; '' is all
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> Result<()> {
    std::env::set_current_dir(workspace())?;
    match Task::parse() {
        Task::Demo => lab::demo(),
        Task::Test { arguments } => lab::test(&arguments),
        Task::Containers { name } => containers::test(name),
        Task::Agents { name } => lab::agents(name),
        Task::Upgrade { name } => upgrade::test(name),
        Task::Bench { arguments } => lab::bench(&arguments),
        Task::Soak { arguments } => lab::soak(&arguments),
        Task::Fuzz { seconds, targets } => fuzz::run(seconds, targets),
        Task::Dist { arch, check: true, .. } if !arch.is_native() => {
            bail!(
                "this machine cannot install packages for {arch}; `cargo xtask vm --arch {arch}` tries the .deb"
            )
        }
        Task::Dist { arch, debug, check } => dist::build(cargo::Profile::debug_if(debug), arch)
            .and_then(|built| if check { installs::check(&built) } else { Ok(()) }),
        Task::K8s { arguments } => k8s::test(&arguments),
        Task::Image { arch, tag, debug } => {
            image::build(cargo::Profile::debug_if(debug), arch, &tag).map(drop)
        }
        Task::Layout => layout::check(),
        Task::Ebpf { check } => ebpf::rebuild(check),
        Task::Vm { arch, kernel, kvm, systemd, arguments } => {
            vm::test(arch, kernel, kvm, systemd, &arguments)
        }
    }
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}
