//! Stands in for `runc` on the PATH of a run's own daemon, and so sees every container and build
//! step, whichever way it was asked for. It gives each the CA and the placeholders.

use anyhow::{Context, Result, ensure};
use egress_ipc::docker::with_variables;
use egress_kernel::mount;
use nix::sched::{self, CloneFlags};
use rustix::mount::MountPropagationFlags;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

pub const WRAPPER: &str = "/run/egress/docker/bin/runc";
pub const SETTINGS: &str = "/run/egress/docker/settings.json";
/// As the daemon sees it, and as a container does. Nothing beneath `/dev` is ever part of a layer.
pub const TRUST: &str = "/run/egress/docker/trust";
pub const TRUST_INSIDE: &str = "/dev/egress";
/// A directory that the daemon has no more use for once this runs.
const PINS: &str = "/run/egress/docker/bin";

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub runc: PathBuf,
    pub workspace: PathBuf,
    pub variables: BTreeMap<String, String>,
}

/// Returns only if it fails.
pub fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let after = |flag: &str| {
        arguments.windows(2).find(|pair| pair[0] == flag).map(|pair| PathBuf::from(&pair[1]))
    };
    run(&arguments, after).inspect_err(|error| {
        // This is where the daemon looks for the cause. It has standard error too.
        let entry = json!({"level": "error", "msg": format!("egress: {error:#}")});
        let _ = after("--log").map(|log| fs::write(log, format!("{entry}\n")));
    })
}

fn run(arguments: &[OsString], after: impl Fn(&str) -> Option<PathBuf>) -> Result<()> {
    let settings: Settings = serde_json::from_slice(&fs::read(SETTINGS)?)?;
    if let Some(bundle) = after("--bundle") {
        edit(&bundle.join("config.json"), |spec| equip(spec, &settings))?;
    }
    // An exec's variables come from the daemon, which knows nothing of ours.
    if let Some(process) = after("--process") {
        edit(&process, |process| {
            process["env"] = with_variables(&process["env"], &settings.variables);
            Ok(())
        })?;
    }
    Err(Command::new(&settings.runc).args(arguments).exec()).context("cannot start runc")
}

pub fn is_called_as_runc(program: Option<OsString>) -> bool {
    program.is_some_and(|program| Path::new(&program).file_name() == Path::new(WRAPPER).file_name())
}

fn edit(path: &Path, change: impl FnOnce(&mut Value) -> Result<()>) -> Result<()> {
    let mut document: Value = serde_json::from_slice(&fs::read(path)?)?;
    ensure!(document.is_object(), "{} is not an object", path.display());
    change(&mut document)?;
    Ok(fs::write(path, document.to_string())?)
}

fn equip(spec: &mut Value, settings: &Settings) -> Result<()> {
    // A Dockerfile can ask BuildKit for the daemon's network, and the filter never sees that.
    let namespaces = spec["linux"]["namespaces"].as_array().context("it has no namespaces")?;
    for kind in ["network", "pid"] {
        ensure!(
            namespaces.iter().any(|one| one["type"] == kind),
            "refused: a container shares no {kind} namespace with the host"
        );
    }
    spec["process"]["env"] = with_variables(&spec["process"]["env"], &settings.variables);
    let mounts = spec["mounts"].as_array_mut().context("it has no mounts")?;
    pin_binds(mounts, &settings.workspace)?;
    mounts.push(json!({"destination": TRUST_INSIDE, "type": "bind", "source": TRUST, "options": ["rbind", "ro", "nosuid", "nodev"]}));
    Ok(())
}

/// The filter checked these paths when the container was made, and the worker may have put a symlink
/// there since. Each is checked again, and mounted where only this `runc` sees it and nobody can swap it.
fn pin_binds(mounts: &mut [Value], workspace: &Path) -> Result<()> {
    let is_bind = |mount: &&mut Value| {
        mount["source"].as_str().is_some_and(|source| Path::new(source).starts_with(workspace))
    };
    for (index, bind) in mounts.iter_mut().filter(is_bind).enumerate() {
        if index == 0 {
            sched::unshare(CloneFlags::CLONE_NEWNS)?;
            rustix::mount::mount_change(
                "/",
                MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
            )?;
            mount::empty_directory(Path::new(PINS), 0o755)?;
        }
        let (source, pin) = (
            Path::new(bind["source"].as_str().unwrap_or_default()),
            Path::new(PINS).join(index.to_string()),
        );
        let real = source.canonicalize().ok().filter(|real| real.starts_with(workspace));
        let real = real
            .with_context(|| format!("refused: {source:?} no longer leads into the workspace"))?;
        mount::attach_at(mount::copy(mount::locate(&real)?)?, &pin)?;
        bind["source"] = json!(pin);
    }
    Ok(())
}
