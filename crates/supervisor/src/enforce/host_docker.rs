//! What it takes to confine a network of the host's Docker daemon.
//!
//! The bridge is not enough: the daemon pulls images, and may forward its containers' DNS queries,
//! from the host's namespace. So its own cgroup joins the sandbox.

use super::{Enforcer, Targets, sockets};
use crate::{
    secrets::command,
    systemd::{self, UnitName},
};
use anyhow::{Context, Result, bail, ensure};
use egress_ipc::docker::LABEL;
use egress_kernel::{NetNs, netlink::Link};
use egress_policy::{InterfacePattern, SandboxName};
use egress_sys::{self as sys, Hierarchy};
use procfs_core::{FromRead, process::Stat};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};
use serde_json::Value;
use std::{
    fs,
    os::{
        fd::OwnedFd,
        unix::{fs::MetadataExt, net::UnixDatagram},
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// Adds `networks` and their daemon to `targets`. Returns the daemon's unit, if it has one.
pub fn add(
    sandbox: &SandboxName,
    networks: &[String],
    targets: &mut Targets,
    hierarchy: &Hierarchy,
) -> Result<Option<UnitName>> {
    if networks.is_empty() {
        return Ok(None);
    }
    for network in networks {
        let bridge = bridge_of(network)
            .with_context(|| format!("cannot use the Docker network {network:?}"))?;
        targets.docker_networks.insert(network.clone(), bridge);
    }
    let [cgroup] = &daemon_cgroups(hierarchy)[..] else {
        bail!(
            "--docker-network needs exactly one dockerd on the host's network; for rootless Docker, attach its cgroup with --cgroup"
        );
    };
    ensure!(
        !hierarchy.directory_of("self")?.starts_with(cgroup),
        "dockerd's pulls cannot be confined, since its cgroup {} holds other programs too; start it in a cgroup of its own",
        cgroup.display()
    );
    let unit =
        cgroup.file_name().and_then(|name| name.to_str()).filter(|name| name.ends_with(".service"));
    let unit: Option<UnitName> = unit.map(str::parse).transpose().map_err(anyhow::Error::msg)?;
    let slice =
        unit.as_ref().map(|_| hierarchy.resolve(&systemd::daemon_slice(sandbox))).transpose()?;
    if !slice.as_ref().is_some_and(|slice| cgroup.starts_with(slice)) {
        targets.daemon_cgroups.insert(cgroup.clone());
    }
    targets.daemon_cgroups.extend(slice);
    Ok(unit)
}

/// On any network but the default one, dockerd answers a container's DNS from a socket in that
/// container's namespace. It may forward from the host's, unless the container has servers of its own.
pub fn check_resolver(network: &NetNs) -> Result<()> {
    let (table, cookie) = network.enter(|| {
        let table = fs::read_to_string("/proc/thread-self/net/udp")?;
        Ok((table, sys::namespace_cookie(UnixDatagram::unbound()?)?))
    })?;
    // A new pod has no UDP socket, which spares a search of every process.
    let has_udp = table.lines().count() > 1;
    if !(has_udp && daemons().any(|daemon| sockets::holds_one_in(daemon.pid as u32, cookie))) {
        return Ok(());
    }
    let running = sys::output(Command::new("docker").args(["ps", "--quiet"]))?;
    let format = "--format={{if .HostConfig.Dns}}/proc/{{.State.Pid}}/ns/net{{end}}";
    // Its status says only whether one of them has gone meanwhile.
    let with_servers = Command::new("docker")
        .args(["container", "inspect", format])
        .args(running.lines())
        .output()?;
    let own = rustix::fs::fstat(network)?.st_ino;
    ensure!(
        String::from_utf8_lossy(&with_servers.stdout)
            .lines()
            .any(|path| fs::metadata(path).is_ok_and(|found| found.ino() == own)),
        "dockerd would forward its DNS queries from the host, unchecked; start it with `--dns 192.0.2.53`, which egress then answers, or attach its network with --docker-network"
    );
    Ok(())
}

/// Removes those on the sandbox's networks, and all that was made through its filter.
pub fn remove_containers(sandbox: &SandboxName, targets: &Targets) -> Result<()> {
    let socket = targets.docker_socket.as_deref();
    // A daemon that was in the sandbox has taken its containers with it.
    if targets.docker_networks.is_empty()
        && socket.is_none_or(|socket| connect(socket).is_err_and(|error| error != Errno::AGAIN))
    {
        return Ok(());
    }
    let docker = |arguments: &[&str]| {
        let host = socket.map(|socket| format!("--host=unix://{}", socket.display()));
        let mut docker = Command::new("docker");
        docker
            .args(host)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // It has a time limit, since the job can stop a daemon of its own.
        command::output(sys::run_as(&mut docker, None))
    };
    docker(&["version"])?;
    let label = format!("label={LABEL}={sandbox}");
    let on_networks = targets.docker_networks.keys().map(|network| format!("network={network}"));
    let containers = on_networks
        .chain([label.clone()])
        .map(|filter| (["container", "--all"], filter, &["--force", "--volumes"][..]));
    let others = ["network", "volume"].map(|kind| ([kind, "--quiet"], label.clone(), &[][..]));
    let remove = |([kind, flag], filter, flags): ([&str; 2], String, &[&str])| {
        let listed = docker(&[kind, "ls", "--quiet", flag, "--filter", &filter])?;
        let names: Vec<_> = listed.expose().lines().collect();
        if names.is_empty() {
            Ok(())
        } else {
            docker(&[&[kind, "rm"], flags, &["--"], &names].concat()).map(drop)
        }
    };
    containers.chain(others).map(remove).fold(Ok(()), Result::and)
}

/// It never waits, since a job can stop a daemon of its own and fill its queue.
fn connect(daemon: &Path) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(daemon)?).map(|()| socket)
}

/// A filter checks where containers run, but not what the daemon itself fetches for them.
fn unconfined_daemon(targets: &Targets, hierarchy: &Hierarchy) -> Option<String> {
    let socket = targets.docker_socket.as_ref()?;
    let peer = net::sockopt::socket_peercred(connect(socket).ok()?).ok()?;
    let pid = peer.pid.as_raw_nonzero();
    // From Docker 29.5 on, a rootless daemon is in the host's network namespace, with no power over it.
    let shares = |kind| sys::namespace_of(pid, kind) == sys::namespace_of("self", kind);
    let is_on_host = shares("net") && shares("user");
    let is_held = hierarchy
        .directory_of(pid)
        .is_ok_and(|cgroup| targets.cgroups.iter().any(|own| cgroup.starts_with(own)));
    let is_confined = if targets.docker_networks.is_empty() {
        is_held && !is_on_host
    } else {
        is_on_host && peer.uid.is_root()
    };
    (!is_confined).then(|| {
        format!(
            "the daemon at {} is not confined; for the host's, add --docker-network, and for a rootless one, its --cgroup and no network",
            socket.display()
        )
    })
}

pub fn hazards(targets: &Targets, links: &[Link], enforcer: &Enforcer) -> Vec<String> {
    let (hierarchy, is_held) =
        (&enforcer.hierarchy, |cgroup: &Path| targets.holds(cgroup) || enforcer.holds(cgroup));
    let filtered = unconfined_daemon(targets, hierarchy);
    if targets.docker_networks.is_empty() {
        return Vec::from_iter(filtered);
    }
    let daemons = daemon_cgroups(hierarchy);
    let strays = daemons.iter().filter(|cgroup| !targets.holds(cgroup));
    let strays = strays.map(|cgroup| {
        format!("dockerd now runs in {}, unconfined; attach its networks again", cgroup.display())
    });
    // A network that is made anew has another bridge.
    let gone = targets.docker_networks.iter().filter(|(_, bridge)| {
        !daemons.is_empty() && !links.iter().any(|link| bridge.matches(&link.name))
    });
    let gone = gone.map(|(network, _)| format!("the Docker network {network:?} has lost its bridge; attach it again, or add `--interface 'br-*'`"));
    let is_shim = |parent: i32| {
        Stat::from_file(format!("/proc/{parent}/stat"))
            .is_ok_and(|parent| parent.comm.starts_with("containerd-shim"))
    };
    let containers = on_hosts_network().filter(|process| is_shim(process.ppid));
    let loose = containers.filter(|process| {
        hierarchy.directory_of(process.pid).is_ok_and(|cgroup| !is_held(&cgroup))
    });
    let loose = loose.map(|process| {
        format!("process {} is an unconfined container on the host's network; give it a --cgroup-parent that is attached with --cgroup", process.pid)
    });
    strays.chain(gone).chain(loose).chain(filtered).collect()
}

fn bridge_of(network: &str) -> Result<InterfacePattern> {
    let found: Value = serde_json::from_str(&sys::output(
        Command::new("docker").args(["network", "inspect", "--", network]),
    )?)?;
    let found = &found[0];
    ensure!(
        found["Driver"] == "bridge",
        "it is no bridge; for the host network, give its containers a --cgroup-parent and attach that with --cgroup"
    );
    let bridge = egress_ipc::docker::bridge_of(found);
    bridge.context("docker did not name its bridge")?.parse().map_err(anyhow::Error::msg)
}

fn daemon_cgroups(hierarchy: &Hierarchy) -> Vec<PathBuf> {
    let mut cgroups: Vec<_> =
        daemons().filter_map(|process| hierarchy.directory_of(process.pid).ok()).collect();
    cgroups.dedup();
    cgroups
}

/// Each dockerd that root runs on the host's network.
fn daemons() -> impl Iterator<Item = Stat> {
    let is_roots = |process: &Stat| {
        fs::metadata(format!("/proc/{}", process.pid)).is_ok_and(|found| found.uid() == 0)
    };
    on_hosts_network().filter(move |process| process.comm == "dockerd" && is_roots(process))
}

fn on_hosts_network() -> impl Iterator<Item = Stat> {
    let hosts = sys::namespace_of("self", "net");
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes
        .filter(move |process| {
            sys::namespace_of(process.file_name().to_string_lossy(), "net") == hosts
        })
        .filter_map(|process| Stat::from_file(process.path().join("stat")).ok())
}
