//! A node's one wait, and what it does about each thing that can end that wait.

use super::{Node, Scope};
use anyhow::Result;
use egress_kernel::{firewall, netlink::Changes};
use egress_sys as sys;
use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

/// How often the node looks for what gives no word of itself: a cgroup that was removed, new
/// resolvers, and a repair that failed.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(1);

/// How a node learns that the host has changed.
pub(super) struct Watches {
    network: Changes,
    /// A kernel may lack nftables, and a private node has no table.
    nftables: Option<Changes>,
    inspected: Instant,
}

impl Watches {
    pub fn open(scope: Scope) -> Result<Self> {
        let nftables = if scope == Scope::Host { Changes::of_nftables().ok() } else { None };
        Ok(Self { network: Changes::of_network()?, nftables, inspected: Instant::now() })
    }
}

impl Node {
    /// Waits for something to happen, and deals with it. It also waits on `others`, and returns which of them are readable.
    pub fn step<const N: usize>(&mut self, others: [BorrowedFd; N]) -> Result<[bool; N]> {
        let (run_ids, connections): (Vec<u32>, Vec<_>) = self
            .runs
            .iter()
            .filter_map(|(id, run)| Some((*id, run.connection.as_ref()?.as_fd())))
            .unzip();
        // While the log cannot be written, the Docker filters are left to wait.
        let filters: Vec<_> = if self.proxy.recorder.is_failing() {
            Vec::new()
        } else {
            self.filters.descriptors().collect()
        };
        let owners: Vec<_> = run_ids.iter().map(|id| self.runs[id].listener.as_fd()).collect();
        let mut watched =
            [&others[..], &connections, &owners, &filters, &self.proxy.descriptors()].concat();
        watched
            .extend(self.runs.values().flat_map(|run| &run.calls).map(|call| call.caller.as_fd()));
        watched.push(self.watches.network.as_fd());
        watched.extend(self.watches.nftables.as_ref().map(AsFd::as_fd));
        let filter_count = filters.len();

        let ready = sys::wait_any_readable(
            &watched,
            Some(self.until_next_expiry().min(INSPECTION_INTERVAL)),
        )?;
        let (runs_left, rest) = ready[N..].split_at(run_ids.len());
        let (owners_called, rest) = rest.split_at(run_ids.len());
        self.expire_grants()?;
        self.filters.handle_events(&rest[..filter_count], &self.proxy.recorder);
        self.proxy.handle_events()?;
        for (index, id) in run_ids.into_iter().enumerate() {
            if runs_left[index] {
                self.leave(id)?;
                continue;
            }
            if owners_called[index] {
                drop(self.accept_owner(id));
            }
            self.answer_owners(id);
        }
        self.repair(false);
        self.answer_waiting()?;
        Ok(std::array::from_fn(|index| ready[index]))
    }

    /// Puts back what has come undone. With `is_thorough`, it looks at everything now.
    pub(super) fn repair(&mut self, is_thorough: bool) {
        let Watches { network, nftables, inspected } = &mut self.watches;
        let is_due = is_thorough || inspected.elapsed() >= INSPECTION_INTERVAL;
        let is_retry = is_due && (is_thorough || self.proxy.trouble.is_some());
        let network_changed = network.take(b"");
        let table_changed =
            nftables.as_ref().is_some_and(|changes| changes.take(firewall::TABLE.as_bytes()));
        let mut outcomes = Vec::new();
        if table_changed || is_retry {
            outcomes.push(self.restore_table());
        }
        if network_changed || is_retry {
            if self.enforcer.has_interfaces() {
                outcomes.push(self.enforcer.enforce_links());
            }
            outcomes.push(self.update_kernel());
        }
        if is_due {
            self.watches.inspected = Instant::now();
            outcomes.push(self.follow_resolvers());
            if self.scope == Scope::Host {
                outcomes.push(self.follow_cas());
            }
            outcomes.extend([
                self.update_filters(),
                self.restore_cgroups(),
                self.restore_captures(),
            ]);
        }
        let trouble = outcomes.into_iter().find_map(Result::err).map(|error| format!("{error:#}"));
        if trouble.is_some() || is_retry {
            if let Some(new) = &trouble
                && trouble != self.proxy.trouble
            {
                sys::warn(new);
            }
            self.proxy.trouble = trouble;
        }
    }

    pub(super) fn restore_cgroups(&mut self) -> Result<()> {
        for name in self.enforcer.enforce_all_cgroups()? {
            self.proxy.recorder.event(Some(&name), "cgroup-restored");
        }
        Ok(())
    }

    fn restore_captures(&mut self) -> Result<()> {
        for name in self.enforcer.review_containers()? {
            self.proxy.recorder.event(Some(&name), "capture-restored");
        }
        Ok(())
    }

    fn restore_table(&mut self) -> Result<()> {
        if self.enforcer.restore_table()? {
            self.proxy.recorder.event(None, "firewall-restored");
        }
        Ok(())
    }

    /// The host may get its resolvers after the agent has started, or change them.
    fn follow_resolvers(&mut self) -> Result<()> {
        if self.resolved.follow_host_dns()? {
            let mut sandboxes = Vec::from_iter(self.proxy.sandboxes().values().cloned());
            for served in &mut sandboxes {
                served.setup.openings.search = self.resolved.search().into();
            }
            self.proxy.configure(self.resolved.node.clone(), sandboxes)?;
        }
        Ok(())
    }
}
