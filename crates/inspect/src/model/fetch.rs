//! A URL that the provider would call, judged as if the worker had called it.

use egress_policy::{
    Authority, DenyRanges, DryRunRequest, Host, List, Policy, Reason, Refusal, Rule, dry_run,
};
use http::{Method, Request, Uri, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// What clients escape in a path before they send it.
const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'^').add(b'|');

#[derive(Clone)]
pub struct Fetch {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
    pub method: Method,
    /// The path and the query.
    pub target: Uri,
    /// The list in which a rule allows it, or would.
    pub list: Option<List>,
    /// No rule allows it, and the sandbox is learning.
    pub is_learnt: bool,
}

impl Fetch {
    /// `provider` is the host that would call it.
    pub(super) fn parse(url: &str, list: List, provider: &Host) -> Result<Self, Refusal> {
        Self::try_parse(url, list, provider).ok_or_else(|| {
            Reason::ProviderFetch.because(
                "The provider would call a URL in this request, and egress cannot tell where it \
                 leads. Write it as https://HOST/PATH, with no user name, backslash or line break.",
            )
        })
    }

    fn try_parse(url: &str, list: List, provider: &Host) -> Option<Self> {
        // Parsers disagree on where the host ends in a URL with one of these.
        if url.contains(|one: char| one.is_control() || one == '\\') {
            return None;
        }
        let (scheme, rest) = url.split_once("://")?;
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let target = target.split('#').next()?.strip_prefix('/').unwrap_or(target);
        let (authority, target, tls) = match scheme.to_ascii_lowercase().as_str() {
            "https" | "wss" => (authority.to_owned(), format!("/{target}"), true),
            "http" | "ws" => (authority.to_owned(), format!("/{target}"), false),
            "gs" => ("storage.googleapis.com".into(), format!("/{authority}/{target}"), true),
            "s3" => (bucket_host(authority, provider), format!("/{target}"), true),
            _ => return None,
        };
        let Authority { host, port } = authority.parse().ok()?;
        Some(Self {
            host,
            port: port.unwrap_or(if tls { 443 } else { 80 }),
            tls,
            method: if list == List::Read { Method::GET } else { Method::POST },
            target: utf8_percent_encode(&target, ESCAPED).to_string().parse().ok()?,
            list: Some(list),
            is_learnt: false,
        })
    }

    pub(super) fn judge(&mut self, policy: &Policy, ranges: &DenyRanges) -> Result<(), Refusal> {
        let Self { host, port, tls, .. } = self.clone();
        let list = self.list.unwrap_or(List::Write);
        let request = Request::builder().method(&self.method).uri(&self.target);
        let request = request.header(header::HOST, format!("{host}:{port}")).body(());
        let head = request.ok().map(|request| request.into_parts().0);
        let is_local = host.is_localhost();
        let target = Rule::for_target(host.clone(), port, list);
        let verdict = dry_run(DryRunRequest { host, port, tls, head }, policy, ranges, &[]).verdict;
        let (flag, verb) = if list == List::Read { ("read", "fetch") } else { ("write", "write") };
        let fix =
            format!("To allow it, pass `--{flag} {target}` or add \"{target}\" to `http.{flag}`.");
        let why = match verdict {
            _ if is_local => {
                self.list = None;
                "That is the provider's own machine, which no rule opens.".into()
            }
            Ok(permit) if permit.is_for_mcp() && list == List::Write => {
                self.list = None;
                "An `mcp` rule keeps that server to some of its tools, and egress would not see \
                 which the provider calls. Call the server from the sandbox."
                    .into()
            }
            // The provider would bring a key of the worker's choice.
            Ok(permit) if !permit.needs_one_of().is_empty() => fix,
            Ok(permit) => {
                self.is_learnt = permit.would_deny().is_some();
                return Ok(());
            }
            Err(refusal) if refusal.reason.wants_a_rule() => fix,
            Err(refusal) if refusal.reason == Reason::CredentialRequired => fix,
            Err(refusal) => {
                self.list = None;
                refusal.explanation
            }
        };
        let preposition = if list == List::Read { "from" } else { "to" };
        Err(Reason::ProviderFetch.because(format!(
            "The provider would {verb} {preposition} {target} for this request, which the sandbox \
             itself may not. {why}"
        )))
    }
}

/// Bedrock reads buckets of its own region, which its host names.
fn bucket_host(bucket: &str, provider: &Host) -> String {
    let provider = provider.to_string();
    match provider.strip_suffix(".amazonaws.com").and_then(|start| start.split_once('.')) {
        Some((_, region)) if !region.contains('.') => format!("{bucket}.s3.{region}.amazonaws.com"),
        _ => format!("{bucket}.s3.amazonaws.com"),
    }
}
