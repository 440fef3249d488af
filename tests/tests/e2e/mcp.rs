//! Rules for MCP's tools, between the official SDKs' clients and a server that is built on one.

use crate::{expect_verdicts, python, python_server};
use egress_lab::{Lab, Running, TOOLS};
use serde_json::{Value, json};

const RULE: &str = "[mcp.'tools.test/*/mcp']\ntools = ['get_*', 'search_issues']";

/// It answers in JSON at `/json/mcp` and in events at `/events/mcp`, and prints each tool that is called.
fn server(lab: &Lab) -> Running {
    lab.certify("tools.test");
    let script = r#"
import contextlib, logging, uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.routing import Mount
def tools():
    server = MCPServer("lab", log_level="CRITICAL")
    for name in ["delete_repo", "get_issue", "search_issues", "send_mail"]:
        def tool(text: str = "", name: str = name) -> str:
            print(name)
            return name + text
        server.tool(name)(tool)
    return server
servers = [tools(), tools()]
apps = [Mount(path, server.streamable_http_app(json_response=path == "/json", host="tools.test")) for path, server in zip(["/json", "/events"], servers)]
@contextlib.asynccontextmanager
async def lifespan(_):
    async with servers[0].session_manager.run(), servers[1].session_manager.run():
        print("up")
        yield
listener = create_server(("203.0.113.20", 443))
config = uvicorn.Config(Starlette(routes=apps, lifespan=lifespan), ssl_certfile="/srv/pki/tools.test.pem", log_level="critical")
uvicorn.Server(config).run([listener])
"#;
    python_server(lab, script)
}

/// Prints the tools that it is shown, and what two calls give.
const CLIENT: &str = r#"
import anyio, mcp
async def use(path, mode):
    async with mcp.Client(f"https://tools.test/{path}/mcp", mode=mode) as client:
        said = [tool.name for tool in (await client.list_tools()).tools]
        for tool in ["delete_repo", "get_issue"]:
            try:
                said.append((await client.call_tool(tool, {"text": "-private"})).content[0].text)
            except Exception as error:
                said.append(str(error).split("(")[1].split(")")[0])
        print(*said)
"#;

#[test]
fn the_official_clients_see_and_call_only_the_tools_that_a_rule_names() {
    let lab = Lab::new();
    let server = server(&lab);
    lab.write("job.toml", RULE);
    let expected = "get_issue search_issues tool-not-allowed get_issue-private";
    let script = format!(
        "{CLIENT}for path in ['json', 'events']:\n for mode in ['legacy', 'auto']: anyio.run(use, path, mode)"
    );
    python(&lab, "--policy job.toml", &script).prints(&[expected; 4].join("\n"));

    let sdk = format!("{TOOLS}/node/node_modules/@modelcontextprotocol/sdk/dist/cjs/client");
    let script = r#"
const {Client} = require(process.argv[2] + "/index.js");
const {StreamableHTTPClientTransport: Transport} = require(process.argv[2] + "/streamableHttp.js");
(async () => { for (const path of ["json", "events"]) {
    const client = new Client({name: "lab", version: "1"});
    await client.connect(new Transport(new URL(`https://tools.test/${path}/mcp`)));
    const said = (await client.listTools()).tools.map(tool => tool.name);
    for (const name of ["delete_repo", "get_issue"])
        said.push(await client.callTool({name, arguments: {text: "-private"}})
            .then(result => result.content[0].text, error => error.message.split(/[()]/)[1]));
    console.log(said.join(" "));
    await client.close();
} })()"#;
    lab.write("client.js", script);
    lab.configure(RULE);
    lab.run("--write tools.test", &format!("node client.js {sdk}"))
        .prints(&[expected; 2].join("\n"));

    assert_eq!([(); 6].map(|()| server.line()), ["get_issue"; 6]);
    assert_eq!(lab.decisions(json!({"tool": "delete_repo", "reason": "tool-not-allowed"})), 6);
    assert_eq!(lab.decisions(json!({"tool": "get_issue", "verdict": "allow"})), 6);
    assert!(!lab.read("/var/lib/egress/audit.log").contains("private"));
}

#[test]
fn no_other_spelling_of_a_call_reaches_the_server() {
    let lab = Lab::new();
    lab.configure(RULE);
    let call = |name: &str| json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}});
    let post = |body: &dyn ToString| format!("https://tools.test/a/mcp -d '{}'", body.to_string());
    let (bad, good) = (post(&call("send_mail")), post(&call("get_issue")));
    let twice = |key: &str, other: &str| good.replace(key, &format!("{other},{key}"));
    expect_verdicts(
        &lab,
        "--write tools.test",
        &[
            (&bad, "200 tool-not-allowed"),
            (&bad.replace("/a/mcp", "/a/MCP/"), "200 tool-not-allowed"),
            (&bad.replace("/a/mcp", "/a/%6dcp"), "403 ambiguous-path"),
            (&bad.replace("/a/mcp", "/a/mcp?sessionId=1"), "403 tool-not-allowed"),
            (&bad.replace(r#""id":1,"#, ""), "403 tool-not-allowed"),
            (&bad.replace("tools/call", "Tools/Call"), "200 tool-not-allowed"),
            (&bad.replace("tools/call", r"tools\u002fcall"), "200 tool-not-allowed"),
            (&format!("{bad} -X GET"), "200 tool-not-allowed"),
            (&post(&json!([call("get_issue"), call("send_mail")])), "200 tool-not-allowed"),
            (&twice(r#""name""#, r#""Name":"send_mail""#), "400 bad-request"),
            (&twice(r#""method""#, r#""method":"ping""#), "400 bad-request"),
            (&format!("{good} -H 'mcp-name: send_mail'"), "400 bad-request"),
            (&post(&"not JSON"), "400 bad-request"),
            (
                "https://tools.test/a/mcp -H 'connection: upgrade' -H 'upgrade: websocket' --http1.1",
                "403 protocol-not-allowed",
            ),
            (&good, "200"),
        ],
    );
    expect_verdicts(
        &lab,
        "",
        &[
            ("https://tools.test/other", "403 path-not-listed"),
            (&format!("{good} -X PUT"), "403 write-not-allowed"),
        ],
    );
    assert_eq!(lab.origin.take_lines(), ["POST tools.test/a/mcp"]);
}

#[test]
fn learning_suggests_the_tools_that_were_called_and_explain_knows_them() {
    let lab = Lab::new();
    let _server = server(&lab);
    let script = format!("{CLIENT}anyio.run(use, 'events', 'legacy')");
    let all = "delete_repo get_issue search_issues send_mail delete_repo-private get_issue-private";
    let expected = json!({"http": {"read": [], "write": []}, "mcp": {"tools.test/events/mcp": {"tools": ["delete_repo", "get_issue"]}}});
    lab.write("some.toml", RULE);
    for (name, flags) in [("bare", ""), ("ruled", "--policy some.toml")] {
        python(&lab, &format!("--name {name} --learn {flags}"), &script).prints(all);
        let suggested =
            lab.sh(&format!("egress suggest --sandbox {name} --json")).succeeds().stdout;
        assert_eq!(serde_json::from_str::<Value>(&suggested).unwrap(), expected, "{name}");
    }
    lab.sh("egress suggest --sandbox bare > job.toml").succeeds();
    python(&lab, "--policy job.toml --fail-on-denial", &script)
        .prints("delete_repo get_issue delete_repo-private get_issue-private");
    let explain = |tool: &str| {
        let command =
            format!("egress explain POST tools.test/events/mcp --policy some.toml {tool}");
        lab.sh(&command).output().stdout
    };
    assert!(explain("").contains(r#"calls no tool but ["get_*", "search_issues"]"#));
    assert!(
        explain("--tool get_x")
            .starts_with("allow\n  rule  \"tools.test/*/mcp\" in mcp, from /srv/job/some.toml:1:6")
    );
    assert!(explain("--tool send_mail").starts_with("deny (tool-not-allowed)"));
}
