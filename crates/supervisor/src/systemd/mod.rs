//! The agent's own units, and the drop-ins that keep other units in their sandboxes.

pub use egress_policy::UnitName;

use crate::state::{
    CONTROL_SOCKET, Locations,
    account::{self, ACCOUNT, READERS},
};
use anyhow::{Context, Result, ensure};
use egress_kernel::Cgroup;
use egress_policy::SandboxName;
use egress_sys::{self as sys, Hierarchy};
use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

const UNITS: &str = "/etc/systemd/system";
/// Where the tarball and the .deb put theirs, in the order in which systemd looks.
const PACKAGED_UNITS: [&str; 2] = ["/usr/local/lib/systemd/system", "/lib/systemd/system"];
const AGENT: &str = "egress.service";
const SEAL: &str = "egress-seal.service";
/// Late in the order of drop-ins, so that it has the last word.
const DROP_IN: &str = "zz-egress.conf";
const RETIRED: &str = "zz-egress-retired.conf";
const MARK: &str = "# Written by egress for the sandbox ";
const TOP_SLICE: &str = "egress.slice";
const INSTALLED: &str = "/usr/local/bin/egress";

/// The host's services, by their directories where they have one.
const HIDDEN: [&str; 8] = [
    "/run/containerd",
    "/run/dbus",
    "/run/docker.sock",
    "/run/egress/bpf",
    "/run/nscd",
    "/run/podman",
    "/run/systemd/private",
    "/run/user",
];

/// Returns what it did, a line each.
pub fn install(locations: &Locations) -> Result<Vec<String>> {
    let mut said = Vec::new();
    if nix::unistd::User::from_name(ACCOUNT)?.is_none() {
        let flags = [
            "--system",
            "--user-group",
            "--no-create-home",
            "--home-dir=/nonexistent",
            "--shell=/usr/sbin/nologin",
        ];
        sys::output(Command::new("useradd").args(flags).arg(ACCOUNT))?;
        said.push(format!("added the user {ACCOUNT}"));
    }
    if account::readers().is_none() {
        sys::output(Command::new("groupadd").args(["--system", READERS]))?;
        said.push(format!(
            "added the group {READERS}, whose members may read the status and the log"
        ));
    }
    said.extend(install_binary()?);
    write_unit(AGENT, include_str!("egress.service"), locations)?;
    write_unit(SEAL, include_str!("egress-seal.service"), locations)?;
    said.push(format!("enabled {AGENT} and {SEAL}"));
    systemctl(&["enable", "--quiet", AGENT, SEAL])?;
    reload()?;
    Ok(said)
}

/// Has each boot seal the sandboxes, whether or not the agent is installed. It says what it changes.
///
/// A failure is no reason to leave a worker unconfined now, so it is only told, here and by `status`.
pub fn seal_at_boot(locations: &Locations) {
    let enable = || {
        if command_line(locations).is_err()
            && let Some(note) = install_binary()?
        {
            sys::warn(note);
        }
        if write_unit(SEAL, include_str!("egress-seal.service"), locations)? {
            reload()?;
        }
        if is_open_after_boot() {
            systemctl(&["enable", "--quiet", SEAL])?;
            sys::warn(format_args!("enabled {SEAL}, which seals the sandboxes at each boot"));
        }
        anyhow::Ok(())
    };
    if is_running()
        && let Err(error) = enable()
    {
        sys::warn(format_args!("cannot set up {SEAL}: {error:#}"));
    }
}

/// Whether systemd runs this host and would not seal the sandboxes when it boots.
pub fn is_open_after_boot() -> bool {
    is_running() && !Path::new(UNITS).join("multi-user.target.wants").join(SEAL).exists()
}

/// Undoes [`seal_at_boot`], unless the agent is installed. Docker requires that unit, and would not
/// start once the binary was removed.
pub fn stop_sealing_at_boot() -> Result<()> {
    let unit = Path::new(UNITS).join(SEAL);
    if !unit.exists() || unit_in_force(AGENT).is_some() {
        return Ok(());
    }
    systemctl(&["disable", "--quiet", SEAL])?;
    fs::remove_file(unit)?;
    reload()
}

/// Copies this binary to a safe place if it is not in one, and then says so.
fn install_binary() -> Result<Option<String>> {
    let own = std::env::current_exe()?;
    if check_roots_alone(&own).is_ok() {
        return Ok(None);
    }
    let installed = Path::new(INSTALLED);
    installed.parent().map(check_roots_alone).transpose()?;
    sys::write_atomically(installed, &fs::read(own)?, 0o755)
        .with_context(|| format!("cannot write {INSTALLED}"))?;
    Ok(Some(format!("copied the binary to {INSTALLED}, where only root can change it")))
}

/// Whether the installed unit is the one to start for these locations.
pub fn manages(locations: &Locations) -> bool {
    let starts = |line: String| {
        unit_in_force(AGENT).is_some_and(|unit| unit.contains(&format!("={line} start")))
    };
    is_running() && command_line(locations).is_ok_and(starts)
}

pub fn start() -> Result<()> {
    systemctl(&["start", AGENT]).map_err(|error| {
        let log = sys::output(Command::new("journalctl").args([
            "--unit",
            AGENT,
            "--identifier=egress",
            "--lines=1",
            "--output=cat",
        ]));
        log.ok().filter(|cause| !cause.trim().is_empty()).map_or(error, |cause| {
            anyhow::anyhow!("{}", cause.trim().trim_start_matches("egress: "))
        })
    })
}

/// The cgroup of the slice for a sandbox's units. Unlike a service's own, it outlasts a restart.
pub fn slice(sandbox: &SandboxName) -> PathBuf {
    Path::new("/").join(TOP_SLICE).join(format!("egress-{}.slice", escaped(sandbox)))
}

pub fn daemon_slice(sandbox: &SandboxName) -> PathBuf {
    Path::new("/").join(TOP_SLICE).join(format!("egress-{}:dockerd.slice", escaped(sandbox)))
}

pub fn is_own_slice(cgroup: &Path) -> bool {
    cgroup.parent().is_some_and(|parent| parent.ends_with(TOP_SLICE))
}

/// Fails unless these can be confined for good, before anything is changed.
pub fn check(units: &[UnitName], cgroups: &[PathBuf], locations: &Locations) -> Result<()> {
    let is_fleeting = |cgroup: &&PathBuf| {
        cgroup.iter().any(|part| {
            Path::new(part).extension().is_some_and(|kind| kind == "service" || kind == "scope")
        })
    };
    if let Some(cgroup) = cgroups.iter().find(is_fleeting).filter(|_| is_running()) {
        anyhow::bail!(
            "systemd makes and removes {} itself; use --unit, or attach a slice",
            cgroup.display()
        );
    }
    if !units.is_empty() {
        ensure!(is_running(), "--unit needs systemd, which is not running; use --cgroup");
        command_line(locations)?;
    }
    Ok(())
}

/// A worker that is running is restarted, since only that takes it into the slice.
pub fn confine(
    sandbox: &SandboxName,
    workers: &[UnitName],
    daemon: Option<&UnitName>,
    locations: &Locations,
) -> Result<()> {
    let drop_in = |slice: PathBuf| {
        let text = include_str!("confined.conf").replace("@EGRESS@", &command_line(locations)?);
        anyhow::Ok(format!(
            "{MARK}{sandbox}\n{}",
            text.replace("@SLICE@", &slice.file_name().unwrap_or_default().to_string_lossy())
        ))
    };
    let own = [locations.state_dir.as_path(), locations.config_path(), Path::new("/etc/egress")];
    let hidden = HIDDEN.iter().chain(&[CONTROL_SOCKET]).map(Path::new).chain(own);
    let hidden: Vec<_> = hidden.map(|path| quoted(&format!("-{}", path.display()))).collect();
    let hardening = include_str!("hardened.conf").replace("@HIDDEN@", &hidden.join(" "));
    for unit in workers {
        write(&drop_in_path(unit), &(drop_in(slice(sandbox))? + &hardening))?;
        // There is none unless it has been torn down before.
        let _ = fs::remove_file(drop_in_path(unit).with_file_name(RETIRED));
    }
    daemon.map(|unit| write(&drop_in_path(unit), &drop_in(daemon_slice(sandbox))?)).transpose()?;
    // After a reboot the drop-ins need it, whether or not the agent is installed.
    write_unit(SEAL, include_str!("egress-seal.service"), locations)?;
    reload()?;
    let hierarchy = Hierarchy::find()?;
    for stray in strays(sandbox, workers, &hierarchy)? {
        systemctl(&[
            "try-restart",
            "--",
            &stray.file_name().unwrap_or_default().to_string_lossy(),
        ])?;
    }
    let left = problems(sandbox, workers, &hierarchy)?;
    ensure!(left.is_empty(), "{}", left.join("\n"));
    Ok(())
}

/// What keeps `units` from being confined.
pub fn problems(
    sandbox: &SandboxName,
    units: &[UnitName],
    hierarchy: &Hierarchy,
) -> Result<Vec<String>> {
    let bare = units.iter().filter(|unit| !drop_in_path(unit).exists());
    let bare = bare.map(|unit| format!("{unit} has lost its drop-in; attach it again"));
    let stray = |cgroup: PathBuf| {
        format!(
            "processes still run unconfined in {0}; end them with `echo 1 > {0}/cgroup.kill`",
            cgroup.display()
        )
    };
    Ok(bare.chain(strays(sandbox, units, hierarchy)?.into_iter().map(stray)).collect())
}

/// The cgroups outside the slice in which one of `units`, or an instance of one, has processes.
fn strays(
    sandbox: &SandboxName,
    units: &[UnitName],
    hierarchy: &Hierarchy,
) -> Result<Vec<PathBuf>> {
    let is_theirs = |name: &str| {
        units.iter().map(ToString::to_string).any(|unit| {
            name == unit
                || unit
                    .strip_suffix("@.service")
                    .is_some_and(|stem| name.starts_with(&format!("{stem}@")))
        })
    };
    let (own, mut slices, mut found) =
        (hierarchy.resolve(&slice(sandbox))?, vec![hierarchy.resolve(Path::new("/"))?], Vec::new());
    while let Some(slice) = slices.pop().filter(|_| !units.is_empty()) {
        for entry in
            fs::read_dir(slice).into_iter().flatten().flatten().filter(|entry| entry.path() != own)
        {
            match entry.file_name().to_string_lossy() {
                name if name.ends_with(".slice") => slices.push(entry.path()),
                name if is_theirs(&name) && !Cgroup::processes(&entry.path()).is_empty() => {
                    found.push(entry.path())
                }
                _ => {}
            }
        }
    }
    Ok(found)
}

fn drop_in_path(unit: &UnitName) -> PathBuf {
    Path::new(UNITS).join(format!("{unit}.d/{DROP_IN}"))
}

fn unit_in_force(name: &str) -> Option<String> {
    let mut directories = [UNITS].into_iter().chain(PACKAGED_UNITS);
    directories.find_map(|directory| fs::read_to_string(Path::new(directory).join(name)).ok())
}

/// A package's own stays in force if it is the same, so that an upgrade replaces it. Returns whether it wrote.
fn write_unit(name: &str, template: &str, locations: &Locations) -> Result<bool> {
    let text = template.replace("@EGRESS@", &command_line(locations)?);
    if unit_in_force(name).as_ref() == Some(&text) {
        Ok(false)
    } else {
        write(&Path::new(UNITS).join(name), &text).map(|()| true)
    }
}

/// Removes one sandbox's drop-ins, or all.
pub fn release(sandbox: Option<&SandboxName>) -> Result<()> {
    let mark = format!("{MARK}{}", sandbox.map(|name| format!("{name}\n")).unwrap_or_default());
    let directories = fs::read_dir(UNITS).into_iter().flatten().flatten().map(|entry| entry.path());
    let ours: Vec<_> = directories
        .filter(|directory| {
            fs::read_to_string(directory.join(DROP_IN)).is_ok_and(|text| text.starts_with(&mark))
        })
        .collect();
    for directory in &ours {
        fs::remove_file(directory.join(DROP_IN))?;
        // It stays if it holds other drop-ins.
        let _ = fs::remove_dir(directory);
    }
    if ours.is_empty() { Ok(()) } else { reload() }
}

/// Stops them, and keeps anything from starting them again, when nothing may confine them.
pub fn retire(units: &BTreeSet<UnitName>) -> Result<()> {
    let retire = |unit: &UnitName| {
        let (name, bar) = (unit.to_string(), drop_in_path(unit).with_file_name(RETIRED));
        let barred = write(&bar, include_str!("retired.conf")).and_then(|()| reload());
        let stop = || systemctl(&["stop", "--", &name.replace("@.service", "@*.service")]);
        barred.and(systemctl(&["disable", "--", &name])).and(if is_running() {
            stop()
        } else {
            Ok(())
        })
    };
    units.iter().map(retire).fold(Ok(()), Result::and)
}

fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

fn reload() -> Result<()> {
    if is_running() { systemctl(&["daemon-reload"]) } else { Ok(()) }
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    sys::output(Command::new("systemctl").args(arguments)).map(drop)
}

fn write(path: &Path, text: &str) -> Result<()> {
    sys::write_public(path, text.as_bytes())
}

/// systemd runs it as root, so it must be a binary that nobody else can replace.
fn command_line(locations: &Locations) -> Result<String> {
    let own = std::env::current_exe()?;
    let binary = match check_roots_alone(&own) {
        Ok(()) => own,
        // A link could lead there by way of another, which someone else can change.
        Err(_)
            if let Ok(real) = Path::new(INSTALLED).canonicalize()
                && check_roots_alone(&real).is_ok() =>
        {
            real
        }
        Err(error) => anyhow::bail!("{error}, or `egress install`"),
    };
    let config = locations.config.iter().flat_map(|config| [Path::new("--config"), config]);
    let words = [binary.as_path(), Path::new("--state-dir"), &locations.state_dir]
        .into_iter()
        .chain(config);
    Ok(words
        .map(|word| quoted(&word.to_string_lossy().replace('$', "$$")))
        .collect::<Vec<_>>()
        .join(" "))
}

/// A group counts as others, even root's. An ACL that lets anyone write shows in the group's bits.
fn check_roots_alone(path: &Path) -> Result<()> {
    let real = path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
    for part in path.ancestors().chain(real.ancestors()) {
        let found = part.metadata()?;
        ensure!(
            found.uid() == 0 && found.mode() & 0o022 == 0,
            "others than root can change {0}, and systemd would run their binary as root; run `chown root {0}` and `chmod go-w {0}`",
            part.display()
        );
    }
    Ok(())
}

/// In a slice's name, a hyphen separates the levels.
fn escaped(sandbox: &SandboxName) -> String {
    sandbox.as_str().replace('-', "\\x2d")
}

fn quoted(word: &str) -> String {
    let is_plain =
        word.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '/' | '-' | '_' | '.'));
    if is_plain {
        word.into()
    } else {
        serde_json::Value::from(word.replace('%', "%%")).to_string()
    }
}
