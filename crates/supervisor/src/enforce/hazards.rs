//! Ways out that neither the eBPF programs nor nftables can cover. `attach` refuses them, and
//! `status` reports those that appear later. Each message ends in its fix.

use super::{Enforcer, Targets, host_docker, sockets};
use crate::systemd;
use anyhow::Result;
use egress_kernel::{
    Cgroup, NetNs, Shortcuts,
    netlink::{self, Link},
};
use egress_sys as sys;
use procfs_core::{FromRead, process::Status};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags},
    thread::CapabilitySet,
};
use std::{
    collections::HashSet,
    fs::{self, File, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
};

/// Each lets a process open a packet socket, change the rules, or act through an unconfined process.
const POWERS: [(CapabilitySet, &str); 6] = [
    (CapabilitySet::NET_RAW, "CAP_NET_RAW"),
    (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
    (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN"),
    (CapabilitySet::SYS_MODULE, "CAP_SYS_MODULE"),
    (CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE"),
    (CapabilitySet::BPF, "CAP_BPF"),
];

/// Services of the host that resolve names or start processes for whoever asks.
const SERVICE_SOCKETS: [&str; 7] = [
    "/run/containerd/containerd.sock",
    "/run/dbus/system_bus_socket",
    "/run/docker.sock",
    "/run/nscd/socket",
    "/run/podman/podman.sock",
    "/run/systemd/private",
    "/run/systemd/resolve/io.systemd.Resolve",
];

const WRITE: u32 = 0o2;

struct Process {
    pid: u32,
    status: Status,
}

/// Those that can be seen before anything is attached.
pub fn of_targets(
    targets: &Targets,
    enforcer: &Enforcer,
    shortcuts: &mut Shortcuts,
) -> Result<Vec<String>> {
    // A node may have hundreds of containers, and `containers::find` has checked each.
    if targets.all_cgroups().next().is_none() && !targets.has_interfaces() {
        return Ok(Vec::new());
    }
    let (links, mut found) = (netlink::links()?, Vec::new());
    let is_guarded = |link: &Link| {
        targets.has_interface(&link.name)
            || targets.container.as_ref().is_some_and(|own| own.index == link.index)
            || enforcer.attachments.values().any(|one| one.targets.has_interface(&link.name))
    };
    let mut namespaces = HashSet::from([sys::namespace_of("self", "net")]);
    for cgroup in &targets.cgroups {
        for process in Cgroup::processes(cgroup).into_iter().filter_map(Process::read) {
            let is_first_in_namespace = namespaces.insert(sys::namespace_of(process.pid, "net"));
            let link =
                is_first_in_namespace.then(|| process.open_link(&links, &is_guarded)).flatten();
            let hazards = [
                process.powers(),
                process.can_leave(cgroup, enforcer),
                process.service_socket(cgroup),
                link,
            ];
            found.extend(hazards.into_iter().flatten().map(|hazard| format!("{process} {hazard}")));
        }
    }
    found.extend(links.iter().filter_map(|link| of_link(link, &links, targets)));
    found.extend(ahead_of_firewall(targets, &links, &is_guarded, shortcuts)?);
    found.extend(of_later_namesakes(targets, enforcer));
    found.extend(host_docker::hazards(targets, &links, enforcer));
    Ok(found)
}

/// Those that show only once the programs are attached.
pub fn of_sockets(targets: &Targets, enforcer: &mut Enforcer) -> Vec<String> {
    let processes = targets.cgroups.iter().flat_map(|cgroup| Cgroup::processes(cgroup));
    let namespace = enforcer.namespace();
    let holders =
        processes.filter(|pid| sockets::holds_uncovered(*pid, &mut enforcer.programs, namespace));
    let hazard = "holds a packet socket, or a socket that was made in another cgroup; start it inside this one";
    holders.filter_map(Process::read).map(|process| format!("{process} {hazard}")).collect()
}

/// Where a cgroup or an interface that is made later would not be known by its name.
fn of_later_namesakes(targets: &Targets, enforcer: &Enforcer) -> Vec<String> {
    // A unit has its slice sealed before each start.
    let cgroups = targets.cgroups.iter().filter(|path| !systemd::is_own_slice(path));
    let cgroups = cgroups.filter_map(|path| {
        let why = enforcer.cgroups.check(path).err()?;
        Some(format!("{} would be open if it were made anew: {why:#}", path.display()))
    });
    let patterns = targets.all_interfaces().filter(|pattern| pattern.exact().is_none());
    let patterns = patterns.filter_map(|pattern| {
        let why = enforcer.cgroups.names().err()?;
        Some(format!("a new {pattern} could reach the host after a flush of nftables: {why:#}"))
    });
    cgroups.chain(patterns).collect()
}

/// Whatever takes the packets of an attached interface, or of its ports, before our table sees them.
fn ahead_of_firewall(
    targets: &Targets,
    links: &[Link],
    is_guarded: &impl Fn(&Link) -> bool,
    shortcuts: &mut Shortcuts,
) -> Result<Vec<String>> {
    let mut found = Vec::new();
    let carrying = links.iter().filter(|link| targets.has_interface(&arrival(link, links).name));
    for link in carrying {
        let name = link.name.escape_debug();
        found.extend(shortcuts.at(link)?.map(|shortcut| {
            format!("{name} has {shortcut}, which can forward its packets ahead of the firewall; remove that, or give the workers another interface")
        }));
        // A VLAN or a macvlan on it, or the other end of a port.
        let takes_frames = |other: &&Link| {
            let is_mere_peer = other.kind.as_deref() == Some("veth") && link.controller.is_none();
            other.local_peer == Some(link.index) && other.has_carrier && !is_mere_peer
        };
        let outlets = links.iter().filter(takes_frames).map(|other| arrival(other, links));
        found.extend(outlets.filter(|outlet| !is_guarded(outlet)).map(|outlet| {
            let outlet = outlet.name.escape_debug();
            format!("{outlet} takes frames from {name}; remove it, or add `--interface {outlet}`")
        }));
    }
    Ok(found)
}

/// Where the packets that come in at `link` are routed from: its bridge, or else itself.
fn arrival<'a>(link: &'a Link, links: &'a [Link]) -> &'a Link {
    links.iter().find(|bridge| Some(bridge.index) == link.controller).unwrap_or(link)
}

fn of_link(link: &Link, links: &[Link], targets: &Targets) -> Option<String> {
    let name = link.name.escape_debug();
    let bridge = links.iter().find(|other| Some(other.index) == link.controller);
    match (targets.has_interface(&link.name), bridge) {
        (true, Some(bridge)) if !targets.has_interface(&bridge.name) => Some(format!(
            "{name} is a port of {0}, where its packets arrive; attach {0}",
            bridge.name.escape_debug()
        )),
        (true, _) if carries_default_route(&link.name) => {
            Some(format!("{name} is the host's own way out; attach the workers' interface"))
        }
        (_, Some(bridge))
            if targets.has_interface(&bridge.name)
                && !matches!(link.kind.as_deref(), Some("veth" | "tun" | "dummy")) =>
        {
            Some(format!(
                "{name} takes frames off the bridge {} unrouted; remove it from the bridge",
                bridge.name.escape_debug()
            ))
        }
        _ => None,
    }
}

fn carries_default_route(interface: &str) -> bool {
    let routes = procfs_core::net::RouteEntries::from_file("/proc/net/route");
    routes.is_ok_and(|all| {
        all.0.iter().any(|route| route.iface == interface && route.mask.is_unspecified())
    })
}

impl Process {
    /// `None` if it has ended.
    fn read(pid: u32) -> Option<Self> {
        let text = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = Status::from_read(String::from_utf8_lossy(&text).as_bytes()).ok()?;
        sys::namespace_of(pid, "net").map(|_| Self { pid, status })
    }

    fn shares(&self, kind: &str) -> bool {
        sys::namespace_of(self.pid, kind) == sys::namespace_of("self", kind)
    }

    /// Those held in a user namespace, as in rootless Docker, give no power over the host.
    fn powers(&self) -> Option<String> {
        let mut held = CapabilitySet::from_bits_retain(if self.shares("user") {
            self.status.capprm
        } else {
            0
        });
        if !self.shares("net") {
            held -= CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN;
        }
        let names: Vec<_> = POWERS
            .iter()
            .filter(|(power, _)| held.contains(*power))
            .map(|(_, name)| *name)
            .collect();
        (!names.is_empty()).then(|| {
            format!("has {}; start it without, or attach its unit with --unit", names.join(", "))
        })
    }

    /// Moving takes the right to write `cgroup.procs` of a cgroup above both ends.
    fn can_leave(&self, cgroup: &Path, enforcer: &Enforcer) -> Option<String> {
        let mounted = enforcer.hierarchy.writable_for(self.pid).ok()?;
        let mut above = cgroup
            .ancestors()
            .skip(1)
            .filter(|above| mounted.iter().any(|top| above.starts_with(top)));
        let open = above.find(|above| {
            above.join("cgroup.procs").metadata().is_ok_and(|found| self.may_write(&found))
        })?;
        Some(format!(
            "can leave its cgroup through {}; make cgroups read-only for it, or attach its unit with --unit",
            open.display()
        ))
    }

    fn service_socket(&self, cgroup: &Path) -> Option<String> {
        let root = File::open(format!("/proc/{}/root", self.pid)).ok()?;
        let is_reachable = |path: &&str| {
            let seen = rustix::fs::openat2(
                &root,
                *path,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::IN_ROOT,
            );
            let seen = seen.ok().and_then(|seen| File::from(seen).metadata().ok());
            seen.zip(fs::metadata(path).ok()).is_some_and(|(seen, hosts)| {
                (seen.dev(), seen.ino()) == (hosts.dev(), hosts.ino()) && self.may_write(&hosts)
            })
        };
        let users = ["bus", "systemd/private"]
            .map(|socket| format!("/run/user/{}/{socket}", self.status.euid));
        // A user's own manager is no way out if it is in the sandbox too.
        let is_inside = cgroup.join(format!("user@{}.service", self.status.euid)).exists();
        let users = if is_inside { &[] } else { &users[..] };
        let socket = SERVICE_SOCKETS
            .into_iter()
            .chain(users.iter().map(String::as_str))
            .find(is_reachable)?;
        Some(format!(
            "can reach the host's {socket}; hide it with a mount, or attach its unit with --unit"
        ))
    }

    /// A link of its network namespace that leads to the host's and is not guarded there.
    fn open_link(&self, hosts: &[Link], is_guarded: &impl Fn(&Link) -> bool) -> Option<String> {
        let network = NetNs::open(format!("/proc/{}/ns/net", self.pid)).ok()?;
        network.enter(netlink::links).ok()?.into_iter().find_map(|link| {
            match link.kind.as_deref() {
                Some("veth") => {
                    let end = hosts.iter().find(|end| {
                        Some(end.index) == link.foreign_peer && end.foreign_peer == Some(link.index)
                    })?;
                    let arrival = arrival(end, hosts);
                    (!is_guarded(arrival) && !is_guarded(end)).then(|| {
                        format!(
                            "has a veth that leads to {0}; add `--interface {0}`",
                            arrival.name.escape_debug()
                        )
                    })
                }
                kind => {
                    let is_hardware = kind.is_none() && !link.is_loopback;
                    let borrows_hosts = link.foreign_peer.is_some() && self.shares("user")
                        || kind == Some("wireguard") && self.shares("user");
                    (is_hardware || borrows_hosts).then(|| {
                        format!(
                            "has the link {}, which passes the host by; give it a veth",
                            link.name.escape_debug()
                        )
                    })
                }
            }
        })
    }

    fn may_write(&self, file: &Metadata) -> bool {
        let is_in_group =
            file.gid() == self.status.egid || self.status.groups.contains(&file.gid());
        // The owner can give itself the right.
        self.status.euid == file.uid()
            || file.mode() >> if is_in_group { 3 } else { 0 } & WRITE != 0
    }
}

impl std::fmt::Display for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "process {} ({})", self.pid, self.status.name.escape_default())
    }
}
