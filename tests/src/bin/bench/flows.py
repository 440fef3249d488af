"""Clients. Each line of input is a function, a count and a size, and is answered with the µs for each."""

import base64
import http.client
import itertools
import os
import socket
import ssl
import struct
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterable

import grpc
from botocore import auth, awsrequest, credentials
from websockets.sync.client import connect

TRUST = ssl.create_default_context()
LOGIN = {"authorization": f"Bearer {os.environ['KEY']}"}
TEXT = open(os.__file__, "rb").read() * 16
NEW_NAMES = (f"n{n}.new.test" for n in itertools.count(1))


def fetch(origin: http.client.HTTPSConnection, body: bytes, headers: dict[str, str]) -> None:
    origin.request("POST" if body else "GET", "/", body or None, headers)
    response = origin.getresponse()
    assert (response.status, response.read()) == (200, b"ok"), response.headers


def websocket(count: int, text: bytes) -> None:
    with connect("wss://ws.flows.test", ssl=TRUST, additional_headers=LOGIN, compression=None) as stream:
        for _ in range(count):
            stream.send(text)
            assert stream.recv() == text


def rpc(count: int, text: bytes) -> None:
    roots = open(os.environ.get("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt"), "rb").read()
    with grpc.secure_channel("rpc.flows.test", grpc.ssl_channel_credentials(roots)) as channel:
        echo = channel.unary_unary("/bench/echo")
        assert all(echo(text, metadata=list(LOGIN.items())) == text for _ in range(count))


def events(count: int, text: bytes) -> None:
    origin = http.client.HTTPSConnection("web.flows.test", context=TRUST)
    origin.request("GET", f"/events/{count}/{len(text)}", headers=LOGIN)
    assert origin.getresponse().read().count(b"\n\n") == count


def raw(count: int, text: bytes) -> None:
    with socket.create_connection(("raw.flows.test", 7000)) as stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(count):
            stream.sendall(text)
            assert stream.recv(len(text), socket.MSG_WAITALL) == text


def tunnel(count: int, text: bytes) -> None:
    proxy = urllib.parse.urlsplit(os.environ["HTTPS_PROXY"])
    login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
    for _ in range(count):
        origin = http.client.HTTPSConnection(str(proxy.hostname), proxy.port, context=TRUST)
        origin.set_tunnel("web.flows.test", 443, {"proxy-authorization": f"Basic {login}"})
        fetch(origin, text, LOGIN)


def signed(count: int, text: bytes) -> None:
    keys = credentials.Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    request = awsrequest.AWSRequest("POST", "https://aws.new.test/", data=text)
    auth.SigV4Auth(keys, "bedrock", "eu-west-1").add_auth(request)
    origin = http.client.HTTPSConnection("aws.new.test", context=TRUST)
    for _ in range(count):
        fetch(origin, text, dict(request.headers))


def post(count: int, text: bytes) -> None:
    origin = http.client.HTTPSConnection("web.flows.test", context=TRUST)
    for _ in range(count):
        fetch(origin, text, LOGIN)


def shake_hands(names: Iterable[str]) -> None:
    place = (socket.gethostbyname("n0.new.test"), 443)
    for name in names:
        TRUST.wrap_socket(socket.create_connection(place), server_hostname=name).close()


def known_handshake(count: int, _: bytes) -> None:
    shake_hands(["n0.new.test"] * count)


def new_handshake(count: int, _: bytes) -> None:
    shake_hands(itertools.islice(NEW_NAMES, count))


def new_name(count: int, text: bytes) -> None:
    for name in itertools.islice(NEW_NAMES, count):
        fetch(http.client.HTTPSConnection(name, context=TRUST), text, {})


def loopback_connects(count: int, _: bytes) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        place, at_once = listener.getsockname(), struct.pack("ii", 1, 0)
        for _round in range(count):
            with socket.socket() as near:
                near.connect(place)
                near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            os.close(listener._accept()[0])


def loopback_bytes(count: int, text: bytes) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far, room = socket.create_connection(listener.getsockname()), listener.accept()[0], bytearray(text)
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(count):
            near.sendall(text)
            assert far.recv_into(room, 0, socket.MSG_WAITALL) == len(text)


print("up")
for name, times, size in map(str.split, sys.stdin):
    flow: Callable[[int, bytes], None] = globals()[name]
    started = time.perf_counter()
    flow(int(times), TEXT[: int(size)])
    print((time.perf_counter() - started) * 1e6 / int(times))
