//! `tcp` and `passthrough` rules, with real servers behind them.

use crate::{VERDICT, not_run, python};
use egress_lab::{CANARY, Lab, Wire, address, eventually};
use serde_json::json;

#[test]
fn ssh_reaches_the_named_host_and_no_other_at_its_address() {
    let lab = Lab::new();
    ["ssh.test", "neighbour.test"].iter().for_each(|name| lab.resolver.point(name, address::SPARE));
    lab.sh("ssh-keygen -qt ed25519 -N '' -f /srv/host; ssh-keygen -qt ed25519 -N '' -f key; mkdir /run/sshd").succeeds();
    let options = "-o ListenAddress=203.0.113.20 -o AuthorizedKeysFile=/srv/job/key.pub -o StrictModes=no -o UsePAM=no";
    let server = lab
        .world
        .sh(&format!("exec /usr/sbin/sshd -D -e -f /dev/null -h /srv/host {options} 2>&1"))
        .start();
    assert!(server.line().contains("listening"));
    let script = r#"for host in ssh.test neighbour.test 203.0.113.20; do
        seq 200000 | ssh -q -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null bob@$host 'tail -n 1' || echo refused
    done"#;
    lab.run("--tcp ssh.test:22 --read '*'", script).prints("200000\nrefused\nrefused");
    let record = lab.record(json!({"kind": "connect", "verdict": "allow", "host": "ssh.test", "port": 22, "process": "ssh"}));
    assert!(record["bytes_out"].as_u64() > Some(1 << 20));
    assert_eq!(lab.records(json!({"port": 22, "reason": "port-not-allowed"})).len(), 2);
    lab.run("--tcp 203.0.113.20:22", script).prints("refused\nrefused\n200000");
}

#[test]
fn psql_reaches_a_database_on_the_inner_network_only_if_its_name_is_private() {
    let lab = Lab::new();
    lab.resolver.point("db.test", address::INNER);
    let script = "set -e; PATH=$(echo /usr/lib/postgresql/*/bin | tr ' ' :):$PATH; initdb -N -A trust data > /dev/null
        echo 'host all all all trust' > data/pg_hba.conf; exec postgres -D data -h 10.99.0.10 -k '' 2>&1";
    let server = lab.world.sh(script).as_bob().start();
    while !server.line().contains("ready to accept") {}
    let query = "psql -h db.test -U bob -Atc 'select 6 * 7' postgres || echo refused";
    lab.configure("network.tcp = ['db.test:5432']");
    lab.run("", query).prints("refused");
    lab.record(json!({"kind": "connect", "host": "db.test", "reason": "denied-address"}));
    lab.configure("[network]\ntcp = ['db.test:5432']\nprivate = { 'db.test' = ['10.99.0.0/16'] }");
    lab.run("", query).prints("42");
    // A policy file's list replaces the node's.
    lab.write("job.toml", "[network]\ntcp = ['other.test:5432']");
    lab.run("--policy job.toml", query).prints("refused");
}

#[test]
fn passthrough_shows_the_origins_own_certificate_and_goes_only_where_the_name_leads() {
    let lab = Lab::new();
    lab.write("pinned.pem", lab.pki.root_pem());
    lab.resolver.point("meta.pinned.test", address::METADATA);
    lab.configure("[http]\nread = ['a.test']\npassthrough = ['*.pinned.test', 'alt.test:8443']\ndeny = ['bad.pinned.test']");
    let pinned = format!("{VERDICT} --cacert pinned.pem --capath /nowhere -d x");
    let script = format!(
        "{pinned} --resolve app.pinned.test:443:203.0.113.11 https://app.pinned.test/; {pinned} https://alt.test:8443/
        for host in a.test bad.pinned.test meta.pinned.test; do {pinned} https://$host/; done; {VERDICT} http://app.pinned.test/"
    );
    lab.run("", &script).prints("200\n200\n000\n000\n000\n403 host-not-listed");
    assert!(lab.origin.take().iter().all(|seen| seen.address.ip() == address::ORIGIN));
    lab.record(json!({"kind": "connect", "verdict": "allow", "protocol": "tls", "host": "app.pinned.test"}));
    for (host, reason) in [
        ("a.test", "ca-rejected"),
        ("bad.pinned.test", "denied-by-rule"),
        ("meta.pinned.test", "denied-address"),
    ] {
        lab.record(json!({"kind": "connect", "host": host, "reason": reason}));
    }
    let notes = lab.sh("egress config check").succeeds().stdout;
    assert!(notes.contains(r#"the passthrough rule "*.pinned.test" is a write grant"#), "{notes}");
}

#[test]
fn a_client_hello_may_be_split_anywhere() {
    let lab = Lab::new();
    lab.configure("[http]\nread = ['a.test']\npassthrough = ['pinned.test']");
    let script = r#"
for name in ["a.test", "pinned.test"]:
    into, out = ssl.MemoryBIO(), ssl.MemoryBIO()
    session, stream = ssl.create_default_context().wrap_bio(into, out, server_hostname=name), tcp(name, 443)
    stream.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
    while True:
        try:
            session.do_handshake()
            break
        except ssl.SSLWantReadError:
            flight = out.read()
            if flight[:1] == b"\x16":
                # Records of three bytes each, sent a byte at a time.
                parts = [flight[at:at + 3] for at in range(5, len(flight), 3)]
                flight = b"".join(flight[:3] + struct.pack(">H", len(part)) + part for part in parts)
            for byte in flight:
                stream.send(bytes([byte]))
            into.write(stream.recv(65536))
    print(session.getpeercert()["issuer"][0][0][1].split()[0])
"#;
    python(&lab, "", script).prints("egress\nThe");
}

#[test]
fn a_tunnel_that_cannot_work_fails_at_load() {
    let lab = Lab::new();
    let wire = Wire::tap(&lab);
    not_run(
        lab.run("--tcp api.openai.com:443", "true").env("OPENAI_API_KEY", CANARY),
        &["relayed unread", "OPENAI_API_KEY"],
    );
    not_run(lab.run("--tcp db.test", "true"), &["--tcp", "needs a port"]);
    lab.configure("http.deny = ['a.test/admin/**']");
    lab.write("job.toml", "http.passthrough = ['a.test']");
    not_run(lab.run("--policy job.toml", "true"), &["deny rule"]);
    assert!(wire.packets().is_empty());
}

#[test]
fn a_reload_that_takes_a_tunnel_away_breaks_it_off() {
    let lab = Lab::new();
    lab.configure("network.tcp = ['a.test:80']");
    lab.sh("egress start").succeeds();
    let stream = lab.run("", "curl -sN http://a.test/events").start();
    assert_eq!(stream.line(), "first");
    lab.configure("");
    lab.sh("egress reload").succeeds();
    assert!(!stream.finish().status.success());
    eventually("it is recorded", || {
        !lab.records(json!({"kind": "connect", "reason": "host-not-listed"})).is_empty()
    });
}
