use super::*;
use egress_policy::{Class, DenyRanges, McpRule, Policy, Rule, Rules};
use http::Request;
use serde_json::{Value, json};

#[derive(Default)]
struct Sandbox {
    read: &'static [&'static str],
    write: &'static [&'static str],
    deny: &'static [&'static str],
    provider_tools: &'static [&'static str],
    models: Option<&'static [&'static str]>,
    endpoints: Option<Endpoints>,
    has_budget: bool,
}

const RESPONSES: &str = "POST api.openai.com/v1/responses";
const CHAT: &str = "POST api.openai.com/v1/chat/completions";
const MESSAGES: &str = "POST api.anthropic.com/v1/messages?beta=true";
const GEMINI: &str = "POST generativelanguage.googleapis.com/v1beta/models/flash:generateContent";
const INTERACTIONS: &str = "POST generativelanguage.googleapis.com/v1beta/interactions";
const CONVERSE: &str = "POST bedrock-runtime.eu-west-1.amazonaws.com/model/a.b-v1%3A0/converse";

fn parsed<T: std::str::FromStr<Err: std::fmt::Debug>>(texts: &[&str]) -> Vec<T> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

impl Sandbox {
    /// The error is the refusal's code and its explanation.
    fn inspect(&self, line: &str, body: &[u8]) -> Result<Option<Inspected>, String> {
        let (method, url) = line.split_once(' ').unwrap();
        let (host, target) = url.split_at(url.find('/').unwrap());
        let head = Request::builder().method(method).uri(target).body(()).unwrap().into_parts().0;
        let terms = ModelTerms {
            credential: "KEY".parse().unwrap(),
            apis: None,
            endpoints: self.endpoints.clone().unwrap_or(Endpoints::Inference(Vec::new())),
            provider_tools: parsed(self.provider_tools),
            models: self.models.map(parsed),
            max_tokens: None,
            bases: vec!["/team/a".into()],
        };
        let policy = Policy::new(Rules {
            read: parsed(self.read),
            write: parsed(self.write),
            deny: parsed(self.deny),
            mcp: vec![McpRule {
                server: "tools.example/mcp".parse().unwrap(),
                tools: parsed(&["get"]),
            }],
            ..Rules::default()
        });
        let say = |refusal: egress_policy::Refusal| {
            format!("{} {}", refusal.reason.code(), refusal.explanation)
        };
        let (provider, ranges) = (
            host.parse().unwrap(),
            DenyRanges {
                built_in: true,
                added: Vec::new(),
                private: Default::default(),
                metrics_port: None,
            },
        );
        let Some(endpoint) = terms.admit(&provider, &head, Class::Write, false).map_err(say)?
        else {
            return Ok(None);
        };
        let has_budget = self.has_budget;
        let inspector = Inspector {
            terms: &terms,
            endpoint: &endpoint,
            provider: &provider,
            policy: &policy,
            ranges: &ranges,
            has_budget,
        };
        let in_head =
            inspector.inspect_head(&head, []).map_err(|rejected| say(rejected.refusal))?;
        let inspected = inspector.inspect_body(body).map_err(|rejected| say(rejected.refusal))?;
        inspector
            .require_model(in_head.model.or(inspected.model.clone()).as_deref())
            .map_err(say)?;
        Ok(Some(inspected))
    }

    /// Returns what the provider gets.
    #[track_caller]
    fn sends(&self, line: &str, body: &Value) -> Value {
        let text = serde_json::to_vec_pretty(body).unwrap();
        let inspected = self.inspect(line, &text).unwrap_or_else(|why| panic!("{body}: {why}"));
        serde_json::from_slice(&inspected.unwrap().edited.unwrap_or(text)).unwrap()
    }

    #[track_caller]
    fn refuses(&self, line: &str, body: impl ToString, code: &str, part: &str) {
        let body = body.to_string();
        let Err(why) = self.inspect(line, body.as_bytes()) else { panic!("{line} {body} passed") };
        assert!(why.starts_with(code) && why.contains(part), "{line} {body}: {why}");
    }
}

fn says(part: Value) -> Value {
    json!({"messages": [{"role": "user", "content": [part]}]})
}

#[test]
fn each_url_that_a_provider_would_call_needs_the_rule_that_the_worker_would() {
    let url = "https://x.example/a";
    let reads = [
        (RESPONSES, json!({"input": [{"content": [{"type": "input_image", "image_url": url}]}]})),
        (RESPONSES, json!({"input": [{"output": [{"type": "input_file", "file_url": url}]}]})),
        (RESPONSES, json!({"prompt": {"variables": {"metadata": {"image_url": url}}}})),
        (
            RESPONSES,
            json!({"tools": [{"type": "image_generation", "input_image_mask": {"image_url": url}}]}),
        ),
        (CHAT, says(json!({"image_url": {"url": url}}))),
        (CHAT, says(json!({"IMAGE_URL": {"Url": url}}))),
        (CHAT, says(json!({"file": {"file_data": url}}))),
        (CHAT, says(json!({"video_url": {"url": url}}))),
        (MESSAGES, says(json!({"type": "document", "source": {"type": "url", "url": url}}))),
        (MESSAGES, says(json!({"type": "tool_result", "content": [{"source": {"url": url}}]}))),
        (GEMINI, json!({"contents": [{"parts": [{"fileData": {"fileUri": url}}]}]})),
        (GEMINI, json!({"contents": {"parts": {"file_data": {"file_uri": url}}}})),
        (
            GEMINI,
            json!({"contents": [{"parts": [{"functionResponse": {"parts": [{"fileData": {"fileUri": url}}]}}]}]}),
        ),
        (INTERACTIONS, json!({"input": [{"type": "function_result", "result": [{"uri": url}]}]})),
        ("POST api.mistral.ai/v1/ocr", json!({"document": {"document_url": url}})),
        ("POST api.groq.com/openai/v1/audio/transcriptions?url=https://x.example/a", json!({})),
    ];
    let writes = [
        (RESPONSES, json!({"tools": [{"type": "mcp", "server_url": url}]})),
        (
            RESPONSES,
            json!({"input": [{"type": "additional_tools", "tools": [{"type": "mcp", "server_url": url}]}]}),
        ),
        (MESSAGES, json!({"mcp_servers": [{"type": "url", "url": url}]})),
        (GEMINI, json!({"tools": [{"mcpServers": [{"streamableHttpTransport": {"url": url}}]}]})),
        (INTERACTIONS, json!({"webhook_config": {"uris": [url]}})),
        (INTERACTIONS, json!({"tools": [{"type": "mcp_server", "url": url}]})),
        (CHAT, json!({"api_base": url})),
        (CHAT, json!({"some": {"new_callback_url": url}})),
    ];
    let (reader, writer) = (
        Sandbox { read: &["x.example"], ..Sandbox::default() },
        Sandbox { write: &["x.example"], ..Sandbox::default() },
    );
    let denier = Sandbox { write: &["*"], deny: &["x.example/a"], ..Sandbox::default() };
    for (line, body) in &reads {
        Sandbox::default().refuses(line, body, "provider-fetch", "`--read x.example`");
        assert_eq!(reader.sends(line, body), *body);
    }
    for (line, body) in &writes {
        reader.refuses(line, body, "provider-fetch", "`--write x.example`");
        assert_eq!(writer.sends(line, body), *body);
    }
    for (line, body) in reads.iter().chain(&writes) {
        denier.refuses(line, body, "provider-fetch", "http.deny");
    }
    let in_bucket = says(json!({"image": {"source": {"s3Location": {"uri": "s3://b/k"}}}}));
    reader.refuses(CONVERSE, in_bucket, "provider-fetch", "--read b.s3.eu-west-1.amazonaws.com");
    let ruled = json!({"tools": [{"type": "mcp", "server_url": "https://tools.example/mcp"}]});
    writer.refuses(RESPONSES, ruled, "provider-fetch", "An `mcp` rule");
}

#[test]
fn a_url_that_reads_two_ways_or_leads_inwards_is_refused() {
    let sandbox = Sandbox { read: &["x.example/pub/**"], ..Sandbox::default() };
    let image = |url: &str| says(json!({"image_url": {"url": url}}));
    for url in [
        "https://x.example@evil.example/pub/a",
        "https://x.example\\@evil.example/pub/a",
        "https://evil.example#@x.example/pub/a",
        "https://x.example\t.evil.example/pub/a",
        "https://x.example/pub/../secret",
        "https://x.example:8443/pub/a",
        "https://x.example%2eevil.example/pub/a",
        " https://evil.example/",
        "https:evil.example/a",
        "//evil.example/a",
        "evil.example/a",
        "3405803777/a",
        "file:///etc/passwd",
    ] {
        sandbox.refuses(CHAT, image(url), "provider-fetch", "");
    }
    for url in
        ["HTTPS://X.example./pub/é b.png?q=1#top", "data:image/png;base64,AAAA", "/9j/4AAQ+=="]
    {
        sandbox.sends(CHAT, &image(url));
    }
    for url in ["http://169.254.169.254/", "http://localhost/", "http://[::1]/", "http://0x7f.1/"] {
        Sandbox { read: &["*"], ..Sandbox::default() }.refuses(
            CHAT,
            image(url),
            "provider-fetch",
            "",
        );
    }
}

#[test]
fn a_url_in_text_in_a_citation_or_in_the_callers_own_data_is_only_text() {
    let url = "https://x.example/a";
    let data = json!({"url": url, "image_url": url, "model": "m", "tools": [{"type": "unknown"}]});
    for (line, body) in [
        (RESPONSES, json!({"input": url, "metadata": data, "text": {"format": {"schema": data}}})),
        (RESPONSES, json!({"tools": [{"type": "function", "name": "f", "parameters": data}]})),
        (
            RESPONSES,
            json!({"tools": [{"type": "namespace", "tools": [{"type": "custom", "format": data}]}]}),
        ),
        (RESPONSES, json!({"input": [{"action": data}, {"content": [{"annotations": [data]}]}]})),
        (RESPONSES, json!({"prompt": {"variables": {"site_url": url}}})),
        ("POST api.openai.com/v1/images/generations", json!({"background": "transparent"})),
        (CHAT, json!({"tools": [{"type": "function", "function": data}], "response_format": data})),
        (
            MESSAGES,
            json!({"tools": [{"cache_control": {}, "input_schema": data, "name": "f"}, {"type": "bash_20250124"}]}),
        ),
        (MESSAGES, says(json!({"type": "tool_use", "input": data, "citations": [data]}))),
        (MESSAGES, says(json!({"type": "web_search_tool_result", "content": [{"url": url}]}))),
        (MESSAGES, says(json!({"type": "search_result", "source": url}))),
        (GEMINI, json!({"tools": [{"functionDeclarations": [data]}, {"codeExecution": {}}]})),
        (
            GEMINI,
            json!({"contents": [{"parts": [{"functionCall": data}, {"functionResponse": {"response": data}}]}]}),
        ),
        (INTERACTIONS, json!({"input": [{"type": "function_result", "result": data}]})),
        (CONVERSE, json!({"toolConfig": {"tools": [{"toolSpec": data}, {"cachePoint": {}}]}})),
    ] {
        assert_eq!(Sandbox::default().sends(line, &body), body);
    }
}

#[test]
fn an_open_ended_tool_is_taken_out_with_what_depends_on_it() {
    let function = json!({"type": "function", "name": "f"});
    let named = Sandbox { provider_tools: &["*"], ..Sandbox::default() };
    for (line, sent, arrives) in [
        (
            RESPONSES,
            json!({"tools": [{"type": "web_search"}, function], "tool_choice": "auto"}),
            json!({"tools": [function], "tool_choice": "auto"}),
        ),
        (
            RESPONSES,
            json!({"tools": [function, {"type": "web_search_preview"}], "tool_choice": {"type": "web_search_preview"}}),
            json!({"tools": [function]}),
        ),
        (
            RESPONSES,
            json!({"input": "a", "tool_choice": "required", "tools": [{"type": "mcp", "connector_id": "c"}]}),
            json!({"input": "a"}),
        ),
        (
            RESPONSES,
            json!({"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}),
            json!({}),
        ),
        (
            RESPONSES,
            json!({"tools": [{"type": "shell", "environment": {"type": "container_auto", "Network_Policy": {"type": "allowlist", "allowed_domains": ["x.example"]}}}]}),
            json!({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
        ),
        (
            CHAT,
            json!({"web_search_options": {}, "plugins": [{"id": "web"}], "n": 1}),
            json!({"plugins": [], "n": 1}),
        ),
        (
            MESSAGES,
            json!({"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}], "tool_choice": {"name": "web_fetch"}}),
            json!({}),
        ),
        (
            GEMINI,
            json!({"tools": [{"functionDeclarations": [], "url_context": {}}, {"googleSearch": {}, "googleMaps": {}}]}),
            json!({"tools": [{"functionDeclarations": []}]}),
        ),
        (GEMINI, json!({"tools": [{"googleSearch": {}}], "toolConfig": {}}), json!({})),
        (
            RESPONSES,
            json!({"tools": [{"type": "shell", "environment": {"type": "container_reference", "network_policy": {"type": "disabled"}}}]}),
            json!({}),
        ),
        (
            CHAT,
            json!({"tools": [{"type": "function", "urlContext": {}}]}),
            json!({"tools": [{"type": "function"}]}),
        ),
        (
            CONVERSE,
            json!({"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}),
            json!({}),
        ),
    ] {
        assert_eq!(Sandbox::default().sends(line, &sent), arrives);
        assert_eq!(named.sends(line, &sent), sent);
    }
    for (line, body) in [
        (RESPONSES, json!({"tools": [{"type": "teleport"}]})),
        (GEMINI, json!({"tools": [{"teleport": {}}]})),
    ] {
        Sandbox { write: &["*"], ..Sandbox::default() }.refuses(
            line,
            &body,
            "provider-fetch",
            "`teleport`",
        );
        assert_eq!(
            Sandbox { provider_tools: &["teleport"], ..Sandbox::default() }.sends(line, &body),
            body
        );
    }
    let (search, open) = ("POST api.openai.com/v1/alpha/search", json!({"commands": {"open": []}}));
    Sandbox { read: &["a.example"], ..Sandbox::default() }.refuses(
        search,
        &open,
        "provider-fetch",
        "web_search",
    );
    named.sends(search, &open);
    for model in
        ["gpt-4o-search-preview", "openai/gpt-5:online", "groq/compound", "openrouter/fusion"]
    {
        Sandbox::default().refuses(CHAT, json!({"model": model}), "provider-fetch", "web_search");
        Sandbox { read: &["*"], ..Sandbox::default() }.sends(CHAT, &json!({"model": model}));
    }
}

#[test]
fn a_tool_with_a_filter_is_narrowed_and_deny_rules_bind_it() {
    let fetch = |filters: Value| {
        let mut tool = filters;
        tool["type"] = "web_fetch_20250910".into();
        json!({"tools": [tool]})
    };
    let (allow, block) = (
        |domains: &[&str]| fetch(json!({"allowed_domains": domains})),
        |domains: &[&str]| fetch(json!({"blocked_domains": domains})),
    );
    let some = Sandbox {
        read: &[
            "a.example",
            "*.b.example",
            "c.example/pub/**",
            "d.example",
            "e.example:8443",
            "s3.amazonaws.com",
        ],
        deny: &["x.d.example/private/**", "POST a.example"],
        ..Sandbox::default()
    };
    assert_eq!(some.sends(MESSAGES, &fetch(json!({}))), allow(&["a.example", "b.example"]));
    assert_eq!(
        some.sends(MESSAGES, &allow(&["evil.example", "a.example/docs"])),
        allow(&["a.example/docs"])
    );
    assert_eq!(some.sends(MESSAGES, &allow(&["example"])), allow(&["a.example", "b.example"]));
    assert_eq!(some.sends(MESSAGES, &block(&["b.example"])), allow(&["a.example"]));
    assert_eq!(some.sends(MESSAGES, &allow(&["evil.example"])), json!({}));
    let search = json!({"tools": [{"type": "web_search"}]});
    let narrowed = json!({"tools": [{"type": "web_search", "filters": {"allowed_domains": ["a.example", "b.example"]}}]});
    assert_eq!(some.sends(RESPONSES, &search), narrowed);
    assert_eq!(some.sends(RESPONSES, &json!({"tools": ["web_search"]})), json!({}));
    let nested = json!({"tools": [{"type": "web_search", "urlContext": {}}]});
    some.refuses(RESPONSES, nested, "bad-request", "holds another");
    assert_eq!(
        some.sends(MESSAGES, &fetch(json!({"allowedDomains": ["a.example"]}))),
        allow(&["a.example"])
    );

    let all = Sandbox { read: &["*"], ..Sandbox::default() };
    assert_eq!(all.sends(RESPONSES, &search), search);
    for sandbox in [
        Sandbox { deny: &["gist.example"], ..all },
        Sandbox { deny: &["gist.example"], provider_tools: &["web_*"], ..Sandbox::default() },
    ] {
        assert_eq!(
            sandbox.sends(MESSAGES, &block(&["own.example"])),
            block(&["own.example", "gist.example"])
        );
        assert_eq!(
            sandbox.sends(MESSAGES, &allow(&["gist.example", "z.example"])),
            allow(&["z.example"])
        );
        assert_eq!(sandbox.sends(RESPONSES, &search), json!({}));
    }
    let code = |domains: &[&str]| json!({"tools": [{"type": "code_interpreter", "container": {"type": "auto", "network_policy": {"type": "allowlist", "allowed_domains": domains}}}]});
    let writer =
        Sandbox { read: &["*"], write: &["w.example", "tools.example"], ..Sandbox::default() };
    assert_eq!(
        writer.sends(RESPONSES, &code(&["r.example", "w.example", "tools.example"])),
        code(&["w.example"])
    );
}

#[test]
fn only_inference_passes_unless_the_credential_says_more() {
    for line in [
        "POST api.openai.com/v1/embeddings",
        "GET api.openai.com/v1/models/ft:a:b",
        "POST api.openai.com//v1/chat/completions/",
        "POST api.openai.com/team/a/chat/completions",
        "POST api.anthropic.com/v1/messages/count_tokens",
        "GET api.anthropic.com/api/claude_code/settings",
        "POST openrouter.ai/api/v1/messages",
        "POST a.openai.azure.com/openai/deployments/mine/chat/completions?api-version=1",
        "POST a.openai.azure.com/openai/v1/responses",
        "POST generativelanguage.googleapis.com/v1beta/openai/chat/completions",
        "POST bedrock-runtime.us-east-1.amazonaws.com/model/arn%3Aaws%3Ab%2Fc/invoke",
    ] {
        assert!(Sandbox::default().inspect(line, b"{}").unwrap().is_some(), "{line}");
    }
    let all = Sandbox { endpoints: Some(Endpoints::All), ..Sandbox::default() };
    for line in [
        "GET api.openai.com/v1/files",
        "DELETE api.openai.com/v1/models/ft:a:b",
        "GET api.openai.com/v1/chat/completions",
        "GET api.openai.com/v1/responses/resp_1",
        "GET api.openai.com/v1/containers/models/files",
        "POST api.openai.com/v1/batches",
        "POST api.anthropic.com/v1/messages/batches",
        "POST openrouter.ai/api/v1/presets/v1/chat/completions",
        "POST generativelanguage.googleapis.com/v1beta/models/flash:batchGenerateContent",
        "POST bedrock.us-east-1.amazonaws.com/model-invocation-job",
    ] {
        Sandbox::default().refuses(line, "{}", "endpoint-not-allowed", "[credentials.KEY]");
        assert!(all.inspect(line, b"{}").unwrap().is_none(), "{line}");
    }
    for path in [
        "v1/%72esponses",
        "v1/RESPONSES",
        "v1/responses;a",
        "v1/files/../responses",
        "v1/./responses",
    ] {
        all.refuses(&format!("POST api.openai.com/{path}"), "{}", "ambiguous-path", "");
    }
    let files: Vec<Rule> = parsed(&["POST */v1/files"]);
    let some = Sandbox { endpoints: Some(Endpoints::Inference(files)), ..Sandbox::default() };
    assert!(some.inspect("POST api.openai.com/v1/files", b"").unwrap().is_none());
    some.refuses("GET api.openai.com/v1/files", "", "endpoint-not-allowed", "");
    some.refuses(RESPONSES, json!({"background": true}), "endpoint-not-allowed", "background");
}

#[test]
fn every_model_that_a_request_names_must_be_listed() {
    let sandbox = Sandbox { models: Some(&["gpt-*-mini", "flash"]), ..Sandbox::default() };
    sandbox.sends(CHAT, &json!({"model": "gpt-5-mini"}));
    sandbox.sends(GEMINI, &json!({"model": "models/flash"}));
    for (line, body) in [
        (CHAT, json!({"model": "gpt-5"})),
        (CHAT, json!({})),
        (CHAT, json!({"model": "gpt-5,gpt-5-mini"})),
        (CHAT, json!({"model": "gpt-5-mini", "models": ["gpt-5"]})),
        (
            MESSAGES,
            json!({"model": "flash", "tools": [{"type": "advisor_20260301", "model": "opus"}]}),
        ),
        ("POST a.openai.azure.com/openai/deployments/large/embeddings", json!({"model": "flash"})),
        (CONVERSE, json!({})),
    ] {
        sandbox.refuses(line, body, "model-not-allowed", "`models`");
    }
}

#[test]
fn a_body_that_could_be_read_in_two_ways_is_refused() {
    let deep = format!("{{\"a\":{}{}}}", "[".repeat(5000), "]".repeat(5000));
    for body in [
        r#"{"tools":[],"tools":[]}"#,
        r#"{"tools":[],"\u0074ools":[]}"#,
        r#"{"tools":[],"TOOLſ":[]}"#,
        r#"{"tools":[{"type":"function","type":"mcp"}]}"#,
        r#"{"contents":{"fileData":{},"file_data":{}}}"#,
        r#"{"tools\u0000":[]}"#,
        r#"{"tools":[[{"type":"mcp"}]]}"#,
        r#"{"n":NaN}"#,
        r#"{"input":"\ud83d"}"#,
        r#"{"a":1,}"#,
        r#"{} {}"#,
        r#"/**/{}"#,
        "\u{feff}{}",
        "[{}]",
        &deep,
    ] {
        Sandbox::default().refuses(RESPONSES, body, "bad-request", "");
    }
    assert!(Sandbox::default().inspect(RESPONSES, b"{\"a\":\"\xff\"}").is_err());
    Sandbox::default().refuses(&format!("{GEMINI}?$ct=a"), "{}", "bad-request", "`$`");
    let body = r#"{"prompt":{"variables":{"é":"\ud83d\ude00","è":1}}}"#;
    assert!(Sandbox::default().inspect(RESPONSES, body.as_bytes()).is_ok());
}

#[test]
fn under_a_budget_a_stream_must_report_its_usage_and_a_request_has_a_worst_case() {
    let sandbox = Sandbox { has_budget: true, ..Sandbox::default() };
    let asked = json!({"stream": true, "stream_options": {"include_usage": true}});
    for options in [None, Some(json!(null)), Some(json!({"include_usage": false}))] {
        let mut body = json!({"stream": true});
        if let Some(options) = options {
            body["stream_options"] = options;
        }
        assert_eq!(sandbox.sends(CHAT, &body), asked);
        assert_eq!(Sandbox::default().sends(CHAT, &body), body);
        assert_eq!(sandbox.sends("POST api.mistral.ai/v1/chat/completions", &body), body);
    }
    let misspelt = json!({"stream": true, "stream_options_": {"include_usage": true}});
    assert_eq!(sandbox.sends(CHAT, &misspelt), asked);
    sandbox.refuses(&format!("{GEMINI}?fields=candidates"), "{}", "bad-request", "field mask");
    for (line, body, attached, output) in [
        (CHAT, json!({"max_tokens": 10, "n": 3}), 0, 30),
        (RESPONSES, json!({"max_tokens": 10}), 0, 128_000),
        (CHAT, json!({"MAXTOKENS": 1}), 0, 128_000),
        (CHAT, json!({"max_completion_tokens": 1, "max_tokens": 8000.5}), 0, 128_000),
        (CHAT, json!({"max_tokens": 1, "prompt": "1984"}), 0, 1),
        (
            MESSAGES,
            json!({"max_tokens": 1, "tools": [{"type": "code_execution_20250825"}]}),
            1_000_000,
            1,
        ),
        (RESPONSES, json!({"max_output_tokens": 10, "previous_response_id": "r"}), 1_000_000, 10),
        (GEMINI, json!({"generation_config": {"max_output_tokens": 7}}), 0, 7),
    ] {
        let text = body.to_string();
        let worst_case = sandbox.inspect(line, text.as_bytes()).unwrap().unwrap().worst_case;
        assert_eq!(worst_case, Tokens { input: text.len() as u64 + attached, output }, "{body}");
    }
}

#[test]
fn empty_lists_of_tools_take_no_room_in_an_outline() {
    let body = json!({"toolConfig": vec![json!({"tools": []}); 1000]}).to_string();
    assert!(outline::Outline::of(body.as_bytes()).unwrap().tool_lists.is_empty());
}

#[test]
fn each_providers_report_of_usage_is_read() {
    for (answer, input, output) in [
        (json!({"usage": {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 9}}), 5, 4),
        (
            json!({"response": {"usage": {"input_tokens": 5, "input_tokens_details": {"cached_tokens": 4}, "output_tokens": 2}}}),
            5,
            2,
        ),
        (
            json!({"message": {"usage": {"input_tokens": 1, "cache_read_input_tokens": 3, "cache_creation_input_tokens": 1, "output_tokens": 2}}}),
            5,
            2,
        ),
        (
            json!({"usage": {"input_tokens": 1, "output_tokens": 1, "iterations": [{"input_tokens": 4, "output_tokens": 1}, {"input_tokens": 1, "output_tokens": 1}]}}),
            5,
            2,
        ),
        (
            json!([{"usageMetadata": {"promptTokenCount": 5}}, {"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 1, "thoughtsTokenCount": 1}}]),
            5,
            2,
        ),
        (json!({"usage": {"inputTokens": 2, "cacheReadInputTokens": 3, "outputTokens": 2}}), 5, 2),
        (json!({"x_groq": {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}}), 5, 2),
        (
            json!({"interaction": {"usage": {"total_input_tokens": 5, "total_output_tokens": 2}}}),
            5,
            2,
        ),
    ] {
        assert_eq!(
            Message::read(answer.to_string().as_bytes()).usage,
            Some(Tokens { input, output }),
            "{answer}"
        );
    }
    let forged = json!({"usage": null, "content": [{"input": {"usage": {"input_tokens": 1}}}]});
    assert_eq!(Message::read(forged.to_string().as_bytes()).usage, None);
}
