//! Gets a supervisor, through sudo if need be.
//!
//! The client stays the user's own process, so that its terminal, signals and status are the usual
//! ones. sudo only starts the supervisor and ends; the job and its keys go over a socket.

use anyhow::{Context, Result, ensure};
use egress_supervisor::run::{JobChannel, Progress};
use egress_sys as sys;
use std::{
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process::{Child, Command, Stdio},
};

const NEEDS_ROOT: &str =
    "confining a command needs root; run egress as root, or as a user who may use sudo";

pub struct Supervisor {
    pub channel: JobChannel,
    /// If this process started it.
    child: Option<Child>,
}

impl Supervisor {
    pub fn start() -> Result<Self> {
        if !rustix::process::geteuid().is_root() {
            return Ok(Self { channel: through_sudo().context(NEEDS_ROOT)?.into(), child: None });
        }
        let (channel, theirs) = JobChannel::pair()?;
        let child = sys::spawn_detached("keeper", theirs).context("cannot start the supervisor")?;
        Ok(Self { channel, child: Some(child) })
    }

    /// Waits for its next answer.
    pub fn expect_success(&self) -> Result<Progress> {
        self.channel.expect("the supervisor")?.0.map_err(anyhow::Error::msg)
    }
}

/// Ends the job if it is still running, and waits until nothing of it is left.
impl Drop for Supervisor {
    fn drop(&mut self) {
        self.channel.hang_up();
        while let Ok(Some(_)) = self.channel.receive() {}
        self.child.as_mut().map(Child::wait);
    }
}

fn through_sudo() -> Result<OwnedFd> {
    let name = format!("egress-{}", sys::random_hex::<16>()?);
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    let mut sudo = Command::new("sudo");
    sudo.arg("--").arg(std::env::current_exe()?).args(["internal", "elevated", &name]);
    // It asks for a password on the terminal itself, and must not read the worker's input.
    let status =
        sudo.stdin(Stdio::null()).stdout(Stdio::null()).status().context("cannot start sudo")?;
    ensure!(status.success(), "sudo failed");
    listener.set_nonblocking(true)?;
    loop {
        let (stream, _) = listener.accept().context("sudo started no supervisor")?;
        // Anyone can connect to an abstract socket.
        if rustix::net::sockopt::socket_peercred(&stream)?.uid.is_root() {
            return Ok(stream.into());
        }
    }
}

/// What sudo runs.
pub fn answer(name: &str) -> Result<()> {
    let client = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    // If the client has died, another user may have taken its socket's name.
    let user = rustix::net::sockopt::socket_peercred(&client)?.uid.as_raw();
    ensure!(
        std::env::var("SUDO_UID") == Ok(user.to_string()),
        "the socket is not that of the user who ran sudo"
    );
    Ok(sys::spawn_detached("keeper", client.into()).map(drop)?)
}
