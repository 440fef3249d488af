//! The readers of model requests and of MCP, against a second JSON parser.

use egress_inspect::{
    mcp::{Messages, filter_listing},
    model::{Endpoints, Inspector, Message, ModelTerms},
};
use egress_policy::{Class, DenyRanges, Policy, Rules};
use serde_json::Value;

/// What passes is JSON, has no way out where a provider would look, and passes again unchanged.
pub fn model_request(body: &[u8]) {
    Message::read(body);
    Message::read_wrapped(body);
    let terms = ModelTerms {
        credential: "KEY".parse().unwrap(),
        apis: None,
        endpoints: Endpoints::Inference(Vec::new()),
        provider_tools: Vec::new(),
        models: None,
        max_tokens: None,
        bases: Vec::new(),
    };
    let provider = "api.openai.com".parse().unwrap();
    let head = http::Request::post("/v1/chat/completions").body(()).unwrap().into_parts().0;
    let inspector = Inspector {
        terms: &terms,
        endpoint: &terms.admit(&provider, &head, Class::Write, false).unwrap().unwrap(),
        provider: &provider,
        policy: &Policy::new(Rules {
            read: vec!["a.example".parse().unwrap()],
            ..Rules::default()
        }),
        ranges: &DenyRanges {
            built_in: true,
            added: Vec::new(),
            private: Default::default(),
            metrics_port: None,
        },
        has_budget: true,
    };
    let Ok(inspected) = inspector.inspect_body(body) else { return };
    let sent = inspected.edited.as_deref().unwrap_or(body);
    serde_json::from_slice::<serde::de::IgnoredAny>(sent).unwrap();
    assert!(inspector.inspect_body(sent).is_ok_and(|again| again.edited.is_none()));
    let Ok(request) = serde_json::from_slice::<Value>(sent) else { return };
    for tool in request["tools"].as_array().into_iter().flatten() {
        assert!(tool["server_url"].as_str().is_none_or(str::is_empty));
        assert!(tool["type"] != "web_search_preview" && tool["urlContext"].is_null());
    }
}

/// The tools that it finds are those that a server would call, and a filtered list is still JSON.
pub fn mcp(body: &[u8]) {
    let whole = serde_json::from_slice::<Value>(body);
    if let (Some(filtered), Ok(_)) = (filter_listing(body, |name| name.len() % 2 == 0), &whole) {
        serde_json::from_slice::<Value>(&filtered).unwrap();
    }
    let (Ok(messages), Ok(whole)) = (Messages::parse(body, &Default::default()), whole) else {
        return;
    };
    let all = whole.as_array().cloned().unwrap_or(vec![whole]);
    for call in all.iter().filter(|one| one["method"] == "tools/call") {
        let name = call["params"]["name"].as_str();
        assert!(name.is_none_or(|name| messages.tools().any(|tool| tool == name)));
    }
}
