//! Policies, labels and keys that change under running pods.

use super::*;

pub fn a_change_or_a_new_label_applies_to_a_running_pod(cluster: &Cluster) {
    await_verdict(cluster, "ci/job", "https://b.test/", "403 host-not-listed");
    cluster.apply([Cluster::policy("ci/other", json!({"http": {"read": ["b.test"]}}))]);
    for (label, verdict) in [
        ("=other", "200"),
        ("=missing", "403 denied-by-rule"),
        ("-", "403 host-not-listed"),
        ("=", "403 denied-by-rule"),
    ] {
        cluster
            .run(&format!("kubectl -n ci label --overwrite pod/job egress.internal/policy{label}"));
        await_verdict(cluster, "ci/job", "https://b.test/", verdict);
    }
    cluster.run("kubectl -n ci label pod/job egress.internal/policy-");
    await_verdict(cluster, "ci/job", "https://a.test/", "200");

    // A pod that is older than its label has no CA, but is confined all the same.
    cluster.apply([Cluster::policy("default/late", json!({"http": {"read": ["a.test"]}}))]);
    cluster.run("kubectl label pod/far egress.internal/policy=late");
    await_verdict(cluster, "default/far", "http://203.0.113.11/", "403 host-not-listed");
    await_verdict(cluster, "default/far", "http://a.test/", "200");
    cluster.run("kubectl label pod/far egress.internal/policy-");
    await_verdict(cluster, "default/far", "http://203.0.113.11/", "200");

    // So is one that is older than its namespace's label. One on the node's network is reported.
    let mut on_host = Cluster::pod("default/on-host", 2, "exec sleep 600");
    on_host["spec"]["hostNetwork"] = true.into();
    cluster.apply([on_host]);
    cluster.run("kubectl label namespace default egress.internal/policy=late");
    await_verdict(cluster, "default/far", "http://203.0.113.11/", "403 host-not-listed");
    cluster.until("kubectl get events --field-selector reason=EgressRefused | grep 'pod/on-host.*not confined'");
    cluster.run("kubectl label namespace default egress.internal/policy-; kubectl delete pod/on-host --wait=false");
    for pod in ["default/far", "default/near"] {
        await_verdict(cluster, pod, "http://203.0.113.11/", "200");
    }

    // The admin's denies hold in every mode, and for tunnels.
    cluster.apply([Cluster::policy("ci/job", json!({"mode": "learn", "tcp": ["banned.test:80"]}))]);
    await_verdict(cluster, "ci/job", "https://b.test/", "200");
    cluster.lab.origin.take();
    cluster.exec("ci/job", "for url in https://banned.test http://banned.test http://169.254.77.1; do ! curl -sfm 5 $url || exit; done").succeeds();
    assert!(cluster.lab.origin.take().is_empty());
    cluster.apply([Cluster::policy("ci/job", job_policy())]);
    assert_eq!(
        cluster.run(
            "kubectl -n ci get pod/job -o jsonpath='{.status.containerStatuses[0].restartCount}'"
        ),
        "0"
    );
}

pub fn an_invalid_policy_is_reported_and_opens_nothing(cluster: &Cluster) {
    let mut policy = job_policy();
    policy["http"]["denyy"] = json!(["a.test/secret"]);
    cluster.apply([Cluster::policy("ci/job", policy)]);
    let said = cluster.run("kubectl -n ci wait --for condition=Ready=False egresspolicy/job --timeout 60s; kubectl -n ci get egresspolicy/job");
    assert!(said.contains("did you mean `deny`"), "{said}");
    await_verdict(cluster, "ci/job", "https://a.test/", "403 denied-by-rule");
    await_verdict(cluster, "ci/job", "http://192.0.2.71/", "000");
    cluster.apply([Cluster::policy("ci/job", job_policy())]);
    await_verdict(cluster, "ci/job", "https://a.test/", "200");
}

pub fn a_key_goes_only_to_its_pods_node_and_can_be_rotated(cluster: &Cluster) {
    let keyed = r#"-d x -H "Authorization: Bearer $TOKEN" https://api.test/"#;
    let last_key = || {
        cluster
            .lab
            .origin
            .take()
            .pop()
            .and_then(|seen| seen.header("authorization").map(String::from))
    };
    let keys_on =
        |node| cluster.on(node, "ls /run/egress/keys | wc -l").succeeds().stdout.trim().to_owned();
    await_verdict(cluster, "ci/job", keyed, "403 host-not-listed");
    assert_eq!([1, 2].map(keys_on), ["0", "0"]);

    let policy = json!({"credentials": ["token"]});
    cluster.apply(["ci/keyed", "default/keyed"].map(|name| Cluster::policy(name, policy.clone())));
    cluster.run("kubectl -n ci label pod/job egress.internal/policy=keyed");
    await_verdict(cluster, "ci/job", keyed, "200");
    assert_eq!(last_key(), Some(format!("Bearer {CANARY}")));
    assert_eq!([1, 2].map(keys_on), ["1", "0"]);
    // The lab fails any output that has the key.
    cluster.exec("ci/job", "env; cat /run/egress/trust/*.crt >/dev/null").succeeds();
    cluster.run("kubectl get pods,configmaps,egresspolicies,egresscredentials,events -A -o yaml");
    cluster.run("kubectl wait --for condition=ResolvedRefs=False egresspolicy/keyed --timeout 60s");

    cluster.run(r#"kubectl -n egress patch secret token -p '{"stringData": {"key": "the-second-key-0123456789"}}'"#);
    egress_lab::eventually("the new key is used", || {
        await_verdict(cluster, "ci/job", keyed, "200");
        last_key().as_deref() == Some("Bearer the-second-key-0123456789")
    });
    cluster.run("kubectl -n ci label pod/job egress.internal/policy-");
    egress_lab::eventually("the node has no key", || keys_on(1) == "0");

    let may = |account: &str, what: &str| {
        cluster
            .sh(&format!("kubectl auth can-i {what} --as system:serviceaccount:egress:{account}"))
            .output()
            .status
            .success()
    };
    assert!(
        may("egress-controller", "list secrets -n egress")
            && !may("egress-controller", "list secrets -n ci")
    );
    assert!(!may("egress-node", "get secrets -n egress") && !may("egress-node", "list pods -A"));
    let ask = "controller=$(kubectl -n egress get pod -l app.kubernetes.io/component=controller -o jsonpath='{.items[0].status.podIP}')
        for token in '-n egress egress-node' '-n egress egress-node --audience egress-controller' '-n ci default --audience egress-controller'; do
            curl -sko /dev/null -w '%{http_code}\n' -H \"Authorization: Bearer $(kubectl create token $token)\" https://$controller:8443/v1/assignment
        done";
    cluster.sh(ask).prints("403\n403\n403");
}
