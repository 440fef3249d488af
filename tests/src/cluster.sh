#!/bin/bash
# A Kubernetes cluster on the lab's node, which becomes its control plane and its router.
#
#   cluster.sh control      starts etcd, the API server, the controllers and the scheduler
#   cluster.sh boot N       starts the worker node N, with $CNI as its plugin and $PROXY as kube-proxy's mode
#   cluster.sh halt N       cuts its power
#   cluster.sh on N SCRIPT  runs a script there
#
# The machines are in 192.0.2.0/26, Services in 192.0.2.64/26 and pods in 198.51.100.0/24. None of
# these is among egress's built-in ranges, so the tests show that it learns them from the cluster.
set -euo pipefail
cd /srv/cluster
readonly CONTROL=192.0.2.1 SERVICES=192.0.2.64/26 PODS=198.51.100.0/24

address_of() { echo "192.0.2.$((10 + $1))"; }
pods_of() { echo "198.51.100.$((($1 - 1) * 128))/25"; }
daemon() { "${@:2}" >>"log/$1" 2>&1 </dev/null & }
retry() { for _ in $(seq 600); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done; "$@"; }

account() {
    local token=$RANDOM$RANDOM$RANDOM
    echo "$token,$2,$2,$3" >>tokens.csv
    jq -n --arg token "$token" --arg server "https://$CONTROL:6443" '{
        "current-context": "lab", contexts: [{name: "lab", context: {cluster: "lab", user: "lab"}}],
        clusters: [{name: "lab", cluster: {$server, "certificate-authority": "/srv/cluster/root.crt"}}],
        users: [{name: "lab", user: {$token}}]}' >"$1.conf"
}

control() {
    mkdir log
    sysctl -qw net.ipv4.ip_forward=1
    ip link add lan up type bridge
    ip address add $CONTROL/26 dev lan
    nft add table ip router
    nft add chain ip router out '{ type nat hook postrouting priority 100; }'
    nft add rule ip router out oifname wire masquerade
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout api.key -out root.crt -subj /CN=root 2>/dev/null
    openssl req -x509 -key api.key -CA root.crt -CAkey api.key -out api.crt -subj /CN=api \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:$CONTROL,IP:192.0.2.65" 2>/dev/null
    openssl genrsa -traditional -out accounts.key 2048
    account admin admin system:masters
    for n in 1 2; do
        account node$n system:node:node$n system:nodes
        ip route add "$(pods_of $n)" via "$(address_of $n)"
    done
    daemon etcd etcd --data-dir etcd --unsafe-no-fsync
    daemon api kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address $CONTROL --advertise-address $CONTROL \
        --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens.csv --authorization-mode Node,RBAC \
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer lab \
        --service-cluster-ip-range $SERVICES --allow-privileged --kubelet-preferred-address-types InternalIP \
        --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true
    local common=(--kubeconfig admin.conf --leader-elect=false --secure-port 0)
    retry curl -sf --cacert root.crt https://$CONTROL:6443/readyz
    daemon controllers kube-controller-manager "${common[@]}" --root-ca-file root.crt --service-account-private-key-file accounts.key \
        --flex-volume-plugin-dir /run/flex
    daemon scheduler kube-scheduler "${common[@]}"
}

boot() {
    mkdir -p "$CGROUP/node$1"
    daemon "node$1" sh -c 'echo $$ >"$0/cgroup.procs"; exec "$@"' "$CGROUP/node$1" \
        unshare --net --mount --pid --uts --ipc --cgroup --fork --mount-proc "$0" init "$1"
    retry test -e "node$1/is-fenced"
    ip link add "node$1" master lan up type veth peer eth0 netns "$(init_of "$1")"
}

halt() {
    ip link delete "node$1"
    echo 1 >"$CGROUP/node$1/cgroup.kill"
    retry find "$CGROUP/node$1" -depth -type d -exec rmdir {} +
    rm "node$1/is-fenced"
}

init_of() { while read -r pid; do grep -qP '^NSpid:.*\t1$' "/proc/$pid/status" && echo "$pid" && return; done <"$CGROUP/node$1/system/cgroup.procs"; }

on() { exec nsenter --target "$(init_of "$1")" --net --mount --pid --uts --wdns=/ sh -c "$2"; }

# The kubelet sets some of the whole machine's sysctls. Here it finds plain files that have those values already.
fence() {
    mount -t sysfs -o ro none /sys
    mount -t cgroup2 none /sys/fs/cgroup
    mount -t tmpfs -o mode=755 none /run
    mount --bind /dev/null /dev/kmsg
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" >"/run/${setting//\//-}"
        mount --bind "/run/${setting//\//-}" "/proc/sys/${setting%=*}"
    done
    if [ -w /proc/sys/kernel/hostname ]; then echo "the machine's sysctls are not fenced off" >&2; exit 1; fi
    mkdir /sys/fs/cgroup/system
    xargs -n1 </sys/fs/cgroup/cgroup.procs sh -c 'echo "$0" >/sys/fs/cgroup/system/cgroup.procs' 2>/dev/null || true
}

configure() {
    jq -n --arg type "$CNI" --arg subnet "$(pods_of "$1")" '{cniVersion: "1.0.0", name: "lab",
        plugins: [{$type, isGateway: true, ipam: {type: "host-local", $subnet, routes: [{dst: "0.0.0.0/0"}]}}]}' >"node$1/10-lab.conflist"
    cp "node$1/10-lab.conflist" /var/lib/cni/conf
    ln -s /opt/tools/cluster/usr/lib/cni/{"$CNI",host-local,loopback} /var/lib/cni/bin
    # The machine may have its controllers in cgroup v1, and then no limit can be set in the node's v2.
    cat >/var/lib/runc <<'END'
#!/bin/bash
if [[ " $* " =~ \ --bundle\ ([^ ]+) ]]; then
    config=${BASH_REMATCH[1]}/config.json
    unlimited=$(jq '.linux.resources |= {devices}' "$config") && echo "$unlimited" >"$config"
fi
exec /usr/sbin/runc "$@"
END
    chmod +x /var/lib/runc
    cat >/var/lib/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.test/tools:1"
disable_apparmor = true
restrict_oom_score_adj = true
cni = { conf_dir = "/var/lib/cni/conf", bin_dir = "/var/lib/cni/bin" }
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.BinaryName = "/var/lib/runc" }
END
    jq -n '{apiVersion: "kubelet.config.k8s.io/v1beta1", kind: "KubeletConfiguration",
        authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}, authorization: {mode: "AlwaysAllow"},
        featureGates: {KubeletInUserNamespace: true, KubeletCrashLoopBackOffMax: true}, crashLoopBackOff: {maxContainerRestartPeriod: "1s"},
        cgroupDriver: "cgroupfs", enforceNodeAllocatable: [], failSwapOn: false, localStorageCapacityIsolation: false,
        evictionHard: {"nodefs.available": "0%"}, imageGCHighThresholdPercent: 100, makeIPTablesUtilChains: false, maxPods: 120,
        volumePluginDir: "/run/flex", clusterDNS: ["192.0.2.74"], clusterDomain: "cluster.local"}' >/var/lib/kubelet.json
}

# Process 1 of a node.
init() {
    fence
    mkdir -p "node$1"/{lib/cni/{conf,bin},log}
    mount --bind "node$1/lib" /var/lib
    mount --bind "node$1/log" /var/log
    mount --make-rshared /
    hostname "node$1"
    [ -e /var/lib/kubelet.json ] || configure "$1"
    touch "node$1/is-fenced"
    retry ip link set eth0 up
    sysctl -qw net.ipv4.ip_forward=1
    ip -batch - <<END
link set lo up
address add $(address_of "$1")/26 dev eth0
route add $SERVICES dev eth0
route add $(pods_of $((3 - $1))) via $(address_of $((3 - $1)))
route add 203.0.113.0/24 via $CONTROL
route add 169.254.77.1 via $CONTROL
END
    daemon "containerd$1" containerd --config /var/lib/containerd.toml
    for image in /opt/tools/staged/*.tar; do retry ctr --namespace k8s.io images import "$image"; done
    retry curl -sf --cacert root.crt https://$CONTROL:6443/readyz
    daemon "kubelet$1" kubelet --config /var/lib/kubelet.json --kubeconfig "node$1.conf" --node-ip "$(address_of "$1")"
    daemon "proxy$1" kube-proxy --kubeconfig admin.conf --proxy-mode "$PROXY" --cluster-cidr $PODS --conntrack-max-per-core 0
    wait
}

"$@"
