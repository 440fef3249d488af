//! `egress env`.

use super::{flags::Output, print};
use anyhow::Result;
use clap::{Args, ValueEnum};
use egress_policy::SandboxName;
use egress_supervisor::{commands::attach, pki::trust::JAVA_OPTIONS};

/// Print the variables that a sandbox's workers need: placeholders and CA trust
#[derive(Args)]
#[command(after_help = "\
Examples:
  eval \"$(egress env ci)\"
  egress env builds --format docker > builds.env")]
pub struct Env {
    /// The sandbox
    name: SandboxName,
    #[arg(long, value_enum, default_value = "shell", conflicts_with = "json")]
    format: Format,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// For `eval`
    Shell,
    /// For `docker run --env-file`
    Docker,
    /// For `EnvironmentFile=`
    Systemd,
    /// One flat object
    Json,
}

impl Env {
    pub fn execute(self) -> Result<()> {
        let mut variables = attach::variables(&self.name)?;
        let format = if self.output.json { Format::Json } else { self.format };
        // Only a shell can add to a variable.
        if let Format::Shell = format {
            let (name, option) = JAVA_OPTIONS;
            variables.insert(name.into(), format!("\"${{{name}:+${name} }}{option}\""));
        }
        // Names and values are egress's own, and hold nothing that any of these would need quoted.
        let lines = |start| {
            variables.iter().map(|(name, value)| format!("{start}{name}={value}\n")).collect()
        };
        print(match format {
            Format::Shell => lines("export "),
            Format::Docker | Format::Systemd => lines(""),
            Format::Json => serde_json::to_string_pretty(&variables)?,
        })
    }
}
