//! `egress env`.

use super::{flags::Output, print};
use crate::{
    config::SandboxName,
    supervisor::{
        ADDITIONS,
        agent::{Connection, Reply, Request},
    },
};
use anyhow::{Result, bail};
use clap::{Args, ValueEnum};

/// Print the variables that a sandbox's workers need: placeholders and CA trust
#[derive(Args)]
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
        let Reply::Variables(mut variables) =
            Connection::require()?.ask(&Request::Variables(self.name), &[])?
        else {
            bail!("the agent is of another version; run `egress stop` and `egress start`");
        };
        let format = if self.output.json { Format::Json } else { self.format };
        for addition in ADDITIONS {
            let (name, option) = (addition.variable, addition.option);
            variables.extend(match format {
                Format::Shell => Some((name.into(), format!("\"${{{name}:+${name} }}{option}\""))),
                _ => addition.is_needed.then(|| (name.into(), option.into())),
            });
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
