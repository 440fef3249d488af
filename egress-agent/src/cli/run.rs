//! `egress run`.

use super::{
    elevate::Supervisor, flags::PolicyOptions, say, session, streams::Streams, terminal::Terminal,
};
use crate::{
    config::SandboxName,
    supervisor::{
        Locations,
        run::{Job, Variable},
    },
    sys::Environment,
    worker::{ControlChannel, Exit, Launch},
};
use anyhow::{Context, Result};
use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};
use rustix::{fs::Mode, process};
use std::{env, ffi::OsString, io, os::fd::AsFd, process::ExitCode};

const EXAMPLES: &str = "\
A RULE is [METHOD ]HOST[:PORT][/PATH] or @preset. Nothing is reachable until a rule or a credential
names it. The exit status is the command's, or 125 if it could not be confined.

Examples:
  egress run --read '*' -- npm install
  egress run --read @github --write 'POST ci.example.com/v1/builds/**' -- ./build.sh
  OPENAI_API_KEY=... egress run -- python agent.py";

/// Run one command confined, in the current directory
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Run {
    /// The sandbox's name in the audit log [default: a random one]
    #[arg(long)]
    name: Option<SandboxName>,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Run as this user, never root [default: the caller, or nobody if that is root]
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Set a variable, or pass on the caller's
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    env: Vec<Variable>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self, locations: Locations) -> Result<ExitCode> {
        let terminal = Terminal::find()?;
        let streams = Streams::new(self.user.is_some() || process::geteuid().is_root())?;
        let job = self.job(locations, terminal.as_ref())?;
        let supervisor = Supervisor::start()?;
        let (control, for_init) = ControlChannel::pair()?;
        let [stdin, stdout, stderr] = streams.for_worker();
        supervisor
            .channel
            .send(&job, &[io::stderr().as_fd(), for_init.as_fd(), stdin, stdout, stderr])?;
        drop((job, for_init));
        supervisor.expect_success()?;
        let ended = session::attend(&control, terminal, streams);
        drop(control);
        // If the sandbox failed, that is why the session did too.
        supervisor.expect_success()?;
        drop(supervisor);
        Ok(match ended? {
            Exit::Code(code) => code.into(),
            Exit::Signal(signal) => session::die_of(signal),
            Exit::NotStarted { code, why } => {
                say(why);
                code.into()
            }
        })
    }

    fn job(self, locations: Locations, terminal: Option<&Terminal>) -> Result<Job> {
        let workspace = env::current_dir()
            .context("the current directory is gone; change to one that exists")?;
        anyhow::ensure!(
            workspace.to_str().is_some(),
            "the current directory's name is not UTF-8; rename it"
        );
        // The only way to read it is to set it.
        let umask = process::umask(Mode::empty());
        process::umask(umask);
        let mut command = self.command.into_iter();
        let launch = Launch {
            program: command.next().unwrap_or_default(),
            arguments: command.collect(),
            umask: umask.as_raw_mode(),
            terminal: terminal.map(|terminal| terminal.streams),
        };
        Ok(Job {
            name: self.name,
            locations,
            policy: self.policy.read()?,
            user: self.user,
            variables: self.env,
            environment: Environment::own(),
            workspace,
            launch,
        })
    }
}
