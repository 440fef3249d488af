//! What `egress run` says at its end.

use crate::{expect_verdicts, python};
use egress_lab::{Lab, address};

const JOB: &str =
    "curl -s https://a.test/ https://b.test/ https://b.test/; curl -s -d x https://c.test/
    curl -s http://a.test:8000/; curl -s http://169.254.77.1/; dig +short TXT d.test";

#[test]
fn denials_are_listed_with_the_flags_that_lift_them() {
    let lab = Lab::new();
    lab.write("summary.md", "earlier step\n");
    let output = lab.run("--name job --read a.test --summary summary.md", JOB).succeeds();
    let expected = "egress: job: 6 denials
  2x  https b.test:443     host-not-listed   allow with --read b.test
  1x  tcp 169.254.77.1:80  denied-address
  1x  tcp a.test:8000      port-not-allowed  allow with --read a.test:8000
  1x  https c.test:443     host-not-listed   allow with --write c.test
  1x  dns d.test           host-not-listed   allow with --read d.test
  details: sudo egress logs --denied --sandbox job
";
    assert_eq!(output.stderr, expected);
    let markdown = lab.read("summary.md");
    for line in [
        "earlier step",
        "| `https c.test:443` | deny | host-not-listed | 1 | `--write c.test` |",
        "| `https a.test:443` | 1 | 1 | 0 B | 18 B |",
    ] {
        assert!(markdown.lines().any(|own| own == line), "{markdown}");
    }
    // The name's earlier denials are not this run's.
    let flags: Vec<_> =
        output.stderr.lines().filter_map(|line| Some(line.split_once("allow with ")?.1)).collect();
    let again = lab.run(&format!("--name job --read a.test {}", flags.join(" ")), JOB).succeeds();
    assert!(
        again.stderr.starts_with("egress: job: 1 denial\n  1x  tcp 169.254.77.1:80"),
        "{again:?}"
    );
}

#[test]
fn a_refused_port_gets_the_narrowest_flag_that_its_usual_protocol_needs() {
    let lab = Lab::new();
    let script = "for port in 8443 5432 22 7777; do curl -s https://a.test:$port/; done; true";
    let said = lab.run("--name job --read a.test", script).succeeds().stderr;
    let flags = Vec::from_iter(said.lines().filter_map(|line| Some(line.split_once("with ")?.1)));
    let unknown = "--read a.test:7777 for HTTP, or else --tcp a.test:7777";
    assert_eq!(flags, ["--tcp a.test:22", "--tcp a.test:5432", unknown, "--read a.test:8443"]);
    lab.sh("egress suggest --sandbox job > job.toml").succeeds();
    let cases =
        [("https://a.test:8443/", "200"), ("-d x https://a.test:8443/", "403 write-not-allowed")];
    for flags in ["--read a.test:8443", "--policy job.toml"] {
        expect_verdicts(&lab, flags, &cases);
    }
}

#[test]
fn a_denial_fails_the_run_on_request_and_a_harmless_fallback_never_does() {
    let lab = Lab::new();
    for with_agent in [false, true] {
        with_agent.then(|| lab.sh("egress start").succeeds());
        for (script, status) in [
            ("curl -s https://b.test/", 123),
            ("curl -s https://b.test/; exit 7", 7),
            ("curl -s https://a.test/", 0),
        ] {
            assert_eq!(
                lab.run("--fail-on-denial --read a.test", script).output().status.code(),
                Some(status),
                "{script}"
            );
        }
        assert_eq!(
            python(&lab, "--fail-on-denial", "attempt(lambda: socket(AF_PACKET, SOCK_RAW))")
                .output()
                .status
                .code(),
            Some(123)
        );
    }
    lab.sh("egress stop").succeeds();
    for inner in [
        "udp('').sendto(b'', ('169.254.77.1', 443))",
        "tcp('::ffff:10.99.0.10', 80)",
        "tcp('2001:db8::10', 80)",
    ] {
        lab.configure("[network]\ndeny_cidrs = ['2001:db8::/32']");
        let output =
            python(&lab, "--fail-on-denial", &format!("attempt(lambda: {inner})")).output();
        assert_eq!(output.status.code(), Some(123), "{inner}");
    }
    lab.configure("");
    lab.write(
        "/etc/resolv.conf",
        format!("nameserver {}\nsearch corp.test\noptions ndots:2\n", address::RESOLVER),
    );
    let script = r#"
attempt(lambda: tcp("2001:db8::10", 443))
attempt(lambda: udp("").sendto(b"quic", ("203.0.113.10", 443)))
attempt(lambda: tcp("a.test", 443))
"#;
    let output =
        python(&lab, "--fail-on-denial --read a.test --summary summary.md", script).succeeds();
    assert_eq!((&*output.stdout, &*output.stderr), ("EPERM\nEPERM\nok\n", ""));
    assert!(
        lab.read("summary.md").contains("Nothing was denied, besides 3 harmless fallbacks"),
        "{}",
        lab.read("summary.md")
    );
}

#[test]
fn a_worker_cannot_turn_the_summary_on_another_file() {
    let lab = Lab::new();
    lab.write("/etc/victim", "");
    lab.run("--summary summary.md", "ln -sf /etc/victim summary.md").succeeds();
    assert_eq!(lab.read("/etc/victim"), "");
    crate::not_run(lab.run("--summary summary.md", "true"), &["--summary", "symlink"]);
    crate::not_run(
        lab.run("--summary missing/summary.md", "true"),
        &["--summary", "missing/summary.md"],
    );
}
