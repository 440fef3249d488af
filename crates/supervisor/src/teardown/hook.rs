//! The program that asks for the deletion of a single-use node.

use crate::secrets::{SourceContext, command};
use anyhow::Result;
use egress_config::Config;
use egress_policy::SandboxName;
use std::process::Command;

/// The operator's program that asks for the node's deletion.
pub struct Hook {
    words: Vec<String>,
    context: SourceContext,
}

impl Hook {
    pub fn of(config: &Config, context: &SourceContext) -> Option<Self> {
        let words = config.hook.as_ref()?.value.clone();
        let (environment, config_file, workspace) =
            (context.environment.clone(), context.config_file.clone(), context.workspace.clone());
        Some(Self {
            words,
            context: SourceContext {
                environment,
                config_file,
                workspace,
                ..SourceContext::default()
            },
        })
    }

    pub fn run(&self, job: &SandboxName, is_clean: bool) -> Result<()> {
        let mut command: Command = command::prepare(&self.words, &[], &self.context)?;
        command
            .env("EGRESS_SANDBOX", job.as_str())
            .env("EGRESS_TEARDOWN", if is_clean { "ok" } else { "failed" });
        command::output(&mut command).map(drop)
    }
}
