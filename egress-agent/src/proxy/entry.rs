//! What is known of a request. It is written to the audit log once both of its bodies have ended,
//! however they do.

use super::connection::Client;
use crate::{
    audit::{Kind, Record},
    net::Failure,
    policy::{CredentialId, Host, Reason},
};
use http::{Method, StatusCode, Uri, request::Parts};
use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    time::Instant,
};

pub struct Entry {
    pub host: OnceCell<Host>,
    pub credential: Cell<Option<CredentialId>>,
    pub status: Cell<Option<StatusCode>>,
    pub bytes_out: Cell<u64>,
    pub bytes_in: Cell<u64>,
    pub error: Cell<Option<&'static str>>,
    denied: Cell<Option<Reason>>,
    client: Rc<Client>,
    method: Method,
    uri: Uri,
    started: Instant,
}

impl Entry {
    pub fn new(client: Rc<Client>, head: &Parts) -> Rc<Self> {
        client.lane.open_requests.update(|open| open + 1);
        Rc::new(Self {
            host: OnceCell::new(),
            credential: Cell::default(),
            status: Cell::default(),
            bytes_out: Cell::default(),
            bytes_in: Cell::default(),
            error: Cell::default(),
            denied: Cell::default(),
            client,
            method: head.method.clone(),
            uri: head.uri.clone(),
            started: Instant::now(),
        })
    }

    pub fn failed(&self, failure: &Failure) {
        match failure {
            Failure::Refused(refusal) => {
                self.denied.set(Some(refusal.reason));
                self.credential.set(None);
            }
            Failure::Trouble(trouble) => self.error.set(Some(trouble.kind.code())),
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let lane = &self.client.lane;
        lane.open_requests.update(|open| open - 1);
        lane.shared.audit.record(&Record {
            denied: self.denied.get(),
            host: self.host.get(),
            port: Some(self.client.channel.port),
            method: Some(self.method.as_str()),
            path: Some(self.uri.path()),
            status: self.status.get().map(u16::from),
            bytes_out: Some(self.bytes_out.get()),
            bytes_in: Some(self.bytes_in.get()),
            duration: Some(self.started.elapsed()),
            credential: self.credential.get().map(|id| lane.shared.keyring.name(id)),
            actor: self.client.actor.as_ref(),
            error: self.error.get().or(self.status.get().is_none().then_some("client_left")),
            ..Record::new(Kind::Http)
        });
    }
}
