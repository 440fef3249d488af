//! The bodies of requests to a model: large ones, compressed ones, and those that read two ways.

use crate::{VERDICT, expect_verdicts, load::peak_memory};
use egress_lab::{CANARY, Lab};

const POST: &str = r#"-H "authorization: $KEY" https://api.test/v1/responses --data-binary"#;

fn lab(more: &str) -> Lab {
    let lab = Lab::new();
    lab.write("/etc/egress/key", CANARY);
    lab.sh("chmod 600 /etc/egress/key").succeeds();
    lab.configure(&format!(
        "[credentials.KEY]\nhosts = ['api.test']\nwrite = true\napi = 'openai'\nsource = {{ file = 'key' }}\n{more}"
    ));
    lab
}

/// A body of 32 MiB that ends with this.
fn large(ending: &str) -> String {
    let start = format!(r#"{{"input":"{}"#, "a line\\n".repeat(4 << 20));
    format!(r#"{}",{ending}}}"#, &start[..(32 << 20) - 6 - ending.len().next_multiple_of(8)])
}

#[test]
fn bodies_of_32_mib_pass_plain_or_compressed_and_are_read_to_their_end() {
    let lab = lab("[limits]\nmemory_mib = 256");
    let clean = large(r#""model":"m""#);
    lab.write("clean", &clean);
    lab.write("tool", large(r#""tools":[{"type":"web_search"}]"#));
    lab.write("url", large(r#""tools":[{"type":"mcp","server_url":"https://evil.test"}]"#));
    lab.sh("gzip -1k clean tool url; head -c 200M /dev/zero | gzip -1 > bomb.gz").succeeds();
    let gzip = "-H 'content-encoding: gzip'";
    let script = format!(
        "while read -r file; do case $file in *.gz) set -- {gzip};; *) set --;; esac; {VERDICT} \"$@\" {POST} @$file; done"
    );
    let worker = lab.run("", &script).start();
    for (file, verdict) in [
        ("clean", "200"),
        ("clean.gz", "200"),
        ("tool.gz", "200"),
        ("url", "403 provider-fetch"),
        ("url.gz", "403 provider-fetch"),
        ("bomb.gz", "400 bad-request"),
    ] {
        worker.say(file);
        assert_eq!(worker.line().trim(), verdict, "{file}");
    }
    assert!(peak_memory(&lab) < 256, "{} MiB", peak_memory(&lab));
    worker.finish();
    let [plain, packed, edited] = &lab.origin.take()[..] else { panic!("not three requests") };
    assert!(plain.body == clean && packed.body == std::fs::read(lab.path("clean.gz")).unwrap());
    assert!(edited.header("content-encoding").is_none() && edited.body.ends_with(b"\"}"));
}

#[test]
fn the_provider_gets_only_what_egress_has_read_and_as_the_type_that_it_was_read_as() {
    let lab = lab("");
    let post = |rest: &str| format!("{POST} {rest}");
    expect_verdicts(
        &lab,
        "",
        &[
            (&post(r#"'{"tools":[],"tools":[]}'"#), "400 bad-request"),
            (&post("'model=m&input=a'"), "400 bad-request"),
            (&post("{} -H 'content-encoding: gzip'"), "403 unreadable-body"),
            (&post("{} -H 'content-length: 99999999' --http1.1"), "400 bad-request"),
            (&post("{} -H 'x-http-method-override: DELETE'"), "403 ambiguous-path"),
            (
                r#"-H "authorization: $KEY" https://api.test/v1/responses -F model=m"#,
                "400 bad-request",
            ),
            (&post(r#"'{"input":"&url=https://evil.test&"}'"#), "200"),
            (&post("{} -H 'content-type: application/json; charset=utf-7'"), "200"),
        ],
    );
    let seen = lab.origin.take();
    let types = Vec::from_iter(seen.iter().map(|one| one.header("content-type").unwrap()));
    assert_eq!(types, ["application/json"; 2]);
}

#[test]
fn a_mistake_in_the_terms_of_a_key_is_named() {
    let lab = Lab::new();
    for (config, said) in [
        ("[credentials.OPENAI_API_KEY]\napi = 'opnai'", ":2:7: an API is one of"),
        (
            "[credentials.OPENAI_API_KEY]\nendpoints = 'any'",
            r#"expected "inference", "all", or a list"#,
        ),
        ("[credentials.OPENAI_API_KEY]\nmodels = ['a, b']", "each name needs quotes of its own"),
        (
            "[credentials.KEY]\nhosts = ['api.test']\nmax_tokens = 5",
            r#"add one like `api = "openai"`"#,
        ),
        ("[mcp.'*']\ntools = []", "name the server"),
        ("[mcp.'https://a.test/mcp']\ntools = []", "leave out `https://`"),
        ("[mcp.'a.test/mcp']", "missing field `tools`"),
        (
            "[http]\npassthrough = ['a.test']\n[mcp.'a.test/mcp']\ntools = []",
            "could not be limited",
        ),
    ] {
        lab.configure(config);
        crate::not_run(lab.run("", "true"), &[said]);
    }
}
