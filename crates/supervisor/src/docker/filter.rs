//! The Docker filter's process, from the supervisor's side.

use crate::records::Recorder;
use anyhow::{Context, Result};
use egress_ipc::docker::{FilterChannel, Report, Setup, send_receipt};
use egress_policy::SandboxName;
use egress_sys::{self as sys, Helper};
use std::{
    fs::{self, File, Permissions},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{fs::PermissionsExt, net::UnixListener},
    },
    path::Path,
    task::Poll,
};

/// Reads as readable when it has something to report, or has ended.
pub struct DockerFilter {
    pub setup: Setup,
    channel: FilterChannel,
    _process: Helper,
}

/// Anyone who can get to `path` can connect.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let listen = || {
        let (directory, name) =
            path.parent().zip(path.file_name()).ok_or(std::io::ErrorKind::InvalidInput)?;
        // A socket's path has room for only 107 bytes.
        let directory = File::open(directory)?;
        let short = sys::path_of(&directory).join(name);
        let _ = fs::remove_file(&short);
        let listener = UnixListener::bind(&short)?;
        fs::set_permissions(short, Permissions::from_mode(0o666)).map(|()| listener)
    };
    listen().with_context(|| format!("cannot listen on {}", path.display()))
}

impl DockerFilter {
    /// `mounts` is the namespace in which it is to resolve paths, if that is not this process's.
    pub fn start(setup: Setup, listener: &UnixListener, mounts: Option<&File>) -> Result<Self> {
        let (channel, theirs) = FilterChannel::pair()?;
        let process =
            Helper::spawn("docker-filter", theirs).context("cannot start the Docker filter")?;
        let descriptors: Vec<_> =
            [listener.as_fd()].into_iter().chain(mounts.map(AsFd::as_fd)).collect();
        channel.send(&setup, &descriptors)?;
        Ok(Self { setup, channel, _process: process })
    }

    /// Takes one report, or as much of it as has come. False if it has ended.
    ///
    /// It may run as the worker's user, who can stop it at any point. So this never waits.
    pub fn handle_events(&self, sandbox: &SandboxName, recorder: &Recorder) -> bool {
        match self.channel.try_receive() {
            Ok(Poll::Ready(Some(Report::Request { method, path, refused_field }))) => {
                recorder.docker_request(sandbox, &method, &path, refused_field.as_deref());
                send_receipt(&self.channel);
                true
            }
            Ok(Poll::Ready(Some(Report::Ready)) | Poll::Pending) => true,
            Ok(Poll::Ready(None)) | Err(_) => false,
        }
    }

    /// Ends it, and records what it had still to report.
    pub fn stop(self, sandbox: &SandboxName, recorder: &Recorder) {
        self.channel.stop_listening();
        while self.handle_events(sandbox, recorder) {}
    }
}

impl AsFd for DockerFilter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
