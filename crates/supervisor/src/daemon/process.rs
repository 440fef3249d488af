//! The agent's process: takes the node, says that it is ready, and waits for things to do.

use super::{
    messages::{self, MessageFile},
    sessions::Sessions,
};
use crate::{
    lifecycle::{self, Access},
    node::{Caller, Node},
    secrets::SecretStore,
    state::{CONTROL_SOCKET, Locations},
};
use anyhow::{Context, Result};
use egress_api::Code;
use egress_sys::{self as sys, Channel, Environment};
use nix::sys::{
    signal::{SIGHUP, SIGINT, SIGTERM, SigSet},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::fs::Mode;
use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixListener,
    },
    sync::Arc,
};

struct Agent {
    node: Node,
    listener: UnixListener,
    sessions: Sessions,
    /// Closing it makes room to tell a caller that there are no descriptors left.
    spare: Option<File>,
    signals: SignalFd,
}

pub fn in_foreground(locations: Locations) -> Result<()> {
    SecretStore::with(|secrets| {
        let agent = Agent::start(locations, Environment::own(), secrets)?
            .context("another agent is running; run `egress stop` first")?;
        sd_notify::notify(false, &[sd_notify::NotifyState::Ready])?;
        agent.run(None)
    })
}

pub fn in_background() -> Result<()> {
    let starter = Channel::<Result<(), String>, (Locations, Environment)>::from_stdin()?;
    let Some(((locations, environment), _)) = starter.receive()? else { return Ok(()) };
    // Whoever waits for the output of `egress start` must see it end, so no child may inherit it.
    let messages = messages::redirect(&locations.state_dir)?;
    SecretStore::with(|secrets| {
        let started = Agent::start(locations, environment, secrets);
        // If the starter has been killed, the agent is wanted all the same.
        let _ =
            starter.send(&started.as_ref().map(drop).map_err(|error| format!("{error:#}")), &[]);
        let Some(agent) = started? else { return Ok(()) };
        sys::warn(concat!("the agent has started, in version ", env!("CARGO_PKG_VERSION")));
        agent.run(messages).map(|()| sys::warn("the agent has stopped"))
    })
}

impl Agent {
    /// Returns `None` if another is running.
    fn start(
        locations: Locations,
        environment: Environment,
        secrets: Arc<SecretStore>,
    ) -> Result<Option<Self>> {
        // The proxy inherits this, so that a signal to the whole unit ends it only through us.
        let handled = SigSet::from_iter([SIGHUP, SIGINT, SIGTERM]);
        handled.thread_block()?;
        rustix::process::chdir("/")?;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let Access::Alone(lock) = lifecycle::access()? else { return Ok(None) };
        Ok(Some(Self {
            node: Node::start(lock, locations.clone(), environment, secrets)?,
            sessions: Sessions::listen(locations)?,
            signals: SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?,
            listener: sys::listen_for_root(CONTROL_SOCKET.as_ref())?,
            spare: File::open("/").ok(),
        }))
    }

    fn run(mut self, messages: Option<MessageFile>) -> Result<()> {
        let served = self.serve(messages);
        let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]);
        let unlinked = fs::remove_file(CONTROL_SOCKET).map_err(anyhow::Error::from);
        drop(self.sessions);
        served.and(unlinked).and(self.node.stop())
    }

    /// Returns when it is told to stop.
    fn serve(&mut self, messages: Option<MessageFile>) -> Result<()> {
        loop {
            let [api, readers] = self.sessions.descriptors();
            let [is_signalled, is_called, has_session @ ..] =
                self.node.step([self.signals.as_fd(), self.listener.as_fd(), api, readers])?;
            self.sessions.accept(has_session, &self.node);
            if is_signalled && let Some(signal) = self.signals.read_signal()? {
                if signal.ssi_signo != SIGHUP as u32 {
                    return Ok(());
                }
                self.node.reload_on_signal();
            }
            if is_called {
                // Only this caller is affected by a failure to talk to it.
                let _ = match self.listener.accept() {
                    Ok((caller, _)) => self.node.answer_socket(caller),
                    Err(error) => self.turn_away(&error),
                };
            }
            if let Some(file) = &messages {
                file.rotate_if_full();
            }
        }
    }

    fn turn_away(&mut self, error: &std::io::Error) -> Result<()> {
        self.spare = None;
        let why =
            format!("the agent cannot take a request: {error}; raise its limit on open files");
        let told = self.listener.accept().map(|(caller, _)| {
            Caller::from(OwnedFd::from(caller)).send(&Err(Code::Unavailable.because(why)), &[])
        });
        self.spare = File::open("/").ok();
        told?
    }
}
