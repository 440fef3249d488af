//! The sealed lab: two hosts joined by one link, and joined to nothing else.
//!
//! The node runs egress. The world holds the origins and resolvers, and records what reaches it.
//! A failure here is a failed test, so these functions panic.

mod canary;
mod cluster;
mod command;
mod delay;
mod dockerd;
mod files;
mod hosts;
mod origin;
mod pki;
mod resolver;
mod servers;
mod site;
mod terminal;
mod wire;

pub use canary::CANARY;
pub use cluster::Cluster;
pub use command::{Command, Output, Running};
pub use dockerd::{await_daemon, start_daemon, start_fenced};
pub use hosts::{Host, address};
pub use origin::{Answer, Origin, Seen, answer};
pub use pki::Pki;
pub use resolver::{Resolver, Zone};
pub use servers::Files;
pub use terminal::Terminal;
pub use wire::{Packet, Wire};

use serde_json::Value;
use site::Site;
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

/// Root's, and where commands start.
pub const WORKSPACE: &str = "/srv/job";
/// The clients and servers that Debian does not have. Python's libraries are in `python` there,
/// and Node's programs in `node/node_modules`.
pub const TOOLS: &str = "/opt/tools";
/// The toolchain that built the tests.
pub const RUST: &str = "/opt/rust";
/// She may use sudo, and has a second group. Bob may not.
pub const ALICE: u32 = 4242;
pub const BOB: u32 = 4243;
const TEAM: u32 = 4300;

/// For anything that is waited for. Generous, since an emulated CPU is many times slower.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Lab {
    pub node: Host,
    pub world: Host,
    pub pki: Arc<Pki>,
    pub origin: Origin,
    pub resolver: Resolver,
    /// A resolver that the node's configuration does not name.
    pub other_resolver: Resolver,
    _servers: hosts::Servers,
    _site: Site,
}

impl Lab {
    #[expect(clippy::new_without_default, reason = "it makes namespaces and needs root")]
    pub fn new() -> Self {
        let egress =
            std::env::var_os("EGRESS_BIN").filter(|_| rustix::process::geteuid().is_root());
        let egress =
            egress.expect("the lab needs root and EGRESS_BIN; run it through `cargo xtask test`");
        // The origin has a socket for each of a test's connections.
        let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let files = rustix::process::Rlimit { current: files.maximum, ..files };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, files).unwrap();
        let site = Site::new();
        let pki = Arc::new(Pki::new());
        let (node, world) = hosts::create(&site, Path::new(&egress), &pki);
        let (origin, resolver, other_resolver) =
            (Origin::default(), Resolver::default(), Resolver::default());
        let servers = world.serve(|| {
            origin.listen(&pki);
            resolver.listen(address::RESOLVER);
            other_resolver.listen(address::OTHER_RESOLVER);
        });
        Self { node, world, pki, origin, resolver, other_resolver, _servers: servers, _site: site }
    }

    /// A shell script on the node, as root and unconfined.
    pub fn sh(&self, script: &str) -> Command {
        self.node.sh(script)
    }

    /// `egress run FLAGS -- sh -c SCRIPT`. The shell reads `flags`, so they may be quoted.
    pub fn run(&self, flags: &str, script: &str) -> Command {
        self.sh(&format!(r#"exec egress run {flags} -- sh -c "$1""#)).argument(script)
    }

    /// Where this process finds a file of the lab. Relative paths start at the workspace.
    pub fn path(&self, path: &str) -> PathBuf {
        self.node.root().join(Path::new(WORKSPACE).join(path).strip_prefix("/").unwrap())
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn configure(&self, config: &str) {
        self.write("/etc/egress/egress.toml", config);
    }

    /// Points `name` at the spare address, and writes its certificate and key to `/srv/pki/NAME.pem`
    /// for a real server there.
    pub fn certify(&self, name: &str) {
        let leaf = self.pki.issue(name);
        self.write(
            &format!("/srv/pki/{name}.pem"),
            leaf.cert.pem() + &leaf.signing_key.serialize_pem(),
        );
        self.resolver.point(name, address::SPARE);
    }

    /// The records that have every field of `wanted`, a JSON object.
    pub fn records(&self, wanted: Value) -> Vec<Value> {
        let log = self.read("/var/lib/egress/audit.log");
        // A run may be appending to it.
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let records = whole_lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
        records.filter(|record| has_fields(record, &wanted)).collect()
    }

    /// The rows of `egress flows` that have every field of `wanted`.
    pub fn flows(&self, wanted: Value) -> Vec<Value> {
        let mut rows: Vec<Value> =
            serde_json::from_str(&self.sh("egress flows --json").succeeds().stdout).unwrap();
        rows.retain(|row| has_fields(row, &wanted));
        rows
    }

    /// The sum of one of their counters.
    pub fn counted(&self, counter: &str, wanted: Value) -> u64 {
        self.flows(wanted).iter().map(|row| row[counter].as_u64().unwrap()).sum()
    }

    /// How many decisions such records stand for, with the repeats that were merged.
    pub fn decisions(&self, wanted: Value) -> u64 {
        self.records(wanted).iter().map(|record| record["count"].as_u64().unwrap_or(1)).sum()
    }

    /// The first such record, which must exist.
    #[track_caller]
    pub fn record(&self, wanted: Value) -> Value {
        let found = self.records(wanted.clone()).into_iter().next();
        found
            .unwrap_or_else(|| panic!("no {wanted} in\n{}", self.read("/var/lib/egress/audit.log")))
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            canary::assert_absent(
                &fs::read(self.path("/var/lib/egress/audit.log")).unwrap_or_default(),
            );
        }
    }
}

/// Whether labs have a current Docker in place of Debian 12's, as under `cargo xtask containers`.
pub fn has_current_docker() -> bool {
    std::env::var_os("EGRESS_CURRENT_DOCKER").is_some()
}

fn has_fields(object: &Value, wanted: &Value) -> bool {
    wanted.as_object().unwrap().iter().all(|(key, value)| object[key] == *value)
}

/// For the few things that give no event to wait on.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
