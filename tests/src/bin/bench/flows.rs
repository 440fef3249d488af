//! What h2load cannot send: other protocols, new names, and a worker's own loopback.

use crate::{ON_OTHER_CORE, ON_PROXY_CORE, Options, cell, origin::KEY, usage};
use egress_lab::{Lab, Running, TOOLS, address};
use std::{net::Ipv4Addr, time::Duration};

const THIRD_SPARE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 22);

const CONFIG: &str = "[http]\nread = ['*.new.test']\n[network]\ntcp = ['raw.flows.test:7000']
[proxy]\nlisten = '127.0.0.1:9090'
[credentials.KEY]\nhosts = ['web.flows.test', 'ws.flows.test', 'rpc.flows.test']\nwrite = true
[credentials.AWS_ACCESS_KEY_ID]\nhosts = ['aws.new.test']\nwrite = true";

/// The title, the function in `flows.py`, how often it repeats, and the size of a message.
const CPU: [(&str, &str, u64, u64); 12] = [
    ("WebSocket, echo of 100 bytes", "websocket", 4000, 100),
    ("WebSocket, echo of 256 KiB", "websocket", 300, 256 << 10),
    ("gRPC, unary echo of 100 bytes", "rpc", 2000, 100),
    ("gRPC, unary echo of 256 KiB", "rpc", 300, 256 << 10),
    ("Streamed event of 100 bytes", "events", 1000, 100),
    ("Streamed event of 16 KiB", "events", 1000, 16 << 10),
    ("Raw TCP, echo of 100 bytes", "raw", 5000, 100),
    ("Raw TCP, echo of 256 KiB", "raw", 1000, 256 << 10),
    ("CONNECT, TLS and one request", "tunnel", 300, 0),
    ("SigV4, POST of 100 bytes", "signed", 1000, 100),
    ("SigV4, POST of 256 KiB", "signed", 300, 256 << 10),
    ("POST of 100 bytes, to compare", "post", 2000, 100),
];

/// These are timed by the client.
const TIME: [(&str, &str, u64, u64); 5] = [
    ("TLS handshake for a known name", "known_handshake", 200, 0),
    ("TLS handshake for a new name", "new_handshake", 200, 0),
    ("First request to a new name, with its lookup", "new_name", 100, 0),
    ("Loopback: a connection", "loopback_connects", 20_000, 0),
    ("Loopback: 64 KiB", "loopback_bytes", 20_000, 64 << 10),
];

pub fn report(options: &Options) {
    let lab = Lab::new();
    ["*.flows.test", "*.new.test"].into_iter().for_each(|name| lab.certify(name));
    let names = (0..=300 * u64::from(options.rounds)).map(|n| format!("n{n}.new.test"));
    names
        .chain(["aws.new.test", "web.flows.test", "raw.flows.test"].map(String::from))
        .for_each(|name| lab.resolver.point(&name, address::SPARE));
    // A key goes only to port 443, so each server needs an address.
    lab.world.sh(&format!("ip address add {THIRD_SPARE} dev wire")).succeeds();
    lab.sh(&format!("ip route add {THIRD_SPARE} dev wire")).succeeds();
    lab.resolver.point("ws.flows.test", address::SECOND_SPARE);
    lab.resolver.point("rpc.flows.test", THIRD_SPARE);
    lab.write("flows.py", include_str!("flows.py"));
    lab.write("flows_server.py", include_str!("flows_server.py"));
    lab.configure(CONFIG);
    let python = format!("env PYTHONPATH={TOOLS}/python {ON_OTHER_CORE} python3 -u");
    let server = lab.world.sh(&format!("exec {python} flows_server.py {KEY}")).start();
    assert_eq!(server.line(), "up");
    let start = |prefix: &str| {
        let client = lab.sh(&format!("{prefix} {python} flows.py")).env("KEY", KEY);
        let client = client
            .env("AWS_ACCESS_KEY_ID", "AKIAREALKEYID0000001")
            .env("AWS_SECRET_ACCESS_KEY", &KEY[3..43]);
        let client = client.start().with_patience(Duration::from_secs(120));
        assert_eq!(client.line(), "up");
        client
    };
    let confined =
        start(&format!("{ON_PROXY_CORE} egress start >&2; exec {ON_PROXY_CORE} egress run --"));
    let explicit =
        start("egress attach remote --explicit >&2; eval \"$(egress env remote)\"; exec");
    let mut table = options.table("flows", &["Flow", "egress's CPU µs each"]);
    for (title, name, count, size) in CPU {
        let (count, client) =
            (options.share_of(count), if name == "tunnel" { &explicit } else { &confined });
        let cpu = options.medians(&[client], |client| {
            Some(
                usage::cpu_time_of(&lab, || _ = ask(client, name, count, size)) * 1e6
                    / count as f64,
            )
        });
        table.row(format!("{title} | {}", cell(cpu[0])));
    }
    let free = start("exec");
    let mut table = options.table(
        "clients",
        &["As the client sees it, µs", "Under `egress run`", "Unconfined", "Ratio"],
    );
    for (title, name, count, size) in TIME {
        let times = options.medians(&[&confined, &free], |client| {
            Some(ask(client, name, options.share_of(count), size))
        });
        let ratio = times[0].zip(times[1]).map(|(confined, free)| confined / free);
        table.row(format!("{title} | {} | {} | {}", cell(times[0]), cell(times[1]), cell(ratio)));
    }
}

/// Returns the microseconds that each took.
fn ask(client: &Running, name: &str, count: u64, size: u64) -> f64 {
    client.say(&format!("{name} {count} {size}"));
    client.line().parse().unwrap()
}
