//! `egress explain`.

use super::{
    flags::{Output, PolicyOptions},
    paint, print,
};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use egress_audit::Verdict;
use egress_config::{Config, Credential, Located, PolicyFlags};
use egress_policy::{
    Authority, DryRun, DryRunRequest, Effect, Host, Policy, Refusal, Rule, SandboxName, dry_run,
};
use egress_supervisor::{
    lifecycle,
    proxy::rules_of,
    state::{Locations, read_config},
};
use egress_sys as sys;
use http::{HeaderName, HeaderValue, Method, Request, Uri, header};
use serde::Serialize;
use std::{fmt::Write, process::ExitCode};

const EXAMPLES: &str = "\
It exits 0 for allow, 1 for deny and 125 if it cannot tell.

Examples:
  egress explain GET https://github.com/acme/app
  egress explain POST https://ci.example.com/v1/builds --policy job.toml
  egress explain POST https://tools.example.com/mcp --tool get_issue
  egress explain CONNECT tcp://db.example.com:5432 --sandbox ci";

/// Give the verdict on a request and the rule behind it, sending nothing
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Explain {
    /// Such as GET or POST
    method: String,
    /// https://, http://, wss://, ws:// or tcp://; by default https://
    url: String,
    /// A header of the request
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The MCP tool that it calls
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Use the policy flags that this sandbox was attached with
    #[arg(long, value_name = "NAME", conflicts_with = "PolicyOptions")]
    sandbox: Option<SandboxName>,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    output: Output,
}

#[serde_with::skip_serializing_none]
#[derive(Default, Serialize)]
struct Answer {
    verdict: Verdict,
    reason: Option<&'static str>,
    explanation: Option<String>,
    /// As it was written: a rule, or the preset that holds it.
    rule: Option<String>,
    list: Option<String>,
    /// `FILE:LINE:COLUMN`, or a flag.
    place: Option<String>,
    credentials: Vec<String>,
    /// What else has to be so.
    conditions: Vec<String>,
}

impl Explain {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        let proposal = self.proposal()?;
        let host = proposal.host.clone();
        let flags = match &self.sandbox {
            Some(name) => lifecycle::policy_of(locations, name)?,
            None => self.policy.read()?,
        };
        let (config, _) = read_config(locations)?;
        let (rules, credentials) = rules_of(&config, &flags)?;
        if self.sandbox.is_none() {
            config.check_applicable(&flags)?;
        }
        let ranges = config.ranges_for(&flags, &rules, &[]);
        let policy = Policy::new(rules);
        let mut outcome = dry_run(proposal, &policy, &ranges, &sys::own_addresses()?);
        let on_body =
            check_content(&mut outcome, &host, self.tool.as_deref(), &policy, &credentials);
        let on_body = on_body.unwrap_or_else(|refusal| {
            outcome.rule.take_if(|(_, effect)| !matches!(effect, Effect::Mcp(_)));
            outcome.verdict = Err(refusal);
            Vec::new()
        });
        let mut answer = Answer::new(
            &outcome,
            &credentials,
            matches!(host, Host::Name(_)) && !host.is_localhost(),
        );
        answer.conditions.splice(..0, on_body);
        if outcome.verdict.as_ref().is_err_and(|refusal| refusal.reason.wants_a_rule())
            && policy.asks_about(&host)
        {
            answer.conditions.push("no person allows it when the sandbox asks".into());
        }
        if let Some(rule) = outcome.rule {
            answer.cite(rule, &config, &flags, &credentials);
        }
        print(if self.output.json {
            serde_json::to_string_pretty(&answer)?
        } else {
            answer.as_text()
        })?;
        Ok(if answer.verdict == Verdict::Deny { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    fn proposal(&self) -> Result<DryRunRequest> {
        let url = self.url.trim();
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let uri: Uri =
            format!("https://{rest}").parse().with_context(|| format!("{url:?} is not a URL"))?;
        // The host is read as the proxy reads it. What comes before an `@` is never sent.
        let named =
            uri.authority().and_then(|whole| whole.as_str().rsplit('@').next()).unwrap_or_default();
        let Authority { host, port } =
            named.parse().with_context(|| format!("{url:?} has no valid host"))?;
        let scheme = scheme.to_ascii_lowercase();
        let (tls, usual_port) = match scheme.as_str() {
            "https" | "wss" => (true, 443),
            "http" | "ws" => (false, 80),
            "tcp" | "ssh" => {
                let port = port
                    .or((scheme == "ssh").then_some(22))
                    .context("a tcp:// URL needs a port")?;
                return Ok(DryRunRequest { host, port, tls: false, head: None });
            }
            _ => bail!(
                "{scheme:?} is no scheme that egress knows; use https://, http://, wss://, ws:// or tcp://"
            ),
        };
        let method: Method = self.method.to_ascii_uppercase().parse().ok().with_context(|| {
            format!("{:?} is not a method; write one like GET before the URL", self.method)
        })?;
        let target = uri.path_and_query().map(|_| {
            format!(
                "{}{}",
                uri.path(),
                uri.query().map(|query| format!("?{query}")).unwrap_or_default()
            )
        });
        let mut request = Request::builder().method(method).uri(target.unwrap_or("/".into()));
        if scheme.starts_with("ws") {
            let handshake = [
                ("upgrade", "websocket"),
                ("connection", "upgrade"),
                ("sec-websocket-version", "13"),
                ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
            ];
            request = handshake
                .into_iter()
                .fold(request, |request, (name, value)| request.header(name, value));
        }
        let (mut head, ()) = request.body(())?.into_parts();
        for text in &self.header {
            let parsed = text.split_once(':').and_then(|(name, value)| {
                name.trim().parse::<HeaderName>().ok().zip(value.trim().parse::<HeaderValue>().ok())
            });
            let (name, value) = parsed.context("--header: expected NAME: VALUE")?;
            head.headers.append(name, value);
        }
        head.headers.entry(header::HOST).or_insert(named.parse()?);
        ensure!(port != Some(53), "port 53 always goes to egress's DNS");
        Ok(DryRunRequest { host, port: port.unwrap_or(usual_port), tls, head: Some(head) })
    }
}

/// Applies the `mcp` rules and the terms of a model's key. Returns what they ask of the body.
fn check_content(
    outcome: &mut DryRun,
    host: &Host,
    tool: Option<&str>,
    policy: &Policy,
    credentials: &[Located<Credential>],
) -> Result<Vec<String>, Refusal> {
    let mut conditions = Vec::new();
    let (Ok(permit), Some((head, class, is_websocket))) = (&mut outcome.verdict, &outcome.request)
    else {
        return Ok(conditions);
    };
    if let Some(tool) = tool {
        policy.decide_tool(permit, tool)?;
    } else if permit.is_for_mcp() && !class.is_read() {
        let tools = Vec::from_iter(policy.tools(permit).map(|pattern| format!("\"{pattern}\"")));
        conditions.push(format!("it speaks MCP, and calls no tool but [{}]", tools.join(", ")));
    }
    let keys = permit.credentials().iter().filter_map(|id| credentials[*id].value.model.as_ref());
    let mut verdicts = Vec::from_iter(
        keys.filter(|terms| terms.applies_to(host))
            .map(|terms| terms.admit(host, head, *class, *is_websocket)),
    );
    // It passes if it does with one of the keys.
    verdicts.sort_by_key(Result::is_ok);
    if verdicts.pop().transpose()?.flatten().is_some() && !class.is_read() {
        conditions.push(
            "its model, its tools and the URLs that the provider would call are allowed".into(),
        );
    }
    Ok(conditions)
}

impl Answer {
    fn new(outcome: &DryRun, credentials: &[Located<Credential>], is_named: bool) -> Self {
        let permit = match &outcome.verdict {
            Ok(permit) => permit,
            Err(refusal) => {
                let (reason, explanation) =
                    (Some(refusal.reason.code()), Some(refusal.explanation.clone()));
                return Self { verdict: Verdict::Deny, reason, explanation, ..Self::default() };
            }
        };
        let (needs_one_of, withheld) = (permit.needs_one_of(), permit.withheld());
        let would_deny = permit.would_deny();
        let names = |ids: &[usize]| {
            ids.iter().map(|id| credentials[*id].value.name.to_string()).collect::<Vec<_>>()
        };
        let conditions = [
            outcome
                .read_only_post
                .map(|what| format!("its body is that of {what}; otherwise it is a write")),
            (!needs_one_of.is_empty()).then(|| {
                format!(
                    "it carries the placeholder of {}, and no other key",
                    names(needs_one_of).join(" or ")
                )
            }),
            is_named.then(|| "the name resolves to an address that is not denied".into()),
        ];
        let explanation = [
            would_deny.map(|_| {
                "No rule allows it, and it passes only because the sandbox is learning.".into()
            }),
            (!withheld.is_empty())
                .then(|| format!("It goes without {}.", names(withheld).join(" and "))),
        ];
        Self {
            verdict: if would_deny.is_some() { Verdict::WouldDeny } else { Verdict::Allow },
            reason: would_deny.map(|reason| reason.code()),
            explanation: explanation
                .into_iter()
                .flatten()
                .reduce(|first: String, second| format!("{first} {second}")),
            credentials: names(permit.credentials()),
            conditions: conditions.into_iter().flatten().collect(),
            ..Self::default()
        }
    }

    fn cite(
        &mut self,
        found @ (rule, effect): &(Rule, Effect),
        config: &Config,
        flags: &PolicyFlags,
        credentials: &[Located<Credential>],
    ) {
        self.rule = Some(rule.to_string());
        let owner = match effect {
            Effect::Credential { id, .. } => Some((&credentials[*id], "hosts")),
            Effect::Mint(id) => Some((&credentials[*id], "refuse")),
            _ => None,
        };
        if let Some((owner, key)) = owner {
            (self.list, self.place) = (
                Some(format!("credentials.{}.{key}", owner.value.name)),
                Some(owner.place.clone()),
            );
        } else if let Some(written) = config.provenance(flags, found) {
            (self.rule, self.list, self.place) =
                (Some(written.entry), Some(written.list), Some(written.place));
        }
    }

    fn as_text(&self) -> String {
        let colour = paint(&std::io::stdout()).verdict(self.verdict);
        let mut text = format!("{colour}{}{colour:#}", <&str>::from(self.verdict));
        if let Some(reason) = self.reason {
            let _ = write!(text, " ({reason})");
        }
        let rule =
            self.rule.as_ref().map(|rule| match self.list.as_ref().zip(self.place.as_ref()) {
                Some((list, place)) => format!("\"{rule}\" in {list}, from {place}"),
                None => format!("\"{rule}\", which is built in"),
            });
        let lines = (rule.iter().map(|rule| ("rule", rule)))
            .chain(self.explanation.iter().map(|why| ("why", why)))
            .chain(self.credentials.iter().map(|name| ("key", name)))
            .chain(self.conditions.iter().map(|condition| ("if", condition)));
        lines.for_each(|(label, line)| _ = write!(text, "\n  {label:4}  {line}"));
        text
    }
}
