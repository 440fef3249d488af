//! What the CNI plugin and the node that installs it agree on.

/// The plugin's `type`, and the name of its program.
pub const PLUGIN: &str = "egress-cni";

/// Admission gives this annotation to each pod that is to be confined.
pub const CONFINED: &str = "egress.internal/confined";

/// The capability by which containerd passes a pod's annotations.
pub const ANNOTATIONS: &str = "io.kubernetes.cri.pod-annotations";

/// On the node, it has a file for each confined pod, which is named by the pod's UID.
pub const PODS_DIRECTORY: &str = "/var/lib/egress-kube/pods";

/// Of the CNI specification. Earlier ones have no chains of plugins.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
