//! WebSocket, between a real client and a real server.

use crate::{credentials::lab_with_token, python, python_server};
use egress_lab::{CANARY, Lab, Running};
use serde_json::json;

/// It echoes, sends the key that it got when asked, and counts what it has heard.
fn server(lab: &Lab) -> Running {
    lab.certify("ws.test");
    let script = r#"
from websockets.sync.server import serve
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/ws.test.pem")
def converse(client):
    heard = 0
    try:
        for message in client:
            heard += 1
            key = client.request.headers.get("authorization", "none")
            client.send([key[:9], key[9:]] if message == "key?" else message)
    finally:
        print(heard)
with serve(converse, "203.0.113.20", 443, ssl=context, max_size=None) as server:
    print("up")
    server.serve_forever()
"#;
    python_server(lab, script)
}

const CLIENT: &str = r#"
from websockets.sync.client import connect
from websockets.exceptions import *
def open_socket():
    return connect("wss://ws.test/", additional_headers={"Authorization": os.environ["TOKEN"]}, max_size=None)
"#;

#[test]
fn messages_pass_both_ways_and_the_handshake_gets_the_key() {
    let lab = lab_with_token("hosts = ['ws.test']\nwrite = true");
    let server = server(&lab);
    let script = r#"
with open_socket() as socket:
    large = os.urandom(5 << 20)
    for message in ["word", "", large, ["in ", "three", "parts"], "key?"]:
        socket.send(message)
        answer = socket.recv()
        print(answer == large or answer)
    print(socket.ping().wait(60))
print(socket.close_code)
"#;
    let masked = "*".repeat(CANARY.len());
    python(&lab, "", &format!("{CLIENT}{script}"))
        .prints(&format!("word\n\nTrue\nin threeparts\n{masked}\nTrue\n1000"));
    assert_eq!(server.line(), "5");
    let record = lab.record(json!({"status": 101, "credential": "TOKEN", "masked": true}));
    assert!(
        record["bytes_out"].as_u64() > Some(5 << 20) && record["bytes_in"].as_u64() > Some(5 << 20)
    );
}

#[test]
fn a_secret_in_a_message_closes_the_socket() {
    let lab = lab_with_token("hosts = ['other.test']");
    lab.write("known", CANARY);
    let server = server(&lab);
    let script = r#"
import base64
key = open("known").read()
for message in [key, base64.b64encode(b"x" + key.encode()), list(key)]:
    try:
        with open_socket() as socket:
            socket.send("clean")
            socket.recv()
            socket.send(message)
            socket.recv()
    except ConnectionClosed as closed:
        print(closed.rcvd.code, closed.rcvd.reason)
"#;
    python(&lab, "--write ws.test", &format!("{CLIENT}{script}"))
        .prints(&"1008 credential-leak\n".repeat(3));
    assert_eq!([(); 3].map(|()| server.line()), ["1"; 3]);
    assert_eq!(lab.records(json!({"status": 101, "reason": "credential-leak"})).len(), 3);
}

#[test]
fn a_socket_needs_leave_to_write() {
    let lab = lab_with_token("hosts = ['ws.test']");
    let _server = server(&lab);
    let script = format!(
        "{CLIENT}try:\n    with open_socket(): print('open')\nexcept InvalidStatus as refused:\n    print(refused.response.headers['egress-reason'])"
    );
    python(&lab, "", &script).prints("write-not-allowed");
    python(&lab, "--write ws.test", &script).prints("open");
}

#[test]
fn a_malformed_frame_closes_the_socket_as_a_protocol_error() {
    let lab = Lab::new();
    let _server = server(&lab);
    let script = r#"
reserved_bit, reserved_opcode, split_ping = b"\xa1\x80abcd", b"\x83\x80abcd", b"\x09\x80abcd"
for frame in [reserved_bit, reserved_opcode, split_ping, b"\x88\xfe\x00\x7eabcd" + bytes(126)]:
    stream = tls("ws.test")
    ask(stream, "GET / HTTP/1.1\r\nHost: ws.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n")
    stream.sendall(frame)
    print(*struct.unpack(">BxH", stream.recv(4096)[:4]))
"#;
    let expected = "101\n136 1002\n".repeat(4);
    crate::python_unconfined(&lab, script).prints(&expected);
    python(&lab, "--write ws.test", script).prints(&expected);
}

#[test]
fn no_close_frame_follows_the_origins_own() {
    let lab = Lab::new();
    lab.certify("ws.test");
    let server = r#"
listener = create_server(("203.0.113.20", 80))
print("up")
stream = listener.accept()[0]
stream.recv(4096)
stream.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x88\x02\x03\xef")
input()"#;
    let _server = python_server(&lab, server);
    let script = r#"
stream = tcp("ws.test", 80)
stream.sendall(b"GET / HTTP/1.1\r\nHost: ws.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
reader = stream.makefile("rb")
while reader.readline().strip(): pass
print(reader.read(4).hex())
stream.sendall(b"\x83\x80abcd")
print(len(reader.read()))"#;
    python(&lab, "--write ws.test", script).prints("880203ef\n0");
}
