"""The other end of flows.py. For flows.test and AWS, it answers only where the real key was put in."""

import http.server
import socket
import socketserver
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from websockets.sync.server import ServerConnection, serve

LOGIN, PEM = f"Bearer {sys.argv[1]}", "/srv/pki/*.flows.test.pem"
own, wildcard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
own.load_cert_chain(PEM)
wildcard.load_cert_chain("/srv/pki/*.new.test.pem")
own.sni_callback = lambda stream, name, _: setattr(stream, "context", own if "flows" in name else wildcard)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"] or 0))
        wanted = {"web.flows.test": LOGIN, "aws.new.test": "AKIAREALKEYID0000001"}.get(self.headers["host"], "")
        assert wanted in self.headers.get("authorization", "")
        if not self.path.startswith("/events"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
            return
        count, size = map(int, self.path.split("/")[2:])
        event = (b"data: " + b"some words " * size)[: size - 2] + b"\n\n"
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        for _ in range(count):
            self.wfile.write(b"%x\r\n%b\r\n" % (size, event))
            # So that each travels alone.
            time.sleep(0.0002)
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST


class Echo(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := self.request.recv(1 << 18):
            self.request.sendall(data)


def echo_frames(stream: ServerConnection) -> None:
    assert stream.request and stream.request.headers["authorization"] == LOGIN
    for message in stream:
        stream.send(message)


def echo_call(message: bytes, call: grpc.ServicerContext) -> bytes:
    assert dict(call.invocation_metadata())["authorization"] == LOGIN
    return message


web = http.server.ThreadingHTTPServer(("web.flows.test", 443), Web)
web.socket = own.wrap_socket(web.socket, server_side=True)
calls = grpc.method_handlers_generic_handler("bench", {"echo": grpc.unary_unary_rpc_method_handler(echo_call)})
rpc, pem = grpc.server(ThreadPoolExecutor(1), [calls]), open(PEM, "rb").read()
rpc.add_secure_port(socket.gethostbyname("rpc.flows.test") + ":443", grpc.ssl_server_credentials([(pem, pem)]))
rpc.start()
raw = socketserver.ThreadingTCPServer(("raw.flows.test", 7000), Echo)
for server in web, raw, serve(echo_frames, "ws.flows.test", 443, ssl=own):
    threading.Thread(target=server.serve_forever).start()
print("up")
rpc.wait_for_termination()
