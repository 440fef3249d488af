//! What a confined pod costs its owner, its node and the controller.

use crate::{Options, cell, median, rounded, usage};
use egress_lab::Cluster;
use serde_json::{Value, json};
use std::{ops::Range, thread::sleep, time::Duration, time::Instant};

const IDLE: &str = "exec sleep 86400";
/// As many as a kubelet runs by default.
const FULL_NODE: u64 = 110;
const PODS_ON_EACH_NODE: u64 = 100;
/// For the cluster to finish what it has been asked.
const SETTLING_TIME: Duration = Duration::from_secs(5);

pub fn report(options: &Options) {
    let cluster = Cluster::start("ptp", "nftables");
    cluster.install("");
    cluster.confining_namespace("ci", json!({"http": {"read": ["a.test"]}}));
    cluster.apply([Cluster::policy("default/job", json!({}))]);
    starting(options, &cluster);
    filling_a_node(options, &cluster);
    filling_the_cluster(options, &cluster);
}

fn starting(options: &Options, cluster: &Cluster) {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..options.runs(15) {
        for (namespace, times) in ["default", "ci"].into_iter().zip(&mut times) {
            // The kubelet looks at its containers once a second, so each pod starts at another point of that.
            sleep(Duration::from_millis(fastrand::u64(..1000)));
            cluster.apply([Cluster::pod(&format!("{namespace}/new-{round}"), 2, IDLE)]);
            let started = Instant::now();
            cluster
                .run(&format!("kubectl -n {namespace} wait --for condition=Ready pod/new-{round}"));
            times.push(started.elapsed().as_secs_f64());
        }
    }
    let [plain, confined] = times.map(|times| median(times).unwrap());
    (options.table("pod-start", &["Until a new pod is ready", "s"]))
        .row(format!("Plain | {}", rounded(plain)))
        .row(format!("Confined | {}", rounded(confined)))
        .row(format!("The difference | {}", rounded(confined - plain)));
    cluster.run("kubectl delete pods --all; kubectl -n ci delete pods --all");
}

fn filling_a_node(options: &Options, cluster: &Cluster) {
    let titles = [
        "Confined pods on the node",
        "Attaching the last, ms",
        "A new label applies, ms",
        "A changed policy applies, ms",
        "Agent and proxy, MiB",
        "`egress-kube node`, MiB",
    ];
    let mut table = options.table("pods", &titles);
    cluster.apply([Cluster::pod("default/warm", 1, "exec sleep 86401")]);
    for others in [0, options.share_of(FULL_NODE - 1)] {
        if others > 0 {
            cluster.apply((0..others).map(|n| Cluster::pod(&format!("ci/idle-{n}"), 1, IDLE)));
        }
        cluster.run("kubectl wait -A --all pods --for condition=Ready --timeout 290s");
        sleep(SETTLING_TIME);
        let attach = cell(median((0..options.runs(9)).map(|_| attach(cluster)).collect()));
        let label = |change| format!("kubectl label pod/warm egress.internal/policy{change}");
        let rules = |hosts| {
            let patch = json!({"spec": {"http": {"read": hosts}}});
            format!("kubectl patch egresspolicy/job --type merge -p '{patch}'")
        };
        let time = |close: &str, open: &str| {
            let once = |_| [applying(cluster, close, 403), applying(cluster, open, 200)][0];
            cell(median((0..options.runs(5)).map(once).collect()))
        };
        let labelling = time(&label("=job"), &label("-"));
        cluster.run(&format!("{}; {}", rules(json!(["a.test"])), label("=job")));
        sleep(SETTLING_TIME);
        let changing = time(&rules(json!([])), &rules(json!(["a.test"])));
        let [all, node] = ["egress", "egress-kube"].map(|name| mebibytes(cluster, name, 1));
        let memory = format!("{} | {}", rounded(all - node), rounded(node));
        table.row(format!("{} | {attach} | {labelling} | {changing} | {memory}", others + 1));
        cluster.run(&format!("{}; {}", label("-"), rules(json!([]))));
    }
    cluster.run("kubectl -n ci delete pods --all --wait=false");
    cluster.until("[ -z \"$(kubectl -n ci get pods -o name)\" ]");
}

/// Times the call with which the node's process has the agent confine a pod.
fn attach(cluster: &Cluster) -> f64 {
    let script = r#"set -e; call="curl -sf -o /dev/null --unix-socket /run/egress/api.sock http://egress/v1/sandboxes/timed"
        $call -X PUT --json "{\"netns\": \"/proc/$(pgrep -xf 'sleep 86401')/ns/net\"}" -w '%{time_total}'; $call -X DELETE"#;
    cluster.on(1, script).succeeds().stdout.parse::<f64>().unwrap() * 1e3
}

/// Times from the start of a kubectl command until the warm pod gets another status from a host.
fn applying(cluster: &Cluster, change: &str, status: u16) -> f64 {
    let poll = format!(
        "echo polling; for try in $(seq 3000); do
            [ $(curl -sm 0.1 -o /dev/null -w '%{{http_code}}' --resolve a.test:80:203.0.113.10 http://a.test/) = {status} ] && echo applied && break
        done"
    );
    let poller = cluster.exec("default/warm", &poll).start();
    assert_eq!(poller.line(), "polling");
    let started = Instant::now();
    let command = cluster.sh(change).start();
    assert_eq!(poller.line(), "applied");
    let time = started.elapsed().as_secs_f64() * 1e3;
    assert!(command.finish().status.success());
    time
}

/// The pods are bound to nodes that exist only as objects.
fn filling_the_cluster(options: &Options, cluster: &Cluster) {
    let titles = [
        "Pod objects",
        "The controller, MiB",
        "Its requests",
        "A node's process, MiB",
        "Requests of both nodes",
    ];
    let mut table = options.table("cluster", &titles);
    cluster.apply(["egress-controller", "egress-node"].map(counting_requests_of));
    let mut made = 0;
    for size in [0, 1000, 5000].map(|size| options.share_of(size)) {
        if size > made {
            cluster.lab.write("pods.json", absent_pods(made..size).to_string());
            cluster.run("kubectl create -f pods.json --validate=false >/dev/null");
        }
        made = size;
        sleep(SETTLING_TIME);
        let memory = |words| rounded(usage::mebibytes_of(cluster.processes(words, None)[0]));
        table.row(format!(
            "{size} | {} | {} | {} | {}",
            memory("egress-kube controller"),
            requests(cluster, "egress-controller"),
            memory("egress-kube node"),
            requests(cluster, "egress-node")
        ));
    }
}

fn absent_pods(numbers: Range<u64>) -> Value {
    let objects = numbers.flat_map(|n| {
        let node = format!("absent-{}", n / PODS_ON_EACH_NODE);
        let mut pod = Cluster::pod(&format!("ci/absent-{n}"), 1, IDLE);
        pod["spec"]["nodeName"] = node.clone().into();
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        let node = Cluster::object("v1", "Node", &format!("/{node}"), json!({}));
        (n % PODS_ON_EACH_NODE == 0).then_some(node).into_iter().chain([pod])
    });
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)})
}

/// The API server counts the requests of each FlowSchema.
fn counting_requests_of(account: &str) -> Value {
    let rule = json!({
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"namespace": "egress", "name": account}}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true}],
    });
    let spec = json!({"priorityLevelConfiguration": {"name": "workload-high"}, "matchingPrecedence": 100, "rules": [rule]});
    Cluster::object("flowcontrol.apiserver.k8s.io/v1", "FlowSchema", &format!("/{account}"), spec)
}

fn requests(cluster: &Cluster, account: &str) -> String {
    let counter =
        format!("^apiserver_flowcontrol_dispatched_requests_total.flow_schema=.{account}");
    cluster.run(&format!(
        "kubectl get --raw /metrics | awk '/{counter}/ {{ all += $2 }} END {{ print all + 0 }}'"
    ))
}

/// Of a node's processes whose names start so, but for the controller.
fn mebibytes(cluster: &Cluster, name: &str, node: u8) -> f64 {
    let (own, controller) =
        (cluster.processes("", Some(node)), cluster.processes("egress-kube controller", None));
    let all = cluster.lab.node.processes().into_iter();
    all.filter(|(pid, found)| {
        found.starts_with(name) && own.contains(pid) && !controller.contains(pid)
    })
    .map(|(pid, _)| usage::mebibytes_of(pid))
    .sum()
}
