//! The proxy process, from the supervisor's side.

use crate::records::Recorder;
use anyhow::{Context, Error, Result};
use egress_ipc::proxy::{CommandChannel, ProxyCommand};
use egress_sys::{self as sys, Helper};
use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

const ANSWER_TIME: Duration = Duration::from_secs(30);

/// Reads as readable once the process has ended.
pub struct ProxyChild {
    process: Helper,
    channel: CommandChannel,
    pub started: Instant,
}

impl ProxyChild {
    pub fn spawn() -> Result<Self> {
        let (channel, theirs) = CommandChannel::pair()?;
        channel.set_timeout(ANSWER_TIME)?;
        let process = Helper::spawn("proxy", theirs).context("cannot start the proxy")?;
        Ok(Self { process, channel, started: Instant::now() })
    }

    /// The outer error is a proxy that has died or hangs, and the inner one is its answer.
    pub fn command(
        &self,
        command: &ProxyCommand,
        descriptors: &[BorrowedFd],
        recorder: &mut Recorder,
    ) -> Result<Result<()>> {
        self.channel.send(command, descriptors)?;
        self.wait_on(self.channel.as_fd(), recorder)?;
        Ok(self.channel.expect("the proxy")?.0.map_err(Error::msg))
    }

    /// It stops at the first that fails.
    pub fn command_all<'a>(
        &self,
        commands: impl Iterator<Item = (ProxyCommand, Vec<BorrowedFd<'a>>)>,
        recorder: &mut Recorder,
    ) -> Result<Result<()>> {
        let mut outcomes =
            commands.map(|(command, descriptors)| self.command(&command, &descriptors, recorder));
        outcomes.find(|outcome| !matches!(outcome, Ok(Ok(())))).unwrap_or(Ok(Ok(())))
    }

    /// Lets it record what was still open.
    pub fn stop(&self, recorder: &mut Recorder) -> Result<()> {
        // This fails only if it has ended already.
        let _ = self.channel.send(&ProxyCommand::Stop, &[]);
        self.wait_on(self.as_fd(), recorder)?;
        recorder.store.proxy_ended();
        Ok(())
    }

    /// The proxy may itself be waiting for room in the ring.
    fn wait_on(&self, descriptor: BorrowedFd, recorder: &mut Recorder) -> Result<()> {
        let deadline = Instant::now() + ANSWER_TIME;
        while sys::wait_readable([descriptor], Some(Duration::from_millis(10)))? == [false] {
            anyhow::ensure!(Instant::now() < deadline, "the proxy does not answer");
            recorder.tick(false);
        }
        Ok(())
    }
}

impl AsFd for ProxyChild {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }
}
