//! setup, start, stop, status, config and env.

use super::*;
use crate::{VERDICT, process, python_unconfined};
use egress_lab::eventually;
use rustix::process::{Signal, kill_process};
use serde_json::json;

#[test]
fn setup_stores_a_key_for_an_agent_that_starts_without_it_and_is_safe_to_run_again() {
    let lab = Lab::new();
    lab.resolver.point("api.openai.com", address::ORIGIN);
    lab.sh("umask 0; egress setup && env -u OPENAI_API_KEY egress start")
        .env("OPENAI_API_KEY", KEY)
        .succeeds();
    attach_cgroup(&lab, "job", "");
    let call =
        r#"curl -sf -d {} -H "Authorization: $OPENAI_API_KEY" https://api.openai.com/v1/responses"#;
    worker(&lab, "job", call).succeeds();
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(KEY));
    lab.sh("cd /var/lib/egress; stat -c '%n %a' . * /run/egress/control.sock /run/egress/trust/*.crt").prints(
        ". 700\n1.seal 600\nagent.log 600\naudit.log 600\nca.crt 644\nca.key 600\nflows 700\nformat 600\njob.sandbox 600\njob.sandbox-copy 600\njournal.0 600\nkeys.json 600
         /run/egress/control.sock 600\n/run/egress/trust/bundle.crt 644\n/run/egress/trust/ca.crt 644",
    );
    assert!(!lab.read("/etc/egress/egress.toml").contains(KEY));

    lab.sh("echo '# my own note' >> /etc/egress/egress.toml").succeeds();
    let everything = "sha256sum /etc/egress/egress.toml /var/lib/egress/ca.* /var/lib/egress/keys.json; egress env job";
    let before = lab.sh(everything).succeeds().stdout;
    lab.sh("chmod 755 /var/lib/egress; egress setup && egress stop && egress start; stat -c %a /var/lib/egress").prints("700");
    lab.sh(everything).prints(&before);

    lab.sh("egress setup --rotate-tokens").env("OPENAI_API_KEY", "second-key").succeeds();
    worker(&lab, "job", &call.replace("curl -sf", VERDICT)).prints("403 credential-required");
    egress(&lab, "env job > job.env");
    worker(&lab, "job", call).succeeds();
    assert_eq!(lab.origin.take()[0].header("authorization"), Some("second-key"));
}

#[test]
fn start_and_stop_can_be_repeated_and_run_at_once() {
    let lab = Lab::new();
    assert_eq!(status(&lab)["running"], false);
    lab.sh("egress stop; egress start & egress start & egress start; wait; egress start")
        .succeeds();
    let agent = process(&lab, "egress-agent");
    assert_eq!(
        (status(&lab)["pid"].as_i64(), &status(&lab)["healthy"]),
        (Some(agent.as_raw_pid().into()), &json!(true))
    );
    refused(
        lab.sh("egress start --state-dir /srv/other"),
        &["an agent is running with", "egress stop"],
    );
    egress(&lab, "stop && egress stop");
    assert_eq!(lab.node.processes(), []);
    refused(lab.sh("egress reload"), &["run `egress start`"]);
}

#[test]
fn a_start_that_fails_says_why_and_leaves_nothing() {
    let lab = Lab::new();
    let leftovers =
        "ls -A /run/egress; ss -Hltun; grep -c egress/bpf /proc/self/mountinfo; nft list tables";
    lab.configure("[http]\nraed = []");
    refused(lab.sh("egress start"), &["/etc/egress/egress.toml:2:1: unknown key `raed`"]);
    lab.configure("");
    lab.sh("rm /var/lib/egress/audit.log; mkdir /var/lib/egress/audit.log").succeeds();
    refused(lab.sh("egress start"), &["cannot open /var/lib/egress/audit.log"]);
    lab.sh(leftovers).prints("agent.lock\n0");
    assert_eq!(lab.node.processes(), []);
}

#[test]
fn stop_signals_only_a_process_that_holds_the_lock() {
    let lab = node("");
    kill_process(process(&lab, "egress-agent"), Signal::KILL).unwrap();
    eventually("the agent is gone", || lab.node.processes().is_empty());
    // Whatever a dead agent left behind, and whoever has its ID now.
    let trace =
        lab.sh("strace -f -e trace=kill,pidfd_send_signal,tgkill egress stop").succeeds().stderr;
    assert!(trace.contains("not running") && !trace.contains("SIG"), "{trace}");
    egress(&lab, "start");
    let trace =
        lab.sh("strace -f -e trace=kill,pidfd_send_signal,tgkill egress stop").succeeds().stderr;
    assert!(trace.contains("pidfd_send_signal(") && !trace.contains("kill("), "{trace}");
}

#[test]
fn in_the_foreground_it_tells_systemd_when_it_is_ready() {
    let lab = Lab::new();
    let script = r#"
import subprocess
manager = socket(AF_UNIX, SOCK_DGRAM)
manager.bind("/run/notify")
agent = subprocess.Popen(["egress", "start", "--foreground"], env={**os.environ, "NOTIFY_SOCKET": "/run/notify"})
print(manager.recv(99).decode().strip(), subprocess.run(["egress", "status"], capture_output=True).returncode)
agent.terminate()
print(manager.recv(99).decode().strip(), agent.wait())
"#;
    python_unconfined(&lab, script).prints("READY=1 0\nSTOPPING=1 0");
}

#[test]
fn only_root_outside_a_sandbox_controls_the_agent() {
    let lab = node("");
    attach_cgroup(&lab, "job", "");
    refused(lab.sh("egress detach job").as_alice(), &["needs root"]);
    python_unconfined(&lab, "attempt(lambda: socket(AF_UNIX).connect('/run/egress/control.sock'))")
        .as_alice()
        .prints("EACCES");
    refused(launch(&lab, "job", "", "egress detach job"), &["may not control the agent"]);
    assert_eq!(status(&lab)["sandboxes"][0]["name"], "job");
}

#[test]
fn nothing_listens_on_every_address() {
    let lab = node("");
    attach_cgroup(&lab, "job", "--interface 'br-*'");
    let listening = lab.sh("ss -Hltun | awk '{ print $5 }'").succeeds().stdout;
    assert_eq!(listening.lines().count(), 9);
    assert!(
        listening
            .lines()
            .all(|address| address.starts_with("127.77.") || address.starts_with("198.19.252.")),
        "{listening}"
    );
}

#[test]
fn env_prints_the_same_variables_in_each_format() {
    let lab = node(WITH_TOKEN);
    egress(&lab, "attach job");
    let flat: Value = serde_json::from_str(&egress(&lab, "env job --format json")).unwrap();
    assert_eq!(flat["NODE_EXTRA_CA_CERTS"], "/run/egress/trust/ca.crt");
    let lines: String = flat
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, value)| format!("{name}={}\n", value.as_str().unwrap()))
        .collect();
    assert!(lines.contains("TOKEN=egress-") && !lines.contains(KEY));
    assert_eq!(
        [egress(&lab, "env job --format docker"), egress(&lab, "env job --format systemd")],
        [lines.clone(), lines]
    );
    lab.sh(r#"eval "$(egress env job)"; printenv TOKEN"#).prints(flat["TOKEN"].as_str().unwrap());
    refused(lab.sh("egress env other"), &["there is no sandbox called other"]);
}

#[test]
fn config_shows_what_is_in_force_checks_it_and_has_a_schema_for_it() {
    let lab = Lab::new();
    let proxies = "[proxy]\nlisten = '127.0.0.1:9090'\n[upstream]\nproxy = 'http://a.test:3128'\nproxy_login.env = 'LOGIN'\n[publish]\nsource.command = ['true']";
    lab.configure(&format!(
        "{WITH_TOKEN}[http]\nread = ['@mine']\n[presets]\nmine = ['A.test']\n{proxies}"
    ));
    lab.sh("egress setup").env("TOKEN", KEY).env("LOGIN", "me:password").succeeds();
    let shown: Value = serde_json::from_str(&egress(&lab, "config show --json")).unwrap();
    assert_eq!(
        (&shown["http"]["read"], &shown["dns"]["resolvers"]),
        (&json!(["a.test"]), &json!(["203.0.113.53:53"]))
    );
    let token = json!({"hosts": ["api.test"], "write": true, "headers": ["authorization"], "source": {"env": "TOKEN"},
        "aliases": [], "query": [], "add_headers": {}, "scheme": "plain", "upload_hosts": [], "refuse": [], "prefix": "egress-"});
    assert_eq!(shown["credentials"]["TOKEN"], token);
    for (preset, host) in
        [("github", "github.com"), ("containers", "ghcr.io"), ("huggingface", "hf.co")]
    {
        assert!(shown["presets"][preset].as_array().unwrap().contains(&host.into()));
    }
    assert!(egress(&lab, "config show").contains("builtin_deny_cidrs = true"));

    let schema: Value = serde_json::from_str(&egress(&lab, "config schema")).unwrap();
    let keys = |table: &Value| table.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
    assert_eq!(keys(&schema["properties"]), keys(&shown));
    for table in ["http", "network", "dns", "upstream", "proxy"] {
        assert_eq!(keys(&schema["properties"][table]["properties"]), keys(&shown[table]));
    }
    let terms = json!({"api": ["openai"], "endpoints": "all", "provider_tools": ["web_search"], "models": ["a*"], "max_tokens": 5});
    let written = Vec::from_iter(
        terms.as_object().unwrap().iter().map(|(key, value)| format!("{key} = {value}\n")),
    );
    lab.configure(&format!("{WITH_TOKEN}{}", written.concat()));
    let shown: Value = serde_json::from_str(&egress(&lab, "config show --json")).unwrap();
    let for_model = &shown["credentials"]["TOKEN"];
    assert!(keys(&terms).iter().all(|key| for_model[key] == terms[key]), "{for_model}");
    assert_eq!(
        keys(&schema["properties"]["credentials"]["additionalProperties"]["properties"]),
        keys(for_model)
    );

    lab.sh("egress config check").prints("/etc/egress/egress.toml is valid");
    lab.configure("[credentials.OTHER]\nhosts = ['a.test']");
    refused(lab.sh("egress config check"), &["egress.toml:1:14", "$OTHER is not set"]);
    refused(lab.sh("egress config check --json"), &[r#""valid":false"#]);
}
