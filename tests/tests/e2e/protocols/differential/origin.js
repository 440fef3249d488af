// An HTTP/2 origin that says what it saw.
const pem = require("fs").readFileSync("/srv/pki/raw2.test.pem");
const server = require("http2").createSecureServer({ key: pem, cert: pem, maxHeaderListPairs: 1000 });
server.on("stream", (stream, fields, _, raw) => {
  const hash = require("crypto").createHash("sha1");
  const headers = raw.flatMap((name, at) => (at % 2 || name[0] == ":" ? [] : [[name, raw[at + 1]]]));
  stream.on("error", () => {}).on("data", (data) => hash.update(data)).on("end", () => {
    if (stream.destroyed) return;
    stream.respond();
    stream.end(JSON.stringify({ method: fields[":method"], target: fields[":path"], headers, body: hash.digest("hex") }));
  });
});
server.listen(443, "203.0.113.21", () => console.log("up"));
