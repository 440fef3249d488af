//! The rules that steer and guard the interfaces of sandboxes, in nftables' JSON.
//!
//! A set in a rule costs nft far more to apply and to list than another rule does, so there are few.

use super::{
    firewall::{GATEWAYS, Known, SandboxInterfaces, TABLE},
    log_group::group,
};
use egress_common::{
    ANY_PORT, DNS_PORT, PROXY_PORT, SYNTHETIC_PREFIX_BITS, SYNTHETIC_START, VOUCHED_FOR, gateway,
};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use std::net::Ipv4Addr;

pub const SYNTHETIC: Ipv4Net = Ipv4Net::new_assert(SYNTHETIC_START, SYNTHETIC_PREFIX_BITS);

/// Before Docker's NAT, which is at -100, and then after all NAT.
const STEER_PRIORITY: i32 = -110;
const GUARD_PRIORITY: i32 = -90;

/// The names and the indexes of the [`Known`] interfaces.
pub const KNOWN_SETS: [&str; 2] = ["known_names", "known_indexes"];

pub fn contents(guarded: &[SandboxInterfaces], denied: &[Ipv4Net]) -> Vec<Value> {
    let ranges: Vec<_> = Ipv4Net::aggregate(&denied.to_vec()).into_iter().map(prefix).collect();
    let mut set = json!({"name": "denied", "type": "ipv4_addr", "flags": ["interval"]});
    if !ranges.is_empty() {
        set["elem"] = ranges.into();
    }
    let base = |name, kind, hook, priority| {
        object(
            "chain",
            json!({"name": name, "type": kind, "hook": hook, "prio": priority, "policy": "accept"}),
        )
    };
    let mut objects = vec![
        object("set", set),
        object("set", json!({"name": KNOWN_SETS[0], "type": "ifname"})),
        object("set", json!({"name": KNOWN_SETS[1], "type": "iface_index"})),
        base("steer", "nat", "prerouting", STEER_PRIORITY),
        base("guard", "filter", "prerouting", GUARD_PRIORITY),
        base("to_host", "filter", "input", GUARD_PRIORITY),
        base("from_host", "filter", "output", 0),
        // What any sandbox may send: to its neighbours, from a published port, and in answer to the host.
        object("chain", json!({"name": "harmless"})),
        rule("harmless", [ipv4(), stays_on_link(), vouch(), verdict("accept")]),
        rule(
            "harmless",
            [ipv4(), direction("reply"), conntrack("status", "dnat"), vouch(), verdict("accept")],
        ),
        rule(
            "harmless",
            [
                ipv4(),
                direction("reply"),
                is(fib("type", &["daddr"]), "local"),
                vouch(),
                verdict("accept"),
            ],
        ),
    ];
    objects.extend(guarded.iter().flat_map(sandbox));
    // Only its own sandbox's chain, above, lets a packet reach a gateway.
    objects.push(rule("guard", [is(destination(), prefix(GATEWAYS)), verdict("drop")]));
    if guarded.iter().any(SandboxInterfaces::has_pattern) {
        objects.extend(for_unknown_interfaces());
    }
    objects
}

/// The commands that add one sandbox to a table that has others.
pub fn addition(guarded: &SandboxInterfaces) -> Vec<Value> {
    // The last rules of this chain are for what belongs to no sandbox.
    let (first, rest): (Vec<_>, Vec<_>) =
        sandbox(guarded).into_iter().partition(|object| object["rule"]["chain"] == "guard");
    let inserted = first.into_iter().rev().map(|rule| json!({"insert": rule}));
    rest.into_iter().map(|object| json!({"add": object})).chain(inserted).collect()
}

/// The kernel answers an ARP request only if the routing rules pass it, and no `inet` chain sees one.
pub fn arp_contents() -> [Value; 2] {
    let chain = json!({"name": "to_host", "type": "filter", "hook": "input", "prio": 0});
    let mut objects = [object("chain", chain), rule("to_host", [vouch()])];
    objects[0]["chain"]["family"] = "arp".into();
    objects[1]["rule"]["family"] = "arp".into();
    objects
}

/// The commands that put these interfaces in their sets.
pub fn fill_known(known: &Known) -> Vec<Value> {
    let elements = [json!(Vec::from_iter(known.keys())), json!(Vec::from_iter(known.values()))];
    let fill = |(name, elements)| {
        let add = json!({"add": object("element", json!({"name": name, "elem": elements}))});
        let flush = json!({"flush": object("set", json!({"name": name}))});
        [flush].into_iter().chain((!known.is_empty()).then_some(add))
    };
    KNOWN_SETS.into_iter().zip(elements).flat_map(fill).collect()
}

/// The routing rules hold back an interface that the agent has yet to see, in case it is a
/// sandbox's. What gets this far is no sandbox's. The second rule is for the reverse-path check.
fn for_unknown_interfaces() -> [Value; 2] {
    let [names, indexes] = KNOWN_SETS.map(|set| format!("@{set}"));
    let is_forwarded = is(fib("type", &["daddr"]), "unicast");
    [
        rule("guard", [is_not(meta("iifname"), names), vouch()]),
        rule("guard", [is_forwarded, is_not(fib("oif", &["daddr"]), indexes), vouch()]),
    ]
}

fn sandbox(guarded: &SandboxInterfaces) -> Vec<Value> {
    let id = guarded.sandbox;
    let (steer, guard, counter) =
        (format!("steer_{id}"), format!("guard_{id}"), format!("rejected_{id}"));
    let gateway = Ipv4Addr::from(gateway(id).0).to_string();
    let redirect = |protocol, from: Value, to| {
        let dnat = json!({"dnat": {"family": "ip", "addr": gateway, "port": to}});
        rule(&steer, [ipv4(), is(header(protocol, "dport"), from), dnat])
    };
    let (count, reset) =
        (|| json!({"counter": counter}), || json!({"reject": {"type": "tcp reset"}}));
    let log = || json!({"log": {"group": group(id)}});
    let to_listener = is(header("th", "dport"), json!({"range": [PROXY_PORT, DNS_PORT]}));

    let mut objects = vec![
        object("counter", json!({"name": counter, "packets": guarded.rejected, "bytes": 0})),
        object("chain", json!({"name": steer})),
        rule(&steer, [stays_on_link(), verdict("accept")]),
        redirect("udp", 53.into(), DNS_PORT),
        redirect("tcp", 53.into(), DNS_PORT),
        rule(
            &steer,
            [
                is_not(destination(), prefix(SYNTHETIC)),
                is(destination(), "@denied"),
                verdict("accept"),
            ],
        ),
        redirect("tcp", 443.into(), PROXY_PORT),
        redirect("tcp", 80.into(), PROXY_PORT),
        object("chain", json!({"name": guard})),
        // An answer to a forged source, be it only a rejection, would carry the worker's bytes there.
        rule(&guard, [is(fib("oif", &["saddr", "iif"]), false), count(), log(), verdict("drop")]),
        rule(
            &guard,
            [
                conntrack("status", "dnat"),
                is(destination(), gateway.as_str()),
                to_listener,
                vouch(),
                verdict("accept"),
            ],
        ),
        rule(&guard, [json!({"jump": {"target": "harmless"}})]),
        rule(&guard, [is(meta("l4proto"), "tcp"), count(), log(), reset()]),
        rule(
            &guard,
            [count(), log(), json!({"reject": {"type": "icmpx", "expr": "admin-prohibited"}})],
        ),
    ];
    let ports = match &guarded.ports[..] {
        [] => None,
        [ANY_PORT] => Some(json!({"range": [1, u16::MAX]})),
        named => Some(json!({"set": named})),
    };
    objects.extend(ports.map(|ports| redirect("tcp", ports, PROXY_PORT)));
    for interface in &guarded.interfaces {
        let (from, towards) =
            (|| is(meta("iifname"), *interface), is(fib("oifname", &["daddr"]), *interface));
        let is_mid_stream = is_not(json!({"&": [header("tcp", "flags"), "syn"]}), "syn");
        objects.extend([
            rule("steer", [from(), json!({"goto": {"target": steer}})]),
            rule("guard", [from(), json!({"goto": {"target": guard}})]),
            // A broadcast stays on its link, but the host is on that link too.
            rule(
                "to_host",
                [from(), is_not(fib("type", &["daddr"]), "local"), count(), log(), verdict("drop")],
            ),
            // The reverse-path check of a packet for a published port meets our routing rule too.
            rule("guard", [conntrack("status", "dnat"), direction("original"), towards, vouch()]),
            // Tracked from the host's side, a connection from before the attach would pass for the host's.
            rule(
                "from_host",
                [
                    is(meta("oifname"), *interface),
                    conntrack("state", "new"),
                    is_mid_stream,
                    reset(),
                ],
            ),
        ]);
    }
    objects
}

/// With br_netfilter, what one container sends to another on its bridge comes by here too.
fn stays_on_link() -> Value {
    is(fib("oif", &["daddr", "iif"]), true)
}

/// Lets the packet past the routing rules, and in to a socket of the host's.
fn vouch() -> Value {
    json!({"mangle": {"key": meta("mark"), "value": {"|": [meta("mark"), VOUCHED_FOR]}}})
}

fn ipv4() -> Value {
    is(meta("nfproto"), "ipv4")
}

fn destination() -> Value {
    header("ip", "daddr")
}

fn direction(direction: &str) -> Value {
    is(json!({"ct": {"key": "direction"}}), direction)
}

fn conntrack(key: &str, flag: &str) -> Value {
    json!({"match": {"op": "in", "left": {"ct": {"key": key}}, "right": flag}})
}

fn fib(result: &str, flags: &[&str]) -> Value {
    json!({"fib": {"result": result, "flags": flags}})
}

fn verdict(name: &str) -> Value {
    json!({name: null})
}

fn object(kind: &str, mut fields: Value) -> Value {
    (fields["family"], fields["table"]) = ("inet".into(), TABLE.into());
    json!({kind: fields})
}

fn rule(chain: &str, statements: impl Into<Vec<Value>>) -> Value {
    object("rule", json!({"chain": chain, "expr": statements.into()}))
}

fn is(left: Value, right: impl Into<Value>) -> Value {
    json!({"match": {"op": "==", "left": left, "right": right.into()}})
}

fn is_not(left: Value, right: impl Into<Value>) -> Value {
    json!({"match": {"op": "!=", "left": left, "right": right.into()}})
}

fn meta(key: &str) -> Value {
    json!({"meta": {"key": key}})
}

fn header(protocol: &str, field: &str) -> Value {
    json!({"payload": {"protocol": protocol, "field": field}})
}

fn prefix(range: Ipv4Net) -> Value {
    json!({"prefix": {"addr": range.network(), "len": range.prefix_len()}})
}
