//! `tcp` and `passthrough` flows, which are checked by name and relayed unread.

use super::explicit;
use crate::{
    context::{Downstream, RequestContext, Side, Subject},
    leak,
    relay::{self, Pump},
    request::local_response,
    sandbox::SandboxConfig,
    upstream::Upstream,
};
use egress_net::{BufferedTcp, ForwardError, Stream, Target};
use egress_policy::{Class, Host, Tunnel};
use std::{cell::Cell, rc::Rc};

pub struct Flow {
    pub kind: Tunnel,
    pub host: Host,
    pub worker: BufferedTcp,
    /// It began with a CONNECT, which has had no answer yet.
    pub owes_answer: bool,
}

pub async fn relay(
    upstream: &impl Upstream,
    downstream: Rc<Downstream>,
    Flow { kind, host, mut worker, owes_answer }: Flow,
) {
    let context = RequestContext::new(downstream, Subject::Tunnel(kind));
    let opening = open(upstream, &context, context.host.get_or_init(|| host.clone()));
    let opened = context.unless_revoked(Box::pin(opening).as_mut()).await;
    let mut origin = match opened {
        Ok(origin) => origin,
        Err(failure) => {
            context.failed(&failure);
            return turn_away(worker, &failure, &host, owes_answer, &context.config).await;
        }
    };
    if owes_answer && explicit::confirm(&mut worker).await.is_err() {
        return;
    }
    // Neither end may take a flow that broke off for one that ended.
    for socket in &[&worker, origin.socket()] {
        socket.reset_on_close(true);
    }
    let ((from_worker, to_worker), (from_origin, to_origin)) =
        (tokio::io::split(&mut worker), tokio::io::split(&mut origin));
    let unused = Cell::default();
    let pump = |side| Pump { context: &context, side, filter: None, is_between_frames: &unused };
    let (out, back) = (
        pump(Side::Request).run(from_worker, to_origin),
        pump(Side::Response).run(from_origin, to_worker),
    );
    if relay::both_ways(&context, out, back).await {
        for socket in &[&worker, origin.socket()] {
            socket.reset_on_close(false);
        }
    }
}

/// The client of an explicit proxy can be told why. Any other can only be refused at once.
pub async fn turn_away(
    mut worker: BufferedTcp,
    failure: &ForwardError,
    host: &Host,
    owes_answer: bool,
    config: &SandboxConfig,
) {
    if owes_answer {
        explicit::send(
            &mut worker,
            local_response::explain(
                failure,
                Some(host),
                &config.keyring.secret_cache.scanner.load(),
            ),
        )
        .await
    } else {
        worker.reset_on_close(true)
    }
}

async fn open(
    upstream: &impl Upstream,
    context: &RequestContext,
    host: &Host,
) -> Result<Stream, ForwardError> {
    if matches!(host, Host::Name(name) if context.scanner().finds_in_name(name.as_str())) {
        return Err(leak::leak("host name").into());
    }
    context.check_load()?;
    let permit = context.authorize_or_ask(host, Class::Write).await?;
    let target =
        Target { host: host.clone(), port: context.port.get(), tls: None, short_name: None };
    upstream.dial_apart(&permit, &target, context).await
}
