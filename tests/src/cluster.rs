//! A real Kubernetes cluster of two nodes, inside a lab. `cluster.sh` has its addresses.

use crate::{Command, Lab, TOOLS, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use std::{fs, thread, time::Duration};

const CHART: &str = "/opt/tools/staged/deploy/helm/egress";
/// Each call of kubectl takes a tenth of a second of CPU.
const POLLING_PAUSE: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Cluster {
    pub lab: Lab,
    cni: &'static str,
    proxy_mode: &'static str,
}

impl Cluster {
    /// Returns once both nodes are ready.
    pub fn start(cni: &'static str, proxy_mode: &'static str) -> Self {
        let cluster = Self { lab: Lab::new(), cni, proxy_mode };
        cluster.lab.write("/srv/cluster/cluster.sh", include_str!("cluster.sh"));
        cluster.run("chmod +x /srv/cluster/cluster.sh; cluster.sh control; cluster.sh boot 1; cluster.sh boot 2");
        cluster.until("kubectl get serviceaccount default && kubectl wait --for condition=Ready node/node1 node/node2 --timeout 60s");
        cluster
    }

    /// Installs or upgrades the chart, and returns once all of it runs.
    pub fn install(&self, config: &str) {
        let values = json!({"config": config, "sharedServices": ["default/near"], "imagePullSecrets": ["pull"], "cni": {"confDir": "/var/lib/cni/conf", "binDir": "/var/lib/cni/bin"}});
        self.lab.write("values.json", values.to_string());
        self.lab.write("root.crt", self.lab.pki.root_pem());
        self.run(&format!(
            "helm upgrade --install egress {CHART} -n egress --create-namespace --set image=lab.test/egress:1 --set-file upstreamCa=root.crt -f values.json
            kubectl -n egress rollout status deployment/egress-controller --timeout 240s
            kubectl -n egress rollout status daemonset/egress-node --timeout 240s"
        ));
    }

    /// A script of the admin's, which ends at the first failure.
    pub fn sh(&self, script: &str) -> Command {
        let path = format!(
            "/srv/cluster:{TOOLS}/staged/deploy:{TOOLS}/kubernetes/bin:{TOOLS}/cluster/usr/bin:/usr/sbin:/usr/bin"
        );
        (self
            .lab
            .sh(&format!("set -e; {script}"))
            .env("PATH", &path)
            .env("KUBECONFIG", "/srv/cluster/admin.conf"))
        .env("CGROUP", &self.lab.node.cgroup.display().to_string())
        .env("CNI", self.cni)
        .env("PROXY", self.proxy_mode)
    }

    /// Returns what it prints. It must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let output = self.sh(script).start().with_patience(PATIENCE).finish();
        assert!(output.status.success(), "{script}\n{}\n{}", output.stdout, output.stderr);
        output.stdout.trim().into()
    }

    /// Runs a script until it succeeds.
    #[track_caller]
    pub fn until(&self, script: &str) {
        eventually(script, || {
            self.sh(script).output().status.success() || (thread::sleep(POLLING_PAUSE), false).1
        });
    }

    pub fn on(&self, node: u8, script: &str) -> Command {
        self.sh(&format!(r#"exec cluster.sh on {node} "$1""#)).argument(script)
    }

    /// `pod` is `NAMESPACE/NAME`.
    pub fn exec(&self, pod: &str, script: &str) -> Command {
        let (namespace, name) = pod.split_once('/').unwrap();
        self.sh(&format!(r#"exec kubectl exec -n {namespace} {name} -c main -- sh -c "$1""#))
            .argument(script)
    }

    pub fn try_apply(&self, objects: impl IntoIterator<Item = Value>) -> Command {
        self.lab.write(
            "objects.json",
            json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)})
                .to_string(),
        );
        self.sh("kubectl apply -f objects.json")
    }

    #[track_caller]
    pub fn apply(&self, objects: impl IntoIterator<Item = Value>) {
        self.try_apply(objects).succeeds();
    }

    /// Makes a namespace whose label names the policy `job`, and waits until pods can be made in it.
    pub fn confining_namespace(&self, name: &str, policy: Value) {
        self.run(&format!("kubectl create namespace {name}; kubectl label namespace {name} egress.internal/policy=job"));
        self.apply([Self::policy(&format!("{name}/job"), policy)]);
        self.until(&format!("kubectl -n {name} get serviceaccount/default configmap/egress-env"));
    }

    /// An object that is named as `NAMESPACE/NAME`.
    pub fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
        let (namespace, name) = name.split_once('/').unwrap();
        json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": namespace, "name": name, "labels": {"app": name}}, "spec": spec})
    }

    pub fn policy(name: &str, spec: Value) -> Value {
        Self::object("egress.internal/v1alpha1", "EgressPolicy", name, spec)
    }

    /// Its one container has busybox and curl.
    pub fn pod(name: &str, node: u8, script: &str) -> Value {
        let container =
            json!({"name": "main", "image": "lab.test/tools:1", "command": ["sh", "-c", script]});
        let spec = json!({"nodeName": format!("node{node}"), "terminationGracePeriodSeconds": 1, "containers": [container]});
        Self::object("v1", "Pod", name, spec)
    }

    /// The processes whose command line ends with these words, on both nodes or on one.
    pub fn processes(&self, words: &str, node: Option<u8>) -> Vec<u32> {
        let read =
            |pid: u32, file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let pids = self.lab.node.processes().into_iter().map(|(pid, _)| pid);
        pids.filter(|pid| read(*pid, "cmdline").replace('\0', " ").trim_end().ends_with(words))
            .filter(|pid| {
                node.is_none_or(|node| read(*pid, "cgroup").contains(&format!("/node{node}/")))
            })
            .collect()
    }

    /// Returns how many of those it has reached.
    pub fn signal(&self, words: &str, node: Option<u8>, signal: Signal) -> usize {
        let pids =
            self.processes(words, node).into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
        pids.filter(|pid| kill_process(*pid, signal).is_ok()).count()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            let report = "kubectl get pods -A -o wide | head -40; kubectl get events -A --field-selector type=Warning | tail -20
                tail -n 12 /srv/cluster/node?/log/pods/egress_*/*/*.log /srv/cluster/log/node?; tail -qn 3 /srv/cluster/log/*";
            eprintln!(
                "{}",
                self.sh(&format!("set +e; ({report}) 2>&1 | cut -c-400")).output().stdout
            );
        }
    }
}
