//! What `egress status` reports.

use crate::enforce::{Attachments, Targets};
use egress_policy::{Mode, SandboxName, VariableName};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub healthy: bool,
    pub running: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// Each names its cause and its fix.
    pub problems: Vec<String>,
    pub credentials: Vec<VariableName>,
    /// Variables that look like secrets and have no credential. No worker gets them from egress.
    pub uncovered: BTreeSet<VariableName>,
    pub sandboxes: Vec<SandboxStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct SandboxStatus {
    pub name: SandboxName,
    pub made_by: Maker,
    /// False for one that only chooses to use the explicit proxy.
    pub forced: bool,
    /// Known only to a running agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// It has been torn down, and stays sealed.
    pub ended: bool,
    #[serde(flatten)]
    pub targets: Targets,
    /// At its interfaces, since the nftables table was last applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected_packets: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Maker {
    Attach,
    Run,
}

impl Status {
    pub fn stopped(attachments: Attachments, uncovered: BTreeSet<VariableName>) -> Self {
        let sandboxes = attachments.into_iter().map(|(name, one)| SandboxStatus {
            name,
            made_by: Maker::Attach,
            forced: !one.targets.explicit,
            mode: None,
            ended: one.has_ended,
            targets: one.targets,
            rejected_packets: None,
        });
        let problems = vec![
            "the agent is not running, so its sandboxes have no network; run `egress start`".into(),
        ];
        Self {
            healthy: false,
            running: false,
            pid: None,
            version: None,
            problems,
            credentials: Vec::new(),
            uncovered,
            sandboxes: sandboxes.collect(),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.version.as_ref().zip(self.pid) {
            Some((version, pid)) => writeln!(
                f,
                "egress {version} (process {pid}) is {}",
                if self.healthy { "healthy" } else { "NOT healthy" }
            ),
            None => writeln!(f, "egress is stopped"),
        }?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "  problem: {problem}"))?;
        self.credentials.iter().try_for_each(|name| writeln!(f, "  credential: {name}"))?;
        self.uncovered
            .iter()
            .try_for_each(|name| writeln!(f, "  not covered, so kept from workers: ${name}"))?;
        for SandboxStatus { name, made_by, forced, mode, ended, targets, rejected_packets } in
            &self.sandboxes
        {
            writeln!(f, "\nsandbox {name} (egress {made_by})")?;
            if *ended {
                writeln!(f, "  torn down       it stays sealed, with no network")?;
            }
            if *mode == Some(Mode::Learn) {
                writeln!(
                    f,
                    "  mode            LEARNING: it may read and write hosts that no rule names"
                )?;
            }
            if !forced {
                writeln!(
                    f,
                    "  explicit proxy  NOT FORCED: nothing here keeps it from going round the proxy"
                )?;
            }
            targets
                .cgroups
                .iter()
                .try_for_each(|path| writeln!(f, "  cgroup          {}", path.display()))?;
            targets.units.iter().try_for_each(|unit| writeln!(f, "  unit            {unit}"))?;
            targets
                .interfaces
                .iter()
                .try_for_each(|pattern| writeln!(f, "  interface       {pattern}"))?;
            targets.docker_networks.iter().try_for_each(|(name, bridge)| {
                writeln!(f, "  Docker network  {name} ({bridge})")
            })?;
            targets
                .daemon_cgroups
                .iter()
                .try_for_each(|path| writeln!(f, "  Docker daemon   {}", path.display()))?;
            targets
                .docker_socket
                .iter()
                .try_for_each(|path| writeln!(f, "  Docker filter   for {}", path.display()))?;
            rejected_packets
                .iter()
                .try_for_each(|count| writeln!(f, "  rejected        {count} packets"))?;
        }
        Ok(())
    }
}
