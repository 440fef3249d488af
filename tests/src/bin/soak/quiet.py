"""Steady, mixed requests. Prints each path that completed with its microseconds, or `failed`."""

import http.client
import os
import ssl
import sys
import time

SECONDS, TAG = float(sys.argv[1]), sys.argv[2]
PAUSE = 0.004
CONTEXT = ssl.create_default_context()
KEY = {"authorization": os.environ["KEY"]}
BODY = b'{"role": "user", "content": "Hello"},' * 1000


def connect() -> http.client.HTTPSConnection:
    return http.client.HTTPSConnection("api.test", context=CONTEXT, timeout=60)


def ask(client: http.client.HTTPSConnection, path: str, body: bytes | None) -> str:
    started = time.perf_counter()
    try:
        client.request("POST" if body else "GET", path, body, KEY)
        response = client.getresponse()
        response.read()
    except (OSError, http.client.HTTPException):
        client.close()
        return "failed"
    assert response.status == 200, response.headers
    return f"{path} {(time.perf_counter() - started) * 1e6:.0f}"


small, large, upload = connect(), connect(), connect()
end, lines = time.monotonic() + SECONDS, []
while time.monotonic() < end:
    number = len(lines)
    client, place, body = {
        7: (connect(), "new", None),
        13: (large, "large", None),
        19: (upload, "upload", BODY),
    }.get(number % 20, (small, "small", None))
    lines.append(ask(client, f"/{place}/{TAG}/{number}", body))
    time.sleep(PAUSE)
print("\n".join(lines))
