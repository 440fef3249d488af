//! What was attached, as it is stored: all that a later agent needs to adopt the sandbox.

use crate::state::directory::{DECISIONS_ENDING, SPARE_ENDING, StateDir};
use anyhow::Result;
use egress_api::{Maker, SandboxStatus, Targets};
use egress_audit::SANDBOX_ENDING;
use egress_config::PolicyFlags;
use egress_ipc::ca::CaId;
use egress_policy::SandboxName;
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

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

impl Attachment {
    /// Returns what is known of it without an agent.
    pub fn status(&self, name: &SandboxName) -> SandboxStatus {
        SandboxStatus {
            name: name.clone(),
            made_by: Maker::Attach,
            forced: !self.targets.explicit,
            mode: None,
            ended: self.has_ended,
            targets: self.targets.clone(),
            rejected_packets: None,
        }
    }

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
        let Some(attachment) = attachment else { return Self::forget(state, name.as_str()) };
        let [file, spare] = files(name.as_str());
        let text = serde_json::to_string_pretty(attachment)?;
        state.write_private(&spare, &text).and_then(|()| state.write_private(&file, &text))
    }

    /// It reads none of them, so this works on damaged ones too.
    pub fn forget_all(state: &StateDir) -> Result<()> {
        let names = state.names_ending_in(SANDBOX_ENDING)?;
        names.iter().try_for_each(|name| Self::forget(state, name))
    }

    fn forget(state: &StateDir, name: &str) -> Result<()> {
        let mut all = [format!("{name}{DECISIONS_ENDING}")].into_iter().chain(files(name));
        all.try_for_each(|file| state.remove(&file))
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
