//! The calls of the users who have started runs. Those are not root, so the node never waits for one to speak.

use super::{Caller, Node, Reply, Request};
use crate::state::account;
use anyhow::{Result, bail};
use egress_api::{ApiError, Code};
use std::{mem, os::fd::OwnedFd, task::Poll, time::Duration};

/// For each run. Past it, the oldest is closed.
const MAX_CALLS: usize = 16;
/// For a reply that does not fit in the socket.
const WRITE_TIME: Duration = Duration::from_millis(200);

/// A connection whose request has not come whole.
pub struct OwnerCall {
    pub caller: Caller,
    uid: u32,
}

impl Node {
    /// A failure concerns only this caller.
    pub(super) fn accept_owner(&mut self, id: u32) -> Result<()> {
        let (socket, _) = self.runs[&id].listener.accept()?;
        let identity = self.identify(&socket);
        let caller = Caller::from(OwnedFd::from(socket)).for_small_messages();
        caller.set_timeout(WRITE_TIME)?;
        match (identity, self.runs.get_mut(&id)) {
            (Ok(peer), Some(run)) => {
                run.calls.truncate(MAX_CALLS - 1);
                run.calls.insert(0, OwnerCall { caller, uid: peer.uid });
            }
            (Err(objection), _) => caller.send(&Err(objection), &[])?,
            (_, None) => {}
        }
        Ok(())
    }

    /// Answers each call whose request has come.
    pub(super) fn answer_owners(&mut self, id: u32) {
        let mut calls =
            self.runs.get_mut(&id).map(|run| mem::take(&mut run.calls)).unwrap_or_default();
        calls.retain(|OwnerCall { caller, uid }| match caller.try_receive() {
            Ok(Poll::Pending) => true,
            Ok(Poll::Ready(Some(request))) => {
                // Only this caller is affected by a failure to talk to it.
                let _ =
                    caller.send(&self.operate_for(*uid, request, id).map_err(ApiError::from), &[]);
                false
            }
            Ok(Poll::Ready(None)) | Err(_) => false,
        });
        if let Some(run) = self.runs.get_mut(&id) {
            run.calls = calls;
        }
    }

    fn operate_for(&mut self, uid: u32, request: Request, run: u32) -> Result<Reply> {
        let Request::Operate { operation, by } = request else {
            bail!(Code::Forbidden.because("this socket is only for a run's rules and questions"));
        };
        self.operate(operation, &account::name_of(uid, Some(by)), Some(run)).map(Reply::Operated)
    }
}
