//! Runs a program that prints a secret.

use super::SourceContext;
use anyhow::{Context, Result, bail, ensure};
use egress_ipc::plain_words;
use egress_policy::VariableName;
use egress_sys::{self as sys, DEFAULT_SEARCH_PATH, Ids, SecretText, WipedBuffer};
use nix::unistd::User;
use rustix::process::{self, Pid, PidfdFlags, Signal};
use std::{
    env,
    fs::File,
    io::{self, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Bitwarden lists a whole project.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// It has `PATH`, `HOME`, `USER` and the variables that are `passed` on, and no input or terminal.
pub fn prepare(
    words: &[impl AsRef<str>],
    passed: &[VariableName],
    context: &SourceContext,
) -> Result<Command> {
    let own = process::geteuid();
    let owner = context.config_file.metadata().ok().filter(|file| own.is_root() && file.uid() != 0);
    let account = User::from_uid(owner.as_ref().map_or(own.as_raw(), |file| file.uid()).into())?;
    let user = owner.map(|file| Ids {
        uid: file.uid(),
        gid: account.as_ref().map_or(file.gid(), |account| account.gid.as_raw()),
    });
    let is_trusted = |path: &PathBuf| {
        let real = path.canonicalize().unwrap_or_else(|_| path.clone());
        path.is_absolute()
            && context.workspace.iter().all(|own| !real.starts_with(own) && !path.starts_with(own))
    };
    let paths = context.environment.get("PATH").into_iter().chain([DEFAULT_SEARCH_PATH.as_ref()]);
    let search_path = env::join_paths(paths.flat_map(env::split_paths).filter(is_trusted))?;
    let directory = context
        .config_file
        .parent()
        .map(Path::to_owned)
        .filter(|path| path.is_dir() && is_trusted(path));

    let mut command = Command::new(words[0].as_ref());
    command.args(words[1..].iter().map(AsRef::as_ref)).current_dir(directory.unwrap_or("/".into()));
    command.env_clear().env("PATH", search_path);
    if let Some(account) = account {
        command.env("HOME", account.dir).env("USER", account.name);
    }
    command.envs(
        passed
            .iter()
            .filter_map(|name| Some((name.as_str(), context.environment.get(name.as_str())?))),
    );
    sys::run_as(&mut command, user)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Ok(command)
}

/// No error shows its arguments or output, which may hold a secret.
pub fn output(command: &mut Command) -> Result<SecretText> {
    let program = command.get_program().display().to_string();
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let printed = collect(&mut child);
    if printed.is_err() {
        // It leads a group of its own, and has not been reaped, so the ID is still its.
        let _ = process::kill_process_group(Pid::from_child(&child), Signal::KILL);
    }
    let status = child.wait()?;
    let [output, complaint] = printed.with_context(|| format!("{program} was killed"))?;
    let output = str::from_utf8(&output)
        .ok()
        .with_context(|| format!("{program} printed what is not text"))?;
    if !status.success() {
        let passed = command
            .get_envs()
            .filter(|(name, _)| *name != "USER")
            .filter_map(|(_, value)| value?.to_str());
        let known: Vec<_> = passed
            .chain(output.split_whitespace().take(100))
            .filter(|text| text.len() > 3)
            .collect();
        let said = plain_words(&String::from_utf8_lossy(&complaint), known.into_iter());
        bail!(
            "{program} failed ({status}): {}",
            if said.is_empty() { "it said nothing" } else { &said }
        );
    }
    Ok(output.to_owned().into())
}

/// Until the program itself ends: a daemon that it has started may keep its pipes open.
fn collect(child: &mut Child) -> Result<[WipedBuffer; 2]> {
    let ended = process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    let mut pipes = pipes.map(|pipe| pipe.map(File::from));
    pipes.iter().flatten().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, true))?;
    let (mut printed, deadline) = (<[WipedBuffer; 2]>::default(), Instant::now() + TIME_LIMIT);
    loop {
        let left = deadline.checked_duration_since(Instant::now());
        let left = left.with_context(|| format!("it took over {TIME_LIMIT:?}"))?;
        let open: Vec<_> =
            [ended.as_fd()].into_iter().chain(pipes.iter().flatten().map(AsFd::as_fd)).collect();
        let has_ended = sys::wait_any_readable(&open, Some(left))?[0];
        for (pipe, buffer) in pipes.iter_mut().zip(&mut printed) {
            let Some(open) = pipe else { continue };
            match io::copy(&mut open.take(MAX_OUTPUT_BYTES as u64 + 1), buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                closed => *pipe = closed.map(|_| None)?,
            }
            ensure!(
                buffer.len() <= MAX_OUTPUT_BYTES,
                "it printed over {} MiB",
                MAX_OUTPUT_BYTES >> 20
            );
        }
        if has_ended {
            return Ok(printed);
        }
    }
}
