//! Each refusal, beside the nearest request that is allowed.

use super::*;
use crate::docker::facts::{Stop, gist};
use egress_ipc::docker::Scope;
use std::collections::HashMap;

fn own() -> Scope {
    Scope::Own { workspace: "/job".into() }
}

fn shared(bridges: &[&str]) -> Scope {
    Scope::Shared(Shared {
        sandbox: "job".parse().unwrap(),
        cgroups: Vec::new(),
        bridges: Some(bridges.iter().map(|bridge| bridge.parse().unwrap()).collect()),
        variables: [("SSL_CERT_FILE".into(), "/trust/bundle".into())].into(),
        trust: "/trust".into(),
    })
}

/// A daemon on which whatever is called `mine` is the sandbox's.
fn answer(question: &Question) -> Value {
    let labels = |name: &str| json!({LABEL: if name == "mine" { "job" } else { "other" }});
    match question {
        Question::Container(name) => {
            json!({"Id": format!("id-of-{name}"), "Config": {"Labels": labels(name)}})
        }
        Question::Volume { name, .. } => json!({"Labels": labels(name)}),
        Question::Network(name) if name == "bridge" => {
            json!({"Driver": "bridge", "Options": {"com.docker.network.bridge.name": "docker0"}})
        }
        Question::Network(name) if name == "host" || name == "0123" => {
            json!({"Driver": "host", "Id": "0123abcdefabcdef"})
        }
        Question::Network(name) => {
            json!({"Driver": "bridge", "Id": "0123456789abcdef", "Labels": labels(name)})
        }
        Question::Mounted(name) => (name == "anonymous").into(),
        Question::Path(path) => {
            path.replace("/job/out", "/etc").replace("/job/in", "/job/real").into()
        }
    }
}

/// What the daemon gets, or the field that is refused.
fn judge(scope: &Scope, request: &str) -> Result<(String, Value), String> {
    let mut parts = request.splitn(3, ' ');
    let (method, uri) =
        (parts.next().unwrap().parse().unwrap(), parts.next().unwrap().parse().unwrap());
    let (body, mut facts) =
        (parts.next().unwrap_or_default(), Facts { scope, answers: HashMap::new() });
    loop {
        match Call::parse(&method, &uri)
            .and_then(|call| call.judge(&call.read_body(body.as_bytes())?, &facts))
        {
            Ok(Approved { target, json }) => return Ok((target, json.unwrap_or_default())),
            Err(Stop::Ask(question)) => {
                drop(facts.answers.insert(question.clone(), gist(answer(&question))))
            }
            Err(Stop::Refused { field, .. } | Stop::Missing(field)) => return Err(field),
        }
    }
}

/// Each line is a request with `ALLOWED|REFUSED` in angle brackets, and then the field.
#[track_caller]
fn expect(scope: &Scope, frame: &str, cases: &str) {
    for facts in cases.lines().map(str::trim).filter(|facts| !facts.is_empty()) {
        let (request, field) = facts.rsplit_once(' ').unwrap();
        let [before, allowed, refused, after] =
            request.split(['<', '|', '>']).collect::<Vec<_>>()[..]
        else {
            panic!("{facts}")
        };
        let [allowed, refused] = [allowed, refused]
            .map(|one| judge(scope, &frame.replace("...", &format!("{before}{one}{after}"))));
        assert!(
            allowed.is_ok() && refused.as_ref().is_err_and(|own| own.ends_with(field)),
            "{facts}: {allowed:?} {refused:?}"
        );
    }
}

const HOST_CONFIG: &str = r#"POST /v1.41/containers/create {"Image": "a", "HostConfig": {...}}"#;

#[test]
fn a_container_gets_no_power_over_its_daemon() {
    expect(
        &own(),
        HOST_CONFIG,
        r#"
        "Privileged": <false|true> HostConfig.Privileged
        "pRIVILEGED": <false|true> pRIVILEGED
        "<CapDrop|CapAdd>": ["SYS_ADMIN"] CapAdd
        "Capabilities": <null|["CAP_SYS_ADMIN"]> Capabilities
        "Devices": [<|{"PathOnHost": "/dev/sda"}>] Devices
        "DeviceCgroupRules": [<|"a *:* rwm">] DeviceCgroupRules
        "DeviceRequests": [<|{"Count": -1}>] DeviceRequests
        "NetworkMode": "<custom|host>" NetworkMode
        "NetworkMode": "<none|0123>" NetworkMode
        "NetworkMode": "<container:a|a/../host>" NetworkMode
        "PidMode": "<container:a|host>" PidMode
        "IpcMode": "<shareable|host>" IpcMode
        "UTSMode": "<|host>" UTSMode
        "UsernsMode": "<|host>" UsernsMode
        "CgroupnsMode": "<private|host>" CgroupnsMode
        "CgroupParent": "<|/>" CgroupParent
        "Cgroup": "<|container:a>" Cgroup
        "Annotations": {<|"org.systemd.property.Slice": "-.slice">} Annotations
        "SecurityOpt": ["<no-new-privileges|seccomp=unconfined>"] SecurityOpt
        "SecurityOpt": ["<no-new-privileges:true|label=disable>"] SecurityOpt
        "MaskedPaths": <null|[]> MaskedPaths
        "ReadonlyPaths": <null|[]> ReadonlyPaths
        "Runtime": "<runc|io.containerd.runc.v2>" Runtime
        "LogConfig": {"Type": "<local|syslog>"} LogConfig.Type
        "VolumeDriver": "<local|sshfs>" VolumeDriver
        "OomScoreAdj": <500|-1000> OomScoreAdj
        "FromTheFuture": <{"a": [0]}|{"a": [1]}> FromTheFuture
        "Memory": 1, "<NanoCpus|memory>": 2 HostConfig.Memory
        "Memory": 1, "<NanoCpus|Memory>": 2 body
        "Bind<s|ſ>": ["/job:/a"] Bindſ
    "#,
    );
}

#[test]
fn of_the_hosts_files_only_the_workspace_and_the_filter_can_be_mounted() {
    expect(
        &own(),
        HOST_CONFIG,
        r#"
        "Binds": ["</job|/>:/a"] Binds
        "Binds": ["</job/x|/jobs>:/a:ro"] Binds
        "Binds": ["/job/<in|out>:/a"] Binds
        "Binds": ["</var/run/docker.sock|/run/daemon.sock>:/a"] Binds
        "Binds": ["/job:/a:<rw,z|rshared>"] Binds
        "Mounts": [{"Type": "bind", "Source": "/job/<in|out>"}] Mounts.Source
        "Mounts": [{"Type": "<volume|bind>", "Source": "data"}] Mounts.Source
        "Mounts": [{"Type": "<tmpfs|npipe>"}] Mounts.Type
        "Mounts": [{"Type": "bind", "Source": "/job", "BindOptions": {"Propagation": "<rprivate|shared>"}}] Propagation
        "Mounts": [{"Type": "volume", "VolumeOptions": {"DriverConfig": {"Options": {"o": "bind", "device": "</job|/etc>"}}}}] Options
        "Mounts": [{"Type": "<image|bind>", "Source": "alpine:3", "ImageOptions": {"Subpath": "bin"}}] Mounts.Source
        "Mounts": [{"Type": "tmpfs", "TmpfsOptions": {"Options": [["<exec|rbind>"]]}}] Options
        "Tmpfs": {"/a": "<size=1m,exec|rbind>"} Tmpfs
    "#,
    );
    expect(
        &own(),
        "POST /volumes/create {...}",
        r#"
        "Driver": "<local|sshfs>" Driver
        "DriverOpts": {"type": "none", "o": "bind", "device": "/job/<in|out>"} DriverOpts
        "DriverOpts": {"type": "tmpfs", "o": "<size=1m|bind>", "device": "/etc"} DriverOpts
        "DriverOpts": {"type": "<tmpfs|nfs>", "device": ":/"} DriverOpts
        "DriverOpts": {"type": "tmpfs", "<o|O>": "ro"} DriverOpts.O
    "#,
    );
}

#[test]
fn other_endpoints_and_parameters_give_no_way_round() {
    expect(
        &own(),
        "...",
        r#"
        POST /containers/create {"Image": "a"<|, "Privileged": true>} Privileged
        POST /containers/create {"NetworkingConfig": {"EndpointsConfig": {"<default|host>": {}}}} host
        POST /containers/create {"NetworkingConfig": {"EndpointsConfig": {"a": {"NetworkID": "<|0123>"}}}} NetworkID
        POST /containers/a/exec {"Privileged": <false|true>} Privileged
        POST /containers/a/update {"<Memory|CgroupParent>": "1"} CgroupParent
        POST /containers/a/start <{}|{"Privileged": true}> body
        POST /containers/a/stop <|t=1&signal=9> body
        POST /containers/a/stop?t=1 {"<t|Privileged>": 1} body
        POST /containers/create?<Image|Privileged>=a {"Image": "a"} Privileged
        POST /exec/0/start?<stdin|Privileged>=true {"stdin": true} Privileged
        POST /networks/custom/connect {"EndpointConfig": {"DriverOpts": {"<com.docker.network.endpoint.ifname|parent>": "a"}}} parent
        POST /networks/create {"Name": "<my-net|my:net>"} Name
        GET /images/get?platform=a&<platform|x>=b x
        POST /v1.<24|23>/containers/a/start version
        POST /networks/create {"Name": "net", "Driver": "<bridge|macvlan>"} Driver
        POST /networks/create {"Name": "net", "Driver": "<|ipvlan>"} Driver
        POST /networks/create {"Name": "net", "Options": {"<com.docker.network.driver.mtu|parent>": "1"}} Options.parent
        POST /networks/create {"Name": "<db|0123>"} Name
        POST /networks/<custom|host>/connect {"Container": "a"} network
        POST /build?t=a&t=b&networkmode=<none|host> networkmode
        POST /build?networkmode=none<|&networkmode=host> networkmode
        POST /build?cgroupparent=<|x> cgroupparent
        POST /build?securityopt=<null|seccomp%3Dunconfined> securityopt
        POST /build?t=a<%3B|&>cgroupparent=x cgroupparent
        GET /<info|plugins> endpoint
        POST /<images/create|plugins/pull> endpoint
        POST /<build/prune|swarm/init> endpoint
        POST /<networks|services>/create endpoint
        GET /containers/a/<json|checkpoints> endpoint
        GET /images/r.example:5000/a<|/../../../plugins/b>@sha256:0/json image
    "#,
    );
}

#[test]
fn the_daemon_gets_only_what_was_checked() {
    let sent = r#"POST /v1.41/containers/create?name=a;b&x=0 {"image": "a", "X": 0, "hostconfig": {"binds": ["/job/in:/a"], "Privileged": false}}"#;
    let body = json!({"Image": "a", "HostConfig": {"Binds": ["/job/real:/a"]}});
    assert_eq!(judge(&own(), sent), Ok(("/v1.41/containers/create?name=a%3Bb".into(), body)));
}

#[test]
fn what_the_daemon_would_not_read_is_dropped() {
    for (request, kept) in [
        (
            r#"POST /exec/0/start {"AttachStdin": true, "Privileged": true, "Tty": true}"#,
            json!({"Tty": true}),
        ),
        (
            r#"POST /commit?container=a&repo=b {"container": "a", "repo": "b", "Cmd": ["c"]}"#,
            json!({"Cmd": ["c"]}),
        ),
        (
            r#"POST /networks/custom/connect {"EndpointConfig": {"IPAddress": "172.30.0.5", "IPv6Gateway": "fd00::5"}}"#,
            json!({"EndpointConfig": {}}),
        ),
    ] {
        assert_eq!(judge(&own(), request).unwrap().1, kept);
    }
}

#[test]
fn what_cannot_be_a_name_is_missing_and_never_reaches_the_daemon() {
    for scope in [own(), shared(&["docker0"])] {
        for (request, answer) in [
            ("GET /containers/alpine:3/json", "No such container: alpine:3"),
            ("GET /containers/a%3Fb/json", "No such container: a?b"),
            ("DELETE /containers/a/../../plugins/b", "No such container: a/../../plugins/b"),
            ("GET /networks/org/app", "network org/app not found"),
            ("GET /volumes/a@sha256:0", "get a@sha256:0: no such volume"),
            ("GET /plugins/a/json", r#"plugin "a" not found"#),
        ] {
            assert_eq!(judge(&scope, request), Err(answer.into()));
        }
    }
}

#[test]
fn on_a_shared_daemon_a_sandbox_keeps_to_its_own() {
    expect(
        &shared(&["docker0"]),
        HOST_CONFIG,
        r#"
        "Binds": ["<mine|/job>:/a"] Binds
        "Binds": ["<mine|theirs>:/a"] Binds
        "Binds": ["<anonymous|theirs>:/a"] Binds
        "Binds": ["<mine|/var/run/docker.sock>:/a"] Binds
        "NetworkMode": "<bridge|custom>" NetworkMode
        "NetworkMode": "container:<mine|theirs>" NetworkMode
        "PidMode": "container:<mine|theirs>" PidMode
        "VolumesFrom": ["<mine|theirs>:ro"] VolumesFrom
        "PortBindings": {<|"80/tcp": [{}]>} PortBindings
        "PublishAllPorts": <false|true> PublishAllPorts
    "#,
    );
    expect(
        &shared(&["br-*"]),
        "...",
        r#"
        POST /containers/create {"HostConfig": <{"NetworkMode": "custom"}|null>} NetworkMode
        POST /containers/<mine|theirs>/exec container
        POST /commit?container=<mine|theirs> container
        GET /containers/mine/top?ps_args=<|e> ps_args
        DELETE /volumes/<mine|theirs> volume
        DELETE /networks/<mine|theirs> network
        POST /networks/create {"Name": "<fedcba987654|0123456789ab>"} Name
        POST /networks/create {"Name": "<fedcba987654|db>"} Name
        POST /networks/create {"Name": "net", "IPAM": {"Config": [<|{"Subnet": "0.0.0.0/1"}>]}} IPAM.Config
        POST /build<?networkmode=custom|> networkmode
        POST /build?networkmode=none&version=<1|2> version
        POST /build?networkmode=none&remote=<|https://a.example/a.git> remote
        POST /<build/prune|session> endpoint
        POST /<build/prune|grpc> endpoint
    "#,
    );
    let scope = shared(&["docker0"]);
    assert_eq!(judge(&scope, r#"POST /networks/create {"Name": "net"}"#), Err("Name".into()));
    assert_eq!(
        judge(&scope, "POST /containers/mine/kill").unwrap().0,
        "/containers/id-of-mine/kill"
    );
    assert_eq!(
        judge(&scope, "DELETE /containers/mine?v=0").unwrap().0,
        "/containers/id-of-mine?v=1"
    );
    let listing =
        judge(&scope, "GET /containers/json?filters=%7B%22label%22:[%22a%22]%7D").unwrap().0;
    assert_eq!(
        percent_decode_str(&listing).decode_utf8_lossy(),
        r#"/containers/json?filters={"label":{"a":true,"egress.sandbox=job":true}}"#
    );
    let made = judge(&scope, r#"POST /containers/create {"Labels": {"egress.sandbox": "other"}}"#)
        .unwrap()
        .1;
    let expected = json!({"Labels": {LABEL: "job"}, "Env": ["SSL_CERT_FILE=/trust/bundle"], "HostConfig": {"Binds": ["/trust:/trust:ro"], "LogConfig": {"Type": "json-file"}}});
    assert_eq!(made, expected);
}
