//! The messages of the Model Context Protocol: which tools a worker calls, and which it is shown.

use crate::{
    edit::{self, Edit},
    json::{self, Malformed, Reader},
    quote,
};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use egress_policy::{Reason, Refusal};
use http::{HeaderMap, header, request::Parts};
use jiter::Peek;
use serde_json::{Value, json};

const CALL: &str = "tools/call";
const LIST: &str = "tools/list";
/// A server may take any other method for a call, so none passes.
const METHODS: [&str; 5] = ["initialize", "ping", "server/discover", LIST, CALL];
const METHOD_GROUPS: [&str; 8] = [
    "completion/",
    "logging/",
    "notifications/",
    "prompts/",
    "resources/",
    "skills/",
    "subscriptions/",
    "tasks/",
];
const MAX_BATCH: usize = 100;
const MAX_TEXT_BYTES: usize = 256;
/// From the range that JSON-RPC leaves to servers.
const ERROR_CODE: i32 = -32003;

/// What a worker has posted.
pub struct Messages {
    all: Vec<Message>,
    is_batch: bool,
}

#[derive(Default)]
struct Message {
    /// A notification has none.
    id: Option<Value>,
    /// The worker's answer to a server's question has none.
    method: Option<String>,
    /// The `name` among its parameters.
    name: Option<String>,
}

/// Whether a request's head is like those of the protocol's clients.
pub fn is_likely(head: &Parts) -> bool {
    let accepts = |kind: &str| {
        let offers = head.headers.get_all(header::ACCEPT);
        offers.iter().any(|offer| offer.to_str().is_ok_and(|offer| offer.contains(kind)))
    };
    has_own_header(&head.headers) || accepts("application/json") && accepts("text/event-stream")
}

pub fn has_own_header(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().starts_with("mcp-"))
}

impl Messages {
    pub fn parse(body: &[u8], headers: &HeaderMap) -> Result<Self, Refusal> {
        let messages = Reader::strictly(body, |reader| {
            let (is_batch, mut all) = (reader.peek()? == Peek::Array, Vec::new());
            reader.elements(|reader| {
                if all.len() == MAX_BATCH {
                    return Err(Malformed::Shape("a batch has over 100 messages"));
                }
                Message::read(reader, body).map(|message| all.push(message))
            })?;
            Ok(Self { all, is_batch })
        })?;
        if !messages.all.iter().all(|message| message.agrees_with(headers)) {
            return Err(Reason::BadRequest
                .because("`Mcp-Method` and `Mcp-Name` must say what the body says."));
        }
        Ok(messages)
    }

    /// Returns the names of the tools that are called.
    pub fn tools(&self) -> impl Iterator<Item = &str> {
        let calls = self.all.iter().filter(|one| one.method.as_deref() == Some(CALL));
        calls.filter_map(|call| call.name.as_deref())
    }

    pub fn lists_tools(&self) -> bool {
        self.all.iter().any(|one| one.method.as_deref() == Some(LIST))
    }

    pub fn check_methods(&self) -> Result<(), Refusal> {
        let is_known = |method: &&str| {
            METHODS.contains(method) || METHOD_GROUPS.iter().any(|group| method.starts_with(group))
        };
        match self.all.iter().filter_map(|one| one.method.as_deref()).find(|one| !is_known(one)) {
            None => Ok(()),
            Some(method) => Err(Reason::ToolNotAllowed.because(format!(
                "MCP has no method {}. A `--write` rule in place of the `mcp` rule would allow it.",
                quote(method, "of that name")
            ))),
        }
    }

    /// Returns the error for each of them that awaits an answer, or `None` if none does.
    pub fn errors(&self, text: &str) -> Option<Vec<u8>> {
        let asked = self.all.iter().filter(|one| one.method.is_some());
        let errors: Vec<_> = asked
            .filter_map(|one| one.id.as_ref())
            .map(|id| json!({"jsonrpc": "2.0", "id": id, "error": {"code": ERROR_CODE, "message": text}}))
            .collect();
        let first = errors.first()?;
        if self.is_batch { serde_json::to_vec(&errors) } else { serde_json::to_vec(first) }.ok()
    }
}

impl Message {
    fn read(reader: &mut Reader, body: &[u8]) -> json::Result<Self> {
        let short_text = |reader: &mut Reader| {
            Ok::<_, Malformed>(
                reader.string()?.filter(|text| text.len() <= MAX_TEXT_BYTES).map(String::from),
            )
        };
        let (mut message, mut is_json_rpc, mut is_answer) = (Self::default(), false, false);
        reader.members(|reader, key| {
            match key.as_str() {
                "jsonrpc" => is_json_rpc = reader.string()? == Some("2.0"),
                "id" => {
                    let id = Some(&body[reader.span(Reader::skip)?]);
                    message.id = id
                        .filter(|id| id.len() <= MAX_TEXT_BYTES)
                        .and_then(|id| serde_json::from_slice(id).ok());
                }
                "method" => {
                    let method = short_text(reader)?;
                    message.method = Some(method.ok_or(Malformed::Shape("a method is no name"))?);
                }
                "params" => reader.members(|reader, key| match key.as_str() {
                    "name" => short_text(reader).map(|name| message.name = name),
                    _ => reader.skip(),
                })?,
                other => {
                    is_answer |= matches!(other, "result" | "error");
                    reader.skip()?;
                }
            }
            Ok(())
        })?;
        match message.method.as_deref() {
            _ if !is_json_rpc || message.method.is_some() == is_answer => {
                Err(Malformed::Shape("it is no message of JSON-RPC 2.0"))
            }
            // Records put commas between the names of a batch.
            Some(CALL) if message.name.as_ref().is_none_or(|name| name.contains(',')) => {
                Err(Malformed::Shape("a call does not name one tool"))
            }
            _ => Ok(message),
        }
    }

    /// A gateway may route by these headers, and never read the body.
    fn agrees_with(&self, headers: &HeaderMap) -> bool {
        let method = self.method.as_deref().unwrap_or_default();
        let is_name = |value: &http::HeaderValue| {
            let name = self.name.as_deref().unwrap_or_default();
            value == name || *value == format!("=?base64?{}?=", BASE64.encode(name))
        };
        headers.get_all("mcp-method").iter().all(|value| value == method)
            && (method != CALL || headers.get_all("mcp-name").iter().all(is_name))
    }
}

/// Takes the tools that may not be called out of a server's answer. Returns `None` if it lists none such.
///
/// It goes by the answer's shape, since a list may come on another stream than its request.
pub fn filter_listing(answer: &[u8], is_allowed: impl Fn(&str) -> bool) -> Option<Vec<u8>> {
    let mut edits = Vec::new();
    let mut filter = |reader: &mut Reader| {
        let mut is_shown = false;
        let tool = reader.span(|reader| {
            reader.members(|reader, key| match key.as_str() {
                "name" => reader.string().map(|name| is_shown = name.is_some_and(&is_allowed)),
                _ => reader.skip(),
            })
        })?;
        edits.extend((!is_shown).then_some(Edit::Remove(tool)));
        Ok(())
    };
    let mut in_result = |reader: &mut Reader, key: &json::Key| match key.as_str() {
        "tools" if reader.peek()? == Peek::Array => reader.elements(&mut filter),
        _ => reader.skip(),
    };
    let read = Reader::leniently(answer, |reader| {
        reader.elements(|reader| {
            reader.members(|reader, key| match key.as_str() {
                "result" => reader.members(&mut in_result),
                _ => reader.skip(),
            })
        })
    });
    (read.is_ok() && !edits.is_empty()).then(|| edit::apply(answer, edits))
}
