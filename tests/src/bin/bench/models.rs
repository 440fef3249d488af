//! What it costs to inspect a request to a model or an MCP server, beside the same one uninspected.

use crate::{ON_OTHER_CORE, ON_PROXY_CORE, Options, cell, origin, usage};
use egress_lab::Lab;

const KEY: &str = "[credentials.KEY]\nhosts = ['api.test']\nwrite = true\n";

/// Conversations as a coding agent sends them: twenty tools, and turns that quote source code.
const BODIES: &str = r#"
import base64, glob, json, os
lines = [line for file in sorted(glob.glob("/usr/lib/python3*/*.py")) for line in open(file)]
text = lambda at, count: "".join(lines[at % 50000:][:count])
schema = {"type": "object", "properties": {name: {"type": "string", "description": text(900, 2)} for name in "abcd"}}
tools = [{"name": f"t{n}", "description": text(n * 20, 10), "input_schema": schema} for n in range(20)]
def write(name, body):
    open(name, "w").write(json.dumps(body, separators=(",", ":")))
def conversation(size):
    body, length = {"model": "m", "max_tokens": 4096, "tools": tools, "messages": []}, len(json.dumps(tools))
    while length < size:
        call = {"type": "tool_use", "id": "c", "name": "t1", "input": {"a": "/src/a.py"}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": text(length // 30, 60)}
        turn = [{"role": "assistant", "content": [{"type": "text", "text": "I will read it."}, call]}, {"role": "user", "content": [result]}]
        body["messages"] += turn
        length += len(json.dumps(turn))
    return body
write("tiny.json", {"model": "m", "max_tokens": 64, "messages": [{"role": "user", "content": "Hello"}]})
write("medium.json", conversation(256 << 10))
write("large.json", conversation(4 << 20))
image = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(os.urandom(3 << 20)).decode()}}
write("picture.json", {"model": "m", "messages": [{"role": "user", "content": [image]}]})
write("call.json", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "get", "arguments": {"a": text(0, 9)}}})
"#;

const MODEL: &str = "api = 'anthropic'\nmax_tokens = 1000000000000";
const MCP: &str = "[mcp.'api.test/**']\ntools = ['get']";

/// The title, the file, how often it is sent, and what has it inspected.
const CASES: [(&str, &str, u64, &str); 5] = [
    ("A question of 100 bytes", "tiny.json", 16_000, MODEL),
    ("A conversation of 256 KiB", "medium.json", 2400, MODEL),
    ("A conversation of 4 MiB", "large.json", 160, MODEL),
    ("An image of 4 MiB", "picture.json", 160, MODEL),
    ("A call of an MCP tool", "call.json", 16_000, MCP),
];

pub fn report(options: &Options) {
    let lab = Lab::new();
    let _origin = origin::start(&lab);
    lab.sh(r#"python3 -c "$1""#).argument(BODIES).succeeds();
    lab.configure(KEY);
    lab.sh(&format!("{ON_PROXY_CORE} egress start")).env("KEY", origin::KEY).succeeds();
    let mut table =
        options.table("models", &["Request", "CPU µs, uninspected", "Inspected", "Ratio"]);
    for (title, file, count, terms) in CASES {
        let count = options.share_of(count).max(8);
        let cpu = options.medians(&["", terms], |terms| {
            lab.configure(&format!("{KEY}{terms}"));
            lab.sh("egress reload").succeeds();
            let load = format!(
                "echo up; read go; {ON_OTHER_CORE} h2load --h1 -n {count} -c 8 -d {file} -H \"authorization: Bearer $KEY\" \
                 -H 'content-type: application/json' https://api.test/upload/v1/messages | grep 'status codes'; read end"
            );
            let client = lab.run("", &load).start();
            assert_eq!(client.line(), "up");
            let seconds = usage::cpu_time_of(&lab, || {
                client.say("");
                assert!(client.line().contains(&format!(" {count} 2xx")));
            });
            client.finish();
            Some(seconds * 1e6 / count as f64)
        });
        let ratio = cpu[1].zip(cpu[0]).map(|(inspected, plain)| inspected / plain);
        table.row(format!("{title} | {} | {} | {}", cell(cpu[0]), cell(cpu[1]), cell(ratio)));
    }
}
