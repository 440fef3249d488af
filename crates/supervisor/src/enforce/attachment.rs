//! What was attached, as it is stored: all that a later agent needs to adopt the sandbox.

use crate::{
    state::directory::{SPARE_ENDING, StateDir},
    systemd::UnitName,
};
use anyhow::Result;
use egress_audit::SANDBOX_ENDING;
use egress_common::Role;
use egress_config::PolicyFlags;
use egress_ipc::ca::CaId;
use egress_policy::{InterfacePattern, SandboxName};
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

pub type Attachments = BTreeMap<SandboxName, Attachment>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    pub id: u32,
    /// Determines the placeholders.
    pub salt: String,
    /// The one that was current when it was made.
    #[serde(default)]
    pub ca: Option<CaId>,
    pub policy: PolicyFlags,
    pub targets: Targets,
    /// Its teardown has begun, so it stays sealed and is served no more.
    #[serde(default)]
    pub has_ended: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Targets {
    /// Directories, those of the units' slice among them.
    pub cgroups: BTreeSet<PathBuf>,
    pub units: BTreeSet<UnitName>,
    pub interfaces: BTreeSet<InterfacePattern>,
    /// Each with its bridge.
    pub docker_networks: BTreeMap<String, InterfacePattern>,
    /// Where the Docker daemon of those networks runs.
    pub daemon_cgroups: BTreeSet<PathBuf>,
    /// The socket of the Docker daemon that it has a filter for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub docker_socket: Option<PathBuf>,
    /// It comes to the explicit proxy, and nothing here forces it to.
    #[serde(default)]
    pub explicit: bool,
}

impl Attachment {
    pub fn load_all(state: &StateDir) -> Result<Attachments> {
        let (attachments, damage) = Self::load_readable(state)?;
        damage.map_or(Ok(attachments), Err)
    }

    /// Those that can be read, and what is wrong with the first that cannot.
    pub fn load_readable(state: &StateDir) -> Result<(Attachments, Option<anyhow::Error>)> {
        let load = |name: &str| {
            anyhow::Ok((name.parse().map_err(anyhow::Error::msg)?, Self::load(state, name)?))
        };
        let (good, bad): (Vec<_>, Vec<_>) = state
            .names_ending_in(SANDBOX_ENDING)?
            .iter()
            .map(|name| load(name))
            .partition(Result::is_ok);
        Ok((good.into_iter().flatten().collect(), bad.into_iter().find_map(Result::err)))
    }

    /// Stores it, or with `None` forgets it. A copy without its original counts for nothing.
    pub fn store(state: &StateDir, name: &SandboxName, attachment: Option<&Self>) -> Result<()> {
        let [file, spare] = files(name.as_str());
        let Some(attachment) = attachment else {
            return state.remove(&file).and_then(|()| state.remove(&spare));
        };
        let text = serde_json::to_string_pretty(attachment)?;
        state.write_private(&spare, &text).and_then(|()| state.write_private(&file, &text))
    }

    /// It reads none of them, so this works on damaged ones too.
    pub fn forget_all(state: &StateDir) -> Result<()> {
        let names = state.names_ending_in(SANDBOX_ENDING)?;
        names.iter().flat_map(|name| files(name)).try_for_each(|file| state.remove(&file))
    }

    /// Without it, a reboot would leave the sandbox open. So there are two copies, and each mends the other.
    fn load(state: &StateDir, name: &str) -> Result<Self> {
        let [file, spare] = files(name);
        let parse = |text: Option<String>| {
            anyhow::Ok((serde_json::from_str(text.as_deref().unwrap_or_default())?, text))
        };
        let [own, copy] = [&file, &spare].map(|file| state.read_private(file).and_then(parse));
        let ((attachment, text), stale) =
            match (own, copy) {
                (Ok(own), Ok(copy)) if own.1 == copy.1 => (own, None),
                (Ok(own), _) => (own, Some(&spare)),
                (Err(error), Ok(copy)) => {
                    sys::warn(format_args!("{file} is damaged ({error:#}), so its copy is used"));
                    (copy, Some(&file))
                }
                (Err(error), Err(_)) => return Err(error.context(format!(
                    "{file} in the state directory is damaged; restore it, or run `egress disable`"
                ))),
            };
        // On a full disk it must be sealed all the same, and the next load tries again.
        if let Some((stale, text)) = stale.zip(text) {
            drop(state.write_private(stale, &text));
        }
        Ok(attachment)
    }
}

fn files(name: &str) -> [String; 2] {
    [SANDBOX_ENDING, SPARE_ENDING].map(|ending| format!("{name}{ending}"))
}

impl Targets {
    pub fn add(&mut self, more: Self) {
        self.cgroups.extend(more.cgroups);
        self.units.extend(more.units);
        self.interfaces.extend(more.interfaces);
        self.docker_networks.extend(more.docker_networks);
        self.daemon_cgroups.extend(more.daemon_cgroups);
        self.docker_socket = more.docker_socket.or(self.docker_socket.take());
        self.explicit |= more.explicit;
    }

    pub fn all_cgroups(&self) -> impl Iterator<Item = (&Path, Role)> {
        let workers = self.cgroups.iter().map(|path| (path.as_path(), Role::OnHost));
        workers.chain(self.daemon_cgroups.iter().map(|path| (path.as_path(), Role::Daemon)))
    }

    pub fn all_interfaces(&self) -> impl Iterator<Item = &InterfacePattern> {
        self.interfaces.iter().chain(self.docker_networks.values())
    }

    pub fn need_sealing(&self) -> bool {
        self.all_cgroups().next().is_some() || self.has_interfaces()
    }

    pub fn has_interfaces(&self) -> bool {
        self.all_interfaces().next().is_some()
    }

    pub fn has_interface(&self, name: &str) -> bool {
        self.all_interfaces().any(|pattern| pattern.matches(name))
    }

    pub fn holds(&self, cgroup: &Path) -> bool {
        self.all_cgroups().any(|(path, _)| cgroup.starts_with(path))
    }

    /// Something that is in both. A flow must belong to one sandbox only.
    pub fn overlap(&self, other: &Self) -> Option<String> {
        let nested = |a: &Self, b: &Self| {
            a.all_cgroups()
                .find(|(path, _)| b.holds(path))
                .map(|(path, _)| path.display().to_string())
        };
        let shared = |a: &Self, b: &Self| {
            a.all_interfaces()
                .find(|pattern| b.has_interface(pattern.as_str()))
                .map(ToString::to_string)
        };
        let unit = self.units.intersection(&other.units).next().map(ToString::to_string);
        unit.or(nested(self, other))
            .or(nested(other, self))
            .or(shared(self, other))
            .or(shared(other, self))
    }

    /// A cgroup that lies within another of these, and so would meet the programs twice.
    pub fn nested_cgroup(&self) -> Option<&Path> {
        let mut all = self.all_cgroups().map(|(path, _)| path);
        all.find(|path| self.all_cgroups().filter(|(other, _)| path.starts_with(other)).count() > 1)
    }
}
