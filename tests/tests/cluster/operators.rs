//! What an operator sees of a pod, and does about it.

use super::*;

pub fn records_metrics_and_events_name_the_pod(cluster: &Cluster) {
    cluster.apply([Cluster::pod("ci/noisy", 2, "for n in $(seq 30); do curl -s https://n$n.test/; done; curl -s https://a.test/last; exec sleep 600")]);
    let logs = "kubectl -n egress logs -l app.kubernetes.io/component=node --tail -1 | grep";
    cluster.until(&format!("{logs} /last"));
    let record: Value = serde_json::from_str(&cluster.run(&format!("{logs} /last"))).unwrap();
    assert_eq!(
        ["namespace", "pod", "container", "host", "verdict"].map(|field| &record[field]),
        ["ci", "noisy", "main", "a.test", "allow"]
    );

    let metrics = cluster
        .run("curl -sf 192.0.2.12:9466/metrics | tee metrics; promtool check metrics <metrics");
    assert!(metrics.contains(r#"egress_pod_decisions_total{container="main",namespace="ci",pod="noisy",verdict="deny"} "#), "{metrics}");

    let events = "kubectl -n ci get events --field-selector involvedObject.name=noisy,reason=EgressDenied -o custom-columns=:.message --no-headers";
    cluster.until(&format!("{events} | grep n5.test"));
    let events = cluster.run(events);
    assert!(
        events.contains("refused GET n1.test:443 from container main: host-not-listed")
            && events.lines().count() < 10,
        "{events}"
    );
    cluster.run("kubectl -n ci delete pod/noisy --wait=false");
}

pub fn commands_work_from_the_operators_machine(cluster: &Cluster) {
    let egress = |arguments: &str| cluster.run(&format!("kubectl egress -n ci {arguments}"));
    assert!(egress("flows job").contains("db.test"));
    assert!(egress("logs job --denied").contains("banned.test"));
    assert!(egress("status job").contains("cache.ci.svc.cluster.local=192.0.2.71:80"));
    let verified = egress("verify job");
    assert!(verified.contains("an allowed request passes"), "{verified}");

    let mut policy = job_policy();
    policy["mode"] = "ask".into();
    cluster.apply([Cluster::policy("ci/job", policy)]);
    cluster.until("kubectl egress -n ci status job | grep asking");
    let waiting = cluster.exec("ci/job", &format!("{VERDICT} -m 60 https://asked.test/")).start();
    cluster.until("kubectl egress -n ci pending job | grep asked.test");
    let pending: Value = serde_json::from_str(&egress("pending job --json")).unwrap();
    egress(&format!("approve job {} --once", pending[0]["id"].as_str().unwrap()));
    assert_eq!(waiting.line(), "200");
    cluster.apply([Cluster::policy("ci/job", job_policy())]);
}
