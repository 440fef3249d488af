//! Starts the worker itself.

use crate::{Exit, Spec};
use anyhow::Result;
use egress_kernel::{PrivilegeDrop, Pty};
use nix::sys::statfs::FsType;
use rustix::{fs::Mode, process::Pid};
use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::fchown, process::CommandExt},
    },
    path::Path,
    process::Command,
};

const PIPEFS_MAGIC: FsType = FsType(0x5049_5045);

/// The inner error is a command that cannot be run, as opposed to a sandbox that failed.
pub fn spawn(
    spec: &Spec,
    privilege_drop: PrivilegeDrop,
    mut streams: [OwnedFd; 3],
    pty: Option<&Pty>,
    in_foreground: bool,
) -> Result<Result<Pid, Exit>> {
    let launch = &spec.launch;
    for (stream, is_terminal) in streams.iter_mut().zip(launch.terminal.unwrap_or_default()) {
        if let Some(pty) = pty.filter(|_| is_terminal) {
            *stream = pty.as_fd().try_clone_to_owned()?;
        } else if nix::sys::statfs::fstatfs(&*stream)?.filesystem_type() == PIPEFS_MAGIC {
            // `/dev/stdout` opens the pipe anew, which only its owner may. The client made it for this.
            fchown(&*stream, Some(spec.user.uid), None)?;
        }
    }
    let [stdin, stdout, stderr] = streams;
    let mut command = Command::new(&launch.program);
    command.args(&launch.arguments).env_clear().envs(spec.environment.0.iter().cloned());
    command
        .current_dir(&spec.workspace)
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr)
        .process_group(0);
    let terminal = pty.filter(|_| in_foreground).map(|pty| pty.as_fd().try_clone_to_owned());
    let spawned = privilege_drop.spawn(
        &mut command,
        terminal.transpose()?,
        Mode::from_raw_mode(launch.umask),
    );
    tracing::debug!(pid = spawned.as_ref().ok().map(|child| child.id()), "started the worker");
    Ok(spawned.map(|child| Pid::from_child(&child)).map_err(|error| not_started(spec, &error)))
}

fn not_started(spec: &Spec, error: &io::Error) -> Exit {
    let program = Path::new(&spec.launch.program);
    // A directory on the PATH that the user may not enter turns "not found" into "not permitted".
    let exists = match program.components().count() {
        1 => std::env::split_paths(spec.environment.get("PATH").unwrap_or_default())
            .any(|directory| spec.workspace.join(directory).join(program).exists()),
        _ => spec.workspace.join(program).exists(),
    };
    let program = program.display();
    let (code, why) = match exists && error.kind() != io::ErrorKind::NotFound {
        true => (126, format!("cannot run {program} as user {}: {error}", spec.user.uid)),
        false if exists => (127, format!("cannot run {program}: its interpreter is missing")),
        false => (127, format!("{program}: command not found in the sandbox")),
    };
    Exit::NotStarted { code, why }
}
