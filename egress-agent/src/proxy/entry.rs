//! What is known of a request, written to the audit log however the request ends.

use super::connection::Client;
use crate::{
    audit::{Kind, Record},
    net::Failure,
    policy::{CredentialId, Host, Reason},
};
use http::{Method, StatusCode, Uri, request::Parts};
use std::{cell::Cell, rc::Rc, time::Instant};

pub struct Entry {
    pub host: Option<Host>,
    pub credential: Option<CredentialId>,
    pub status: Option<StatusCode>,
    pub bytes_in: u64,
    pub error: Option<&'static str>,
    denied: Option<Reason>,
    bytes_out: Option<Rc<Cell<u64>>>,
    client: Rc<Client>,
    method: Method,
    uri: Uri,
    started: Instant,
}

impl Entry {
    pub fn new(client: Rc<Client>, head: &Parts) -> Self {
        client.lane.open_requests.update(|open| open + 1);
        Self {
            host: None,
            credential: None,
            status: None,
            bytes_in: 0,
            error: None,
            denied: None,
            bytes_out: None,
            client,
            method: head.method.clone(),
            uri: head.uri.clone(),
            started: Instant::now(),
        }
    }

    pub fn count_upload(&mut self) -> Rc<Cell<u64>> {
        self.bytes_out.get_or_insert_default().clone()
    }

    pub fn failed(&mut self, failure: &Failure) {
        match failure {
            Failure::Refused(refusal) => {
                (self.denied, self.credential) = (Some(refusal.reason), None)
            }
            Failure::Trouble(trouble) => self.error = Some(trouble.kind.code()),
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let lane = &self.client.lane;
        lane.open_requests.update(|open| open - 1);
        lane.shared.audit.record(&Record {
            denied: self.denied,
            host: self.host.as_ref(),
            port: Some(self.client.channel.port),
            method: Some(self.method.as_str()),
            path: Some(self.uri.path()),
            status: self.status.map(u16::from),
            bytes_out: Some(self.bytes_out.as_ref().map_or(0, |bytes| bytes.get())),
            bytes_in: Some(self.bytes_in),
            duration: Some(self.started.elapsed()),
            credential: self.credential.map(|id| lane.shared.keyring.name(id)),
            actor: self.client.actor.as_ref(),
            error: self.error.or(self.status.is_none().then_some("client_left")),
            ..Record::new(Kind::Http)
        });
    }
}
