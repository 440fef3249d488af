//! The command line: parse, call, print.

mod attach;
mod config;
mod elevate;
mod env;
mod flags;
mod internal;
mod run;
mod session;
mod setup;
mod streams;
mod terminal;

use crate::{
    config::SandboxName,
    supervisor::{
        Locations,
        agent::{self, Connection, Request, lifecycle, systemd},
    },
};
use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use flags::{NodeOptions, Output};
use std::{fmt::Display, io::Write, process::ExitCode};

/// For a mistake on the command line, and for all that is `run`'s own failure and not its command's.
const NOT_RUN: u8 = 125;

/// Confines untrusted commands to the network that policy allows, and keeps their API keys from them
#[derive(Parser)]
#[command(name = "egress", version)]
struct Cli {
    #[command(flatten)]
    node: NodeOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    #[command(flatten)]
    Node(NodeCommand),
    /// Show, check or describe the config
    #[command(subcommand)]
    Config(config::Action),
    #[command(hide = true, subcommand)]
    Internal(internal::Role),
}

/// These need root.
#[derive(Subcommand)]
enum NodeCommand {
    Setup(setup::Setup),
    /// Install the agent's systemd units and the proxy's user
    Install,
    /// Start the node's agent, and return once it enforces
    Start {
        /// Stay in the foreground, and tell systemd when it is ready
        #[arg(long)]
        foreground: bool,
    },
    /// Stop the agent; its sandboxes stay sealed
    Stop,
    /// Apply the config, or keep the old one if it is bad
    Reload,
    /// Show the agent and its sandboxes; exits 0 only when all is well
    Status(Output),
    /// Stop the agent and remove all enforcement
    Disable,
    Attach(Box<attach::Attach>),
    /// Release a sandbox, which opens its network
    Detach {
        name: SandboxName,
    },
    Env(env::Env),
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // Nothing can be done about a closed output.
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { NOT_RUN } else { 0 });
        }
    };
    let failure = match cli.command {
        Command::Run(_) => NOT_RUN.into(),
        // To systemd, any other status of a condition is no failure, and `Restart=` would not retry.
        Command::Internal(internal::Role::SealUnit) => u8::MAX.into(),
        _ => ExitCode::FAILURE,
    };
    // Every role may come to hold a key, if only in its environment.
    let locations =
        crate::sys::forbid_dumps().map_err(Into::into).and_then(|()| cli.node.locations());
    let outcome = locations.and_then(|locations| match cli.command {
        Command::Run(run) => run.execute(locations),
        Command::Node(command) => command.execute(locations),
        Command::Config(action) => action.execute(&locations),
        Command::Internal(role) => role.play(&locations).map(|()| ExitCode::SUCCESS),
    });
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        failure
    })
}

impl NodeCommand {
    fn execute(self, locations: Locations) -> Result<ExitCode> {
        ensure!(rustix::process::geteuid().is_root(), "this command needs root; run it with sudo");
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        match self {
            Self::Setup(setup) => setup.execute(&locations)?,
            Self::Install => systemd::install(&locations)?.iter().for_each(say),
            Self::Start { foreground: true } => agent::in_foreground(locations)?,
            Self::Start { foreground: false } => {
                say(if lifecycle::start(&locations)? { "started" } else { "already running" })
            }
            Self::Stop => say(if lifecycle::stop()? {
                "stopped; sandboxes stay sealed"
            } else {
                "not running"
            }),
            Self::Reload => {
                Connection::require()?.ask(&Request::Reload, &[]).map(|_| say("reloaded"))?
            }
            Self::Status(Output { json }) => {
                let status = lifecycle::status(&locations)?;
                print(if json {
                    serde_json::to_string_pretty(&status)?
                } else {
                    status.to_string()
                })?;
                return Ok(if status.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
            Self::Disable => {
                lifecycle::disable(&locations).map(|()| say("disabled; nothing is confined"))?
            }
            Self::Attach(attach) => attach.execute()?,
            Self::Detach { name } => lifecycle::detach(&locations, &name)
                .map(|()| say(format_args!("detached {name}")))?,
            Self::Env(env) => env.execute()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A message of egress's own.
fn say(message: impl Display) {
    // Nothing can be done about a closed output.
    let _ = writeln!(std::io::stderr(), "egress: {message}");
}

/// A result. A reader that has had enough is no failure.
fn print(text: String) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
