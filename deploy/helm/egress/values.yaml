# The image that `cargo xtask image` has built, by the name under which the nodes can pull it.
image: ""
imagePullPolicy: IfNotPresent
# The names of Secrets in this namespace, for egress's own pods.
imagePullSecrets: []

# The text of egress.toml. Its `deny` and `deny_cidrs` bind every policy.
config: ""

# Roots to trust for origins besides the public ones, in PEM.
upstreamCa: ""

# Each NAMESPACE/NAME of a Service that the policies of other namespaces may list.
sharedServices: []

clusterDomain: cluster.local

# The directories of the nodes' container runtime.
cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin

node:
  # On each node's own address, for metrics and the health check.
  port: 9466
  resources:
    requests: {cpu: 50m, memory: 128Mi}

controller:
  resources:
    requests: {cpu: 20m, memory: 64Mi}
