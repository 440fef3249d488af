//! `--publish`.

use crate::{proxy::listen_on, state::account};
use anyhow::{Context, Result};
use egress_ipc::relay::RelaySetup;
use egress_kernel::NetNs;
use egress_sys::{Channel, Helper};
use serde::{Deserialize, Serialize};
use std::{net::Ipv4Addr, num::NonZeroU16, os::fd::AsFd, str::FromStr};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Published {
    on_host: u16,
    inside: u16,
}

impl Published {
    /// The port is open for as long as the result lives.
    pub(super) fn open(self, network: &NetNs) -> Result<Helper> {
        let listener =
            listen_on((Ipv4Addr::LOCALHOST, self.on_host).into()).context("--publish")?;
        let (channel, theirs) = Channel::<RelaySetup, ()>::pair()?;
        let relay = Helper::spawn("relay", theirs)?;
        channel.send(
            &RelaySetup { user: account::user()?, port: self.inside },
            &[listener.as_fd(), network.as_fd()],
        )?;
        Ok(relay)
    }
}

impl FromStr for Published {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (on_host, inside) = text.split_once(':').unwrap_or((text, text));
        match [on_host, inside].map(str::parse::<NonZeroU16>) {
            [Ok(on_host), Ok(inside)] => Ok(Self { on_host: on_host.get(), inside: inside.get() }),
            _ => Err("expected PORT or HOST_PORT:PORT; the address is always 127.0.0.1"),
        }
    }
}
