//! `run --docker`, with the real daemon and clients.

use crate::{VERDICT, credentials::lab_with_token};
use egress_lab::{CANARY, Command, Lab, Wire, address};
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
    lab.record(json!({"sandbox": "job", "kind": "docker", "verdict": "allow", "path": "/v1.41/containers/create"}));
    assert!(lab.node.processes().is_empty() && lab.node.child_cgroups().is_empty());
    lab.sh("ls /var/lib/egress /var/lib/egress/jobs /run/egress | grep -v -e : -e ^jobs | grep -c -e docker -e job; true").prints("0");
}

#[test]
fn both_builders_fetch_over_https_and_leave_nothing_of_egress_in_the_image() {
    let lab = docker_lab();
    lab.write("build/Dockerfile", "FROM tools\nRUN curl -sSf -o /fetched -H \"Authorization: $TOKEN\" https://api.test/step && ! curl -sf https://unlisted.test/");
    lab.write("host/Dockerfile", "FROM tools\nRUN true");
    // So that the client is still sending when it is refused.
    lab.sh("head -c 8M /dev/urandom > host/context").succeeds();
    let script = r#"for builder in 0 1; do
        export DOCKER_BUILDKIT=$builder; docker build -q --no-cache -t built build >/dev/null
        docker run --rm built cat /fetched
        docker save built | grep -ac -e "$(sed -n 3p /run/egress/trust/ca.crt)" -e /egress -e egress/ -e "$(echo $TOKEN)" || true
        docker build --network host host 2>&1 | grep -c 'egress refused networkmode'
        docker build --cgroup-parent /x host 2>&1 | grep -c 'egress refused cgroupparent'
    done"#;
    job(&lab, "", script).prints(&"hello from api.test\n0\n1\n1\n".repeat(2));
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
    let script = r#"docker run --rm -v "$PWD:/w" tools sh -c 'cp /bin/busybox /w/shell; chmod 6755 /w/shell; mkdir /w/own; chown 999:999 /w/own'
        echo up; read line"#;
    for is_killed in [false, true] {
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
    crate::not_run(without("/usr/sbin/dockerd"), &["the daemon did not start", "exit status 1"]);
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
