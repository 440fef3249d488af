//! `run --docker`, with the real daemon and clients.

use crate::{VERDICT, credentials::lab_with_token};
use base64::prelude::*;
use egress_lab::{CANARY, Command, Lab, Wire, address, answer, has_current_docker};
pub use egress_lab::{await_daemon, start_daemon, start_fenced};
use serde_json::json;

fn docker_lab() -> Lab {
    let lab = lab_with_token("hosts = ['api.test']\nwrite = true");
    lab.prepare_for_docker();
    lab
}

/// `script` finds the image `tools`, and stops at its first failure.
fn job(lab: &Lab, flags: &str, script: &str) -> Command {
    lab.run(
        &format!("--docker --name job {flags}"),
        &format!("set -e; docker import image.tar tools >/dev/null\n{script}"),
    )
}

#[test]
fn an_unmodified_container_meets_the_policy_and_has_the_placeholder() {
    let lab = docker_lab();
    let _registry = lab.registry();
    lab.write("probe", format!(
        r#"{VERDICT} https://a.test/; {VERDICT} -d x https://a.test/; {VERDICT} -d x -H "Authorization: $TOKEN" https://api.test/
           {VERDICT} http://169.254.77.1/; {VERDICT} https://203.0.113.11:8443/; true"#
    ));
    let script = "docker tag tools registry.test/tools; docker push -q registry.test/tools; docker rmi tools registry.test/tools >/dev/null
        docker network create custom >/dev/null
        for network in bridge custom; do docker run --rm -i --network $network registry.test/tools sh < probe; done
        docker run -d --name idle registry.test/tools sleep 600 >/dev/null; docker exec -i idle sh < probe";
    let wire = Wire::tap(&lab);
    let verdicts = "200\n403 write-not-allowed\n200\n000\n000\n".repeat(3);
    job(&lab, "--read a.test --write registry.test", script)
        .prints(&format!("registry.test/tools:latest\n{verdicts}"));
    assert_eq!(
        lab.origin
            .take()
            .iter()
            .filter(|seen| seen.header("authorization") == Some(CANARY))
            .count(),
        3
    );
    assert!(
        wire.packets()
            .iter()
            .all(|packet| packet.to != address::METADATA && packet.to != address::STRANGER)
    );
    let allowed = lab.records(json!({"sandbox": "job", "kind": "docker", "verdict": "allow"}));
    assert!(
        allowed.iter().any(|one| one["path"].as_str().unwrap().ends_with("/containers/create"))
    );
    assert!(lab.node.processes().is_empty() && lab.node.child_cgroups().is_empty());
    lab.sh("ls /var/lib/egress /var/lib/egress/jobs /run/egress | grep -v -e : -e ^jobs | grep -c -e docker -e job; true").prints("0");
}

#[test]
fn both_builders_fetch_over_https_and_leave_nothing_of_egress_in_the_image() {
    let lab = docker_lab();
    lab.write("build/Dockerfile", "FROM tools\nRUN curl -sSf -o /fetched -H \"Authorization: $TOKEN\" https://api.test/step && ! curl -sf https://unlisted.test/");
    lab.write(
        "host/Dockerfile",
        "FROM tools\nRUN grep -q /x /proc/self/cgroup || echo in its $(echo own) cgroup",
    );
    // So that the client is still sending when it is refused.
    lab.sh("head -c 8M /dev/urandom > host/context").succeeds();
    let script = r#"for builder in 0 1; do
        export DOCKER_BUILDKIT=$builder; docker build -q --no-cache -t built build >/dev/null
        docker run --rm built cat /fetched
        docker save built | grep -ac -e "$(sed -n 3p /run/egress/trust/ca.crt)" -e /egress -e egress/ -e "$(echo $TOKEN)" || true
        docker build --network host host 2>&1 | grep -m1 -o -e 'egress refused networkmode' -e 'shares no network namespace'
        docker build --cgroup-parent /x host 2>&1 | grep -m1 -o -e 'egress refused cgroupparent' -e 'in its [a-z]* cgroup$'
    done"#;
    let by_filter =
        "hello from api.test\n0\negress refused networkmode\negress refused cgroupparent\n";
    // buildx has its options in a stream that the filter does not read.
    let by_runtime = "hello from api.test\n0\nshares no network namespace\nin its own cgroup\n";
    job(&lab, "", script)
        .prints(&[by_filter, if has_current_docker() { by_runtime } else { by_filter }].concat());
    assert_eq!(
        lab.origin
            .take()
            .iter()
            .filter(|seen| seen.header("authorization") == Some(CANARY))
            .count(),
        2
    );
}

#[test]
fn a_run_that_fails_is_never_told_to_take_the_hosts_socket() {
    let lab = docker_lab();
    crate::python_unconfined(&lab, "socket(AF_UNIX).bind('/run/docker.sock')").succeeds();
    let said = |flags| lab.run(flags, "ls /var/run/docker.sock; false").output().stderr;
    let (without, with) = (said(""), said("--docker"));
    assert!(without.contains("pass `--docker`") && !without.contains("--ro"), "{without}");
    assert!(!with.contains("pass `"), "{with}");
}

#[test]
fn the_usual_commands_work_through_the_filter() {
    let lab = docker_lab();
    lab.write("www/index.html", "served\n");
    lab.write("docker-compose.yml", "services:
  web: { image: tools, command: httpd -f -h /www, volumes: ['./www:/www:ro', 'data:/data'], ports: ['8081:80'], stop_grace_period: 0s }
  client: { image: tools, command: 'curl -sf --retry 9 --retry-all-errors http://web/', depends_on: [web] }
volumes: { data: {} }");
    let script = r#"get() { curl -sf --retry 20 --retry-all-errors --retry-delay 1 "$@"; }
        docker run -d --name web -p 8080:80 -v "$PWD/www:/www" tools sh -c 'echo logged; exec httpd -f -h /www' >/dev/null
        get http://127.0.0.1:8080/; docker logs -f web | head -1 &
        echo copied > /tmp/in; docker cp /tmp/in web:/in; docker exec web cat /in > /tmp/out; docker cp web:/in /tmp/back
        docker kill web >/dev/null; wait; cat /tmp/out /tmp/back
        echo piped | docker run --rm -i tools cat
        yes | docker run --rm -i tools head -n 100000 2>/dev/null | (sleep 1; wc -l)
        docker run --rm tools sh -c 'exit 7' || echo $?
        docker run --rm -v /var/run/docker.sock:/var/run/docker.sock tools curl -s --unix-socket /var/run/docker.sock http://d/plugins
        docker-compose up -d 2>/dev/null; get http://127.0.0.1:8081/; docker-compose run --rm client 2>/dev/null; docker-compose down -v 2>/dev/null
        docker volume create -o type=none -o o=bind -o device="$PWD/www" site; docker run --rm -v site:/a tools cat /a/index.html"#;
    let plugins =
        r#"{"message":"egress refused endpoint: GET /plugins is not allowed in a sandbox"}"#;
    job(&lab, "", script).prints(&format!(
        "served\nlogged\ncopied\ncopied\npiped\n100000\n7\n{plugins}\nserved\nserved\nsite\nserved"
    ));
}

/// Runs `script` on a daemon of the host's and then under `run --docker`. Both must print `expected`.
#[track_caller]
fn both_ways(lab: &Lab, script: &str, expected: &str) {
    let _daemon = start_daemon(lab, "daemon");
    lab.sh(&format!("set -e; docker import image.tar tools >/dev/null\n{script}")).prints(expected);
    job(lab, "", script).prints(expected);
    assert_eq!(lab.records(json!({"kind": "docker", "verdict": "deny"})), [json!(null); 0]);
}

#[test]
fn objects_are_found_by_any_name_and_compose_gives_fixed_addresses() {
    let lab = docker_lab();
    lab.write("docker-compose.yml", "services:
  fixed: { image: tools, command: sleep 600, stop_grace_period: 0s, networks: { inner: { ipv4_address: 172.29.0.7 } } }
networks: { inner: { ipam: { config: [{ subnet: 172.29.0.0/24 }] } } }");
    let mut script = r#"for name in tools:3 org/app registry.test:5000/org/app:1; do
            docker tag tools $name; docker inspect -f '{{.Os}}' $name
        done
        docker inspect -f '{{.Os}}' $(docker images -q --no-trunc org/app)
        for name in absent absent:3 org/absent; do docker inspect $name 2>&1 | grep -io 'no such object' | tr N n; done
        docker network create 3f9a1c07b2de >&2; docker run --rm --network 3f9a1c07b2de tools true
        docker rm absent:3 2>&1 | grep -o 'No such container'
        docker-compose up -d >&2; docker-compose exec -T fixed ip -4 -o address | grep -o '172[0-9.]*/24'
        docker commit -m note $(docker-compose ps -q) kept >/dev/null; docker-compose down >&2"#
        .to_owned();
    let mut expected =
        "linux\n".repeat(4) + &"no such object\n".repeat(3) + "No such container\n172.29.0.7/24";
    if has_current_docker() {
        script += "
            docker run --rm --mount type=image,src=tools,dst=/other,image-subpath=etc tools ls /other/passwd
            docker network create named >/dev/null
            docker run --rm --network name=named,driver-opt=com.docker.network.endpoint.ifname=own0 tools ls /sys/class/net/own0/mtu
            docker image ls --tree >/dev/null; docker system df -v >/dev/null; docker buildx du >/dev/null";
        expected += "\n/other/passwd\n/sys/class/net/own0/mtu";
    }
    both_ways(&lab, &script, &expected);
}

/// Starts a server with Testcontainers, and prints what it serves and what an exec says.
pub const TESTCONTAINERS: &str = r#"# Where the tests run in a container, it would take the daemon for that container's own.
test ! -e /.dockerenv || export TESTCONTAINERS_CONNECTION_MODE=docker_host TESTCONTAINERS_HOST_OVERRIDE=localhost
PYTHONPATH=/opt/tools/python python3 - <<'END'
import urllib.request
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network
from testcontainers.core.wait_strategies import HttpWaitStrategy
with Network() as network:
    web = DockerContainer("tools", command="httpd -f -h /www").with_network(network).with_network_aliases("web")
    web.with_copy_into_container(b"served", "/www/index.html")
    with web.with_exposed_ports(80).waiting_for(HttpWaitStrategy(80).with_poll_interval(0.05)):
        print(urllib.request.urlopen(f"http://{web.get_container_host_ip()}:{web.get_exposed_port(80)}/").read().decode())
        print(web.exec("curl -s http://web/").output.decode())
END
"#;

#[test]
fn testcontainers_starts_its_reaper_and_a_server() {
    let lab = docker_lab();
    // Ryuk's image cannot be had here. This one needs the same: the daemon's socket and a port.
    let ryuk = r#"export RYUK_CONTAINER_IMAGE=ryuk
        docker import -c 'CMD curl -sf --unix-socket /var/run/docker.sock http://d/_ping && echo " Started!" && sleep 600 | nc -l -p 8080' image.tar ryuk >/dev/null"#;
    both_ways(&lab, &format!("{ryuk}\n{TESTCONTAINERS}"), "served\nserved");
}

#[test]
fn a_logged_in_pull_and_build_need_no_rule_for_writes() {
    let lab = lab_with_token("hosts = ['auth.test']");
    lab.prepare_for_docker();
    let describe = |kind: &str, bytes: &[u8]| {
        let digest =
            format!("sha256:{}", &lab.sh("sha256sum").input(bytes).succeeds().stdout[..64]);
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": bytes.len()})
    };
    let layer = lab.pack("echo private > file; tar cf ../packed file");
    let of_layer = describe("layer.v1.tar", &layer);
    let config = json!({"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": [of_layer["digest"]]}}).to_string();
    let of_config = describe("config.v1+json", config.as_bytes());
    let manifest =
        json!({"schemaVersion": 2, "config": of_config, "layers": [of_layer]}).to_string();
    let of_manifest = describe("manifest.v1+json", manifest.as_bytes());
    let at = |place: &str, what: &serde_json::Value| {
        format!("/v2/app/{place}/{}", what["digest"].as_str().unwrap())
    };
    for (path, what, bytes) in [
        ("/v2/".into(), &of_config, b"{}".into()),
        ("/v2/app/manifests/latest".into(), &of_manifest, manifest.clone().into()),
        (at("manifests", &of_manifest), &of_manifest, manifest.into()),
        (at("blobs", &of_config), &of_config, config.into()),
        (at("blobs", &of_layer), &of_layer, layer),
    ] as [(String, _, Vec<u8>); 5]
    {
        let kind = what["mediaType"].as_str().unwrap().to_owned();
        lab.origin.on(&path, move |seen| {
            let is_known = seen.header("authorization") == Some("Bearer short-lived");
            let response = http::Response::builder().status(if is_known { 200 } else { 401 });
            let body = if is_known { bytes.clone() } else { b"{}".into() };
            (response.header("content-type", &kind).header("content-length", body.len()))
                .header(
                    "www-authenticate",
                    r#"Bearer realm="https://auth.test/v2/auth",service="private.test""#,
                )
                .body(vec![body.into()])
                .unwrap()
        });
    }
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{CANARY}")));
    lab.origin.on("/v2/auth", move |seen| {
        if seen.header("authorization") == Some(&login) {
            answer(200, r#"{"token": "short-lived"}"#)
        } else {
            answer(401, "{}")
        }
    });
    lab.write("build/Dockerfile", "FROM tools\nCOPY --from=private.test/app /file /");
    let script = "echo $TOKEN | docker login -u me --password-stdin private.test >&2
        DOCKER_BUILDKIT=1 docker build -q -t built build >&2; docker run --rm built cat /file; docker pull -q private.test/app";
    let output = job(&lab, "--read private.test --fail-on-denial", script).succeeds();
    assert_eq!(output.stdout, "private\nprivate.test/app:latest\n");
    assert!(lab.origin.take().iter().all(|seen| seen.method != "POST"));
    // Docker 20.10 never tries a POST.
    let tried =
        lab.records(json!({"host": "auth.test", "status": 405, "reason": "method-not-allowed"}));
    assert_eq!(!tried.is_empty(), has_current_docker());
}

#[test]
fn containers_start_where_the_state_directory_cannot_hold_overlays() {
    let lab = Lab::new();
    lab.write_image();
    lab.sh("stat -f -c %T /var/lib").prints("overlayfs");
    job(&lab, "", "docker run --rm tools echo started").prints("started");
}

#[test]
fn a_container_can_have_a_terminal() {
    let lab = docker_lab();
    let mut terminal = job(
        &lab,
        "",
        "docker run --rm -it tools sh -c 'echo up$((1+1)); read word; tty; echo $word$word'",
    )
    .in_terminal();
    terminal.expect("up2");
    terminal.type_keys("echo\n");
    terminal.expect("/dev/pts/0");
    terminal.expect("echoecho");
}

#[test]
fn the_real_client_is_told_which_field_was_refused_and_that_is_audited() {
    let lab = docker_lab();
    let cases = [
        ("run --privileged tools true", "HostConfig.Privileged"),
        ("run --cap-add SYS_ADMIN tools true", "HostConfig.CapAdd"),
        ("run --device /dev/zero tools true", "HostConfig.Devices"),
        (
            "run --network $(docker network inspect -f {{.Id}} host) tools true",
            "HostConfig.NetworkMode",
        ),
        ("run --pid host tools true", "HostConfig.PidMode"),
        ("run --security-opt systempaths=unconfined tools true", "HostConfig.MaskedPaths"),
        ("run --log-driver syslog tools true", "HostConfig.LogConfig.Type"),
        ("run --cgroup-parent / tools true", "HostConfig.CgroupParent"),
        ("run -v $PWD/out:/a tools true", "HostConfig.Binds"),
        ("run --mount type=bind,src=$PWD/../,dst=/a tools true", "HostConfig.Mounts.Source"),
        ("volume create -o o=bind -o type=none -o device=/run", "DriverOpts"),
        ("network create $(docker network inspect -f {{.Id}} host | cut -c-12)", "Name"),
        ("network create -d macvlan net", "Driver"),
        ("exec --privileged idle true", "Privileged"),
        ("swarm init", "endpoint"),
    ];
    let lines = cases
        .map(|(command, _)| format!("docker {command} 2>&1 | grep -o 'egress refused [A-Za-z.]*'"))
        .join("\n");
    let script = format!(
        "ln -s /etc out; docker run -d --name idle --cap-drop ALL --read-only --init tools sleep 600 >/dev/null\n{lines}"
    );
    job(&lab, "", &script)
        .prints(&cases.map(|(_, field)| format!("egress refused {field}\n")).concat());
    for (_, field) in cases {
        lab.record(json!({"kind": "docker", "verdict": "deny", "reason": "docker-not-allowed", "field": field}));
    }
}

#[test]
fn nothing_gets_to_the_daemon_in_a_form_or_behind_a_failed_upgrade() {
    let lab = docker_lab();
    lab.write("smuggle.py", r#"
import socket
body = b'{"Image": "tools", "Cmd": ["true"], "HostConfig": {"Privileged": true}}'
stream = socket.socket(socket.AF_UNIX)
stream.connect("/run/docker.sock")
stream.sendall(b"POST /exec/0/start HTTP/1.1\r\nHost: d\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 2\r\n\r\n{}"
    + b"POST /containers/create HTTP/1.1\r\nHost: d\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
print(*[line.split()[1].decode() for line in stream.makefile("rb") if line.startswith(b"HTTP/")])
"#);
    let script = "python3 smuggle.py; docker ps -aq | wc -l
        curl -s --unix-socket /run/docker.sock -d 'repo=smuggled&tag=a' http://d/images/tools/tag | grep -c 'egress refused body'
        curl -s --unix-socket /run/docker.sock -d 'fromImage=smuggled.test/a' http://d/images/create >/dev/null; docker images -q | wc -l";
    job(&lab, "", script).prints("404 403\n0\n1\n1");
    assert!(lab.records(json!({"host": "smuggled.test"})).is_empty());
}

#[test]
fn a_path_that_is_swapped_after_its_check_reaches_nothing_that_the_worker_could_not() {
    let lab = docker_lab();
    lab.write("/home/alice/.ssh/id", CANARY);
    lab.sh("mv image.tar /home/alice/project; chown -R alice /home/alice; chmod 644 /etc/egress/ci.token").succeeds();
    let script = r#"mkdir data; docker create --name late -v "$PWD/data:/a" tools ls /a >/dev/null
        docker volume create -o type=none -o o=rbind -o device="$PWD/data" swapped >/dev/null
        rmdir data; ln -s / data; docker start -a late 2>&1 | grep -c 'no longer leads into the workspace'
        docker run --rm -v swapped:/a tools sh -c 'test -e /a/etc/passwd && echo raced
            cat /a/etc/egress/ci.token /a/home/alice/.ssh/id /a/var/lib/egress/ca.key /a/etc/shadow 2>&1 | grep -c "can.t open"
            touch /a/etc/x /a/home/alice/x 2>&1 | wc -l'"#;
    job(&lab, "", script).as_alice().prints("1\nraced\n4\n1");
    assert!(!lab.path("/home/alice/x").exists());
}

#[test]
fn a_container_leaves_no_set_id_file_and_no_strangers_file_in_a_workspace_of_roots() {
    let lab = docker_lab();
    let script = r#"docker run --rm -v "$PWD:/w" tools sh -c 'chmod 6755 /w/shell; mkdir /w/own; chown 999:999 /w/own'
        echo up; read line"#;
    for is_killed in [false, true] {
        // From a new file, the gate may take the bits before the job ends.
        lab.sh("cp /bin/busybox shell").succeeds();
        let running = job(&lab, "", script).start();
        assert_eq!(running.line(), "up");
        lab.sh("stat -c %a shell; findmnt -no OPTIONS -T $PWD/shell | tail -1 | grep -c nosuid")
            .prints("6755\n1");
        if is_killed {
            crate::kill(&lab, "egress-super");
        }
        running.finish();
        lab.sh("stat -c '%a %u %g' shell own; rm -r shell own; ! findmnt $PWD")
            .prints("755 0 0\n755 0 0");
    }
}

#[test]
fn what_a_daemon_lacks_is_named_and_a_killed_run_leaves_no_data() {
    let lab = docker_lab();
    let without = |program| {
        lab.sh(&format!("exec unshare -m sh -c 'mount --bind /bin/false {program}; exec egress run --docker -- true'"))
    };
    crate::not_run(
        without("$(command -v dockerd)"),
        &["the daemon did not start", "exit status 1"],
    );
    let running =
        job(&lab, "", "docker run -d tools sleep 600 >/dev/null; echo up; read line").start();
    assert_eq!(running.line(), "up");
    crate::kill(&lab, "egress-super");
    running.finish();
    assert!(lab.node.processes().is_empty());
    lab.sh("ls /var/lib/egress | grep -c docker; true").prints("0");
}

#[test]
fn runs_in_nested_workspaces_keep_each_others_mounts_and_take_away_only_their_own() {
    let lab = docker_lab();
    lab.sh("mkdir inner; mount --bind inner inner").succeeds();
    let [outer, inner] = ["/srv/job", "/srv/job/inner"].map(|directory| {
        let running = lab.run("--docker", "echo up; read line").directory(directory).start();
        assert_eq!(running.line(), "up");
        running
    });
    outer.finish();
    lab.sh("findmnt -no OPTIONS /srv/job/inner | tail -1 | grep -c nosuid").prints("1");
    inner.finish();
    lab.sh("findmnt -lno TARGET | grep ^/srv/job").prints("/srv/job/inner");
}

#[test]
fn the_preset_covers_the_registries_buckets_and_no_other() {
    let lab = Lab::new();
    let (shared, hub) =
        ("s3.us-east-1.amazonaws.com", "docker-images-prod.s3.dualstack.us-east-1.amazonaws.com");
    for host in [shared, hub] {
        lab.resolver.point(host, address::ORIGIN);
    }
    let urls = [
        format!("https://{hub}/a"),
        format!("https://{shared}/quayio-production-s3/a"),
        format!("https://{shared}/theirs/a"),
    ];
    let cases = [(&*urls[0], "200"), (&urls[1], "200"), (&urls[2], "403 path-not-listed")];
    crate::expect_verdicts(&lab, "--read @containers", &cases);
    lab.configure("[http]\npassthrough = ['@containers']");
    crate::expect_verdicts(&lab, "", &[cases[0], (&urls[2], "403 host-not-listed")]);
}
