//! Takes a request through the proxy's own checks, and sends nothing.

use crate::{
    Action, Class, DenyRanges, Effect, Host, Permit, Policy, ReadOnlyPost, Reason, Refusal,
    Request, Rule, Tunnel, classify,
    head::{self, ConnectionInfo},
};
use http::{HeaderValue, header, request::Parts};
use std::{cell::Cell, net::Ipv4Addr};

pub struct DryRunRequest {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
    /// `None` for a connection that does not speak HTTP.
    pub head: Option<Parts>,
}

pub struct DryRun<'p> {
    pub verdict: Result<Permit, Refusal>,
    /// The rule that settled it, if one did.
    pub rule: Option<&'p (Rule, Effect)>,
    /// What its body has to be, for it to count as a read.
    pub read_only_post: Option<&'static str>,
    /// The head of a request that is allowed, what it counts as, and whether it opens a WebSocket.
    pub request: Option<(Parts, Class, bool)>,
}

/// `own` are the host's addresses.
pub fn dry_run<'p>(
    DryRunRequest { host, port, tls, head }: DryRunRequest,
    policy: &'p Policy,
    ranges: &DenyRanges,
    own: &[Ipv4Addr],
) -> DryRun<'p> {
    let (rule, mut read_only_post, mut request) = (Cell::new(None), None, None);
    let decide = || {
        ranges.vet_unresolved(&host, port, own)?;
        let tunnels = [Tunnel::Tcp, Tunnel::Passthrough].into_iter().take(1 + usize::from(tls));
        if let Some(kind) = tunnels.into_iter().find(|kind| policy.is_tunnel(*kind, &host, port)) {
            rule.set(policy.rule_for_tunnel(kind, &host, port));
            return policy.decide_tunnel(kind, &host, port);
        }
        let Some(mut head) = head else {
            let reason = if policy.is_web_port(port) {
                Reason::ProtocolNotAllowed
            } else {
                Reason::PortNotAllowed
            };
            return Err(reason.because(format!(
                "No tcp rule names {host}:{port}. To allow it, pass `--tcp {host}:{port}`."
            )));
        };
        policy.check_web_port(&host, port)?;
        let info = ConnectionInfo {
            port: Some(port),
            connected_to: None,
            tls_name: tls.then(|| host.clone()),
        };
        head::validate(&head, &head::host(&head)?.0, &info)?;
        // Nobody should have to know the type that git sends.
        if let Some(usual) = ReadOnlyPost::at(&host, &head) {
            let usual = HeaderValue::from_static(usual.media_type());
            head.headers.entry(header::CONTENT_TYPE).or_insert(usual);
        }
        let has_body = head.headers.contains_key(header::TRANSFER_ENCODING)
            || head.headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0");
        let admitted = classify::classify(&head, &host, has_body, |class| {
            let (action, path) = (Action { method: &head.method, class }, head.uri.path());
            let (verdict, by) =
                policy.decide_with_rule(&Request { host: &host, port, tls, action, path });
            rule.set(by);
            verdict
        })?;
        read_only_post = admitted.read_only_post.map(ReadOnlyPost::describe);
        request = Some((head, admitted.class, admitted.is_websocket));
        Ok(admitted.permit)
    };
    let verdict = decide();
    // A rule that allows is no cause of a refusal that came after it.
    let is_cause = |(_, effect): &&(Rule, Effect)| {
        verdict.is_ok() || !matches!(effect, Effect::Read | Effect::Write)
    };
    DryRun { rule: rule.get().filter(is_cause), verdict, read_only_post, request }
}
