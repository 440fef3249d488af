//! The proxy process, and all that it takes to start another on the same listeners.

use super::recorder::Recorder;
use crate::{
    kernel::Listeners,
    proxy::{Setup, SetupChannel},
    sys::{self, Helper},
};
use anyhow::{Context, Error, Result};
use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

/// So that a proxy that keeps dying does not take a whole core.
const MIN_LIFE: Duration = Duration::from_millis(100);
const STOPPING_TIME: Duration = Duration::from_secs(5);

pub struct Kit {
    pub setup: Setup,
    pub maps: Vec<OwnedFd>,
    pub listeners: Listeners,
}

/// Reads as readable once the process has ended.
pub struct ProxyChild {
    process: Helper,
    channel: SetupChannel,
    started: Instant,
}

impl ProxyChild {
    /// Returns at once. [`Self::await_ready`] tells how it went.
    pub fn spawn(kit: &Kit, recorder: &Recorder) -> Result<Self> {
        let (channel, theirs) = SetupChannel::pair()?;
        let process = Helper::spawn("proxy", theirs).context("cannot start the proxy")?;
        let maps = kit.maps.iter().map(AsFd::as_fd);
        let descriptors: Vec<_> = recorder
            .drain
            .descriptors()
            .into_iter()
            .chain(maps)
            .chain(kit.listeners.descriptors())
            .collect();
        channel.send(&kit.setup, &descriptors).context("cannot set up the proxy")?;
        Ok(Self { process, channel, started: Instant::now() })
    }

    pub fn await_ready(&self) -> Result<()> {
        self.channel.expect("the proxy")?.0.map_err(Error::msg).context("cannot start the proxy")
    }

    /// Connections that arrive meanwhile wait in the listeners' queues.
    pub fn replace(&mut self, kit: &Kit, recorder: &Recorder) -> Result<()> {
        std::thread::sleep(MIN_LIFE.saturating_sub(self.started.elapsed()));
        *self = Self::spawn(kit, recorder)?;
        self.await_ready()
    }

    /// Lets it record what was still open, which needs room in the ring.
    pub fn stop(self, recorder: &mut Recorder) -> Result<()> {
        self.channel.hang_up();
        let deadline = Instant::now() + STOPPING_TIME;
        while Instant::now() < deadline
            && sys::wait_readable([self.as_fd()], Some(Duration::from_millis(10)))? == [false]
        {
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
