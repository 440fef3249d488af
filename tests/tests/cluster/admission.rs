//! What admission adds to a pod, and what it refuses.

use super::*;

pub fn refuses_what_could_go_round(cluster: &Cluster) {
    let try_with = |namespace: &str, patch: &Value| {
        cluster
            .lab
            .write("pod.json", Cluster::pod(&format!("{namespace}/try"), 1, "true").to_string());
        let script = r#"kubectl patch --local -f pod.json -p "$1" -o json | kubectl create --dry-run=server -o json -f -"#;
        cluster.sh(script).argument(&patch.to_string()).output()
    };
    let container =
        |key: &str, value: Value| json!({"spec": {"containers": [{"name": "main", key: value}]}});
    for (patch, said) in [
        (json!({"spec": {"hostNetwork": true}}), "remove hostNetwork"),
        (json!({"spec": {"hostPID": true}}), "remove hostNetwork"),
        (json!({"spec": {"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}}), "a hostPath"),
        (container("securityContext", json!({"privileged": true})), "hostUsers: false"),
        (
            container("securityContext", json!({"capabilities": {"add": ["NET_ADMIN"]}})),
            "hostUsers: false",
        ),
        (
            container("livenessProbe", json!({"httpGet": {"host": "203.0.113.11", "port": 80}})),
            "a probe or a hook",
        ),
        (
            json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "second"}}}),
            "one network",
        ),
    ] {
        let refusal = try_with("ci", &patch).stderr;
        assert!(refusal.contains(said), "{patch}: {refusal}");
    }
    let host_network =
        |labels| json!({"metadata": {"labels": labels}, "spec": {"hostNetwork": true}});
    assert!(try_with("default", &host_network(json!({}))).status.success());
    assert!(
        try_with("default", &host_network(json!({"egress.internal/policy": "job"})))
            .stderr
            .contains("remove hostNetwork")
    );

    let mut in_user_namespace = container("securityContext", json!({"privileged": true}));
    in_user_namespace["spec"]["hostUsers"] = false.into();
    assert!(try_with("ci", &in_user_namespace).status.success());

    // No node has these two, so they stay pending.
    let [mut marked, plain] =
        ["default/marked", "default/plain"].map(|name| Cluster::pod(name, 9, "true"));
    marked["metadata"]["labels"] = json!({"egress.internal/policy": "job"});
    cluster.apply([marked, plain]);
    for (change, said) in [
        ("marked egress.internal/policy-", "keeps a policy"),
        ("plain egress.internal/policy=job", "is starting unconfined"),
    ] {
        let refusal = cluster.sh(&format!("kubectl label pod {change}")).output().stderr;
        assert!(refusal.contains(said), "{change}: {refusal}");
    }
    cluster.run("kubectl delete pods marked plain --force");

    let idle = |name| json!({"name": name, "image": "lab.test/tools:1", "command": ["true"]});
    let forged =
        try_with("ci", &json!({"spec": {"initContainers": [idle("first"), idle("egress-gate")]}}));
    let pod: Value = serde_json::from_str(&forged.stdout).expect(&forged.stderr);
    let inits = pod["spec"]["initContainers"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(inits.iter().map(|one| &one["image"])),
        ["lab.test/egress:1", "lab.test/tools:1"]
    );
    assert_eq!(inits[1]["envFrom"][0]["configMapRef"]["name"], "egress-env");
    for change in [
        "annotate pod/job egress.internal/confined-",
        "set image pod/job egress-gate=lab.test/tools:1",
    ] {
        let refusal = cluster.sh(&format!("kubectl -n ci {change}")).output().stderr;
        assert!(refusal.contains("a confined pod keeps"), "{change}: {refusal}");
    }
}

/// Its namespace has the strictest of Kubernetes's own standards for pods.
pub fn the_ci_runner_example_runs(cluster: &Cluster) {
    cluster.lab.resolver.point("api.github.com", egress_lab::address::ORIGIN);
    cluster.lab.origin.take();
    cluster.run(
        "kubectl -n egress create secret generic github --from-literal token=the-github-key-0123456789
        sed 's|registry.example.com/runner:1|lab.test/tools:1|' /opt/tools/staged/examples/kubernetes-ci.yaml | kubectl apply -f -
        kubectl -n runners wait --for condition=Complete job/build --timeout 120s",
    );
    let seen = cluster.lab.origin.take().pop().unwrap();
    assert_eq!(
        (&*seen.host, seen.header("authorization")),
        ("api.github.com", Some("Bearer the-github-key-0123456789"))
    );
    // Its sandbox ends with it.
    cluster.until("! grep -r runners /srv/cluster/node?/lib/egress-kube/pods && ! ls /srv/cluster/node?/lib/egress/runners.*.sandbox");
}
