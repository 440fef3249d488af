//! The lab's namespaces, cgroups and link.

use crate::{Command, Pki, files, site::Site};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};
use serde_json::Value;
use std::{
    fs::{self, File},
    io,
    net::Ipv4Addr,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

/// The node has a route to these and to nothing else.
pub mod address {
    use std::net::Ipv4Addr;

    pub const NODE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 2);
    pub const ORIGIN: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
    /// The same origins, on an address that no name resolves to by default.
    pub const STRANGER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 11);
    /// Left free for real servers.
    pub const SPARE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 20);
    pub const SECOND_SPARE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 21);
    pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 53);
    pub const OTHER_RESOLVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 54);
    /// Stand-ins for cloud metadata and for the inner network.
    pub const METADATA: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);
    pub const INNER: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 10);
    pub const ORIGIN_V6: std::net::Ipv6Addr =
        std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10);
}

const WORLD: [Ipv4Addr; 8] = {
    use address::*;
    [ORIGIN, STRANGER, SPARE, SECOND_SPARE, RESOLVER, OTHER_RESOLVER, METADATA, INNER]
};

pub struct Host {
    pub(crate) namespaces: Arc<Namespaces>,
    pub cgroup: PathBuf,
    v1_cgroups: Vec<PathBuf>,
}

pub(crate) struct Namespaces {
    network: File,
    mounts: File,
    root: File,
    /// A process joins the host's cgroups by writing to these.
    cgroups: Vec<File>,
}

/// The thread that runs the world's own servers. It ends when this is dropped.
pub(crate) struct Servers {
    _stop: tokio::sync::oneshot::Sender<()>,
}

/// The node and the world. They share their files.
pub(crate) fn create(site: &Site, egress: &Path, pki: &Pki) -> (Host, Host) {
    let (node, world) = on_new_thread(|| {
        unshare(UnshareFlags::NEWNS);
        files::furnish(&site.scratch, egress, pki);
        ["node", "world"].map(|role| Host::new(site, role)).into()
    });
    let peer = world.network_path();
    node.ip(&format!("link add wire type veth peer name wire netns {peer}"));
    for host in [&node, &world] {
        host.assert_sealed();
    }
    let each = |line: fn(Ipv4Addr) -> String| WORLD.map(line).join("\n");
    let (node_ip, origin_v6, up) =
        (address::NODE, address::ORIGIN_V6, "link set lo up\nlink set wire up");
    let holds = each(|ip| format!("address add {ip} dev wire"));
    world.ip(&format!(
        "{up}\n{holds}\naddress add {origin_v6}/64 dev wire nodad\nroute add {node_ip} dev wire"
    ));
    let routes = each(|ip| format!("route add {ip} dev wire"));
    node.ip(&format!(
        "{up}\naddress add {node_ip} dev wire\n{routes}\naddress add 2001:db8::2/64 dev wire nodad"
    ));
    (node, world)
}

impl Host {
    /// Moves the calling thread to a new network namespace, which becomes the host's.
    fn new(site: &Site, role: &str) -> Self {
        unshare(UnshareFlags::NEWNET);
        let cgroup = site.cgroup.join(role);
        let v1_cgroups: Vec<_> = site.v1_cgroups.iter().map(|cgroup| cgroup.join(role)).collect();
        v1_cgroups.iter().chain([&cgroup]).for_each(|cgroup| fs::create_dir(cgroup).unwrap());
        let entrances = v1_cgroups
            .iter()
            .map(|cgroup| cgroup.join("tasks"))
            .chain([cgroup.join("cgroup.procs")]);
        let open = |path| File::open(path).unwrap();
        let namespaces = Namespaces {
            network: open("/proc/thread-self/ns/net"),
            mounts: open("/proc/thread-self/ns/mnt"),
            root: open("/"),
            cgroups: entrances
                .map(|file| File::options().write(true).open(file).unwrap())
                .collect(),
        };
        Self { namespaces: Arc::new(namespaces), cgroup, v1_cgroups }
    }

    /// Caps the memory and the processes of all that runs on this host, egress included.
    pub fn cap(&self, memory_mib: u64, processes: u64) {
        if self.v1_cgroups.is_empty() {
            // In v2 the cap goes on the whole lab, so that a job's cgroup beside the host's is under it.
            let lab = self.cgroup.parent().unwrap();
            for above in [lab.parent().unwrap(), lab] {
                fs::write(above.join("cgroup.subtree_control"), "+memory +pids").expect(
                    "the lab's parent cgroup must have the memory and pids controllers to give",
                );
            }
        }
        let capped = self.v1_cgroups.iter().map(PathBuf::as_path).chain(self.cgroup.parent());
        let limits = [
            ("memory.limit_in_bytes", memory_mib << 20),
            ("memory.max", memory_mib << 20),
            ("pids.max", processes),
        ];
        let files =
            capped.flat_map(|cgroup| limits.map(|(name, amount)| (cgroup.join(name), amount)));
        let written = files
            .filter(|(file, _)| file.exists())
            .map(|(file, amount)| fs::write(file, amount.to_string()).unwrap());
        assert_eq!(written.count(), 2, "the lab has no cgroup that could cap it");
    }

    /// A path by which `ip` can name this host's network namespace.
    pub(crate) fn network_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespaces.network.as_raw_fd())
    }

    pub fn sh(&self, script: &str) -> Command {
        Command::new(self.namespaces.clone(), script)
    }

    /// Runs `work` on a thread in this host's network namespace. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_new_thread(|| {
            self.namespaces.enter_network().unwrap();
            work()
        })
    }

    /// Every process on this host, with its name.
    pub fn processes(&self) -> Vec<(u32, String)> {
        let lists = cgroups_from(&self.cgroup)
            .into_iter()
            .filter_map(|cgroup| fs::read_to_string(cgroup.join("cgroup.procs")).ok());
        let pids = lists
            .flat_map(|list| list.lines().map(|pid| pid.parse().unwrap()).collect::<Vec<u32>>());
        pids.filter_map(|pid| {
            Some((pid, fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().into()))
        })
        .collect()
    }

    pub fn child_cgroups(&self) -> Vec<PathBuf> {
        cgroups_from(&self.cgroup).split_off(1)
    }

    pub(crate) fn root(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.namespaces.root.as_raw_fd()).into()
    }

    /// `listen` opens sockets and spawns the tasks that serve them.
    pub(crate) fn serve(&self, listen: impl FnOnce() + Send) -> Servers {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        self.enter(|| runtime.block_on(async { listen() }));
        let (_stop, stopped) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || runtime.block_on(stopped));
        Servers { _stop }
    }

    fn ip(&self, lines: &str) {
        self.sh("ip -batch -").input(lines).succeeds();
    }

    /// No link is up yet, so nothing has been sent.
    fn assert_sealed(&self) {
        let machine = fs::metadata("/proc/self/ns/net").unwrap().ino();
        assert_ne!(
            self.namespaces.network.metadata().unwrap().ino(),
            machine,
            "the lab is not sealed"
        );
        let links: Vec<Value> =
            serde_json::from_str(&self.sh("ip -json link").succeeds().stdout).unwrap();
        for link in links {
            let is_up = link["flags"].as_array().unwrap().contains(&"UP".into());
            let leads_elsewhere = link.get("link_netnsid").is_some() && link["ifname"] != "wire";
            assert!(!is_up && !leads_elsewhere, "the lab is not sealed: {link}");
        }
    }
}

impl Namespaces {
    /// Moves a new process onto the host. It makes only system calls.
    pub(crate) fn enter(&self) -> io::Result<()> {
        self.cgroups.iter().try_for_each(|cgroup| rustix::io::write(cgroup, b"0").map(drop))?;
        self.enter_network()?;
        Ok(thread::move_into_link_name_space(self.mounts.as_fd(), Some(LinkNameSpaceType::Mount))?)
    }

    fn enter_network(&self) -> io::Result<()> {
        Ok(thread::move_into_link_name_space(
            self.network.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?)
    }
}

#[expect(unsafe_code, reason = "unsharing the descriptor table would be unsafe")]
fn unshare(namespace: UnshareFlags) {
    // SAFETY: callers pass only the mount or the network namespace.
    unsafe { thread::unshare_unsafe(namespace) }.unwrap();
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// `top` and all beneath it, parents first.
fn cgroups_from(top: &Path) -> Vec<PathBuf> {
    let children =
        fs::read_dir(top).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    [top.to_owned()]
        .into_iter()
        .chain(children.flat_map(|child| cgroups_from(&child.path())))
        .collect()
}
