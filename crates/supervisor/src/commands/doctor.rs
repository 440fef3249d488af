//! `egress doctor`: tries each thing that egress needs of this host.

use super::prober;
use crate::{
    lifecycle,
    pki::{CaSet, Roots},
    proxy::ResolvedConfig,
    secrets::{SecretStore, SourceContext},
    state::{Locations, directory::StateDir, read_config},
};
use anyhow::{Context, Result, anyhow, ensure};
use egress_api::{Finding, Status};
use egress_common::{Ipv4, Role, Sandbox};
use egress_config::{Config, HostDns};
use egress_ipc::probe::Task;
use egress_kernel::{Cgroup, Names, NetNs, Programs, firewall};
use egress_policy::VariableName;
use egress_sys::{self as sys, Hierarchy, jail};
use jiff::Timestamp;
use rustix::mount::{FsOpenFlags, fsopen};
use std::{fs, path::Path};

const OLDEST_KERNEL: [u32; 2] = [6, 1];
const MIN_FREE_MIB: u64 = 64;

pub fn examine(locations: &Locations) -> Vec<Finding> {
    let locations = &lifecycle::running_locations().ok().flatten().unwrap_or(locations.clone());
    let status = lifecycle::status(locations);
    let has_interfaces =
        status.iter().flat_map(|status| &status.sandboxes).any(|one| one.targets.has_interfaces());
    let mut findings = kernel();
    findings.extend(firewalls(has_interfaces));
    findings.extend(state(&locations.state_dir));
    match read_config(locations) {
        Ok((config, environment)) => {
            let path = locations.config_path().display();
            let shown = if locations.has_config() {
                path.to_string()
            } else {
                format!("there is no {path}, so the defaults apply")
            };
            findings.push(Finding::passed("config", "file", shown));
            findings.push(Finding::of("config", "roots", roots(&config, &environment)));
            findings.extend(resolvers(&config));
            findings
                .extend(config.credentials.iter().map(|one| source(locations, &one.value.name)));
        }
        Err(error) => findings.push(Finding::of("config", "file", Err(error))),
    }
    findings.extend(agent(status));
    findings
}

fn kernel() -> Vec<Finding> {
    let file_system = |name: &str, needed_by: &str, option: &str| {
        let opened = fsopen(name, FsOpenFlags::FSOPEN_CLOEXEC);
        opened
            .map(|_| String::new())
            .map_err(|error| anyhow!("{error}; {needed_by} needs a kernel with {option}"))
    };
    let has_seccomp = fs::read_to_string("/proc/sys/kernel/seccomp/actions_avail")
        .is_ok_and(|actions| actions.contains("user_notif"));
    let seccomp =
        has_seccomp.then(String::new).context("egress needs a kernel with CONFIG_SECCOMP_FILTER");
    let landlock = if jail::has_landlock() {
        Finding::passed("kernel", "Landlock", "")
    } else {
        Finding::warning(
            "kernel",
            "Landlock",
            "it is off, so the proxy can read world-readable files; add `landlock` to the kernel's `lsm=`",
        )
    };
    let own_cgroup = Hierarchy::find().and_then(|hierarchy| hierarchy.directory_of("self"));
    let programs = own_cgroup.as_ref().ok().map(|own| ("eBPF programs", programs(own)));
    let checks =
        [("cgroup v2", own_cgroup.map(|own| format!("this process is in {}", own.display())))];
    let more = [
        ("bpffs", file_system("bpf", "the agent", "CONFIG_BPF_SYSCALL")),
        ("network namespaces", NetNs::create().map(|_| String::new())),
        ("overlayfs", file_system("overlay", "`egress run`", "CONFIG_OVERLAY_FS")),
        ("seccomp", seccomp),
    ];
    let tried = checks.into_iter().chain(programs).chain(more);
    [version()]
        .into_iter()
        .chain(tried.map(|(check, outcome)| Finding::of("kernel", check, outcome)))
        .chain([landlock])
        .chain(names())
        .collect()
}

/// `None` without cgroup v2, which another check reports.
fn names() -> Option<Finding> {
    Some(match Names::load(&Hierarchy::find().ok()?, 0) {
        Ok(_) => Finding::passed("kernel", "BTF", ""),
        Err(error) => Finding::warning(
            "kernel",
            "BTF",
            format!("{error} (this matters only for `attach --cgroup` and patterns of interfaces)"),
        ),
    })
}

/// Distributions bring later features to older kernels, so only the other checks can fail one.
fn version() -> Finding {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|number| number.parse::<u32>().ok());
    if numbers.take(2).ge(OLDEST_KERNEL) {
        return Finding::passed("kernel", "version", format!("Linux {release}"));
    }
    let advice = format!(
        "this is Linux {release}, and egress is tested only from 6.1 on; upgrade if anything fails"
    );
    Finding::warning("kernel", "version", advice)
}

/// They are attached to a new cgroup with nothing in it.
fn programs(own_cgroup: &Path) -> Result<String> {
    let path = own_cgroup.join(format!("egress-doctor-{}", sys::random_hex::<4>()?));
    let (mut programs, cgroup) = (Programs::load()?, Cgroup::create(&path)?);
    let attached = programs.attach(&cgroup, Sandbox::new(1, Role::Alone, 0, Ipv4::default()));
    Cgroup::remove(&path)?;
    attached.map(|_| "they load and attach".into())
}

/// Only interfaces need any of this, so without one a lack is just a warning.
fn firewalls(has_interfaces: bool) -> Vec<Finding> {
    let lack = |check, cause: String| {
        if has_interfaces {
            Finding::failed("firewall", check, cause)
        } else {
            Finding::warning(
                "firewall",
                check,
                format!(
                    "{cause} (this matters only for `attach --interface` and `--docker-network`)"
                ),
            )
        }
    };
    if let Err(error) = firewall::check_support() {
        return vec![lack("nft", format!("{error:#}"))];
    }
    let mut others: Vec<_> = (firewall::openings_needed()
        .unwrap_or_else(|error| vec![format!("{error:#}")]))
    .into_iter()
    .map(|opening| lack("other firewalls", opening))
    .collect();
    if fs::read_to_string("/proc/net/ip_tables_names").is_ok_and(|tables| tables.contains("filter"))
    {
        let fix = format!(
            "iptables-legacy is in use, and its rules cannot be checked; if it drops input, run `iptables-legacy -I INPUT -d {} -j ACCEPT`",
            firewall::GATEWAYS
        );
        others.push(Finding::warning("firewall", "other firewalls", fix));
    }
    if others.is_empty() {
        others.push(Finding::passed("firewall", "other firewalls", "none is in the way"));
    }
    [Finding::passed("firewall", "nft", "")].into_iter().chain(others).collect()
}

fn state(path: &Path) -> Vec<Finding> {
    let opened = match path.exists().then(|| StateDir::open(path)).transpose() {
        Ok(opened) => opened,
        Err(error) => return vec![Finding::of("state", "directory", Err(error))],
    };
    let space = || {
        let disk = rustix::fs::statvfs(path.ancestors().find(|one| one.exists()).unwrap_or(path))?;
        let free = (disk.f_bavail * disk.f_frsize) >> 20;
        ensure!(
            free >= MIN_FREE_MIB,
            "{} has {free} MiB free, and requests are refused once the audit log cannot be written; free some space",
            path.display()
        );
        Ok(format!("{} has {free} MiB free", path.display()))
    };
    vec![Finding::of("state", "directory", space()), ca(opened.as_ref())]
}

fn ca(state: Option<&StateDir>) -> Finding {
    match state.map(CaSet::read).transpose().map(Option::flatten) {
        Err(error) => Finding::of("state", "CA", Err(error)),
        Ok(None) => Finding::passed("state", "CA", "there is none yet; the first use makes one"),
        Ok(Some(cas)) if cas.is_due(Timestamp::now()) => {
            let expiry = cas.current.expiry();
            Finding::warning(
                "state",
                "CA",
                format!("it expires at {expiry}; its next use makes a new one"),
            )
        }
        Ok(Some(CaSet { old: Some(old), .. })) => {
            let fix = format!(
                "the old one signs for older sandboxes until {}; restart their workers, and run `egress setup --retire-ca`",
                old.expiry()
            );
            Finding::warning("state", "CA", fix)
        }
        Ok(Some(cas)) => {
            Finding::passed("state", "CA", format!("valid until {}", cas.current.expiry()))
        }
    }
}

fn roots(config: &Config, environment: &sys::Environment) -> Result<String> {
    let roots = Roots::read(config, environment)?;
    ensure!(
        !roots.files.is_empty(),
        "there are none, so no origin can be verified; install ca-certificates"
    );
    Ok(roots.system_path.map(|path| path.display().to_string()).unwrap_or_default())
}

fn resolvers(config: &Config) -> Vec<Finding> {
    let ask =
        |dns: HostDns| prober::send(Task::Resolvers(dns.unless(&config.resolvers)), None, None);
    let finding = |(check, outcome): (String, Result<(), String>)| match outcome {
        Ok(()) => Finding::passed("config", &check, "it answers"),
        Err(cause) => Finding::failed(
            "config",
            &check,
            format!("{cause}; name one that works under [dns] resolvers, or in /etc/resolv.conf"),
        ),
    };
    match HostDns::read().and_then(ask) {
        Ok(checks) => checks.into_iter().map(finding).collect(),
        Err(error) => vec![Finding::of("config", "resolvers", Err(error))],
    }
}

fn source(locations: &Locations, name: &VariableName) -> Finding {
    let fetch = |secrets| {
        let (config, environment) = read_config(locations)?;
        let is_leased = config
            .credentials
            .iter()
            .any(|one| one.value.name == *name && one.value.source.is_leased());
        let (roots, only) = (Roots::read(&config, &environment)?, std::slice::from_ref(name));
        ResolvedConfig::new(
            config,
            only,
            SourceContext::new(locations, environment),
            &roots,
            secrets,
        )?;
        Ok(if is_leased {
            "its source is set up; each sandbox gets its own key"
        } else {
            "its source gives a key"
        }
        .into())
    };
    Finding::of("config", &format!("credential {name}"), SecretStore::with(fetch))
}

fn agent(status: Result<Status>) -> Vec<Finding> {
    match status {
        Ok(status) if status.healthy => vec![Finding::passed("agent", "status", "it is healthy")],
        Ok(status) if !status.running && status.sandboxes.is_empty() => {
            vec![Finding::passed(
                "agent",
                "status",
                "it is not running, and `egress run` needs none",
            )]
        }
        Ok(status) => status
            .problems
            .iter()
            .map(|problem| Finding::failed("agent", "status", problem))
            .collect(),
        Err(error) => vec![Finding::of("agent", "status", Err(error))],
    }
}
