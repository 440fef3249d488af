//! The real dockerd, rootful and rootless, with its registry; and Podman.

use super::*;
use crate::{
    VERDICT,
    docker::{TESTCONTAINERS, await_daemon, start_daemon, start_fenced},
};
use egress_lab::{Running, Wire, eventually, has_current_docker};
use serde_json::json;

const IMAGE: &str = "registry.test/tools";
/// The image has only busybox, so this lends it the host's curl.
const RUN: &str =
    "docker run --rm --env-file job.env -v /run/egress/trust:/run/egress/trust:ro -v /usr:/usr:ro";

/// Puts `podman` on the PATH. Each call enters the namespaces that the returned process holds.
fn install_podman(lab: &Lab) -> Running {
    let tools = "/opt/tools/containers";
    lab.write(
        "/etc/containers/policy.json",
        r#"{"default": [{"type": "insecureAcceptAnything"}]}"#,
    );
    lab.write("/etc/containers/storage.conf", "[storage]\ndriver = 'overlay'\ngraphroot = '/srv/podman'\nrunroot = '/run/containers/storage'");
    lab.write("/etc/containers/containers.conf", format!(
        "[containers]\ndefault_ulimits = []\npids_limit = 0
         [engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\nlock_type = 'file'\nruntime = 'runc'
         conmon_path = ['{tools}/bin/conmon']\nhelper_binaries_dir = ['{tools}/lib/podman', '{tools}/bin']
         [engine.runtimes]\nrunc = ['{tools}/bin/runc']"
    ));
    let holder = start_fenced(
        lab,
        "podman",
        "mount -t tmpfs none /var/tmp; mount -t tmpfs none /var/cache; echo $$; read end",
    );
    let (own, pid) = (cgroup(lab, "docker/podman"), holder.line());
    lab.write("/usr/local/bin/podman", format!(
        "#!/bin/sh\necho $$ > {own}/cgroup.procs; export CONTAINERS_CONF=/etc/containers/containers.conf CONTAINERS_STORAGE_CONF=/etc/containers/storage.conf
        exec nsenter -t {pid} --mount --cgroup --wdns=$PWD {tools}/bin/podman \"$@\""
    ));
    lab.sh("chmod +x /usr/local/bin/podman").succeeds();
    holder
}

/// Starts a registry in the world, puts the image there, and removes it from the daemon.
fn publish_image(lab: &Lab, docker: &str) -> Running {
    let registry = lab.registry();
    lab.sh(&format!(
        "set -e; mkdir -p /tmp/image/bin; cd /tmp/image; cp /bin/busybox bin; ln -s usr/lib usr/lib64 .
         for tool in sh wget httpd nslookup; do ln -s busybox bin/$tool; done
         tar c . | {docker} import - {IMAGE}; {docker} push {IMAGE}; {docker} rmi {IMAGE}"
    ))
    .succeeds();
    registry
}

/// What a container must find, on whatever network.
#[track_caller]
fn expect_policy(lab: &Lab, run: &str) {
    let wire = Wire::tap(lab);
    let script = format!(
        r#"{VERDICT} https://a.test/; {VERDICT} -d x https://a.test/; {VERDICT} https://unlisted.test/
           {VERDICT} -d x -H "Authorization: $TOKEN" https://api.test/; {VERDICT} http://169.254.77.1/; {VERDICT} https://203.0.113.11:8443/; true"#
    );
    lab.sh(&format!(r#"{run} {IMAGE} sh -c "$1""#))
        .argument(&script)
        .prints("200\n403 write-not-allowed\n403 host-not-listed\n200\n000\n000");
    let seen = lab.origin.take();
    assert_eq!((seen.len(), seen[1].header("authorization")), (2, Some(KEY)));
    assert!(
        wire.packets()
            .iter()
            .all(|packet| packet.to != address::METADATA && packet.to != address::STRANGER)
    );
    assert!(!lab.resolver.questions().iter().any(|question| question.contains("unlisted")));
}

#[track_caller]
fn expect_pulls_and_builds(lab: &Lab, docker: &str) {
    lab.sh(&format!("{docker} pull {IMAGE}")).succeeds();
    refused(lab.sh(&format!("{docker} pull elsewhere.test/tools")), &["Error"]);
    lab.write("build/Dockerfile", format!("FROM {IMAGE}\nRUN wget -qO- http://a.test/step && ! wget -qO- http://unlisted.test/ && ! wget -qO- http://169.254.77.1/"));
    for builder in [0, 1] {
        lab.sh(&format!("DOCKER_BUILDKIT={builder} {docker} build --no-cache build")).succeeds();
        assert_eq!(lab.origin.take_lines(), ["GET a.test/step"]);
    }
    lab.record(json!({"sandbox": "job", "host": "registry.test", "kind": "http", "status": 200}));
    lab.record(json!({"sandbox": "job", "host": "elsewhere.test", "reason": "host-not-listed"}));
}

/// The agent runs, and Docker's daemons will trust its CA.
fn docker_node() -> Lab {
    let lab = node(&format!("{WITH_TOKEN}[http]\nread = ['a.test', 'registry.test']"));
    lab.sh("egress attach job; egress env job --format docker > job.env").succeeds();
    lab
}

#[test]
fn a_rootful_daemons_pulls_builds_and_containers_meet_the_policy() {
    let lab = docker_node();
    lab.write("/etc/docker/certs.d/registry.test/ca.crt", lab.read("/run/egress/trust/ca.crt"));
    let _daemon = start_daemon(&lab, "daemon");
    let _registry = publish_image(&lab, "docker");
    lab.write("www/index.html", "served\n");
    let publish = |flags: &str| {
        lab.sh(&format!("docker run -d {flags} -v $PWD/www:/www {IMAGE} httpd -f -h /www"))
            .succeeds()
    };
    // Docker's own relay serves this one, since the container has no IPv6 address.
    lab.sh(&format!("docker pull {IMAGE}")).succeeds();
    publish("-p [2001:db8::2]:8082:80");
    let dockers_rules = "iptables-save | grep -e '^-'";
    let before = lab.sh(dockers_rules).succeeds().stdout;
    egress(
        &lab,
        &format!(
            "attach job --docker-network bridge --interface 'br-*' --cgroup {}",
            cgroup(&lab, "docker/hosted")
        ),
    );
    lab.sh(dockers_rules).prints(&before);
    expect_pulls_and_builds(&lab, "docker");

    lab.sh("docker network create custom").succeeds();
    for network in ["bridge", "custom", "host --cgroup-parent /hosted --cap-drop NET_RAW"] {
        expect_policy(&lab, &format!("{RUN} --network {network}"));
    }
    publish("--network custom --name web -p 203.0.113.2:8080:80 -p 127.0.0.1:8081:80");
    eventually("it serves", || {
        lab.sh("curl -s http://127.0.0.1:8081/").output().stdout == "served\n"
    });
    lab.sh(&format!("docker run --rm --network custom {IMAGE} wget -qO- http://web/"))
        .prints("served");
    lab.world.sh("curl -s http://203.0.113.2:8080/").prints("served");
    lab.world.sh("curl -s http://[2001:db8::2]:8082/").prints("served");
    egress(&lab, "status");
    lab.sh(&format!("docker run -d --network host {IMAGE} httpd -f -p 127.0.0.1:8083")).succeeds();
    refused(lab.sh("egress status"), &["an unconfined container on the host's network"]);
    refused(
        lab.sh("egress attach job --docker-network host"),
        &["it is no bridge", "--cgroup-parent"],
    );
}

#[test]
fn the_embedded_resolver_cannot_take_a_name_out_through_a_stub_on_the_host() {
    let lab = docker_node();
    let _stub = start_stub(&lab);
    let _daemon = start_daemon(&lab, "daemon");
    let _registry = publish_image(&lab, "docker");
    lab.sh(&format!("docker network create custom; docker run --rm --network custom {IMAGE} nslookup -type=a before.test")).succeeds();
    assert!(lab.resolver.questions().contains(&"before.test. A".into()));
    egress(&lab, "reload && egress attach job --docker-network custom");
    expect_policy(&lab, &format!("{RUN} --network custom"));

    lab.sh("docker network rm custom; docker network create custom").succeeds();
    refused(lab.sh("egress status"), &["has lost its bridge"]);
    egress(&lab, "attach job --docker-network custom && egress status");
}

#[test]
fn one_container_is_attached_only_if_the_daemon_forwards_its_names_from_inside() {
    let lab = docker_node();
    let _stub = start_stub(&lab);
    let _daemon = start_daemon(&lab, "daemon");
    let _registry = publish_image(&lab, "docker");
    lab.sh(&format!(
        "set -e; docker network create custom
         docker run --detach --name open --network custom {IMAGE} busybox sleep 600
         docker run --detach --name held --network custom --dns 203.0.113.53 {IMAGE} busybox sleep 600"
    ))
    .succeeds();
    let attach = |name: &str| {
        lab.sh(&format!(
            "egress reload && egress attach {name} --read a.test --netns /proc/$(docker inspect --format '{{{{.State.Pid}}}}' {name})/ns/net"
        ))
    };
    refused(attach("open"), &["forward its DNS queries from the host", "--dns"]);
    attach("held").succeeds();

    lab.sh("for name in open held; do docker exec $name nslookup -type=a $name.test; done; docker exec held nslookup -type=a a.test")
        .succeeds();
    let questions = lab.resolver.questions();
    assert!(questions.contains(&"open.test. A".into()), "{questions:?}");
    assert!(!questions.contains(&"held.test. A".into()), "{questions:?}");
    lab.sh("docker rm --force open held").succeeds();
}

#[test]
fn a_daemon_that_shares_its_cgroup_with_the_agent_is_refused_with_the_fix() {
    let lab = docker_node();
    let _daemon = start_daemon(&lab, "daemon");
    let daemon = crate::process(&lab, "dockerd").as_raw_pid();
    let attach = format!(
        "echo {daemon} > {}/cgroup.procs; egress attach job --docker-network bridge",
        cgroup(&lab, "")
    );
    refused(lab.sh(&attach), &["start it in a cgroup of its own"]);
}

#[test]
fn a_rootless_daemons_pulls_builds_and_containers_meet_the_policy() {
    let lab = docker_node();
    let docker = "docker -H unix:///run/user/4243/docker.sock";
    lab.write(
        "/home/bob/.config/docker/certs.d/registry.test/ca.crt",
        lab.read("/run/egress/trust/ca.crt"),
    );
    lab.sh("set -e; for file in subuid subgid; do echo bob:200000:65536 >> /etc/$file; done; install -d -o bob /run/user/4243; chown -R bob /home/bob
            mkdir /srv/net; mknod -m 666 /srv/net/tun c 10 200; mount --bind /srv/net /dev/net; mv job.env docker.env")
        .succeeds();
    let root = if has_current_docker() { "/opt/tools/engine" } else { "" };
    let start = &format!(
        "export HOME=/home/bob XDG_RUNTIME_DIR=/run/user/4243; exec {root}/usr/share/docker.io/contrib/dockerd-rootless.sh 2>$HOME/dockerd.log"
    );
    crate::python_unconfined(
        &lab,
        "os.umask(0); os.mkdir('/run/dbus'); socket(AF_UNIX).bind('/run/dbus/system_bus_socket')",
    )
    .succeeds();
    let without_bus = r#"unshare --mount sh -c 'mount -t tmpfs none /run/dbus; exec setpriv --reuid bob --regid bob --init-groups "$@"' -"#;
    let _daemon = launch(&lab, "job", without_bus, start).start();
    await_daemon(&lab, docker, "/home/bob/dockerd.log");
    let _registry = publish_image(&lab, docker);

    egress(&lab, &format!("attach job --cgroup {}", cgroup(&lab, "job")));
    expect_pulls_and_builds(&lab, docker);
    lab.sh(&format!("{docker} network create custom")).succeeds();
    let run = RUN.replacen("docker", docker, 1).replace("job.env", "docker.env");
    for network in ["bridge", "custom", "host"] {
        expect_policy(&lab, &format!("{run} --network {network}"));
    }
    egress(&lab, "status && egress stop && egress start");
    expect_policy(&lab, &run);

    lab.write_image();
    lab.sh(&format!("{docker} import image.tar tools")).succeeds();
    egress(
        &lab,
        "attach job --docker-socket /run/user/4243/docker.sock && egress env job > job.env",
    );
    let script = format!("export HOME=/home/bob\n{TESTCONTAINERS}");
    launch(&lab, "job", without_bus, &script).prints("served\nserved");
}

#[test]
#[ignore = "`cargo xtask containers` installs Podman and runs this"]
fn a_rootful_podmans_containers_and_builds_meet_the_policy() {
    let lab = docker_node();
    let _podman = install_podman(&lab);
    let _registry = publish_image(&lab, "podman");
    let run = RUN.replacen("docker", "podman", 1);
    lab.sh(&format!("podman run --rm {IMAGE} wget -qO- http://before.test/"))
        .prints("hello from before.test");
    lab.origin.take();

    egress(
        &lab,
        &format!("attach job --interface 'podman*' --cgroup {}", cgroup(&lab, "docker/hosted")),
    );
    lab.sh("podman network create --subnet 10.89.7.0/24 custom").succeeds();
    for network in ["podman", "custom", "host --cgroup-parent /hosted --cgroups no-conmon"] {
        expect_policy(&lab, &format!("{run} --network {network}"));
    }
    lab.write(
        "build/Dockerfile",
        format!(
            "FROM {IMAGE}\nRUN wget -qO- http://a.test/step && ! wget -qO- http://unlisted.test/"
        ),
    );
    lab.sh("podman build --network podman --ulimit nofile=1024 --ulimit nproc=1024 build")
        .succeeds();
    assert_eq!(lab.origin.take_lines(), ["GET a.test/step"]);

    lab.write("www/index.html", "served\n");
    lab.sh(&format!("podman run -d --network custom --ip 10.89.7.9 -p 203.0.113.2:8080:80 -v $PWD/www:/www {IMAGE} httpd -f -h /www")).succeeds();
    eventually("it serves", || {
        lab.world.sh("curl -s http://203.0.113.2:8080/").output().stdout == "served\n"
    });
    lab.sh(&format!(
        "{run} --network custom --add-host web:10.89.7.9 {IMAGE} wget -qO- http://web/"
    ))
    .prints("served");
    egress(&lab, "status");
}

#[test]
fn a_filter_keeps_an_attached_sandbox_to_its_own_on_the_hosts_daemon_until_teardown() {
    let lab = docker_node();
    let _daemon = start_daemon(&lab, "daemon");
    lab.write_image();
    lab.sh(
        "docker import image.tar tools; docker volume create theirs; docker network create outside
            docker run -d --name theirs --network none tools sleep 600",
    )
    .succeeds();
    let attach = format!(
        "egress attach job --cgroup {} --docker-socket /run/docker.sock",
        cgroup(&lab, "job")
    );
    refused(lab.sh(&attach), &["is not confined", "--docker-network"]);
    lab.sh(&format!("{attach} --docker-network bridge && egress env job > job.env")).succeeds();
    lab.write("build/Dockerfile", "FROM tools\nRUN curl -sf http://a.test/step");
    let script = format!(
        r#"set -e; docker run --rm -v mine:/a tools sh -c 'curl -s -d x -H "Authorization: $TOKEN" https://api.test/; {} http://169.254.77.1/; true'
        docker build -q build >/dev/null; docker run -d --name mine tools sleep 600 >/dev/null; docker exec mine echo entered
        docker create --name old -v /a tools true >/dev/null; docker run --rm -v $(docker inspect -f '{{{{(index .Mounts 0).Name}}}}{{{{(index .Mounts 1).Name}}}}' old):/a tools true; docker rm old >/dev/null
        docker ps --format '{{{{.Names}}}}'
        for command in 'exec theirs true' 'run -v theirs:/a tools true' 'run -v /srv/job:/a tools true' 'run --network outside tools true' \
            'run -p 80:80 tools true' 'network create new' 'network rm outside'; do
            docker $command 2>&1 | grep -o 'egress refused [A-Za-z.]*'
        done
        DOCKER_BUILDKIT=1 docker build build >/dev/null 2>&1 || echo no BuildKit"#,
        VERDICT.replace('\'', "\"")
    );
    let fields = [
        "container",
        "HostConfig.Binds",
        "HostConfig.Binds",
        "HostConfig.NetworkMode",
        "HostConfig.PortBindings",
        "Name",
        "own",
    ];
    let refusals = fields.map(|field| format!("egress refused {field}\n")).concat();
    worker(&lab, "job", &script)
        .prints(&format!("hello from api.test\n000\nentered\nmine\n{refusals}no BuildKit"));
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(KEY));
    lab.record(json!({"sandbox": "job", "kind": "docker", "field": "container"}));
    assert!(
        !lab.sh(". ./job.env; docker ps").as_bob().directory("/srv/job").output().status.success()
    );

    // From Docker 27 on, such a network needs no subnet, and turns on forwarding for the whole host.
    egress(&lab, "attach job --interface 'br-*'");
    let create = "docker network create --ipv6 six 2>&1 | grep -o 'egress refused [A-Za-z0-9]*'; docker network create four >/dev/null";
    worker(&lab, "job", create).prints("egress refused EnableIPv6");

    egress(&lab, "stop && egress start");
    worker(&lab, "job", "docker ps -q | wc -l").prints("1");
    egress(&lab, "teardown job");
    lab.sh("docker ps -a --format '{{.Names}}'; docker volume ls -q; nft list tables | grep -c egress; true").prints("theirs\ntheirs\n0");
}
