// Sends the requests on standard input to the host in $2, with the module in $1.
const [module_, host] = process.argv.slice(2);
const library = require(module_);
let session;

function send({ method, target, headers, body, chunked }, done) {
  const fields = {};
  for (const [name, value] of headers) (fields[name] ??= []).push(value);
  if (body && !chunked) fields["content-length"] = body.length;
  const read = (stream, status, raw) => {
    const pieces = [];
    const got = raw.flatMap((name, at) => (at % 2 ? [] : [[name, raw[at + 1]]]));
    stream.on("error", () => done(null)).on("data", (data) => pieces.push(data));
    stream.on("end", () => done({ status, headers: got, body: Buffer.concat(pieces).toString("latin1") }));
  };
  let request;
  if (module_ == "http2") {
    if (!session || session.closed || session.destroyed) session = library.connect(`https://${host}`).on("error", () => {});
    request = session.request({ ":method": method, ":path": target, ...fields }, { endStream: !body });
    request.on("response", (head, _, raw) => read(request, head[":status"], raw)).on("close", () => done(null));
  } else {
    if (chunked) fields["transfer-encoding"] = "chunked";
    request = library.request({ host, method, path: target, headers: fields, maxHeaderSize: 1 << 20 });
    request.on("response", (response) => read(response, response.statusCode, response.rawHeaders));
  }
  request.on("error", () => done(null));
  if (!request.writableEnded) request.end(Buffer.from(body, "latin1"));
}

// A request that Node's HTTP/2 library rejects may leave nothing to wait for.
let giveUp;
process.on("beforeExit", () => setImmediate(() => giveUp(null)));

(async () => {
  const results = [];
  for (const request of JSON.parse(require("fs").readFileSync(0))) {
    results.push(await new Promise((done) => send(request, (giveUp = done))).catch(() => null));
  }
  process.stdout.write(JSON.stringify(results), () => process.exit());
})();
