"""An HTTP/1 origin that takes any bytes. It sends the answers as they are written, and says what it saw of other requests."""

import cases, hashlib, json, random, re, socket, ssl, threading

ANSWERS = list(cases.answers())
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/raw.test.pem")


def read_body(reader, fields):
    if "transfer-encoding" not in fields:
        return reader.read(int(fields.get("content-length", 0)))
    body = b""
    while size := int(reader.readline(), 16):
        body += reader.read(size + 2)[:-2]
    reader.readline()
    return body


def serve(stream):
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with context.wrap_socket(stream, server_side=True) as stream, stream.makefile("rb") as reader:
        while head := b"".join(iter(lambda: reader.readline() or b"\r\n", b"\r\n")).decode("latin-1"):
            first, *lines = re.sub(r"[ \t]*\r\n[ \t]+", " ", head).split("\r\n")[:-1]
            method, target, _ = first.split(" ")
            headers = [[name.lower(), value.strip(" \t")] for name, _, value in (line.partition(":") for line in lines)]
            body = read_body(reader, dict(headers))
            if not target.startswith("/answer/"):
                seen = json.dumps({"method": method, "target": target, "headers": headers, "body": hashlib.sha1(body).hexdigest()})
                stream.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {len(seen)}\r\n\r\n{seen}".encode())
                continue
            answer = ANSWERS[int(target[8:])]
            text = answer["text"].encode("latin-1")
            cuts = sorted(random.Random(target).choices(range(len(text)), k=3))
            for start, end in zip([0, *cuts], [*cuts, len(text)]):
                stream.sendall(text[start:end])
            # Other clients wait for the end of the connection where they do not understand the framing.
            if answer["closes"] or "curl" not in head:
                stream.settimeout(0.01)
                stream.unwrap()
                return


# Clients hang up on what they do not take.
threading.excepthook = lambda _: None
listener = socket.create_server(("203.0.113.20", 443))
print("up", flush=True)
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()
