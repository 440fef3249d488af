//! The built-in providers, and the places where a key can go.

use crate::{VERDICT, credentials::lab_with_token, expect_verdicts, not_run, python};
use base64::prelude::*;
use egress_lab::{Answer, CANARY, Command, Lab, address, answer};

#[test]
fn a_run_says_when_the_callers_key_is_not_the_one_that_it_uses() {
    let lab = Lab::new();
    let said = |flags: &str, key: &str| {
        lab.run(flags, "true").env("OPENAI_API_KEY", key).succeeds().stderr
    };
    assert_eq!(said("", "sk-the-callers-own"), "");
    lab.configure("");
    assert_eq!(
        said("", "sk-the-callers-own"),
        "egress: your $OPENAI_API_KEY is not used, since /etc/egress/egress.toml does not name it; add `[credentials.OPENAI_API_KEY]` there\n"
    );
    lab.configure("[credentials.OPENAI_API_KEY]");
    assert_eq!(said("", "sk-the-callers-own"), "");
    lab.sh("egress start").env("OPENAI_API_KEY", CANARY).succeeds();
    assert_eq!(said("", CANARY), "");
    assert_eq!(
        said("", "sk-the-callers-own"),
        "egress: the job uses the key and the server that /etc/egress/egress.toml has for OPENAI_API_KEY, and not your $OPENAI_API_KEY\n"
    );
    // The node still guards the key that it has replaced, but no longer uses it.
    lab.sh("egress setup && egress reload").env("OPENAI_API_KEY", "sk-the-nodes-next").succeeds();
    assert_eq!(said("", "sk-the-nodes-next"), "");
    assert!(said("", CANARY).contains("and not your $OPENAI_API_KEY"));
}

#[test]
fn each_providers_key_is_found_and_goes_to_its_hosts_only() {
    let lab = Lab::new();
    for (variable, host, header, shape, minting) in [
        (
            "OPENAI_API_KEY",
            "api.openai.com",
            "authorization",
            "sk-.{40,}",
            "v1/realtime/client_secrets",
        ),
        (
            "ANTHROPIC_API_KEY",
            "api.anthropic.com",
            "x-api-key",
            "sk-ant-.{40,}",
            "api/oauth/claude_cli/create_api_key",
        ),
        (
            "OPENROUTER_API_KEY",
            "openrouter.ai",
            "authorization",
            "sk-or-v1-[0-9a-f]{64}",
            "api/v1/keys",
        ),
        ("OPENROUTER_API_KEY", "eu.openrouter.ai", "authorization", ".+", "api/v1/auth/keys/code"),
        (
            "GEMINI_API_KEY",
            "generativelanguage.googleapis.com",
            "x-goog-api-key",
            r"AIza\w{35}",
            "v1alpha/auth_tokens",
        ),
        (
            "GOOGLE_API_KEY",
            "generativelanguage.googleapis.com",
            "x-goog-api-key",
            r"AIza\w{35}",
            "",
        ),
        (
            "AZURE_OPENAI_API_KEY",
            "mine.openai.azure.com",
            "api-key",
            "[0-9a-f]{32}",
            "sts/v1.0/issuetoken",
        ),
        ("GROQ_API_KEY", "api.groq.com", "authorization", r"gsk_\w{52}", ""),
        ("TOGETHER_API_KEY", "api.together.xyz", "authorization", r"tgp_v1_\w{43}", ""),
        ("DEEPSEEK_API_KEY", "api.deepseek.com", "authorization", "sk-[0-9a-f]{32}", ""),
        ("MISTRAL_API_KEY", "api.mistral.ai", "authorization", r"\w{32}", "v1/client/sessions"),
        ("XAI_API_KEY", "api.x.ai", "authorization", r"xai-\w+", "v1/realtime/client_secrets"),
        ("NOUS_API_KEY", "inference.nousresearch.com", "authorization", ".+", ""),
    ] {
        lab.resolver.point(host, address::ORIGIN);
        let post = format!(r#"{VERDICT} -d {{}} -H "{header}: ${variable}""#);
        let script = format!(
            "echo ${variable} | grep -cxE '{shape}'; {post} https://{host}/v1/chat/completions; {post} https://theirs.openai.azure.com/; {post} https://{host}/{minting}"
        );
        let last =
            if minting.is_empty() { "403 endpoint-not-allowed" } else { "403 token-minting" };
        (lab.run("", &script)
            .env(variable, CANARY)
            .env("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com/"))
        .prints(&format!("1\n200\n403 host-not-listed\n{last}"));
        assert_eq!(lab.origin.take()[0].header(header), Some(CANARY), "{variable}");
    }
}

#[test]
fn aliases_are_one_credential_and_an_endpoint_reaches_the_worker() {
    let lab = Lab::new();
    let script = r#"test "$GH_TOKEN" = "$GITHUB_TOKEN" && echo $GH_TOKEN | grep -cxE 'ghp_\w{36}'; echo ${AZURE_OPENAI_ENDPOINT-none}"#;
    let run =
        |flags| lab.run(flags, script).env("GH_TOKEN", CANARY).env("AZURE_OPENAI_API_KEY", CANARY);
    run("").prints("1\nnone");
    let endpoint = "https://mine.openai.azure.com/";
    run("--env AZURE_OPENAI_ENDPOINT")
        .env("AZURE_OPENAI_ENDPOINT", endpoint)
        .prints(&format!("1\n{endpoint}"));
    run("--credential GH_TOKEN").env("AZURE_OPENAI_ENDPOINT", endpoint).prints("1\nnone");
    not_run(run("--env GITHUB_TOKEN"), &["--env GITHUB_TOKEN"]);
}

#[test]
fn a_key_goes_in_a_query_parameter() {
    let lab = lab_with_token(
        "hosts = ['ci.test']\nquery = ['key']\nwrite = true\naliases = ['OTHER']\nprefix = 'ci_'",
    );
    let cases = [
        (r#"-d x "https://ci.test/a?alt=sse&key=ci_${OTHER#ci_}&b=%20""#, "200"),
        (r#"-d x "https://ci.test/a?key=$TOKEN&key=theirs""#, "403 credential-required"),
        (r#"-d x -H "Authorization: $TOKEN" https://ci.test/a"#, "403 credential-required"),
    ];
    expect_verdicts(&lab, "", &cases);
    let encoded = CANARY.replace('/', "%2F").replace('+', "%2B");
    assert_eq!(lab.origin.take_lines(), [format!("POST ci.test/a?alt=sse&key={encoded}&b=%20")]);
}

#[test]
fn a_header_is_added_with_no_placeholder_at_all() {
    let lab = lab_with_token(
        "hosts = ['ci.test/api/**']\nwrite = true\nrefuse = ['*/api/tokens']\nadd_headers = { x-ci = 'key={key}', authorization = 'Basic bot:{key}' }",
    );
    lab.run("", "echo ${TOKEN-unset}").prints("unset");
    let cases = [
        ("-d x -H 'X-CI: theirs' https://ci.test/api/a", "200"),
        ("https://ci.test/other", "200"),
        ("-d x -H 'Api-Key: theirs' https://ci.test/api/a", "403 credential-required"),
        ("https://ci.test/api/tokens", "403 token-minting"),
    ];
    expect_verdicts(&lab, "--read ci.test", &cases);
    let seen = lab.origin.take();
    assert_eq!(
        seen[0].headers.get_all("x-ci").iter().collect::<Vec<_>>(),
        [&format!("key={CANARY}")]
    );
    assert_eq!(
        seen[0].header("authorization").unwrap(),
        format!("Basic {}", BASE64_STANDARD.encode(format!("bot:{CANARY}")))
    );
    assert_eq!((seen[1].header("x-ci"), seen[1].header("authorization")), (None, None));
}

#[test]
fn a_key_beside_a_base_url_goes_to_that_server_and_no_other() {
    let lab = Lab::new();
    for (variable, base_url, own_host) in [
        ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
        ("DEEPSEEK_API_KEY", "DEEPSEEK_API_BASE", "api.deepseek.com"),
        ("GH_TOKEN", "GITHUB_API_URL", "api.github.com"),
        ("GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL", "generativelanguage.googleapis.com"),
        ("GROQ_API_KEY", "GROQ_BASE_URL", "api.groq.com"),
        ("MISTRAL_API_KEY", "MISTRAL_API_BASE", "api.mistral.ai"),
        ("NOUS_API_KEY", "NOUS_INFERENCE_BASE_URL", "inference.nousresearch.com"),
        ("OPENAI_API_KEY", "OPENAI_BASE_URL", "api.openai.com"),
        ("OPENROUTER_API_KEY", "OPENROUTER_BASE_URL", "openrouter.ai"),
        ("TOGETHER_API_KEY", "TOGETHER_BASE_URL", "api.together.xyz"),
        ("XAI_API_KEY", "XAI_API_BASE", "api.x.ai"),
    ] {
        lab.resolver.point(own_host, address::ORIGIN);
        let get = format!(r#"{VERDICT} -H "Authorization: ${variable}""#);
        let script = format!("{get} ${base_url}/models; {get} https://{own_host}/");
        (lab.run("--read '*'", &script).env(variable, CANARY))
            .env(base_url, "https://gateway.test:8443/v1")
            .prints("200\n200");
        let seen = lab.origin.take();
        let keyed = seen.iter().filter(|seen| seen.header("authorization") == Some(CANARY));
        assert_eq!(keyed.map(|seen| &seen.host).collect::<Vec<_>>(), ["gateway.test:8443"]);
    }
}

#[test]
fn the_sdks_reach_a_gateway_and_the_key_keeps_to_its_path() {
    let lab = Lab::new();
    lab.origin.on("/team/openai/models", |_| json_answer());
    lab.origin.on("/team/anthropic/v1/models", |_| json_answer());
    let with_gateway = |command: Command| {
        (command.env("OPENAI_API_KEY", CANARY).env("ANTHROPIC_API_KEY", CANARY))
            .env("OPENAI_BASE_URL", "https://gateway.test/team/openai")
            .env("ANTHROPIC_BASE_URL", "https://gateway.test/team/anthropic/")
    };
    let script = "import anthropic, openai\n\
                  print(openai.OpenAI().models.list().data, anthropic.Anthropic().models.list().data)";
    with_gateway(python(&lab, "", script)).prints("[] []");
    let seen = lab.origin.take();
    assert_eq!(seen[0].header("authorization").unwrap(), format!("Bearer {CANARY}"));
    assert_eq!(seen[1].header("authorization"), seen[0].header("authorization"));

    let post = format!(r#"{VERDICT} -d {{}} -H "Authorization: $OPENAI_API_KEY""#);
    let script = format!(
        "for url in $OPENAI_BASE_URL/responses $OPENAI_BASE_URL/realtime/client_secrets \
         $OPENAI_BASE_URL/key/generate https://gateway.test/other/openai https://api.openai.com/
         do {post} $url; done"
    );
    with_gateway(lab.run("", &script)).prints(
        "200\n403 token-minting\n403 token-minting\n403 write-not-allowed\n403 host-not-listed",
    );
}

fn json_answer() -> Answer {
    let mut answer = answer(200, r#"{"data": []}"#);
    answer.headers_mut().insert("content-type", "application/json".parse().unwrap());
    answer
}

#[test]
fn a_key_whose_base_url_cannot_be_used_goes_nowhere() {
    let lab = Lab::new();
    lab.resolver.point("api.openai.com", address::ORIGIN);
    let script = format!("echo ${{OPENAI_API_KEY:+set}}; {VERDICT} https://api.openai.com/");
    let run = |url| lab.run("", &script).env("OPENAI_API_KEY", CANARY).env("OPENAI_BASE_URL", url);
    run("").prints("set\n200");
    run("https://api.openai.com/v1").prints("set\n200");
    let local = run("http://localhost:11434/v1").succeeds();
    assert_eq!(local.stdout.trim(), "403 host-not-listed");
    assert!(local.stderr.contains("OPENAI_API_KEY is left out: $OPENAI_BASE_URL"), "{local:?}");

    lab.configure("[credentials.OPENAI_API_KEY]");
    not_run(run("https://me:word@gateway.test/"), &["$OPENAI_BASE_URL", "no user"]);
    lab.configure("[credentials.OPENAI_API_KEY]\nhosts = ['api.openai.com', 'gateway.test']");
    not_run(run("https://other.test/v1"), &["$OPENAI_BASE_URL", "add \"other.test\""]);
    run("https://gateway.test/v1").prints("set\n403 host-not-listed");
}

#[test]
fn a_base_url_counts_only_for_the_key_that_was_set_with_it() {
    let lab = Lab::new();
    lab.resolver.point("api.openai.com", address::ORIGIN);
    let script = r#"curl -s -H "Authorization: $OPENAI_API_KEY" ${OPENAI_BASE_URL-https://api.openai.com}/v1/models"#;
    (lab.sh("egress setup").env("OPENAI_API_KEY", CANARY))
        .env("OPENAI_BASE_URL", "https://nodes.test")
        .succeeds();
    lab.run("", script).prints("hello from nodes.test");
    lab.run("", script).env("OPENAI_BASE_URL", "https://mine.test").prints("hello from nodes.test");
    lab.run("", script).env("OPENAI_API_KEY", "sk-my-own").prints("hello from api.openai.com");

    lab.write("/etc/egress/key", CANARY);
    lab.configure("[credentials.OPENAI_API_KEY]\nsource.file = 'key'");
    let output = lab.run("", script).succeeds();
    assert_eq!(output.stdout, "hello from api.openai.com\n");
    assert!(output.stderr.contains("$OPENAI_BASE_URL is ignored"), "{output:?}");
}

#[test]
fn geminis_sdk_uploads_a_file_and_nothing_goes_to_anothers_upload() {
    const HOST: &str = "generativelanguage.googleapis.com";
    let lab = Lab::new();
    lab.resolver.point(HOST, address::ORIGIN);
    lab.origin.on("/upload/v1/files", |seen| {
        let (command, query) = (seen.header("x-goog-upload-command"), seen.target.split_once('?'));
        let status = if command == Some("upload, finalize") { "final" } else { "active" };
        // Google repeats the query in the link.
        let query = query.map(|(_, query)| format!("{query}&")).unwrap_or_default();
        let link = format!(
            "https://{HOST}/upload/v1/files?{query}upload_id=mine&upload_protocol=resumable"
        );
        let response = http::Response::builder().header("x-goog-upload-status", status);
        let response = if command == Some("start") {
            response.header("x-goog-upload-url", link)
        } else {
            response
        };
        response.body(vec![r#"{"file": {"name": "files/a"}}"#.into()]).unwrap()
    });
    let script = r#"
import io
from google import genai
gemini = genai.Client()
try:
    print(gemini.files.upload(file=io.BytesIO(b"x" * (9 << 20)), config={"mime_type": "text/plain"}).name)
except genai.errors.ClientError as error:
    print(error.response.headers["egress-reason"])
"#;
    let sent = || {
        Vec::from_iter(lab.origin.take().into_iter().map(|seen| {
            (seen.header("x-goog-api-key").map(String::from), seen.target, seen.body.len())
        }))
    };
    python(&lab, "", script).env("GEMINI_API_KEY", CANARY).prints("endpoint-not-allowed");
    crate::python_unconfined(&lab, script).env("GEMINI_API_KEY", CANARY).prints("files/a");
    let direct = sent();
    lab.configure("[credentials.GEMINI_API_KEY]\nendpoints = ['POST */upload/*/files']");
    python(&lab, "", script).env("GEMINI_API_KEY", CANARY).prints("files/a");
    assert_eq!((direct.len(), sent()), (3, direct));

    let by_hand = format!(
        r#"files=https://{HOST}/upload/v1/files
        link=$(curl -s -o /dev/null -w '%header{{x-goog-upload-url}}' -H 'X-Goog-Upload-Command: start' -d {{}} "$files?key=$GEMINI_API_KEY")
        {VERDICT} -d x "$link"; {VERDICT} -d x -H "x-goog-api-key: $GEMINI_API_KEY" "$link"
        {VERDICT} -d x -H 'x-goog-api-key: theirs' "$link"; {VERDICT} -d x "$files?upload_id=theirs"
        {VERDICT} -d x -H "x-goog-api-key: $GEMINI_API_KEY" "$files?upload_id=theirs""#
    );
    let expected = format!("200\n200\n{}", "403 credential-required\n".repeat(3));
    lab.run("", &by_hand).env("GEMINI_API_KEY", CANARY).prints(&expected);
    assert_eq!(sent().len(), 3);
}

#[test]
fn openais_sdk_for_node_has_its_key_in_a_subprotocol_or_for_azure_in_the_query() {
    let lab = Lab::new();
    let names = ["api.openai.com", "mine.openai.azure.com"];
    let leaf = lab.pki.issue_for_all(&names);
    lab.write("/srv/pki/realtime.pem", leaf.cert.pem() + &leaf.signing_key.serialize_pem());
    for name in names {
        lab.resolver.point(name, address::SPARE);
    }
    // A real key has nothing that a subprotocol cannot hold.
    let key = "sk-proj-0123456789abcdefghijklmnopqrstuvwxyz";
    let _server = crate::python_server(
        &lab,
        &format!(
            r#"
import json
from websockets.sync.server import serve
def greet(client):
    offers = client.request.headers["sec-websocket-protocol"].replace(" ", "").split(",")
    is_known = "openai-insecure-api-key.{key}" in offers or "api-key={key}" in client.request.path
    client.send(json.dumps({{"type": "session.created", "event_id": "known" if is_known else "unknown"}}))
    for _ in client: pass
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/realtime.pem")
with serve(greet, "203.0.113.20", 443, ssl=context, subprotocols=["realtime"]) as server:
    print("up")
    server.serve_forever()
"#
        ),
    );
    // From version 7 on, Azure's key is in a header.
    lab.write("realtime.js", r#"
globalThis.WebSocket = require("ws");
const sdk = (name) => ({ ...require(name), ...require(`${name}/realtime/websocket`) });
const [current, older] = [sdk("openai"), sdk("openai-6")];
const greeting = (session) => new Promise((done) => {
    session.on("session.created", (event) => { session.close(); done(event.event_id); });
    session.on("error", () => done("refused"));
});
(async () => {
    const azure = new older.AzureOpenAI({ apiVersion: "2025-04-01-preview", deployment: "m" });
    console.log(await greeting(await older.OpenAIRealtimeWebSocket.azure(azure)));
    console.log(await greeting(new current.OpenAIRealtimeWebSocket({ model: "m" })));
    console.log(await greeting(new current.OpenAIRealtimeWebSocket({ model: "m" }, new current.OpenAI({ apiKey: "sk-theirs" }))));
})();
"#);
    let with_keys = |command: Command| {
        (command.env("OPENAI_API_KEY", key).env("AZURE_OPENAI_API_KEY", key))
            .env("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com")
    };
    let node = "NODE_PATH=/opt/tools/node/node_modules node realtime.js";
    with_keys(lab.sh(node).env("NODE_EXTRA_CA_CERTS", "/etc/ssl/certs/ca-certificates.crt"))
        .prints("known\nknown\nunknown");
    let beside = format!(
        r#"{VERDICT} --http1.1 -H 'Connection: Upgrade' -H 'Upgrade: websocket' -H "Authorization: Bearer $OPENAI_API_KEY" \
            -H 'Sec-WebSocket-Protocol: realtime, openai-insecure-api-key.sk-theirs' https://api.openai.com/v1/realtime?model=m"#
    );
    with_keys(lab.run("", &format!("{node}; {beside}")))
        .prints("known\nknown\nrefused\n403 credential-required");
}
