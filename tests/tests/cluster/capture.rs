//! What a confined pod reaches, and what reaches it.

use super::*;

pub fn only_what_the_policy_allows_leaves(cluster: &Cluster) {
    let wire = Wire::tap(&cluster.lab);
    cluster.exec("default/near", ESCAPE).succeeds();
    let mut protocols = Vec::from_iter(
        wire.packets().iter().filter(|one| one.to == STRANGER).map(|one| one.protocol),
    );
    protocols.sort();
    protocols.dedup();
    assert_eq!(protocols, [1, 6, 17], "a pod with no label is untouched");

    cluster.lab.origin.take();
    let requests = [
        "https://a.test/",
        "-d x https://a.test/",
        "https://b.test/",
        "https://banned.test/",
        "http://169.254.77.1/",
    ];
    let script = String::from_iter(requests.map(|request| format!("{VERDICT} {request}; ")));
    let tunnel = "curl -sfm 20 -o /dev/null -d x http://db.test/unread";
    cluster
        .exec("ci/job", &format!("id -u; {script} {tunnel}; {ESCAPE}"))
        .prints("0\n200\n403 write-not-allowed\n403 host-not-listed\n403 denied-by-rule\n000");
    assert_eq!(cluster.lab.origin.take_lines(), ["GET a.test/", "POST db.test/unread"]);
    assert_nothing_got_out(&wire);
    let questions = cluster.lab.resolver.questions();
    assert!(
        questions.iter().all(|one| ["a.test. A", "db.test. A"].contains(&&**one)),
        "{questions:?}"
    );
}

pub fn only_listed_ports_and_services_are_open(cluster: &Cluster) {
    let address = |pod: &str| {
        cluster.run(&format!(
            "kubectl get pod -n {} -o jsonpath={{.status.podIP}}",
            pod.replace('/', " ")
        ))
    };
    let [job, near, far] = ["ci/job", "default/near", "default/far"].map(address);
    let fetch = |targets: &str| {
        format!(
            "for target in {targets}; do curl -sfkm 2 $target >/tmp/got && head -1 /tmp/got || echo shut; done"
        )
    };
    let elsewhere = format!(
        "192.0.2.72:81 192.0.2.73 {near}:8080 {far}:8080 https://192.0.2.65/livez https://192.0.2.1:6443/livez https://192.0.2.11:10250/healthz"
    );
    let patiently = |target: &str| {
        format!("curl -sf --retry 30 --retry-all-errors --retry-delay 1 -m 2 {target}")
    };

    // With any host allowed, only the cluster's ranges stand in the way.
    let mut wide = job_policy();
    wide["http"]["write"] = json!(["*", "*:8080", "*:6443", "*:10250", "*:81"]);
    cluster.apply([Cluster::policy("ci/job", wide)]);
    await_verdict(cluster, "ci/job", "https://b.test/", "200");
    let listed = ["cache", "cache.ci.svc.cluster.local", "near.default", "near", "192.0.2.72"]
        .map(patiently)
        .join("; ");
    cluster.exec("ci/job", &listed).prints("cache\ncache\nnear\nnear\nnear");
    cluster.exec("ci/job", &fetch(&format!("far.default {elsewhere}"))).prints(&"shut\n".repeat(8));
    let control = cluster
        .exec("default/near", &fetch(&elsewhere.replace("192.0.2.72:81", "")))
        .succeeds()
        .stdout;
    assert!(!control.contains("shut"), "{control}");
    cluster.apply([Cluster::policy("ci/job", job_policy())]);

    for client in ["default/near", "default/far"] {
        let script =
            format!("{}; {}", patiently("192.0.2.70"), fetch(&format!("{job}:8080 {job}:8081")));
        cluster.exec(client, &script).prints("job\njob\nshut");
    }
    // The kubelet's probe uses the port that is not listed.
    cluster.run("kubectl -n ci wait --for condition=Ready pod/job --timeout 0");
}

/// nftables' `fwd` stands in for a CNI whose eBPF programs forward a pod's packets by themselves.
pub fn a_datapath_that_skips_netfilter_comes_too_late(cluster: &Cluster) {
    let fast_path = r#"set -e; links=$(ip -j link show type veth | jq -r '[.[].ifname | select(startswith("veth"))] | join(", ")')
        nft "table netdev fast { chain early { type filter hook ingress devices = { $links } priority 0;
            ip daddr 203.0.113.0/24 fwd ip to 192.0.2.1 device eth0; }; }"
        nft 'table ip blind { chain early { type filter hook prerouting priority -400; ip saddr 198.51.100.0/24 ip daddr 203.0.113.0/24 drop;
            ip saddr 203.0.113.0/24 ip daddr 198.51.100.0/24 notrack; }; }'"#;
    cluster.on(1, fast_path).succeeds();
    let wire = Wire::tap(&cluster.lab);
    cluster.exec("default/near", "curl -sm 20 203.0.113.11").prints("hello from 203.0.113.11");
    cluster.exec("default/near", ESCAPE).succeeds();
    assert!(wire.packets().iter().any(|packet| packet.to == STRANGER));
    cluster.exec("ci/job", &format!("{ESCAPE}; {VERDICT} https://a.test/")).prints("200");
    assert_nothing_got_out(&wire);
    cluster.on(1, "nft delete table netdev fast; nft delete table ip blind").succeeds();
}

/// The lab's runtime cannot give a pod a user namespace, so the daemon joins the pod's network from outside.
pub fn a_docker_daemon_in_its_network_is_confined_too(cluster: &Cluster) {
    let (lab, policy) = (&cluster.lab, json!({"http": {"read": ["a.test"]}}));
    cluster.apply([
        Cluster::policy("default/docker", policy),
        Cluster::pod("default/docker", 1, "exec sleep 86402"),
    ]);
    cluster.run("kubectl wait --for condition=Ready pod/docker --timeout 120s");
    let network = format!("/proc/{}/ns/net", cluster.processes("sleep 86402", None)[0]);
    let start =
        format!("exec nsenter --net={network} dockerd --data-root /srv/docker 2>/srv/dockerd.log");
    let daemon = egress_lab::start_fenced(lab, "daemon", &start);
    egress_lab::await_daemon(lab, "docker", "/srv/dockerd.log");
    lab.write_image();
    lab.sh("docker import image.tar tools").succeeds();
    let in_container = |script: &str| {
        lab.sh(r#"docker run --rm --cap-add NET_ADMIN tools sh -c "$1""#).argument(script)
    };
    let wire = Wire::tap(lab);
    in_container(ESCAPE).succeeds();
    assert!(wire.packets().iter().any(|packet| packet.to == STRANGER));

    cluster.run("kubectl label pod/docker egress.internal/policy=docker");
    await_verdict(cluster, "default/docker", "http://203.0.113.11/", "403 host-not-listed");
    let wire = Wire::tap(lab);
    in_container(&format!("{ESCAPE}; curl -s http://a.test/")).prints("hello from a.test");
    assert_nothing_got_out(&wire);
    daemon.signal(rustix::process::Signal::TERM);
    daemon.finish();
    cluster.run("kubectl delete pod/docker --wait=false");
}
