//! A request's record. It is in the journal before anything of the request leaves, and is written to
//! the audit log once both of its bodies have ended, however they do.

use super::{RequestContext, Subject};
use crate::sandbox::unrecorded;
use egress_audit::{Counts, Protocol, Record, Stalled};
use egress_inspect::model::Fetch;
use egress_net::ForwardError;
use egress_policy::{Class, List, Reason, Tunnel};
use tracing::debug;

impl RequestContext {
    /// Call it before anything leaves, even the look-up of its host.
    pub fn begin(&self) -> Result<(), ForwardError> {
        let counted = self.counted.get().ok_or(Stalled).map_err(unrecorded)?;
        self.config.audit.begin(&self.ticket, self.last_record(counted)).map_err(unrecorded)
    }

    /// Notes how far it has come, so that a long flow shows while it lasts, and if it is interrupted.
    pub fn count_progress(&self) {
        let (Some(ticket), Some(counted)) = (self.ticket.get(), self.counted.get()) else { return };
        let (so_far, status) = (self.record().counts, self.status.get());
        let has_moved = so_far != counted && so_far.bytes_out.max(so_far.bytes_in) > 0;
        let so_far = if has_moved { so_far } else { counted };
        if (has_moved || status != self.noted_status.get())
            && self.denied.get().is_none()
            && self.config.audit.update(ticket, so_far - counted, self.last_record(so_far))
        {
            self.counted.set(Some(so_far));
            self.noted_status.set(status);
        }
    }

    /// Writes the final record. Later calls do nothing.
    pub fn put_on_record(&self) {
        if let Some(counted) = self.counted.take() {
            debug!(
                request = self.id,
                bytes_out = self.bytes_out.get(),
                bytes_in = self.bytes_in.get(),
                "ended"
            );
            self.config.audit.end(self.ticket.get(), &self.last_record(counted));
        }
    }

    /// Records a URL that the provider calls for this request, or would have.
    pub fn record_fetch(&self, fetch: &Fetch, is_refused: bool) {
        self.config.audit.record(&Record {
            protocol: Some(if fetch.tls { Protocol::Https } else { Protocol::Http }),
            denied: is_refused.then_some(Reason::ProviderFetch),
            would_deny: fetch.is_learnt.then_some(Reason::ProviderFetch),
            host: Some(&fetch.host),
            port: Some(fetch.port),
            method: Some(fetch.method.as_str()),
            path: Some(fetch.target.path()),
            via: self.host.get(),
            list: fetch.list,
            actor: self.downstream.actor.as_ref(),
            counts: Counts { requests: 1, ..Counts::default() },
            ..Record::default()
        });
    }

    fn list(&self) -> Option<List> {
        let is_by_key = |list| match list {
            List::Read => self.credential.get().is_some(),
            _ => self.admitted.get().is_some_and(|was| was.needed_credential),
        };
        let list = match self.subject {
            Subject::Request(..) if self.speaks_mcp.get() => Some(List::Mcp),
            Subject::Request(..) => {
                self.class.get().map(Class::list).filter(|list| !is_by_key(*list))
            }
            Subject::Tunnel(kind) => Some(kind.into()),
        };
        list.filter(|_| self.denied.get().is_none_or(Reason::wants_a_rule))
    }

    /// Its record if it ended now, when the counters have had `counted` from it.
    fn last_record(&self, counted: Counts) -> Record<'_> {
        let (record, is_request) = (self.record(), matches!(self.subject, Subject::Request(..)));
        let mut counts = Counts { requests: is_request.into(), ..record.counts - counted };
        if let Some(reserved) = self.model.get().map(|notes| notes.reserved.get()) {
            counts += Counts {
                tokens_in: reserved.input,
                tokens_out: reserved.output,
                ..Counts::default()
            };
        }
        Record { counts, ..record }
    }

    fn record(&self) -> Record<'_> {
        let own = match &self.subject {
            Subject::Request(method, uri) => Record {
                protocol: Some(if self.downstream.info.tls_name.is_some() {
                    Protocol::Https
                } else {
                    Protocol::Http
                }),
                method: Some(method.as_str()),
                method_override: self.class.get() == Some(Class::MethodOverride),
                path: Some(uri.path()),
                error: self.status.get().is_none().then_some("client_left"),
                ..Record::default()
            },
            Subject::Tunnel(Tunnel::Passthrough) => {
                Record { protocol: Some(Protocol::Tls), ..Record::default() }
            }
            Subject::Tunnel(Tunnel::Tcp) => {
                Record { protocol: Some(Protocol::Tcp), ..Record::default() }
            }
        };
        let (bytes_out, bytes_in) = (self.bytes_out.get(), self.bytes_in.get());
        let used = self.model.get().and_then(|notes| notes.used.get()).unwrap_or_default();
        Record {
            denied: self.denied.get(),
            limit: self.limit.get(),
            would_deny: self.admitted.get().and_then(|was| was.would_deny),
            host: self.host.get(),
            port: Some(self.port.get()),
            list: self.list(),
            status: self.status.get().map(u16::from),
            bytes_out: Some(bytes_out),
            bytes_in: Some(bytes_in),
            duration: Some(self.started.elapsed()),
            credential: self.credential_name(),
            masked: self.masked.get(),
            actor: self.downstream.actor.as_ref(),
            error: self.error.get().or(own.error),
            counts: Counts {
                connections: self.is_first.into(),
                requests: 0,
                bytes_out,
                bytes_in,
                tokens_in: used.input,
                tokens_out: used.output,
            },
            model_use: self.model.get().map(|notes| notes.for_record()),
            tool: self.tools.get().map(String::as_str),
            ..own
        }
    }
}
