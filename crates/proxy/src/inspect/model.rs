//! A request that is made with a model's key: its checks, and the count of its answer's tokens.

use super::{
    Session,
    answer::{Framing, Listener, Outcome, Tap},
    body::WholeBody,
    form::Form,
    meter::Meter,
};
use crate::{
    context::{ModelNotes, RequestContext},
    leak,
    sandbox::{Budget, SandboxConfig},
    upstream::{Outbound, RequestBody},
};
use egress_inspect::model::{
    Cost, Endpoint, Fetch, Inspected, Inspector, Message, ModelTerms, Progress, Rejected, Tokens,
    usage_in_headers,
};
use egress_policy::{Host, Reason, Refusal, media_type};
use http::{HeaderValue, header, request::Parts, response};
use hyper::body::Body;
use std::rc::Rc;

/// For the estimate of what no provider has reported, where there is no budget.
const BYTES_PER_TOKEN: u64 = 4;
/// A stream's last report may be followed by this many events that only end it.
const CLOSING_EVENTS: u64 = 2;

pub struct ModelCall {
    pub(super) meter: Meter,
    pub(super) endpoint: Endpoint,
    provider: Host,
    request_bytes: u64,
    has_added_usage: bool,
}

/// Follows an answer's reports of usage.
struct UsageListener {
    call: ModelCall,
    reported: Option<Tokens>,
    /// The events since the last report. Most hold one token.
    unreported: u64,
    is_stream: bool,
    has_failed: bool,
}

impl ModelCall {
    /// Returns `None` for a request that may go, and that is not inference.
    pub async fn admit(
        terms: &ModelTerms,
        outbound: &Outbound,
        is_websocket: bool,
        head: &mut Parts,
        body: &mut RequestBody,
        context: &Rc<RequestContext>,
    ) -> Result<Option<Self>, Refusal> {
        let provider = outbound.target.host.clone();
        let meter = Meter::new(context.clone(), budget(terms, &context.config));
        let Some(endpoint) = terms.admit(&provider, head, context.class(), is_websocket)? else {
            return meter.check().map(|()| None);
        };
        context.model.get_or_init(|| ModelNotes::new(terms.credential.clone()).into());
        let mut call = Self { meter, endpoint, provider, request_bytes: 0, has_added_usage: false };
        if call.endpoint.cost != Cost::Free {
            call.meter.check()?;
        }
        let inspected = call.inspect_request(head, body).await?;
        if !is_websocket {
            call.require_model()?;
            if call.endpoint.cost != Cost::Free {
                call.meter.reserve(inspected.worst_case).await?;
            }
        }
        call.has_added_usage = inspected.has_added_usage;
        if call.has_added_usage {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        call.record_allowed(&inspected.fetches)?;
        Ok(Some(call))
    }

    pub fn context(&self) -> &Rc<RequestContext> {
        &self.meter.context
    }

    /// Whether its answer must be heard out, even if the worker leaves.
    pub fn is_under_budget(&self) -> bool {
        self.meter.next_reservation().is_some()
    }

    pub fn into_session(self) -> Session {
        Session::new(self)
    }

    /// Returns what reads the usage from the answer, unless it can have none.
    pub fn tap(self, head: &mut response::Parts) -> Option<Tap> {
        if !head.status.is_success() || self.endpoint.cost == Cost::Free {
            self.meter.settle(None, false);
            return None;
        }
        let (budget, edits) = (self.meter.context.memory_budget().clone(), self.has_added_usage);
        let framing = Framing::of(&head.headers);
        let listener = UsageListener {
            call: self,
            reported: usage_in_headers(&head.headers),
            unreported: 0,
            is_stream: matches!(framing, Framing::Events | Framing::AwsEvents),
            has_failed: false,
        };
        Some(Tap::new(listener, framing, edits && framing == Framing::Events, head, &budget))
    }

    async fn inspect_request(
        &mut self,
        head: &mut Parts,
        body: &mut RequestBody,
    ) -> Result<Inspected, Refusal> {
        let context = self.meter.context.clone();
        if body.is_end_stream() {
            return self.inspect(|inspector| inspector.inspect_head(head, []));
        }
        let whole = WholeBody::read(body, &head.headers, &context).await?;
        self.request_bytes = whole.text.len() as u64;
        let is_form = media_type(&head.headers).eq_ignore_ascii_case("multipart/form-data");
        if is_form && self.endpoint.cost == Cost::Media {
            // It is there once as parts, and once written anew.
            let mut memory = context.memory_budget().reserve();
            memory.grow_to(2 * whole.text.len()).map_err(leak::refusal)?;
            let form = Form::parse(&head.headers, whole.text).await?;
            let inspected =
                self.inspect(|inspector| inspector.inspect_head(head, form.fields()))?;
            body.replace(form.write(&mut head.headers)?, &mut head.headers)?;
            return Ok(inspected);
        }
        let in_head = self.inspect(|inspector| inspector.inspect_head(head, []))?;
        if whole.text.is_empty() {
            return Ok(in_head);
        }
        let mut inspected = self.inspect(|inspector| inspector.inspect_body(&whole.text))?;
        whole.send_as_json(inspected.edited.take(), body, &mut head.headers)?;
        inspected.fetches.extend(in_head.fetches);
        Ok(inspected)
    }

    /// Runs a check under the config as it is now, since a worker can take its time over a body.
    pub(super) fn inspect(
        &self,
        check: impl FnOnce(&Inspector) -> Result<Inspected, Box<Rejected>>,
    ) -> Result<Inspected, Refusal> {
        let context = &self.meter.context;
        let notes = context.model.get();
        match self.with_inspector(check)? {
            Ok(inspected) => {
                if let Some(notes) = notes {
                    notes.add(&inspected);
                }
                Ok(inspected)
            }
            Err(rejected) => {
                if let (Some(notes), Some(model)) = (notes, rejected.model) {
                    notes.model.get_or_init(|| model);
                }
                for fetch in &rejected.fetches {
                    context.record_fetch(fetch, true);
                }
                Err(rejected.refusal)
            }
        }
    }

    pub(super) fn require_model(&self) -> Result<(), Refusal> {
        let model = self.meter.context.model.get().and_then(|notes| notes.model.get());
        self.with_inspector(|inspector| inspector.require_model(model.map(String::as_str)))?
    }

    pub(super) fn record_allowed(&self, fetches: &[Fetch]) -> Result<(), Refusal> {
        for fetch in fetches {
            self.meter.context.record_fetch(fetch, false);
        }
        self.meter.context.check_again()
    }

    fn with_inspector<T>(&self, work: impl FnOnce(&Inspector) -> T) -> Result<T, Refusal> {
        let config = self.meter.context.downstream.shard.config();
        let name = self.meter.budget.borrow().credential.clone();
        let terms = config.keyring.model_terms(&name).ok_or_else(|| {
            Reason::CredentialRequired
                .because("The credentials for this host changed while the request was open.")
        })?;
        let budget = budget(terms, &config);
        let inspector = Inspector {
            terms,
            endpoint: &self.endpoint,
            provider: &self.provider,
            policy: &config.policy,
            ranges: &config.dialler.ranges,
            has_budget: budget.is_set(),
        };
        self.meter.budget.replace(budget);
        Ok(work(&inspector))
    }
}

fn budget(terms: &ModelTerms, config: &SandboxConfig) -> Budget {
    Budget {
        credential: terms.credential.clone(),
        of_credential: terms.max_tokens,
        of_sandbox: config.max_tokens,
    }
}

impl Listener for UsageListener {
    fn hear(&mut self, json: &[u8], framing: Framing) -> Outcome {
        let message = match framing {
            Framing::AwsEvents => Message::read_wrapped(json),
            _ => Message::read(json),
        };
        self.has_failed |= matches!(message.progress, Some(Progress::Failed | Progress::Rejected));
        let Some(usage) = message.usage else {
            self.unreported += u64::from(self.is_stream);
            return Outcome::Pass;
        };
        (self.reported, self.unreported) = (Some(usage.max(self.reported.unwrap_or_default())), 0);
        if message.has_no_choices { Outcome::Drop } else { Outcome::Pass }
    }

    fn wants_the_rest(&self) -> bool {
        self.call.is_under_budget() && self.call.meter.context.revocation().is_none()
    }

    fn finish(&mut self, is_whole: bool) {
        let (meter, reported) = (&self.call.meter, self.reported);
        let is_reported = reported.is_some() && self.unreported <= CLOSING_EVENTS;
        let input = reported.map(|tokens| tokens.input).filter(|tokens| *tokens > 0);
        let seen = reported.unwrap_or_default().output.saturating_add(self.unreported);
        match meter.next_reservation() {
            Some(_) if is_reported && is_whole => meter.settle(reported, false),
            None if is_reported => meter.settle(reported, false),
            Some(worst_case) if !(is_whole && self.has_failed) => {
                let input = input.unwrap_or(worst_case.input);
                meter.settle(Some(Tokens { input, output: worst_case.output.max(seen) }), true);
            }
            _ if self.is_stream => {
                let input = input.unwrap_or(self.call.request_bytes.div_ceil(BYTES_PER_TOKEN));
                meter.settle(Some(Tokens { input, output: seen }), true);
            }
            _ => meter.settle(None, false),
        }
    }
}
