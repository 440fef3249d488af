//! A request to an MCP server: which tools it may call, and which it is shown.

use super::{
    answer::{Framing, Listener, Outcome, Tap},
    body::WholeBody,
};
use crate::{
    context::RequestContext,
    upstream::{Outbound, RequestBody},
};
use egress_inspect::mcp::{self, Messages};
use egress_policy::{Class, Mode, NamePattern, Reason, Refusal, query_pairs};
use http::{HeaderValue, Method, header, request::Parts, response};
use hyper::body::Body;

/// Keeps an answer's list of tools to those that match.
pub struct ListFilter(Vec<NamePattern>);

pub struct Refused {
    pub refusal: Refusal,
    /// Set if they can be answered as JSON-RPC.
    pub messages: Option<Messages>,
}

/// Holds a request to its `mcp` rule. Returns a filter if its answer may list tools.
pub async fn admit(
    outbound: &mut Outbound,
    head: &mut Parts,
    body: &mut RequestBody,
    context: &RequestContext,
) -> Result<Option<ListFilter>, Refused> {
    let is_upgrade =
        head.method == Method::GET && !context.class().is_read() && body.is_end_stream();
    if context.class() == Class::MethodOverride || is_upgrade {
        return Err(Reason::ProtocolNotAllowed
            .because("An `mcp` rule covers this URL, and allows no upgrade or method override.")
            .into());
    }
    let mut may_list = head.method == Method::GET;
    if !body.is_end_stream() {
        let whole = WholeBody::read(body, &head.headers, context).await?;
        let messages = Messages::parse(&whole.text, &head.headers)?;
        context.note_tools(messages.tools());
        let decided =
            messages.check_methods().and_then(|()| context.authorize_tools(&mut outbound.permit));
        if let Err(refusal) = decided {
            // The older transport names its session in the query, and reads no answer to a POST.
            let reads_answer = !query_pairs(&head.uri)
                .any(|(name, _)| name == "sessionId" || name == "session_id");
            return Err(Refused { refusal, messages: Some(messages).filter(|_| reads_answer) });
        }
        whole.send_as_json(None, body, &mut head.headers)?;
        may_list = messages.lists_tools();
    }
    let policy = &context.config.policy;
    if !may_list || policy.mode() == Mode::Learn {
        return Ok(None);
    }
    head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Ok(Some(ListFilter(policy.tools(&outbound.permit).cloned().collect())))
}

/// For a request that passes only by learning: notes whether it is MCP, and which tools it calls.
pub async fn learn(
    head: &Parts,
    body: &mut RequestBody,
    context: &RequestContext,
) -> Result<(), Refusal> {
    if body.is_end_stream() {
        context.speaks_mcp.set(mcp::has_own_header(&head.headers));
    } else if mcp::is_likely(head) {
        let whole = body.read_whole(super::body::MAX_BYTES).await?;
        let messages = whole.and_then(|whole| Messages::parse(&whole, &head.headers).ok());
        let messages = messages.filter(|messages| messages.check_methods().is_ok());
        context.speaks_mcp.set(messages.is_some());
        context.note_tools(messages.iter().flat_map(Messages::tools));
    }
    Ok(())
}

impl ListFilter {
    pub fn tap(self, head: &mut response::Parts, context: &RequestContext) -> Option<Tap> {
        let framing = Framing::of(&head.headers);
        let may_list =
            head.status.is_success() && matches!(framing, Framing::Whole | Framing::Events);
        may_list.then(|| Tap::new(self, framing, true, head, context.memory_budget()))
    }
}

impl Listener for ListFilter {
    fn hear(&mut self, json: &[u8], _: Framing) -> Outcome {
        let is_allowed = |tool: &str| self.0.iter().any(|pattern| pattern.matches(tool));
        mcp::filter_listing(json, is_allowed).map_or(Outcome::Pass, Outcome::Replace)
    }
}

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, messages: None }
    }
}
