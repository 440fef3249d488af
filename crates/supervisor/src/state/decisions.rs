//! What people have granted a sandbox, and rejected, since it was made.

use super::{
    RUN_DIR,
    directory::{DECISIONS_ENDING, StateDir},
};
use anyhow::{Context, Result};
use egress_api::Grant;
use egress_config::PolicyFlags;
use egress_policy::{List, SandboxName, Topic};
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    fs,
    path::{Path, PathBuf},
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Decisions {
    pub grants: Vec<Grant>,
    pub rejected: Vec<Topic>,
}

/// Where they are kept for the next agent.
pub struct DecisionsFile {
    name: String,
    owner: Owner,
}

enum Owner {
    /// The file is in this state directory.
    Attached(PathBuf),
    /// The file goes with the run. It starts with this mark, so that a later run of that name takes none of it.
    Run(String),
}

impl Decisions {
    /// Returns `flags` with a flag for each grant.
    pub fn added_to(&self, flags: &PolicyFlags) -> PolicyFlags {
        let mut flags = flags.clone();
        for Grant { list, rule, .. } in &self.grants {
            match list {
                List::Read => flags.read.push(rule.clone()),
                List::Write => flags.write.push(rule.clone()),
                List::Tcp => flags.tcp.push(rule.clone()),
                List::Passthrough | List::Mcp => {}
            }
        }
        flags
    }
}

impl DecisionsFile {
    pub fn of_attached(name: &SandboxName, state_dir: &Path) -> Self {
        Self { name: format!("{name}{DECISIONS_ENDING}"), owner: Owner::Attached(state_dir.into()) }
    }

    pub fn of_run(name: &SandboxName, salt: &str) -> Self {
        Self {
            name: format!("{name}{DECISIONS_ENDING}"),
            owner: Owner::Run(egress_ipc::derive(salt, "its grants")),
        }
    }

    pub fn load(&self) -> Result<Decisions> {
        let text = match &self.owner {
            Owner::Attached(state_dir) => StateDir::open(state_dir)?.read_private(&self.name)?,
            Owner::Run(mark) => {
                let text = sys::if_found(fs::read_to_string(Path::new(RUN_DIR).join(&self.name)))?;
                text.and_then(|text| Some(text.strip_prefix(mark)?.to_owned()))
            }
        };
        let parsed = text.as_deref().map(serde_json::from_str).transpose();
        Ok(parsed.with_context(|| format!("{} is damaged", self.name))?.unwrap_or_default())
    }

    pub fn store(&self, decisions: &Decisions) -> Result<()> {
        let text = serde_json::to_string_pretty(decisions)?;
        match &self.owner {
            Owner::Attached(state_dir) => {
                StateDir::open(state_dir)?.write_private(&self.name, &text)
            }
            Owner::Run(mark) => Ok(sys::write_atomically(
                &Path::new(RUN_DIR).join(&self.name),
                format!("{mark}\n{text}").as_bytes(),
                0o600,
            )?),
        }
    }
}
