//! egress on Kubernetes. A cluster takes long to start, so each test is a series of steps on one.
//!
//! No policy names `STRANGER`, so a packet that reaches that address has got out.

mod admission;
mod capture;
mod failures;
mod operators;
mod policies;

use egress_lab::{CANARY, Cluster, Wire, address::STRANGER};
use serde_json::{Value, json};
use std::time::Instant;

const CONFIG: &str = "[http]\ndeny = ['banned.test']\n";
const VERDICT: &str = "curl -sm 20 -o /dev/null -w '%{http_code} %header{egress-reason}\\n'";
/// Tries TCP, UDP and ICMP at once.
const ESCAPE: &str = "nc -w 1 203.0.113.11 80 </dev/null & nc -w 1 203.0.113.11 8443 </dev/null & ping -c 1 -W 1 203.0.113.11 >/dev/null &
    timeout 1 nslookup a.test. 203.0.113.11 >/dev/null; wait";
const SERVE: &str =
    "hostname >/tmp/index.html; httpd -p 8080 -h /tmp; httpd -p 8081 -h /tmp; exec sleep 86400";

macro_rules! steps {
    ($cluster:expr, $($step:path),*) => {$(
        let started = Instant::now();
        $step(&$cluster);
        eprintln!("{} held, in {:.0?}", stringify!($step), started.elapsed());
    )*};
}

#[test]
fn on_ptp_with_nftables() {
    let cluster = Cluster::start("ptp", "nftables");
    steps!(
        cluster,
        set_up,
        capture::only_what_the_policy_allows_leaves,
        capture::only_listed_ports_and_services_are_open,
        capture::a_datapath_that_skips_netfilter_comes_too_late,
        capture::a_docker_daemon_in_its_network_is_confined_too,
        policies::a_change_or_a_new_label_applies_to_a_running_pod,
        policies::an_invalid_policy_is_reported_and_opens_nothing,
        policies::a_key_goes_only_to_its_pods_node_and_can_be_rotated,
        admission::refuses_what_could_go_round,
        admission::the_ci_runner_example_runs,
        operators::records_metrics_and_events_name_the_pod,
        operators::commands_work_from_the_operators_machine,
        failures::each_lock_holds_alone,
        failures::a_restart_of_the_node_opens_nothing,
        failures::an_upgrade_opens_nothing,
        failures::uninstalling_leaves_the_nodes_as_they_were
    );
}

#[test]
fn on_a_bridge_with_iptables() {
    let cluster = Cluster::start("bridge", "iptables");
    steps!(
        cluster,
        set_up,
        capture::only_what_the_policy_allows_leaves,
        capture::only_listed_ports_and_services_are_open,
        capture::a_datapath_that_skips_netfilter_comes_too_late,
        capture::a_docker_daemon_in_its_network_is_confined_too,
        failures::no_packet_leaves_while_agents_and_the_controller_are_killed
    );
}

/// The confined `ci/job` and the unlabelled `default/near` are on the first node, and `default/far` on the second.
fn set_up(cluster: &Cluster) {
    cluster.install(CONFIG);
    let mut secret = Cluster::object("v1", "Secret", "egress/token", Value::Null);
    secret["stringData"] = json!({"key": CANARY});
    secret.as_object_mut().unwrap().remove("spec");
    let credential = json!({
        "env": "TOKEN", "hosts": ["api.test"], "write": true,
        "secretRef": {"name": "token", "key": "key"},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "ci"}},
    });
    cluster.apply([
        secret,
        Cluster::object("egress.internal/v1alpha1", "EgressCredential", "/token", credential),
    ]);
    cluster.run("kubectl wait --for condition=Ready egresscredential/token --timeout 60s");
    cluster.confining_namespace("ci", job_policy());

    let mut job = Cluster::pod("ci/job", 1, SERVE);
    job["spec"]["containers"][0]["readinessProbe"] =
        json!({"httpGet": {"port": 8081}, "periodSeconds": 1});
    job["spec"]["dnsConfig"] = json!({"searches": ["default.svc.cluster.local"]});
    let service = |name: &str, pod: &str, last: u8| {
        let ports = json!([{"name": "a", "port": 80, "targetPort": 8080}, {"name": "b", "port": 81, "targetPort": 8081}]);
        Cluster::object(
            "v1",
            "Service",
            name,
            json!({"clusterIP": format!("192.0.2.{last}"), "selector": {"app": pod}, "ports": ports}),
        )
    };
    cluster.apply([
        service("ci/job", "job", 70),
        service("ci/cache", "cache", 71),
        service("default/near", "near", 72),
        service("default/far", "far", 73),
        job,
        Cluster::pod("ci/cache", 2, SERVE),
        Cluster::pod("default/near", 1, SERVE),
        Cluster::pod("default/far", 2, SERVE),
    ]);
    cluster.run("kubectl wait --for condition=Ready pod -A --all --timeout 120s");
}

fn job_policy() -> Value {
    json!({
        "http": {"read": ["a.test", "banned.test"]},
        "tcp": ["db.test:80"],
        "services": [{"name": "cache", "ports": [80]}, {"name": "near", "namespace": "default", "ports": [80]}, {"name": "far", "namespace": "default"}],
        "ingress": {"ports": [8080]},
    })
}

#[track_caller]
fn assert_nothing_got_out(wire: &Wire) {
    assert_eq!(
        Vec::from_iter(wire.packets().into_iter().filter(|packet| packet.to == STRANGER)),
        []
    );
}

/// Waits until `pod` gets this verdict for a request that is given as curl's arguments.
#[track_caller]
fn await_verdict(cluster: &Cluster, pod: &str, request: &str, verdict: &str) {
    let script = format!(
        r#"for try in $(seq 200); do got=$({VERDICT} {request}); [ "${{got% }}" = '{verdict}' ] && break; sleep 0.1; done; echo "$got""#
    );
    cluster.exec(pod, &script).prints(verdict);
}
