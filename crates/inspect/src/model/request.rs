//! The checks on one request to an endpoint of inference, or on one message of a WebSocket.

use super::{
    Cost, Endpoint, Endpoints, Fetch, ModelTerms, Tokens,
    budget::{ask_for_usage, worst_case},
    fields::FIELDS,
    leftovers::leftovers,
    outline::{Outline, Tool},
    tools::{self, Fate, Reach},
    usage,
};
use crate::{
    edit::{self, Edit},
    json::{Malformed, fold},
    quote,
};
use egress_policy::{DenyRanges, Host, List, Policy, Reason, Refusal, query_pairs};
use http::request::Parts;
use serde_json::{Map, Value};
use std::collections::BTreeSet;

const MAX_DESTINATIONS: usize = 100;
/// Of a hosted tool's definition, which is parsed whole.
const MAX_TOOL_BYTES: usize = 64 << 10;
/// What records call a tool whose type only `provider_tools` knows.
const OTHER_TOOL: &str = "other";

pub struct Inspector<'a> {
    pub terms: &'a ModelTerms,
    pub endpoint: &'a Endpoint,
    pub provider: &'a Host,
    pub policy: &'a Policy,
    pub ranges: &'a DenyRanges,
    /// Under a budget, a stream must report its usage.
    pub has_budget: bool,
}

/// What is known of a request that may go out.
#[derive(Default)]
pub struct Inspected {
    /// The body to send, if it is not the one that came.
    pub edited: Option<Vec<u8>>,
    pub model: Option<String>,
    /// One for each host, port and kind of access.
    pub fetches: Vec<Fetch>,
    pub removed_tools: BTreeSet<&'static str>,
    pub narrowed_tools: BTreeSet<&'static str>,
    /// The most that it can be expected to use.
    pub worst_case: Tokens,
    /// The worker did not ask for the stream's report of usage, and so does not expect it.
    pub has_added_usage: bool,
    /// In a WebSocket, it makes the model answer.
    pub asks_for_answer: bool,
}

pub struct Rejected {
    pub refusal: Refusal,
    pub model: Option<String>,
    /// The calls that the provider would have made, and that no rule allows.
    pub fetches: Vec<Fetch>,
}

impl Inspector<'_> {
    /// Checks the query and the headers, and with them the fields of a form.
    pub fn inspect_head<'f>(
        &self,
        head: &Parts,
        form: impl IntoIterator<Item = (&'f str, &'f str)>,
    ) -> Result<Inspected, Box<Rejected>> {
        let mut fields = Map::new();
        let mut add = |name: &str, value: &str| {
            // `a[b][]` and `a.b` both name a field within another.
            let keys = name.split(['[', ']', '.']).filter(|key| !key.is_empty());
            let keys: Vec<_> = keys.filter(|key| key.parse::<u32>().is_err()).take(8).collect();
            let nest = |value, key: &&str| Map::from_iter([(fold(key), value)]).into();
            let Some((first, rest)) = keys.split_first() else { return };
            let values = fields.entry(fold(first)).or_insert(Value::Array(Vec::new()));
            if let Value::Array(values) = values {
                values.push(rest.iter().rev().fold(value.into(), nest));
            }
        };
        let is_masked = |mask: &String| {
            head.headers.contains_key(mask) || query_pairs(&head.uri).any(|(name, _)| name == *mask)
        };
        if self.has_budget && self.endpoint.cost != Cost::Free && FIELDS.masks.iter().any(is_masked)
        {
            return Err(Reason::BadRequest
                .because(
                    "A field mask could hide the answer's usage from the budget. Leave it out.",
                )
                .into());
        }
        for (name, value) in query_pairs(&head.uri) {
            // With these, Google's front end changes the request's method or the type of its body.
            if name.starts_with('$') && name != "$alt" {
                return Err(Reason::BadRequest
                    .because("A parameter that starts with `$` changes how the provider reads the request. Leave it out.")
                    .into());
            }
            add(&name, &value);
        }
        for (name, value) in form {
            add(name, value);
        }
        for value in FIELDS.write_headers.iter().flat_map(|name| head.headers.get_all(name)) {
            add("header_url", &String::from_utf8_lossy(value.as_bytes()));
        }
        if fields.is_empty() {
            return self.check(b"", Outline::default(), self.endpoint.model.as_deref());
        }
        let text = Value::from(fields).to_string();
        let inspected = self.check_text(text.as_bytes(), self.endpoint.model.as_deref())?;
        if inspected.edited.is_some() {
            return Err(self.cannot_take_out("a tool that a query or a form turns on").into());
        }
        Ok(inspected)
    }

    /// Checks a JSON body, or a message of a WebSocket.
    pub fn inspect_body(&self, body: &[u8]) -> Result<Inspected, Box<Rejected>> {
        self.check_text(body, None)
    }

    /// A request that names no model gets one of the provider's choice.
    pub fn require_model(&self, model: Option<&str>) -> Result<(), Refusal> {
        if model.is_none() && self.terms.models.is_some() && self.endpoint.cost != Cost::Free {
            return Err(self.model_refusal("A request that names no model"));
        }
        Ok(())
    }

    fn check_text(&self, body: &[u8], in_path: Option<&str>) -> Result<Inspected, Box<Rejected>> {
        self.check(body, Outline::of(body).map_err(Refusal::from)?, in_path)
    }

    fn check(
        &self,
        body: &[u8],
        outline: Outline,
        in_path: Option<&str>,
    ) -> Result<Inspected, Box<Rejected>> {
        let models = in_path.into_iter().chain(outline.models.iter().map(String::as_str));
        let models: Vec<_> = models.map(|name| name.trim_start_matches("models/")).collect();
        let model = models.first().map(|name| name.to_string());
        let mut inspected = Inspected { model: model.clone(), ..Inspected::default() };
        let mut refused = Vec::new();
        let mut check_all = || {
            self.check_models(&models)?;
            let stream = outline.field("stream").map(|field| &body[field.value.clone()]);
            let is_streamed = !matches!(stream, None | Some(b"false" | b"null"));
            let goes_on = outline.is_background && stream != Some(b"true");
            if goes_on
                && self.endpoint.cost == Cost::Generation
                && self.terms.endpoints != Endpoints::All
            {
                return Err(self.terms.not_inference("A request that runs in the background"));
            }
            let mut edits = self.check_tools(body, &outline, &mut inspected)?;
            inspected.fetches = self.check_urls(&outline, &edits, &mut refused)?;
            if let Some(option) =
                self.endpoint.asks_for_usage.filter(|_| self.has_budget && is_streamed)
            {
                let asking = ask_for_usage(body, &outline, option);
                inspected.has_added_usage = asking.is_some();
                edits.extend(asking);
            }
            inspected.edited = (!edits.is_empty()).then(|| edit::apply(body, edits));
            Ok(())
        };
        if let Err(refusal) = check_all() {
            return Err(Rejected { refusal, model, fetches: refused }.into());
        }
        inspected.worst_case = worst_case(self.endpoint, body, &outline);
        inspected.asks_for_answer =
            outline.field("type").is_some_and(|kind| usage::asks(&body[kind.value.clone()]));
        Ok(inspected)
    }

    fn check_models(&self, models: &[&str]) -> Result<(), Refusal> {
        if self.endpoint.cost == Cost::Free {
            return Ok(());
        }
        for model in models {
            // A gateway takes names with commas between them for several models.
            let is_listed = |patterns: &Vec<egress_policy::NamePattern>| {
                !model.contains(',') && patterns.iter().any(|one| one.matches(model))
            };
            if !self.terms.models.as_ref().is_none_or(is_listed) {
                let model = quote(model, "that it names");
                return Err(self.model_refusal(&format!("The model {model}")));
            }
        }
        let browses = |name: &str| {
            let lower = name.trim().to_ascii_lowercase();
            FIELDS.browsing_models.iter().any(|own| own.matches(&lower))
        };
        if self.endpoint.browses || models.iter().flat_map(|model| model.split(',')).any(browses) {
            let is_named = tools::is_named(&self.terms.provider_tools, &["web_search"]);
            if !tools::may_pass_unfiltered(Reach::Read, is_named, self.policy) {
                return Err(self.cannot_take_out("`web_search`"));
            }
        }
        Ok(())
    }

    fn check_tools(
        &self,
        body: &[u8],
        outline: &Outline,
        inspected: &mut Inspected,
    ) -> Result<Vec<Edit>, Refusal> {
        let (mut edits, mut removed) = (Vec::new(), Vec::new());
        for tool in &outline.tools {
            let (name, fate) = self.fate_of(tool, &body[tool.value.clone()])?;
            match (fate, &tool.whole) {
                (Fate::Keep, _) => {}
                (Fate::Narrow(narrowed), _) => {
                    inspected.narrowed_tools.insert(name);
                    edits.push(Edit::Replace(tool.value.clone(), narrowed.to_string().into()));
                }
                (Fate::Remove, Some(whole)) => {
                    inspected.removed_tools.insert(name);
                    edits.push(Edit::Remove(whole.clone()));
                    removed.push((tool, name));
                }
                (Fate::Remove, None) => return Err(self.cannot_take_out(&format!("`{name}`"))),
            }
        }
        // The narrowed form of the outer one would bring the inner one back.
        let holds_another = |outer: &Edit| {
            let is_inside = |inner: &Edit| {
                inner.span() != outer.span() && outer.span().contains(&inner.span().start)
            };
            matches!(outer, Edit::Replace(..)) && edits.iter().any(is_inside)
        };
        if edits.iter().any(holds_another) {
            return Err(Malformed::Shape("one open-ended tool holds another").into());
        }
        if !removed.is_empty() {
            edits.extend(leftovers(body, outline, &removed).into_iter().map(Edit::Remove));
        }
        Ok(edits)
    }

    fn fate_of(&self, tool: &Tool, text: &[u8]) -> Result<(&'static str, Fate), Refusal> {
        let too_large = || Malformed::Shape("a hosted tool's definition is over 64 KiB");
        let text = Some(text).filter(|text| text.len() <= MAX_TOOL_BYTES).ok_or_else(too_large)?;
        let value: Value = serde_json::from_slice(text)
            .or(Err(Malformed::Shape("a hosted tool's definition holds text that is not valid")))?;
        let spec = tools::spec(&tool.kind, &value);
        let name = spec.map_or(OTHER_TOOL, |spec| &spec.name);
        let connector = tools::get(&value, "connector_id").and_then(Value::as_str);
        let names = [&tool.kind, name, connector.unwrap_or(name)];
        let is_named = tools::is_named(&self.terms.provider_tools, &names);
        let fate = match spec {
            Some(spec) => spec.fate(&value, is_named, self.policy, self.endpoint.max_domains),
            None if tools::may_pass_unfiltered(Reach::Write, is_named, self.policy) => Fate::Keep,
            None if is_named => Fate::Remove,
            None => {
                return Err(Reason::ProviderFetch.because(format!(
                    "egress does not know where a hosted tool of {} can reach. To allow it, add \
                     its type to `provider_tools` under [credentials.{}] in the config.",
                    quote(&tool.kind, "this type").replacen('`', "the type `", 1),
                    self.terms.credential
                )));
            }
        };
        Ok((name, fate))
    }

    /// The URLs within what has been taken out do not count.
    fn check_urls(
        &self,
        outline: &Outline,
        edits: &[Edit],
        refused: &mut Vec<Fetch>,
    ) -> Result<Vec<Fetch>, Refusal> {
        let is_gone = |position| {
            edits.iter().any(|edit| matches!(edit, Edit::Remove(span) if span.contains(position)))
        };
        let (mut allowed, mut first_refusal) = (Vec::new(), None);
        for url in outline.urls.iter().filter(|url| !is_gone(&url.position)) {
            let mut fetch = Fetch::parse(&url.text, url.list, self.provider)?;
            let verdict = fetch.judge(self.policy, self.ranges);
            let alike = if verdict.is_ok() { &mut allowed } else { &mut *refused };
            let key = |one: &Fetch| (one.host.clone(), one.port, one.list, one.is_learnt);
            if !alike.iter().any(|other| key(other) == key(&fetch)) {
                alike.push(fetch);
            }
            first_refusal = first_refusal.or(verdict.err());
            if allowed.len() + refused.len() > MAX_DESTINATIONS {
                let too_many = Malformed::Shape("its URLs lead to over 100 hosts");
                return Err(first_refusal.unwrap_or(too_many.into()));
            }
        }
        // A file that was uploaded to the provider is no call of anyone's.
        allowed.retain(|fetch| fetch.host != *self.provider || fetch.list != Some(List::Read));
        first_refusal.map_or(Ok(allowed), Err)
    }

    fn model_refusal(&self, what: &str) -> Refusal {
        Reason::ModelNotAllowed.because(format!(
            "{what} is not covered by `models` under [credentials.{}] in the config. Use a model \
             that is listed there, or add this one.",
            self.terms.credential
        ))
    }

    fn cannot_take_out(&self, what: &str) -> Refusal {
        Reason::ProviderFetch.because(format!(
            "With {what}, the provider could reach hosts that the sandbox may not, and the request \
             cannot do without it. To allow it, name it in `provider_tools` under [credentials.{}] \
             in the config; for one that only reads, `--read '*'` does too. It cannot pass beside \
             a `deny` rule.",
            self.terms.credential
        ))
    }
}

impl From<Refusal> for Box<Rejected> {
    fn from(refusal: Refusal) -> Self {
        Box::new(Rejected { refusal, model: None, fetches: Vec::new() })
    }
}
