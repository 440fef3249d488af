//! The proxy process, from the supervisor's side.

use anyhow::{Context, Error, Result, ensure};
use egress_api::Question;
use egress_ipc::proxy::{CommandChannel, ProxyCommand};
use egress_sys::{self as sys, Helper};
use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

const ANSWER_TIME: Duration = Duration::from_secs(30);
const ENDING_TIME: Duration = Duration::from_millis(100);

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
    ) -> Result<Result<Vec<Question>>> {
        self.channel.send(command, descriptors)?;
        wait_for(self.channel.as_fd())?;
        Ok(self.channel.expect("the proxy")?.0.map_err(Error::msg))
    }

    /// It stops at the first that fails.
    pub fn command_all<'a>(
        &self,
        commands: impl Iterator<Item = (ProxyCommand, Vec<BorrowedFd<'a>>)>,
    ) -> Result<Result<()>> {
        let mut outcomes = commands
            .map(|(command, descriptors)| Ok(self.command(&command, &descriptors)?.map(drop)));
        outcomes.find(|outcome| !matches!(outcome, Ok(Ok(())))).unwrap_or(Ok(Ok(())))
    }

    /// Lets it record what was still open.
    pub fn stop(&self) -> Result<()> {
        // This fails only if it has ended already.
        let _ = self.channel.send(&ProxyCommand::Stop, &[]);
        wait_for(self.as_fd())
    }

    /// Says how the process ended, or else why it is being given up.
    pub fn describe_end(&self, failure: Option<Error>) -> String {
        // Its channel closes a moment before it can be waited for.
        let _ = sys::wait_readable([self.as_fd()], Some(ENDING_TIME));
        match (self.process.describe_exit(), failure) {
            (Some(exit), _) => format!("the proxy {exit}"),
            (None, Some(failure)) => format!("{failure:#}"),
            (None, None) => "the proxy had to go back to the old config".into(),
        }
    }
}

impl AsFd for ProxyChild {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }
}

fn wait_for(answer: BorrowedFd) -> Result<()> {
    let [has_come] = sys::wait_readable([answer], Some(ANSWER_TIME))?;
    ensure!(has_come, "the proxy did not answer within {ANSWER_TIME:?}");
    Ok(())
}
