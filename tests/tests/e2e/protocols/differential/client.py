"""Has each client send the requests, or fetch the answers, and prints what it got: null for a failure."""

import cases, http.client, json, os, re, ssl, subprocess, sys, tempfile

ROOT = os.environ["NODE_EXTRA_CA_CERTS"]


def curl(version, host, requests):
    quote = lambda text: '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\r", "\\r").replace("\n", "\\n") + '"'
    directory, transfers = tempfile.mkdtemp(), []
    for number, request in enumerate(requests):
        name = f"{directory}/{number}"
        for suffix, text in [("in", request["body"]), ("out", "")]:
            open(f"{name}.{suffix}", "wb").write(text.encode("latin-1"))
        headers = [f"{name}: {value}" for name, value in request["headers"]] + ["Transfer-Encoding: chunked"] * request["chunked"]
        options = [("url", f"https://{host}/"), ("request-target", request["target"]), ("request", request["method"]), ("cacert", ROOT)]
        options += [("output", f"{name}.out"), ("dump-header", f"{name}.head"), ("write-out", "%{exitcode} %{http_code}\n"), ("max-time", "60")]
        options += [("header", header) for header in headers] + [("data-binary", f"@{name}.in")] * bool(request["body"])
        transfers.append("".join(f"{option} = {quote(value)}\n" for option, value in options) + version + "\n")
    printed = subprocess.run(["curl", "-sK-"], input="next\n".join(transfers).encode("latin-1"), stdout=subprocess.PIPE).stdout
    for number, line in enumerate(printed.splitlines()):
        error, status = map(int, line.split())
        read = lambda suffix: open(f"{directory}/{number}.{suffix}", "rb").read().decode("latin-1")
        lines = lambda: re.split(r"\r?\n(?![ \t])", read("head"))
        yield None if error else {"status": status, "headers": [line.split(":", 1) for line in lines() if ":" in line], "body": read("out")}


def python(host, requests):
    context = ssl.create_default_context(cafile=ROOT)
    connect = lambda: http.client.HTTPSConnection(host, context=context, timeout=60)
    connection = connect()
    for request in requests:
        try:
            body = request["body"].encode("latin-1")
            connection.putrequest(request["method"], request["target"])
            framing = ["Transfer-Encoding", "chunked"] if request["chunked"] else ["Content-Length", len(body)]
            for name, value in request["headers"] + [framing] * bool(body):
                connection.putheader(name, value)
            connection.endheaders(body, encode_chunked=request["chunked"])
            response = connection.getresponse()
            yield {"status": response.status, "headers": response.getheaders(), "body": response.read().decode("latin-1")}
            if not request["target"].startswith("/answer/"):
                continue
        except (ValueError, OSError, http.client.HTTPException):
            yield None
        # It does not notice when it has misread where an answer ends.
        connection = connect()


def node(module, host, requests):
    return json.loads(subprocess.check_output(["node", "client.js", module, host], input=json.dumps(requests).encode()))


if sys.argv[1] == "requests":
    requests = list(cases.requests())
    # HTTP/2 has no folded headers.
    unfolded = [one | {"headers": [[name, value.replace("\r\n", "")] for name, value in one["headers"]]} for one in requests]
    results = {"curl h2 to h2": curl("http2", "raw2.test", unfolded), "node h2 to h2": node("http2", "raw2.test", unfolded)}
else:
    plain = {"method": "GET", "headers": [], "body": "", "chunked": False}
    requests = unfolded = [plain | {"target": f"/answer/{number}"} for number, _ in enumerate(cases.answers())]
    results = {}
results |= {
    "curl": curl("http1.1", "raw.test", requests),
    "curl h2": curl("http2", "raw.test", unfolded),
    "python": python("raw.test", requests),
    "node": node("https", "raw.test", requests),
}
json.dump({client: list(got) for client, got in results.items()}, sys.stdout)
