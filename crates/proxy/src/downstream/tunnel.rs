//! `tcp` and `passthrough` flows, which are checked by name and relayed unread.

use super::connection::Client;
use crate::{
    context::{Entry, Side, Subject},
    explicit, leak,
    relay::{self, Pump},
    request::local_response,
    sandbox::Terms,
};
use egress_net::{Failure, Stream, Target, Wire};
use egress_policy::{Class, Host, Tunnel};
use std::{cell::Cell, rc::Rc};

pub async fn relay(client: Rc<Client>, kind: Tunnel, host: Host, mut worker: Wire) {
    let owes_answer = kind == Tunnel::Tcp && client.channel.connected_to.is_some();
    let outfit = client.tenant.outfit();
    let entry = Entry::new(client, outfit, Subject::Tunnel(kind));
    let opening = open(&entry, entry.host.get_or_init(|| host.clone()));
    let opened = entry.unless_revoked(Box::pin(opening).as_mut()).await;
    let mut origin = match opened {
        Ok(origin) => origin,
        Err(failure) => {
            entry.failed(&failure);
            return turn_away(worker, &failure, &host, owes_answer, &entry.outfit.terms).await;
        }
    };
    if owes_answer && explicit::confirm(&mut worker).await.is_err() {
        return;
    }
    // Neither end may take a flow that broke off for one that ended.
    [&worker, origin.wire()].iter().for_each(|wire| wire.reset_on_close(true));
    let ((from_worker, to_worker), (from_origin, to_origin)) =
        (tokio::io::split(&mut worker), tokio::io::split(&mut origin));
    let unused = Cell::default();
    let pump = |side| Pump { entry: &entry, side, filter: None, is_between_frames: &unused };
    let (out, back) = (
        pump(Side::Request).run(from_worker, to_origin),
        pump(Side::Response).run(from_origin, to_worker),
    );
    if relay::both_ways(&entry, out, back).await {
        [&worker, origin.wire()].iter().for_each(|wire| wire.reset_on_close(false));
    }
}

/// The client of an explicit proxy can be told why. Any other can only be refused at once.
pub async fn turn_away(
    mut worker: Wire,
    failure: &Failure,
    host: &Host,
    owes_answer: bool,
    terms: &Terms,
) {
    match owes_answer {
        true => {
            explicit::send(
                &mut worker,
                local_response::explain(failure, Some(host), &terms.keyring.vault.scanner.load()),
            )
            .await
        }
        false => worker.reset_on_close(true),
    }
}

async fn open(entry: &Entry, host: &Host) -> Result<Stream, Failure> {
    if matches!(host, Host::Name(name) if entry.scanner().finds_in_name(name.as_str())) {
        return Err(leak::leak("host name").into());
    }
    entry.check_load()?;
    entry.judge(host, Class::Write)?;
    let target = Target { host: host.clone(), port: entry.port.get(), tls: None };
    entry.outfit.pool.dial_apart(&target, entry).await
}
