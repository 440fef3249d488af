//! `egress run`.

mod env_file;
mod user_files;

use self::user_files::{UserFiles, read_if_there};
use super::{
    ask::Asker,
    client::Client,
    elevate::Supervisor,
    flags::{PolicyOptions, refuse_planted_link},
    paint, session,
    streams::Streams,
    terminal::Terminal,
};
use crate::report::{Summary, list_findings};
use anyhow::{Context, Result, bail};
use clap::{
    Args,
    builder::{OsStringValueParser, TypedValueParser},
};
use egress_audit::Verdict;
use egress_config::{Memory, Processes, Timeout};
use egress_init::{ControlChannel, Exit, Launch};
use egress_policy::SandboxName;
use egress_supervisor::{
    Finding,
    run::{Job, LimitFlags, Progress, Published, RunOptions, RunReport, Variable},
    state::{Locations, directory::DEFAULT_PATH as DEFAULT_STATE_DIR},
};
use egress_sys::{Environment, warn as say};
use rustix::{fs::Mode, process};
use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    path::PathBuf,
    process::ExitCode,
};

const EXAMPLES: &str = "\
A RULE is [METHOD ]HOST[:PORT][/PATH] or @preset. Nothing is reachable until a rule or a credential
names it. The exit status is the command's, or 125 if it could not be confined.

Examples:
  egress run --ask -- claude
  egress run --read '*' -- npm install
  egress run --read @github --write 'POST ci.example.com/v1/builds/**' -- ./build.sh
  egress run --docker --read @containers --publish 8080 -- docker compose up
  egress run --name build --learn -- ./build.sh
  OPENAI_API_KEY=... egress run -- python agent.py";

const DENIED: u8 = 123;
/// As `timeout` has it.
const TIMED_OUT: u8 = 124;

/// What a shell reports for a command that was killed.
const TORN_DOWN: u8 = 137;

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
    /// What a coding agent needs: claude, codex, gemini, opencode, your own, or none [default: by the command's name]
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<String>,
    /// Set a variable, or pass on the caller's; 'PREFIX_*' passes on all that start so
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    env: Vec<Variable>,
    /// Set the variables in this file, each a line of NAME=VALUE
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Show this path, read-only even if it is in the current directory
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Let the command write this path, for good; a missing directory is made
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Keep the command's home for this user and project, until `egress clean`
    #[arg(long)]
    keep_home: bool,
    /// The most memory that the job may take, such as 4G [default: nine tenths of what there is]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Memory>,
    /// The most processes and threads that it may have [default: 16384]
    #[arg(long, value_name = "N")]
    pids: Option<Processes>,
    /// End it after this long, such as 90s or 1h30m, and exit 124
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Timeout>,
    /// Open a port of the command's on the host's 127.0.0.1
    #[arg(long, short, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<Published>,
    /// Make the command root of a user namespace, with no power over the host
    #[arg(long)]
    root: bool,
    /// Start a rootless Docker daemon for this job, behind a filter
    #[arg(long)]
    docker: bool,
    /// Exit 123 if the command succeeds but something was denied
    #[arg(long)]
    fail_on_denial: bool,
    /// Append a summary in Markdown to this file, such as $GITHUB_STEP_SUMMARY
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Print only warnings and errors, and no summary
    #[arg(long, short)]
    quiet: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self, locations: Locations) -> Result<ExitCode> {
        let ending = Ending::new(&self, &locations)?;
        let terminal = Terminal::find()?;
        let streams = Streams::new(self.user.is_some() || process::geteuid().is_root())?;
        let client = Client::direct(&locations);
        let (job, save_in) = self.job(locations, terminal.as_ref())?;
        let supervisor = Supervisor::start()?;
        let (control, for_init) = ControlChannel::pair()?;
        let [stdin, stdout, stderr] = streams.for_worker();
        supervisor
            .channel
            .send(&job, &[io::stderr().as_fd(), for_init.as_fd(), stdin, stdout, stderr])?;
        drop((job, for_init));
        let Progress::Started { name, mode } = supervisor.expect_success()? else {
            bail!("the supervisor has started no job")
        };
        let asker = (mode == egress_policy::Mode::Ask).then(|| Asker::new(client, name, save_in));
        let ended = session::attend(&control, terminal, streams, asker);
        drop(control);
        // If the sandbox failed, that is why the session did too.
        let Progress::Ended(report) = supervisor.expect_success()? else {
            bail!("the supervisor gave no report")
        };
        drop(supervisor);
        let fails = ending.report(&report);
        if let Ok(Exit::NotStarted { why, .. }) = &ended {
            say(why);
        }
        let has_failed = matches!(ended, Ok(Exit::Code(1..) | Exit::NotStarted { .. }));
        report
            .notes
            .iter()
            .chain(report.hints.iter().filter(|_| has_failed))
            .for_each(|note| say(note.replace(char::is_control, "?")));
        if report.steps.iter().any(Finding::is_failure) {
            bail!("{}", list_findings(&report.steps, paint(&io::stderr())).trim_end());
        }
        if report.is_torn_down && ended.is_err() {
            say(format_args!("{} was torn down", report.sandbox));
            return Ok(TORN_DOWN.into());
        }
        Ok(match ended? {
            Exit::Code(0) if fails => DENIED.into(),
            Exit::Code(code) => code.into(),
            Exit::Signal(signal) => session::die_of(signal),
            Exit::TimedOut => {
                say("the job ran out of time, and was ended; --timeout sets how long it has");
                TIMED_OUT.into()
            }
            Exit::NotStarted { code, .. } => code.into(),
        })
    }

    /// Also returns the file that answers to questions are saved in.
    fn job(
        self,
        locations: Locations,
        terminal: Option<&Terminal>,
    ) -> Result<(Job, Option<PathBuf>)> {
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
            timeout: self.timeout.map(|time| time.0),
            terminal: terminal.map(|terminal| terminal.streams),
        };
        let user_files = UserFiles::find(&workspace);
        // A policy file is all that its run allows.
        let project_file = user_files.project(&workspace).filter(|_| self.policy.file().is_none());
        let project = read_if_there(project_file.as_deref())?;
        if let Some(project) = project.as_ref().filter(|_| !self.quiet) {
            say(format_args!(
                "adding what is saved for this project in {}",
                project.path().display()
            ));
        }
        let save_in = self.policy.file().map(PathBuf::from).or(project_file);
        let (mut environment, mut variables) = (Environment::own(), Vec::new());
        for file in &self.env_file {
            variables.extend(env_file::read(file, &mut environment)?);
        }
        variables.extend(self.env);
        let job = Job {
            profile: user_files.profile(self.profile.as_deref(), &launch.program)?,
            project,
            user_files: user_files.0,
            name: self.name,
            locations,
            policy: self.policy.read()?,
            user: self.user,
            variables,
            environment,
            options: RunOptions {
                read_only: self.ro.iter().map(|path| workspace.join(path)).collect(),
                writable: self.rw.iter().map(|path| workspace.join(path)).collect(),
                ports: self.publish,
                is_root: self.root,
                has_docker: self.docker,
                keeps_home: self.keep_home.then_some(true),
                is_quiet: self.quiet,
                limits: LimitFlags {
                    memory_bytes: self.memory.map(|size| size.0),
                    processes: self.pids.map(|count| count.0),
                },
            },
            workspace,
            launch,
        };
        Ok((job, save_in))
    }
}

/// What is said when the job is over.
struct Ending {
    fails_on_denial: bool,
    is_quiet: bool,
    /// Opened beforehand, since the worker could put a symlink in its place.
    markdown: Option<File>,
    /// Those that other commands need to find this run's records.
    options: String,
}

impl Ending {
    fn new(run: &Run, Locations { state_dir, .. }: &Locations) -> Result<Self> {
        let open = |path: &PathBuf| {
            refuse_planted_link(path).context("--summary")?;
            let opened = File::options().append(true).create(true).open(path);
            opened.with_context(|| format!("--summary: cannot write {}", path.display()))
        };
        let quoted =
            || format!(" --state-dir '{}'", state_dir.display().to_string().replace('\'', r"'\''"));
        Ok(Self {
            fails_on_denial: run.fail_on_denial,
            is_quiet: run.quiet,
            markdown: run.summary.as_ref().map(open).transpose()?,
            options: (state_dir != DEFAULT_STATE_DIR).then(quoted).unwrap_or_default(),
        })
    }

    /// Returns whether the denials fail the run.
    fn report(self, RunReport { sandbox, rows, .. }: &RunReport) -> bool {
        let summary = Summary::new(sandbox, rows);
        let fails = self.fails_on_denial && summary.total(Verdict::Deny) > 0;
        for sentence in summary.on_models().iter().filter(|_| !self.is_quiet) {
            say(format_args!("{sandbox}: {sentence}"));
        }
        let denials = summary.for_terminal(&self.options, paint(&io::stderr()));
        if let Some(denials) = denials.filter(|_| fails || !self.is_quiet) {
            say(denials);
        }
        if let Some(Err(error)) =
            self.markdown.map(|mut file| file.write_all(summary.as_markdown().as_bytes()))
        {
            say(format_args!("--summary: {error}"));
        }
        fails
    }
}
