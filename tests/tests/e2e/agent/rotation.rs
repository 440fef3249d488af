//! A new CA, under sandboxes that are running.

use super::*;
use crate::{clock, python};
use egress_lab::{Running, eventually};
use serde_json::json;

/// Like most programs, it reads its roots once. For each line it names the CA that signs for it.
const LONG_LIVED: &str = r#"
context = ssl.create_default_context(cafile=os.environ["NODE_EXTRA_CA_CERTS"])
for line in sys.stdin:
    try:
        print(tls("a.test", context).getpeercert()["issuer"][0][0][1], flush=True)
    except ssl.SSLCertVerificationError:
        print("untrusted", flush=True)
"#;

fn signer(job: &Running) -> String {
    job.say("");
    job.line()
}

fn current(lab: &Lab) -> String {
    let subject = lab.sh("openssl x509 -noout -subject -in /var/lib/egress/ca.crt").succeeds();
    subject.stdout.rsplit('=').next().unwrap().trim().into()
}

#[test]
fn running_workers_survive_it_and_new_ones_survive_the_end_of_the_old_ca() {
    let lab = node("[http]\nread = ['a.test']");
    attach_cgroup(&lab, "job", "");
    lab.write("/etc/own.toml", "");
    let before = [
        python_worker(&lab, "job", LONG_LIVED),
        python(&lab, "", LONG_LIVED),
        python(&lab, "--config /etc/own.toml --read a.test", LONG_LIVED),
    ]
    .map(Command::start);
    let old = current(&lab);
    assert_eq!(before.each_ref().map(signer), [old.as_str(); 3]);

    egress(&lab, "setup --rotate-ca");
    let new = current(&lab);
    assert_ne!(old, new);
    refused(lab.sh("egress setup --rotate-ca"), &["not finished", "--retire-ca"]);
    assert!(egress(&lab, "doctor").contains("--retire-ca"));
    attach_cgroup(&lab, "later", "");
    let after = [
        python_worker(&lab, "job", LONG_LIVED),
        python_worker(&lab, "later", LONG_LIVED),
        python(&lab, "", LONG_LIVED),
    ]
    .map(Command::start);
    assert_eq!(after.each_ref().map(signer), [&*old, &new, &new]);
    egress(&lab, "reload && egress stop && egress start");
    eventually("the runs have joined again", || {
        let is_served = |one: &&serde_json::Value| one["mode"].is_string();
        status(&lab)["sandboxes"].as_array().unwrap().iter().filter(is_served).count() == 5
    });
    assert_eq!(before.each_ref().map(signer), [old.as_str(); 3]);
    egress(&lab, "verify job");

    egress(&lab, "setup --retire-ca");
    assert_eq!(after.each_ref().map(signer), [new.as_str(); 3]);
    assert_eq!(signer(&before[0]), "untrusted");
    assert_eq!(lab.read("/run/egress/trust/ca.crt"), lab.read("/var/lib/egress/ca.crt"));
}

#[test]
fn a_ca_near_its_expiry_is_followed_by_the_next_unaided() {
    let lab = Lab::new();
    clock::install(&lab);
    lab.configure("[http]\nread = ['a.test']");
    egress(&lab, "start");
    attach_cgroup(&lab, "job", "");
    let (old, first) = (current(&lab), python_worker(&lab, "job", LONG_LIVED).start());
    assert_eq!(signer(&first), old);

    clock::set_ahead(&lab, 3640);
    eventually("it is renewed", || !lab.records(json!({"event": "ca-changed"})).is_empty());
    let (new, second) = (current(&lab), python_worker(&lab, "job", LONG_LIVED).start());
    assert!(new != old && [signer(&first), signer(&second)] == [old.as_str(); 2]);
    clock::set_ahead(&lab, 3660);
    eventually("the new one signs", || signer(&second) == new);

    // It was the clock that was wrong.
    clock::set_ahead(&lab, 0);
    eventually("the old one signs again", || signer(&first) == old);
    assert_eq!(python(&lab, "", LONG_LIVED).input("\n").succeeds().stdout.trim(), new);
}

#[test]
fn it_needs_no_agent_and_writes_no_config() {
    let lab = Lab::new();
    lab.run("", "true").succeeds();
    let old = current(&lab);
    egress(&lab, "setup --rotate-ca && egress setup --retire-ca && test ! -e /etc/egress");
    assert_ne!(current(&lab), old);
    python(&lab, "--read a.test", LONG_LIVED).input("\n").prints(&current(&lab));
}
