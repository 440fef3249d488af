//! The command line: parse, call, print.

mod ask;
mod attach;
mod checks;
mod clean;
mod client;
mod config;
mod elevate;
mod env;
mod explain;
mod flags;
mod flows;
mod grants;
mod internal;
mod logs;
mod manuals;
mod pending;
mod publish;

mod run;
mod session;
mod setup;
mod status;
mod streams;
mod suggest;
mod terminal;
mod watch;

use self::{
    attach::Attach,
    checks::{Doctor, Teardown, Verify},
    clean::Clean,
    env::Env,
    explain::Explain,
    flags::NodeOptions,
    flows::Flows,
    grants::{Allow, Revoke},
    internal::Role,
    logs::Logs,
    manuals::{Completions, Man},
    pending::{Approve, Pending, Reject},
    publish::Action,
    run::Run,
    setup::Setup,
    status::Status,
    suggest::Suggest,
};
use crate::report::Paint;
use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use egress_policy::SandboxName;
use egress_supervisor::{
    daemon,
    docker::runc,
    lifecycle,
    node::{Connection, Request},
    state::Locations,
    systemd,
};
use egress_sys::{self as sys, diagnostics, warn as say};
use std::{io::Write, process::ExitCode, time::Duration};

/// For a mistake on the command line, and for any failure of a command whose status has another meaning.
const NOT_RUN: u8 = 125;

const EXAMPLES: &str = "\
Examples:
  egress run --read '*' -- npm install
  egress run --ask -- ./agent
  egress attach ci --unit runner.service --read @github
  egress flows --watch
  egress logs --denied";

/// Confines untrusted commands to the network that policy allows, and keeps their API keys from them
#[derive(Parser)]
#[command(name = "egress", version, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    node: NodeOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Public(PublicCommand),
    #[command(hide = true, subcommand)]
    Internal(Role),
}

#[derive(Subcommand)]
enum PublicCommand {
    Run(Box<Run>),
    Clean(Clean),
    Status(Status),
    Allow(Allow),
    Revoke(Revoke),
    Pending(Pending),
    Approve(Approve),
    Reject(Reject),
    Flows(Flows),
    Logs(Logs),
    Explain(Box<Explain>),
    Suggest(Suggest),
    #[command(flatten)]
    Node(NodeCommand),
    /// Check a job's change to a git repository, and open a pull request for it
    #[command(
        subcommand,
        after_help = "Examples:\n  egress publish check --repo . --base origin/main --head HEAD"
    )]
    Publish(Action),
    /// Show, check or describe the config
    #[command(subcommand, after_help = "Examples:\n  egress config check\n  egress config show")]
    Config(self::config::Action),
    /// Describe the agent's HTTP API
    #[command(subcommand, after_help = "Examples:\n  egress api schema")]
    Api(ApiAction),
    Completions(Completions),
    Man(Man),
}

#[derive(Subcommand)]
enum ApiAction {
    /// Print the API's description in OpenAPI 3.1
    #[command(after_help = "Examples:\n  egress api schema > egress.openapi.json")]
    Schema,
}

// These need root.
#[derive(Subcommand)]
enum NodeCommand {
    Doctor(Doctor),
    Verify(Verify),
    Setup(Setup),
    /// Install the agent's systemd units, the proxy's user and the group `egress`
    #[command(
        after_help = "Examples:\n  egress install\n  egress install --config /srv/egress.toml"
    )]
    Install,
    /// Start the node's agent, and return once it enforces
    #[command(after_help = "Examples:\n  egress start\n  egress start --foreground")]
    Start {
        /// Stay in the foreground, and tell systemd when it is ready
        #[arg(long)]
        foreground: bool,
    },
    /// Stop the agent; its sandboxes stay sealed
    #[command(after_help = "Examples:\n  egress stop")]
    Stop,
    /// Apply the config, or keep the old one if it is bad
    #[command(after_help = "Examples:\n  egress config check\n  egress reload")]
    Reload,
    /// Stop the agent and remove all enforcement
    #[command(after_help = "Examples:\n  egress disable")]
    Disable,
    Attach(Box<Attach>),
    /// Release a sandbox, which opens its network
    #[command(after_help = "Examples:\n  egress detach ci")]
    Detach {
        /// The sandbox
        name: SandboxName,
    },
    Env(Env),
    Teardown(Teardown),
}

pub fn main() -> ExitCode {
    if runc::is_called_as_runc(std::env::args_os().next()) {
        runc::main().unwrap_or_else(|error| say(format_args!("{error:#}")));
        return ExitCode::FAILURE;
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // Nothing can be done about a closed output.
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { NOT_RUN } else { 0 });
        }
    };
    let failure = match cli.command {
        Command::Public(
            PublicCommand::Run(_) | PublicCommand::Explain(_) | PublicCommand::Publish(_),
        ) => NOT_RUN.into(),
        // To systemd, any other status of a condition is no failure, and `Restart=` would not retry.
        Command::Internal(Role::SealUnit) => u8::MAX.into(),
        _ => ExitCode::FAILURE,
    };
    let is_proxy = matches!(cli.command, Command::Internal(internal::Role::Proxy));
    diagnostics::start(
        std::env::var_os(diagnostics::VARIABLE).as_deref(),
        is_proxy.then(egress_proxy::listener),
    );
    // Every role may come to hold a key, if only in its environment.
    let locations = sys::forbid_dumps().map_err(Into::into).and_then(|()| cli.node.locations());
    let outcome = locations.and_then(|locations| match cli.command {
        Command::Public(command) => command.execute(locations),
        Command::Internal(role) => role.play(&locations).map(|()| ExitCode::SUCCESS),
    });
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        failure
    })
}

impl PublicCommand {
    fn execute(self, locations: Locations) -> Result<ExitCode> {
        let shown = match self {
            Self::Run(run) => return run.execute(locations),
            Self::Explain(explain) => return explain.execute(&locations),
            Self::Node(command) => return command.execute(locations),
            Self::Publish(action) => return action.execute(&locations),
            Self::Config(action) => return action.execute(&locations),
            Self::Status(status) => return status.execute(&locations),
            Self::Allow(allow) => allow.execute(&locations),
            Self::Revoke(revoke) => revoke.execute(&locations),
            Self::Pending(pending) => pending.execute(&locations),
            Self::Approve(approve) => approve.execute(&locations),
            Self::Reject(reject) => reject.execute(&locations),
            Self::Api(ApiAction::Schema) => {
                print(serde_json::to_string_pretty(&egress_api::openapi())?)
            }
            Self::Clean(clean) => clean.execute(&locations),
            Self::Flows(flows) => flows.execute(&locations),
            Self::Logs(logs) => logs.execute(&locations),
            Self::Suggest(suggest) => suggest.execute(&locations),
            Self::Completions(completions) => completions.execute(),
            Self::Man(man) => man.execute(),
        };
        shown.or_else(unless_reader_left).map(|()| ExitCode::SUCCESS)
    }
}

impl NodeCommand {
    fn execute(self, locations: Locations) -> Result<ExitCode> {
        ensure!(rustix::process::geteuid().is_root(), "this command needs root; run it with sudo");
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        match self {
            Self::Doctor(doctor) => return doctor.execute(&locations),
            Self::Verify(verify) => return verify.execute(&locations),
            Self::Teardown(teardown) => return teardown.execute(&locations),
            Self::Setup(setup) => setup.execute(&locations)?,
            Self::Install => systemd::install(&locations)?.iter().for_each(say),
            Self::Start { foreground: true } => daemon::in_foreground(locations)?,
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

/// A result.
fn print(text: String) -> Result<()> {
    writeln!(std::io::stdout(), "{}", text.trim_end())
        .map_err(Into::into)
        .or_else(unless_reader_left)
}

/// A reader that has had enough is no failure.
fn unless_reader_left(error: anyhow::Error) -> Result<()> {
    match error.downcast_ref::<std::io::Error>() {
        Some(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    }
}

/// Waits that long, unless standard output is closed first.
fn reader_leaves_within(time: Duration) -> Result<bool> {
    let closed = (rustix::stdio::stdout(), rustix::event::PollFlags::empty());
    Ok(sys::wait_for([closed], Some(time))? == [true])
}

/// Colour is for a terminal, and goes by `NO_COLOR`, `CLICOLOR_FORCE` and `TERM`.
fn paint(stream: &impl anstream::stream::RawStream) -> Paint {
    Paint(anstream::AutoStream::choice(stream) != anstream::ColorChoice::Never)
}
