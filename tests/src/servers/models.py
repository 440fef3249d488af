"""Answers as the model APIs do, for their real SDKs. It prints each request as a line of JSON.

An answer calls the request's function if it offers one, and else says "hello". It reports 30 tokens in
and 12 out.
"""

import base64
import binascii
import http.server
import json
import ssl
import struct
import threading
from typing import Any

from websockets.sync.server import ServerConnection, serve

Json = dict[str, Any]
ARGUMENTS = {"url": "https://only-text.test/"}
USAGE = {"input_tokens": 30, "output_tokens": 12}


def chat(request: Json) -> tuple[Json, list[Json]]:
    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "look", "arguments": json.dumps(ARGUMENTS)}}
    message = {"role": "assistant"} | ({"tool_calls": [call]} if request.get("tools") else {"content": "hello"})
    usage = {"prompt_tokens": 30, "completion_tokens": 12, "total_tokens": 42}
    events: list[Json] = [{"choices": [{"index": 0, "delta": message}]}]
    if (request.get("stream_options") or {}).get("include_usage"):
        events.append({"choices": [], "usage": usage})
    return {"choices": [{"index": 0, "message": message}], "usage": usage}, events


def responses(request: Json) -> tuple[Json, list[Json]]:
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": json.dumps(ARGUMENTS)}
    text = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "hello"}]}
    whole = {"id": "r", "output": [call if request.get("tools") else text], "usage": USAGE}
    delta = {"type": "response.output_text.delta", "delta": "hello"}
    return whole, [{"type": "response.created", "response": {"usage": None}}, delta, {"type": "response.completed", "response": whole}]


def messages(request: Json) -> tuple[Json, list[Json]]:
    call = {"type": "tool_use", "id": "c", "name": "look", "input": ARGUMENTS}
    usage = {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 12}
    start = {"type": "message", "role": "assistant", "content": [], "usage": usage | {"output_tokens": 1}}
    events: list[Json] = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hello"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 12}},
        {"type": "message_stop"},
    ]
    return start | {"content": [call if request.get("tools") else {"type": "text", "text": "hello"}], "usage": usage}, events


def gemini(request: Json) -> tuple[Json, list[Json]]:
    part = {"functionCall": {"name": "look", "args": ARGUMENTS}} if request.get("tools") else {"text": "hello"}
    usage = {"promptTokenCount": 30, "candidatesTokenCount": 7, "thoughtsTokenCount": 5}
    whole = {"candidates": [{"content": {"role": "model", "parts": [part]}}], "usageMetadata": usage}
    return whole, [whole]


def aws_event(kind: str, payload: Json) -> bytes:
    fields = {":message-type": "event", ":event-type": kind}
    headers = b"".join(bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in fields.items())
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    event = prelude + struct.pack(">I", binascii.crc32(prelude)) + headers + body
    return event + struct.pack(">I", binascii.crc32(event))


class Provider(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_: object) -> None:
        pass

    def answer(self) -> None:
        body, path = self.rfile.read(int(self.headers["content-length"] or 0)), self.path.split("?")[0]
        request = json.loads(body) if body.startswith(b"{") else {"form": body.decode("latin-1")}
        print(json.dumps({"line": f"{self.command} {path}", "body": request}), flush=True)
        if path.endswith("/converse-stream"):
            usage = {"usage": {"inputTokens": 30, "outputTokens": 12, "totalTokens": 42}}
            events = [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "hello"}}), ("metadata", usage)]
            return self.send("application/vnd.amazon.eventstream", [aws_event(*event) for event in events])
        if path.endswith("/invoke-with-response-stream"):
            chunks = [{"bytes": base64.b64encode(json.dumps(event).encode()).decode()} for event in messages(request)[1]]
            return self.send("application/vnd.amazon.eventstream", [aws_event("chunk", chunk) for chunk in chunks])
        apis = {"/completions": chat, "/responses": responses, "/messages": messages, "enerateContent": gemini}
        whole, stream = next((api(request) for ending, api in apis.items() if path.endswith(ending)), ({"data": [], "text": "hello"}, []))
        if request.get("stream") or ":stream" in path:
            names = [f"event: {event['type']}\n" if "type" in event else "" for event in stream]
            return self.send("text/event-stream", [f"{name}data: {json.dumps(event)}\n\n".encode() for name, event in zip(names, stream)])
        self.send("application/json", [json.dumps(whole).encode()])

    def send(self, kind: str, pieces: list[bytes]) -> None:
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n\r\n")

    do_GET = do_POST = do_DELETE = answer


def realtime(client: ServerConnection) -> None:
    for text in client:
        message = json.loads(text)
        print(json.dumps({"line": "MESSAGE", "body": message}), flush=True)
        if message["type"] == "response.create":
            client.send(json.dumps({"type": "response.created", "response": {}}))
            client.send(json.dumps({"type": "response.done", "response": {"usage": USAGE}}))


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/models.pem")
server = http.server.ThreadingHTTPServer(("203.0.113.20", 443), Provider)
server.socket = context.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever).start()
with serve(realtime, "203.0.113.21", 443, ssl=context) as sockets:
    print("up", flush=True)
    sockets.serve_forever()
