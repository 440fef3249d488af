//! Has each request put on record before it goes on to the daemon.
//!
//! The supervisor answers each report with a receipt of one byte, once it is in the journal.

use anyhow::{Result, ensure};
use egress_ipc::docker::{Report, Setup};
use egress_sys::{Channel, register_readable};
use rustix::net::RecvFlags;
use std::os::fd::{AsFd, OwnedFd};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::Mutex,
};

/// The filter's end.
pub struct Reporter {
    channel: Channel<Report, Setup>,
    receipts: AsyncFd<OwnedFd>,
    /// Requests report in turn. It is true if one was cancelled while it waited for its receipt.
    is_receipt_owed: Mutex<bool>,
}

impl Reporter {
    pub fn new(channel: Channel<Report, Setup>) -> Result<Self> {
        let receipts = register_readable(channel.as_fd().try_clone_to_owned()?)?;
        Ok(Self { channel, receipts, is_receipt_owed: Mutex::default() })
    }

    pub async fn report(&self, report: &Report) -> Result<()> {
        let mut is_owed = self.is_receipt_owed.lock().await;
        self.collect(&mut is_owed).await?;
        self.channel.send(report, &[])?;
        *is_owed = matches!(report, Report::Request { .. });
        self.collect(&mut is_owed).await
    }

    async fn collect(&self, is_owed: &mut bool) -> Result<()> {
        if *is_owed {
            let receive =
                |socket: &OwnedFd| Ok(rustix::net::recv(socket, &mut [0], RecvFlags::DONTWAIT)?);
            let (length, _) = self.receipts.async_io(Interest::READABLE, receive).await?;
            ensure!(length == 1, "the request cannot be recorded, since the supervisor has ended");
            *is_owed = false;
        }
        Ok(())
    }
}
