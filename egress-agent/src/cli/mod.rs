//! The command line: parse, call, print.

mod elevate;
mod internal;
mod run;
mod session;
mod streams;
mod terminal;

use clap::{Args, Parser, Subcommand};
use std::{path::PathBuf, process::ExitCode};

/// For everything that is egress's failure and not the command's, as with `env` and `docker run`.
const FAILURE: u8 = 125;

/// Confines untrusted commands to the network that policy allows, and keeps their API keys from them
#[derive(Parser)]
#[command(name = "egress", version)]
struct Cli {
    #[command(flatten)]
    node: NodeOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
struct NodeOptions {
    /// The config file [default: /etc/egress/egress.toml, if it exists]
    #[arg(long, global = true, env = "EGRESS_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the CA and the audit log are kept
    #[arg(long, global = true, env = "EGRESS_STATE_DIR", value_name = "DIR", default_value = crate::supervisor::DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    Run(Box<run::Run>),
    #[command(hide = true, subcommand)]
    Internal(internal::Role),
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // Nothing can be done about a closed output.
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { FAILURE } else { 0 });
        }
    };
    let outcome = match cli.command {
        Command::Run(run) => run.execute(cli.node),
        Command::Internal(role) => role.play().map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("egress: {error:#}");
        ExitCode::from(FAILURE)
    })
}
