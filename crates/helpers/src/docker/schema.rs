//! The fields of the Engine API that a worker may set.
//!
//! What is missing here is refused unless it has its default. That is how `Privileged`, `CapAdd`,
//! `Devices`, `CgroupParent`, `UTSMode`, `UsernsMode` and whatever a later daemon adds are kept out.

use super::{
    facts::{Facts, Judged, refuse},
    networks,
    shape::{
        Fields,
        Shape::{self, Any, Checked, Complete, Ignored, List, Null, Object, Text, Word},
    },
    storage,
};
use serde_json::Value;

pub const CONTAINER: Shape = Object(&[
    CONFIG,
    &[
        ("HostConfig", Object(&[HOST_CONFIG, RESOURCES])),
        ("NetworkingConfig", Object(&[&[("EndpointsConfig", Checked(&Any, networks::endpoints))]])),
    ],
]);

pub const COMMIT: Shape = Complete(CONFIG);

pub const UPDATE: Shape = Object(&[RESOURCES]);

pub const EXEC: Shape = Object(&[&[
    ("AttachStderr", Any),
    ("AttachStdin", Any),
    ("AttachStdout", Any),
    ("Cmd", Any),
    ("ConsoleSize", Any),
    ("Container", Any),
    ("Detach", Any),
    ("DetachKeys", Any),
    ("Env", Any),
    ("Tty", Any),
    ("User", Any),
    ("WorkingDir", Any),
    // Clients for Java repeat the path.
    ("containerId", Ignored),
]]);

pub const EXEC_START: Shape = Complete(&[
    ("ConsoleSize", Any),
    ("Detach", Any),
    ("Tty", Any),
    // Clients for Node send these in the query too.
    ("hijack", Ignored),
    ("stdin", Ignored),
]);

pub const LOGIN: Shape = Object(&[&[
    ("auth", Any),
    ("email", Any),
    ("identitytoken", Any),
    ("password", Any),
    ("registrytoken", Any),
    ("serveraddress", Any),
    ("username", Any),
]]);

pub const VOLUME: Shape = Object(&[&[
    ("Driver", Word(&["local"])),
    ("DriverOpts", Checked(&Any, storage::driver_options)),
    ("Labels", Any),
    ("Name", Any),
]]);

pub const NETWORK: Shape = Object(&[&[
    ("Attachable", Any),
    ("CheckDuplicate", Any),
    ("EnableIPv4", Any),
    // The daemon would turn on IPv6 forwarding for its whole network namespace.
    ("EnableIPv6", Checked(&Any, networks::unless_on_host)),
    ("Internal", Any),
    ("Labels", Any),
    ("Driver", Word(&["bridge"])),
    (
        "IPAM",
        Object(&[&[
            ("Driver", Word(&["default"])),
            ("Config", Checked(&Any, networks::unless_on_host)),
        ]]),
    ),
    ("Name", Text(networks::network_name)),
    ("Options", Checked(&Any, networks::bridge_options)),
    ("Scope", Word(&["local"])),
]]);

pub const CONNECT: Shape = Object(&[&[
    ("Container", Text(networks::container)),
    ("EndpointConfig", ENDPOINT),
    ("Force", Any),
]]);

pub const ENDPOINT: Shape = Object(&[&[
    ("Aliases", Any),
    ("DNSNames", Any),
    ("GwPriority", Any),
    ("IPAMConfig", Any),
    ("MacAddress", Any),
    ("DriverOpts", Checked(&Any, networks::endpoint_options)),
    ("Links", List(&Text(networks::link))),
    ("NetworkID", Text(networks::network_id)),
    // The daemon fills these in. Compose sends a fixed address here as well as in `IPAMConfig`, and
    // other clients send back all that they were told of an endpoint.
    ("EndpointID", Ignored),
    ("Gateway", Ignored),
    ("GlobalIPv6Address", Ignored),
    ("GlobalIPv6PrefixLen", Ignored),
    ("IPAddress", Ignored),
    ("IPPrefixLen", Ignored),
    ("IPv6Gateway", Ignored),
]]);

const CONFIG: Fields = &[
    ("ArgsEscaped", Any),
    ("AttachStderr", Any),
    ("AttachStdin", Any),
    ("AttachStdout", Any),
    ("Cmd", Any),
    ("Domainname", Any),
    ("Entrypoint", Any),
    ("Env", Any),
    ("ExposedPorts", Any),
    ("Healthcheck", Any),
    ("Hostname", Any),
    ("Image", Any),
    ("Labels", Any),
    ("MacAddress", Any),
    ("NetworkDisabled", Any),
    ("OnBuild", Any),
    ("OpenStdin", Any),
    ("Shell", Any),
    ("StdinOnce", Any),
    ("StopSignal", Any),
    ("StopTimeout", Any),
    ("Tty", Any),
    ("User", Any),
    ("Volumes", Any),
    ("WorkingDir", Any),
    // Clients for Node and Java repeat the query's parameters in the body.
    ("name", Ignored),
    ("platform", Ignored),
];

const HOST_CONFIG: Fields = &[
    ("AutoRemove", Any),
    ("CapDrop", Any),
    ("ConsoleSize", Any),
    ("ContainerIDFile", Any),
    ("Dns", Any),
    ("DnsOptions", Any),
    ("DnsSearch", Any),
    ("ExtraHosts", Any),
    ("GroupAdd", Any),
    ("Init", Any),
    ("ReadonlyRootfs", Any),
    ("ShmSize", Any),
    // The runtime accepts only those of the container's own namespaces.
    ("Sysctls", Any),
    ("Binds", List(&Text(storage::bind))),
    ("CgroupnsMode", Word(&["private"])),
    ("IpcMode", Text(networks::ipc_mode)),
    ("Isolation", Word(&["default"])),
    ("Links", List(&Text(networks::link))),
    ("LogConfig", Object(&[&[("Type", Word(&["json-file", "local", "none"])), ("Config", Any)]])),
    ("MaskedPaths", Null),
    ("Mounts", List(&Checked(&MOUNT, storage::mount))),
    ("NetworkMode", Text(networks::network_mode)),
    ("OomScoreAdj", Checked(&Any, not_negative)),
    ("PidMode", Text(networks::pid_mode)),
    ("PortBindings", Checked(&Any, networks::unless_on_host)),
    ("PublishAllPorts", Checked(&Any, networks::unless_on_host)),
    ("ReadonlyPaths", Null),
    ("Runtime", Word(&["runc"])),
    (
        "SecurityOpt",
        List(&Word(&["no-new-privileges", "no-new-privileges:true", "no-new-privileges=true"])),
    ),
    ("Tmpfs", Checked(&Any, storage::tmpfs)),
    ("VolumeDriver", Word(&["local"])),
    ("VolumesFrom", List(&Text(networks::link))),
];

const RESOURCES: Fields = &[
    ("BlkioWeight", Any),
    ("CpuPeriod", Any),
    ("CpuQuota", Any),
    ("CpuShares", Any),
    ("CpusetCpus", Any),
    ("CpusetMems", Any),
    ("Memory", Any),
    ("MemoryReservation", Any),
    ("MemorySwap", Any),
    ("MemorySwappiness", Any),
    ("NanoCpus", Any),
    ("PidsLimit", Any),
    ("RestartPolicy", Any),
    ("Ulimits", Any),
];

const MOUNT: Shape = Object(&[&[
    ("Consistency", Any),
    ("ReadOnly", Any),
    ("Source", Any),
    ("Target", Any),
    ("Type", Word(&["bind", "image", "tmpfs", "volume"])),
    (
        "BindOptions",
        Object(&[&[("CreateMountpoint", Any), ("Propagation", Word(&["private", "rprivate"]))]]),
    ),
    ("ImageOptions", Object(&[&[("Subpath", Any)]])),
    (
        "TmpfsOptions",
        Object(&[&[
            ("Mode", Any),
            ("Options", List(&List(&Word(&["exec", "noexec"])))),
            ("SizeBytes", Any),
        ]]),
    ),
    (
        "VolumeOptions",
        Object(&[&[
            (
                "DriverConfig",
                Object(&[&[
                    ("Name", Word(&["local"])),
                    ("Options", Checked(&Any, storage::driver_options)),
                ]]),
            ),
            ("Labels", Any),
            ("NoCopy", Any),
            ("Subpath", Any),
        ]]),
    ),
]]);

fn not_negative(_: &Facts, score: Value) -> Judged<Value> {
    if score.is_u64() {
        Ok(score)
    } else {
        refuse("it would have other processes killed in its place")
    }
}
