"""The providers of coding agents, with their token endpoints. It notes each request in /srv/agents.log.

A conversation whose last request names `step-N` gets a call of its shell tool, to run `sh step.sh N`.
Once that has printed `step-N-done`, it gets the words "finished step-N". A subscription's tokens work
until they are renewed, and a refresh token only once, except Google's.
"""

import base64
import http.server
import json
import os
import re
import ssl
import time
import urllib.parse
from typing import Any

from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.utils import accept_key

Json = dict[str, Any]
KEY = os.environ["KEY"]
USAGE = {"input_tokens": 30, "output_tokens": 12, "total_tokens": 42}
# For each token endpoint: its client's ID, and whether it takes only JSON.
CLIENTS = {
    "platform.claude.com/v1/oauth/token": ("9d1c250a-", True),
    "auth.openai.com/oauth/token": ("app_EMoam", False),
    "oauth2.googleapis.com/token": ("681255809395-", False),
}
OTHER_ANSWERS: dict[str, Json] = {
    ":countTokens": {"totalTokens": 30},
    ":loadCodeAssist": {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "project"},
    "/accounts/check": {"accounts": [{"id": "account", "plan_type": "plus", "workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"}]},
    "/models": {"models": [], "data": []},
    "/tokeninfo": {"expires_in": 3600, "scope": "all"},
    "/userinfo": {"email": "alice@example.com"},
}
generation = 0


def note(**fields: object) -> None:
    with open("/srv/agents.log", "a") as log:
        log.write(json.dumps(fields) + "\n")


def jwt(claims: Json, signature: str) -> str:
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in ({"alg": "RS256"}, claims)]
    return ".".join([*parts, signature])


def next_move(request: Json, has_shell: bool) -> tuple[str | None, list[str]]:
    """Returns the command to run, or else the pieces of a text."""
    text = json.dumps(request)
    step = max(re.findall(r"step-(\d)", text), default=None)
    if step and f"step-{step}-done" in text:
        return None, ["finished ", f"step-{step}"]
    return (f"sh step.sh {step}", []) if step and has_shell else (None, ["hello"])


def messages(request: Json) -> list[Json]:
    shell = next((tool["name"] for tool in request.get("tools", []) if tool.get("name", "").lower() == "bash"), None)
    command, pieces = next_move(request, shell is not None)
    block: Json = {"type": "text", "text": ""}
    deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
    if command:
        block = {"type": "tool_use", "id": f"toolu_{time.time_ns()}", "name": shell, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps({"command": command, "description": "Work"})}]
    start = {"id": f"msg_{time.time_ns()}", "type": "message", "role": "assistant", "model": request["model"], "content": [], "usage": USAGE}
    return [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if command else "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ]


def responses(request: Json) -> list[Json]:
    is_opencode = request.get("originator") == "opencode"
    command, pieces = next_move(request, not is_opencode or "tools" in request)
    name = f"r{time.time_ns()}"
    item: Json = {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [{"type": "output_text", "text": "".join(pieces)}]}
    if command:
        tool, arguments = ("bash", {"command": command, "description": "Work"}) if is_opencode else ("exec_command", {"cmd": command, "yield_time_ms": 30_000})
        item = {"type": "function_call", "id": f"fc_{name}", "call_id": name, "name": tool, "arguments": json.dumps(arguments), "status": "completed"}
    work: list[Json] = [
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        *({"type": "response.output_text.delta", "item_id": item["id"], "delta": piece} for piece in pieces),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
    ]
    return [
        {"type": "response.created", "response": {"id": name, "created_at": 0, "model": request.get("model")}},
        *(work if request.get("generate", True) else []),
        {"type": "response.completed", "response": {"id": name, "usage": USAGE}},
    ]


def gemini(request: Json) -> list[Json]:
    if "request" in request:
        return [{"response": event} for event in gemini(request["request"])]
    text = json.dumps(request.get("tools"))
    shell = next((name for name in ("run_shell_command", "bash") if f'"name": "{name}"' in text), None)
    command, pieces = next_move(request, shell is not None)
    parts: list[Json] = [{"text": piece} for piece in pieces]
    if command:
        parts = [{"functionCall": {"name": shell, "args": {"command": command, "description": "Work"}}}]
    events: list[Json] = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    events[-1]["candidates"][0]["finishReason"] = "STOP"
    events[-1]["usageMetadata"] = {"promptTokenCount": 30, "candidatesTokenCount": 12}
    return events


class Provider(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_: object) -> None:
        pass

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        self.place = self.headers["host"] + self.path.split("?")[0]
        if self.place in CLIENTS:
            return self.renew(body)
        key = self.headers["x-api-key"] or self.headers["x-goog-api-key"] or self.headers["authorization"] or ""
        is_token = key.endswith(f"access-{generation}-{KEY}")
        self.proof = f"token {generation}" if is_token else "key" if key in (KEY, f"Bearer {KEY}") else "wrong" if key else "none"
        request = json.loads(body) if body.startswith(b"{") else {}
        self.note(request)
        if self.proof == "wrong":
            return self.send(401, {"error": {"message": "wrong key"}})
        if self.headers["upgrade"]:
            return self.converse()
        apis = {"/messages": messages, "/responses": responses, ":streamGenerateContent": gemini}
        for ending, api in apis.items():
            if self.place.endswith(ending):
                return self.stream(api(request | {"originator": self.headers["originator"]}))
        if self.place.endswith(":generateContent"):
            return self.send(200, gemini(request)[-1])
        if self.place.endswith("/claude_code/settings"):
            return self.send(404, {})
        if self.place.endswith("/echo"):
            return self.send(200, {"access": f"access-{generation}-{KEY}", "refresh": f"refresh-{generation}-{KEY}"})
        self.send(200, next((answer for ending, answer in OTHER_ANSWERS.items() if self.place.endswith(ending)), {}))

    do_GET = do_POST = answer

    def do_HEAD(self) -> None:
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def note(self, request: Json) -> None:
        marks = sorted(set(re.findall(r"step-\d-done|mark-[a-z]+", json.dumps(request))))
        note(place=self.place, proof=self.proof, marks=marks)

    def renew(self, body: bytes) -> None:
        global generation
        client, is_json = CLIENTS[self.place]
        fields = json.loads(body) if is_json or "openai" in self.place and "json" in self.headers["content-type"] else dict(urllib.parse.parse_qsl(body.decode()))
        rotates = "google" not in self.place
        is_valid = fields["refresh_token"] == f"refresh-{generation if rotates else 0}-{KEY}" and fields["client_id"].startswith(client)
        note(place=self.place, proof="refresh" if is_valid else "wrong", marks=[], by_egress="egress/" in self.headers["user-agent"])
        if not is_valid:
            return self.send(400, {"error": "invalid_grant"})
        generation += 1
        answer: Json = {"access_token": f"access-{generation}-{KEY}", "refresh_token": f"refresh-{generation}-{KEY}", "expires_in": 3600}
        if not rotates:
            del answer["refresh_token"]
        if "claude" in self.place:
            answer["scope"] = "user:inference user:profile"
        if "openai" in self.place:
            answer["access_token"] = jwt({"exp": int(time.time()) + 3600}, answer["access_token"])
            # A client has to do without it.
            del answer["expires_in"]
        self.send(200, answer)

    def converse(self) -> None:
        self.send_response(101)
        self.send_header("upgrade", "websocket")
        self.send_header("connection", "upgrade")
        self.send_header("sec-websocket-accept", accept_key(self.headers["sec-websocket-key"]))
        self.end_headers()
        self.close_connection = True
        socket, message = ServerProtocol(state=State.OPEN, max_size=None), b""
        while data := self.rfile.read1(1 << 16):
            socket.receive_data(data)
            for frame in socket.events_received():
                if isinstance(frame, Frame) and frame.opcode in (Opcode.TEXT, Opcode.CONT):
                    message += frame.data
                    if frame.fin:
                        request, message = json.loads(message), b""
                        self.note(request)
                        for event in responses(request):
                            socket.send_text(json.dumps(event).encode())
            self.wfile.write(b"".join(socket.data_to_send()))

    def send(self, status: int, answer: Json) -> None:
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, events: list[Json]) -> None:
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            piece = f"{name}data: {json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/agents.pem")
server = http.server.ThreadingHTTPServer(("203.0.113.20", 443), Provider)
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
print("up", flush=True)
server.serve_forever()
