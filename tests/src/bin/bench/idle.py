"""Opens connections, makes one request on each, and holds them until a line is typed."""

import os
import select
import socket
import ssl
import sys

context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
host, port = os.environ.get("VIA", "api.test:443").split(":")
place = (socket.gethostbyname(host), int(port))
request = f"GET /small HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer {os.environ['KEY']}\r\n\r\n"


def connect() -> ssl.SSLSocket:
    plain = socket.create_connection(place)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream = context.wrap_socket(plain, server_hostname="api.test")
    stream.sendall(request.encode())
    answer = stream.recv(4096)
    assert answer.startswith(b"HTTP/1.1 200"), answer
    while not answer.endswith(b"x" * 1024):
        answer += stream.recv(4096)
    return stream


held, closed = [connect() for _ in range(int(sys.argv[1]))], select.poll()
for one in held:
    closed.register(one, select.POLLRDHUP)
print("idle", flush=True)
input()
print("some closed" if closed.poll(0) else "still open")
