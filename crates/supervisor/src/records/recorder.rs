//! Drains the proxy's records on a thread of its own. The proxy waits when its ring is full, so no
//! slow command of the supervisor's may hold up the draining.

use super::{Metrics, writer::Writer};
use anyhow::Result;
use egress_audit::{Actor, Counts, Protocol, Record, Store};
use egress_kernel::notifications::RefusedSocket;
use egress_policy::{Reason, SandboxName};
use egress_sys::{self as sys, EventFd};
use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};
use tracing::debug;

/// It reads as readable when the proxy has asked for a report of the metrics.
pub struct Recorder {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    writer: Mutex<Writer>,
    /// Tells the thread that the writer has changed.
    changed: EventFd,
    report_wanted: EventFd,
    is_stopping: AtomicBool,
}

impl Recorder {
    pub fn start(store: Store, metrics: Option<Metrics>) -> Result<Arc<Self>> {
        let mut writer = Writer::new(store)?;
        writer.metrics = metrics;
        let doorbell = writer.drain.as_fd().try_clone_to_owned()?;
        let shared = Arc::new(Shared {
            writer: Mutex::new(writer),
            changed: EventFd::new()?,
            report_wanted: EventFd::new()?,
            is_stopping: AtomicBool::new(false),
        });
        let own = shared.clone();
        let thread = thread::Builder::new()
            .name("egress-records".into())
            .spawn(move || own.drain(&doorbell))?;
        Ok(Arc::new(Self { shared, thread: Some(thread) }))
    }

    /// Nothing is drained while `work` runs, so it must wait for nothing but the disk.
    pub fn with<T>(&self, work: impl FnOnce(&mut Writer) -> T) -> T {
        let outcome = work(&mut sys::lock(&self.shared.writer));
        self.shared.changed.notify();
        outcome
    }

    pub fn add(&self, sandbox: Option<&SandboxName>, record: &Record) {
        self.with(|writer| writer.add(sandbox, record));
    }

    pub fn event(&self, sandbox: Option<&SandboxName>, event: &str) {
        self.add(sandbox, &Record::event(event));
    }

    pub fn refused_socket(&self, sandbox: &SandboxName, socket: RefusedSocket) {
        let protocol = socket.protocol().into();
        let actor = Actor::Process { pid: socket.pid, name: socket.process, container: None };
        let refused = Record::refused(protocol, Reason::ProtocolNotAllowed, 1);
        self.add(Some(sandbox), &Record { actor: Some(&actor), ..refused });
    }

    /// nftables has counted them, but nobody was there to hear where they were going.
    pub fn unheard_rejections(&self, sandbox: &SandboxName, packets: u64) {
        self.add(Some(sandbox), &Record::refused(Protocol::Other, Reason::Overflow, packets));
    }

    pub fn docker_request(
        &self,
        sandbox: &SandboxName,
        method: &str,
        path: &str,
        field: Option<&str>,
    ) {
        debug!(%sandbox, request = %self.with(|writer| writer.redact(&format!("{method} {path}"))), is_refused = field.is_some(), "Docker request");
        let record = Record {
            protocol: Some(Protocol::Docker),
            denied: field.map(|_| Reason::DockerNotAllowed),
            method: Some(method),
            path: Some(path),
            field,
            counts: Counts { requests: 1, ..Counts::default() },
            ..Record::default()
        };
        self.add(Some(sandbox), &record);
    }

    /// Writes all that there is, repeats included.
    pub fn flush(&self) -> Result<()> {
        self.with(Writer::flush)
    }

    pub fn is_failing(&self) -> bool {
        sys::lock(&self.shared.writer).is_failing()
    }

    /// Returns whether the proxy has asked for a report since the last call.
    pub fn take_report_request(&self) -> bool {
        self.shared.report_wanted.clear()
    }
}

impl Shared {
    fn drain(&self, doorbell: &OwnedFd) {
        let mut has_rung = false;
        while !self.is_stopping.load(SeqCst) {
            let mut writer = sys::lock(&self.writer);
            let timeout = writer.tick(has_rung);
            // After the doorbell is cleared, so that a later request rings it again.
            if writer.drain.is_report_wanted() {
                self.report_wanted.notify();
            }
            drop(writer);
            // A wait fails only for lack of memory, and then the next round tries again.
            let ready = sys::wait_readable([doorbell.as_fd(), self.changed.as_fd()], timeout);
            let has_changed;
            [has_rung, has_changed] = ready.unwrap_or([true; 2]);
            if has_changed {
                self.changed.clear();
            }
        }
    }
}

impl AsFd for Recorder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.report_wanted.as_fd()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        self.shared.changed.notify();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
