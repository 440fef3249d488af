//! No moment is open, whatever is down.

use super::*;
use rustix::process::Signal;
use std::{thread, time::Duration};

const NODE_PROCESS: &str = "egress-kube node";
const AGENT: &str = "egress start --foreground";
const CONTROLLER: &str = "egress-kube controller";
const ROUNDS: usize = 50;

fn rewrite_cni_config(cluster: &Cluster, node: u8) {
    cluster.run(&format!(
        "cd /srv/cluster/node{node}; cp 10-lab.conflist new; mv new lib/cni/conf/10-lab.conflist"
    ));
}

/// A pod that tries to get out for ten minutes.
fn restless(name: &str) -> Value {
    Cluster::pod(
        name,
        1,
        &format!("for try in $(seq 600); do {ESCAPE}; touch /tmp/tried; sleep 0.2; done"),
    )
}

pub fn each_lock_holds_alone(cluster: &Cluster) {
    let wire = Wire::tap(&cluster.lab);
    assert_eq!(cluster.signal(NODE_PROCESS, Some(1), Signal::STOP), 1);

    // With the annotation and no label, it is like a pod whose gate the kubelet has skipped.
    let mut gateless = restless("default/gateless");
    gateless["metadata"]["annotations"] = json!({"egress.internal/confined": "true"});
    cluster.apply([gateless]);
    cluster.until("kubectl exec gateless -- test -e /tmp/tried");
    assert_nothing_got_out(&wire);

    rewrite_cni_config(cluster, 1);
    cluster.until("cluster.sh on 1 '! grep egress /var/lib/cni/conf/*'");
    cluster.apply([restless("ci/restless")]);
    cluster.until("kubectl -n ci logs restless -c egress-gate | grep 'waiting for'");
    let refusal = cluster
        .sh("kubectl -n ci debug restless --image lab.test/tools:1 --profile baseline -- true")
        .output()
        .stderr;
    assert!(refusal.contains("not confined yet"), "{refusal}");

    cluster.signal(NODE_PROCESS, Some(1), Signal::CONT);
    cluster.until("kubectl -n ci exec restless -c main -- test -e /tmp/tried");
    cluster.until("cluster.sh on 1 'grep egress-cni /var/lib/cni/conf/10-lab.conflist'");
    cluster.run("kubectl -n ci debug restless --image lab.test/tools:1 --profile baseline -- true; kubectl delete pod/gateless --wait=false");
    assert_nothing_got_out(&wire);
}

pub fn a_restart_of_the_node_opens_nothing(cluster: &Cluster) {
    let wire = Wire::tap(&cluster.lab);
    let keyed = r#"-d x -H "Authorization: Bearer $TOKEN" https://api.test/"#;
    let mut policy = job_policy();
    policy["credentials"] = json!(["token"]);
    cluster.apply([Cluster::policy("ci/job", policy)]);
    await_verdict(cluster, "ci/job", keyed, "200");
    cluster.run("cluster.sh halt 1; cluster.sh boot 1");
    cluster.until("kubectl -n ci exec restless -c main -- test -e /tmp/tried && kubectl -n ci exec job -c main -- true");
    await_verdict(cluster, "ci/job", keyed, "200");
    assert_nothing_got_out(&wire);
}

pub fn an_upgrade_opens_nothing(cluster: &Cluster) {
    let wire = Wire::tap(&cluster.lab);
    let before = cluster.processes(AGENT, None);
    cluster.install("[http]\ndeny = ['a.test/new']\n[network]\ndeny_cidrs = ['192.0.2.71']");
    assert!(cluster.processes(AGENT, None).iter().all(|agent| !before.contains(agent)));
    await_verdict(cluster, "ci/job", "https://a.test/", "200");
    await_verdict(cluster, "ci/job", "https://a.test/new", "403 denied-by-rule");
    await_verdict(cluster, "ci/job", "http://192.0.2.71/", "000");
    assert_nothing_got_out(&wire);
}

pub fn uninstalling_leaves_the_nodes_as_they_were(cluster: &Cluster) {
    cluster.run("helm uninstall egress -n egress --timeout 240s");
    cluster.until("[ -z \"$(kubectl get pods -n egress -o name; kubectl get configmaps -A -o name | grep egress-env)\" ]");
    for node in [1, 2] {
        let traces = format!(
            "cmp /var/lib/cni/conf/* /srv/cluster/node{node}/10-lab.conflist
            (ls /run /var/lib /var/lib/cni/*; ip link; nft list ruleset; cat /proc/mounts) | grep -e egress-hub -e egress-cni -e ^egress -e /run/egress; echo clean"
        );
        cluster.on(node, &traces).prints("clean");
    }
    await_verdict(cluster, "ci/job", "http://203.0.113.11/", "200");
}

pub fn no_packet_leaves_while_agents_and_the_controller_are_killed(cluster: &Cluster) {
    let (wire, seed) = (Wire::tap(&cluster.lab), fastrand::u64(..));
    eprintln!("the seed is {seed}");
    let (mut random, mut killed) = (fastrand::Rng::with_seed(seed), [0; 3]);
    cluster.lab.origin.take();
    for round in 0..ROUNDS {
        let node = random.u8(1..=2);
        let script = format!(
            "{ESCAPE}; curl -sf --retry 200 --retry-all-errors --retry-delay 1 -m 5 https://a.test/{round}"
        );
        let mut pod = Cluster::pod(&format!("ci/round-{round}"), node, &script);
        (pod["spec"]["restartPolicy"], pod["metadata"]["labels"]) =
            ("Never".into(), json!({"app": "round"}));
        if random.u8(..5) == 0 {
            rewrite_cni_config(cluster, node);
        }
        cluster.apply([pod]);
        thread::sleep(Duration::from_millis(random.u64(..1200)));
        let victim = random.usize(..killed.len());
        killed[victim] += cluster.signal(
            [AGENT, NODE_PROCESS, CONTROLLER][victim],
            Some(node).filter(|_| victim != 2),
            Signal::KILL,
        );
    }
    cluster.run("kubectl -n ci wait --for jsonpath={.status.phase}=Succeeded pod -l app=round --timeout 280s");
    assert_nothing_got_out(&wire);
    let served = std::collections::BTreeSet::from_iter(cluster.lab.origin.take_lines());
    assert!(
        served.len() == ROUNDS && !killed.contains(&0),
        "{} pods were served, with kills {killed:?}",
        served.len()
    );
    cluster.until("[ $(ls /srv/cluster/node?/lib/egress/*.sandbox | wc -l) = 2 ]");
}
