//! The tasks that run in the sealed lab.

use crate::{
    cargo::{self, Built, Profile},
    packages::{self, Need},
    shell,
};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

const LAB: &[Need] = &[
    ("ip", "iproute2"),
    ("curl", "curl"),
    ("/etc/ssl/certs/ca-certificates.crt", "ca-certificates"),
];

const TESTS: &[Need] = &[
    ("/usr/share/doc/busybox-static/copyright", "busybox-static"),
    ("docker-registry", "docker-registry"),
    ("dockerd", "docker.io"),
    ("docker-compose", "docker-compose"),
    ("iptables", "iptables"),
    ("newuidmap", "uidmap"),
    ("nft", "nftables"),
    ("rootlesskit", "rootlesskit"),
    ("slirp4netns", "slirp4netns"),
    ("systemd-analyze", "systemd"),
    ("dig", "bind9-dnsutils"),
    ("git", "git"),
    ("npm", "npm"),
    ("openssl", "openssl"),
    ("ps", "procps"),
    ("python3", "python3"),
    ("/usr/lib/python3/dist-packages/pip", "python3-pip"),
    ("/usr/lib/python3/dist-packages/yaml", "python3-yaml"),
    ("/usr/share/doc/python3-venv", "python3-venv"),
    ("mvn", "maven"),
    ("brotli", "brotli"),
    ("/usr/sbin/mkfs.btrfs", "btrfs-progs"),
    ("bwrap", "bubblewrap"),
    ("bzip2", "bzip2"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
    ("/usr/lib/python3/dist-packages/snappy", "python3-snappy"),
    ("nginx", "nginx-light"),
    ("chromium", "chromium"),
    ("git-lfs", "git-lfs"),
    ("go", "golang-go"),
    ("javac", "default-jdk-headless"),
    ("musl-gcc", "musl-tools"),
    ("/usr/share/doc/postgresql/copyright", "postgresql"),
    ("ssh", "openssh-client"),
    ("sshd", "openssh-server"),
    ("wget", "wget"),
    ("/usr/lib/squid/security_file_certgen", "squid-openssl"),
    ("promtool", "prometheus"),
    ("man", "man-db"),
    ("tmux", "tmux"),
    ("strace", "strace"),
    ("sudo", "sudo"),
];

const BENCH: &[Need] = &[
    ("dnsmasq", "dnsmasq-base"),
    ("dnsperf", "dnsperf"),
    ("haproxy", "haproxy"),
    ("mitmdump", "mitmproxy"),
    ("h2load", "nghttp2-client"),
    ("time", "time"),
];

pub struct EndToEnd {
    pub egress: PathBuf,
    pub tests: PathBuf,
}

impl EndToEnd {
    pub fn build() -> Result<Self> {
        prepare()?;
        let built = Built::everything()?;
        let egress = built.program("egress")?;
        packages::install_clients(&tools_beside(&egress)?)?;
        Ok(Self { egress, tests: built.test("e2e")? })
    }
}

pub fn test(arguments: &[String]) -> Result<()> {
    let EndToEnd { egress, tests } = EndToEnd::build()?;
    shell::run(
        cargo::command()
            .args([
                "test",
                "--workspace",
                "--lib",
                "--bin",
                "egress",
                "--bin",
                "xtask",
                "--bin",
                "egress-kube",
                "--test",
                "properties",
                "--",
            ])
            .args(arguments),
    )?;
    in_lab(&egress, &tests, arguments)
}

pub fn agents(name: Option<String>) -> Result<()> {
    let EndToEnd { egress, .. } = EndToEnd::build()?;
    packages::install_agents(&tools_beside(&egress)?)?;
    in_lab(&egress, &Built::everything()?.test("agents")?, &Vec::from_iter(name))
}

pub fn demo() -> Result<()> {
    packages::install(LAB)?;
    let built = Built::everything()?;
    in_lab(&built.program("egress")?, &built.program("demo")?, &[])
}

pub fn bench(arguments: &[String]) -> Result<()> {
    packages::install(&[LAB, TESTS, BENCH].concat())?;
    let has = |word| arguments.iter().any(|argument| argument == word);
    if has("kubernetes") {
        crate::k8s::prepare(Profile::debug_if(has("--quick")))?;
    }
    let (egress, relay) = Profile::debug_if(has("--quick")).build_egress_and_relay()?;
    let mut arguments = [arguments, &[format!("--relay={}", relay.display())]].concat();
    if !has("--only") || has("scanner") {
        let flags = ["bench", "--no-run", "--package", "egress-scan", "--bench", "speed"];
        let scanner = Built::by(cargo::command().args(flags))?.test("speed")?;
        arguments.push(format!("--scanner={}", scanner.display()));
    }
    measure(&egress, "bench", &arguments)
}

pub fn soak(arguments: &[String]) -> Result<()> {
    packages::install(&[LAB, TESTS, BENCH].concat())?;
    let is_quick = arguments.iter().any(|argument| argument == "--quick");
    measure(&Profile::debug_if(is_quick).build_egress()?, "soak", arguments)
}

/// The driver only starts other programs and reads their clocks, so it needs no optimising.
fn measure(egress: &Path, driver: &str, arguments: &[String]) -> Result<()> {
    packages::install_clients(&tools_beside(egress)?)?;
    in_lab(egress, &Built::everything()?.program(driver)?, arguments)
}

pub fn prepare() -> Result<()> {
    packages::install(&[LAB, TESTS].concat())
}

/// The lab shows this directory to its hosts.
pub fn tools_beside(egress: &Path) -> Result<PathBuf> {
    Ok(egress.ancestors().nth(2).context("the binary is not in a target directory")?.join("tools"))
}

pub fn in_lab(egress: &Path, program: &Path, arguments: &[String]) -> Result<()> {
    shell::run(
        shell::as_root("env", "make the lab's namespaces and cgroup")
            .arg(format!("EGRESS_BIN={}", egress.display()))
            .args(
                ["TMPDIR", "EGRESS_SEEDS"]
                    .iter()
                    .filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?))),
            )
            .arg(program)
            .args(arguments),
    )
}
