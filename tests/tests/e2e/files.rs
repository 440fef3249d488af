//! The file system as the worker sees it.

use crate::{python, python_unconfined};
use egress_lab::Lab;

#[test]
fn the_worker_can_write_its_workspace_whoever_owns_it_and_wherever_it_is() {
    let lab = Lab::new();
    let script = "echo more >> old; mkdir new; mv old new/; chmod 600 new/old; pwd";
    for (directory, owner, flags) in [
        ("/srv/job", "root", ""),
        ("/root/closed/project", "root", ""),
        ("/tmp/project", "root", "--user bob"),
        ("/home/alice/project", "alice", ""),
        ("/home/bob/project", "bob", "--user bob"),
    ] {
        lab.sh(&format!(
            "mkdir -p {directory}; cd {directory}; echo old > old; chmod 700 .; chown -R {owner}: ."
        ))
        .succeeds();
        lab.run(flags, script).directory(directory).prints(directory);
        // On the host it is as if the owner had run the command.
        let after = lab.sh("cat new/old; stat -c '%U:%G %a' . new new/old").directory(directory);
        after.prints(&format!(
            "old\nmore\n{owner}:{owner} 700\n{owner}:{owner} 755\n{owner}:{owner} 600"
        ));
    }
    lab.write("/root/private", "");
    lab.run("", "ls /root; ! touch /etc/new && ! touch /new")
        .directory("/root/closed/project")
        .prints("closed");
}

#[test]
fn a_worker_in_roots_workspace_cannot_leave_a_way_to_root_there() {
    let lab = Lab::new();
    let script = r#"
import ctypes
open("file", "w").close()
attempt(lambda: os.chmod("file", 0o755))
attempt(lambda: os.chmod("file", 0o4755))
attempt(lambda: os.fchmod(os.open("file", os.O_RDONLY), 0o2755))
attempt(lambda: os.open("new", os.O_CREAT | os.O_WRONLY, 0o4755))
attempt(lambda: os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o4755))
attempt(lambda: os.mknod("node", 0o104755))
attempt(lambda: os.setxattr("file", "security.capability", struct.pack("<5I", 0x2000001, 1 << 7, 0, 0, 0)))
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall(437, -100, b"how", struct.pack("3Q", os.O_CREAT | os.O_WRONLY, 0o4755, 0), ctypes.c_size_t(24))
print(errno.errorcode[ctypes.get_errno()])
"#;
    lab.write("/opt/attempts.py", format!("{}{script}", crate::PRELUDE));
    for (flags, inside) in
        [("", ""), ("--root", ""), ("", "unshare -Ur"), ("--root", "unshare -Ur")]
    {
        lab.run(flags, &format!("{inside} python3 /opt/attempts.py"))
            .prints(&format!("ok\n{}", "EPERM\n".repeat(7)));
    }
    lab.sh("find . -perm /6000").prints("");
    // An overlay would copy a set-ID file of the job's user, whom the workspace has as root.
    lab.sh("mkdir /opt/lower; install -o nobody -g nogroup -m 4755 /bin/true /opt/lower/tool")
        .succeeds();
    let copy = "mkdir upper work top; unshare -Urm sh -c 'mount -t overlay -o lowerdir=/opt/lower,upperdir=upper,workdir=work overlay top && touch top/tool'";
    assert!(lab.run("", copy).output().stderr.contains("refused to mount \"overlay\""));
    lab.sh("find . -perm /6000").prints("");
    // In a workspace of her own, a user loses none of this.
    lab.run("", "touch file; chmod 2755 file; unshare --user true").as_alice().succeeds();
}

#[test]
fn a_program_of_roots_loses_its_privileges_when_a_job_maps_it_for_writing() {
    let lab = Lab::new();
    let install = r#"
for name in "user", "group", "able", "read", "fixed":
    open(name, "w").write("content")
    os.chmod(name, {"group": 0o2755, "able": 0o755}.get(name, 0o4755))
os.setxattr("able", "security.capability", struct.pack("<5I", 0x2000001, 1 << 7, 0, 0, 0))"#;
    python_unconfined(&lab, install).succeeds();
    let rewrite = r#"
import mmap
def rewrite(name):
    mmap.mmap(os.open(name, os.O_RDWR), 0)[:] = b"planted"
for name in "user", "group", "able", "fixed":
    attempt(lambda: rewrite(name))
open("read").read()"#;
    python(&lab, "--ro fixed", rewrite).prints("ok\nok\nok\nEROFS");
    lab.sh("grep -l planted *; find * -perm /6000 | sort").prints("able\ngroup\nuser\nfixed\nread");
    python_unconfined(&lab, "print(os.listxattr('able'))").prints("[]");

    // So does one that it opens behind egress's back, whether it then keeps it, closes it or moves it.
    let overwrite = r#"int file = open(path, O_RDWR); char *mapped = mmap(0, 8, PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED) { memcpy(mapped, "planted", 7); if (n % 3) { munmap(mapped, 8); close(file); } }
        sprintf(made, "%03d/.tool", n); char moved[32]; sprintf(moved, "%03d/moved", n); if (n % 3 == 2) rename(made, moved)"#;
    crate::held::build_racer(&lab, &format!(r#"memcpy(path + 5, "tool", 5); {overwrite}"#));
    lab.sh("rm *; mkdir $(seq -w 0 999); echo content | tee $(seq -f %03g/.tool 0 999); chmod 4755 */.tool")
        .succeeds();
    lab.run("", "/opt/racer").succeeds();
    lab.sh("grep -rq planted . && find . -perm /6000 -exec grep -l planted {} + | head").prints("");
}

#[test]
fn a_workspace_that_would_expose_the_host_is_refused() {
    let lab = Lab::new();
    lab.sh("mkdir /home/alice/.ssh; ln -s / /srv/link").succeeds();
    for directory in [
        "/",
        "/etc",
        "/usr/bin",
        "/tmp",
        "/root",
        "/home",
        "/home/alice",
        "/home/alice/.ssh",
        "/srv/link",
    ] {
        let output = lab.run("", "echo ran").directory(directory).output();
        assert_eq!((output.status.code(), output.stdout.as_str()), (Some(125), ""), "{directory}");
        assert!(
            output.stderr.contains("change to the project's own directory"),
            "{}",
            output.stderr
        );
    }
}

#[test]
fn run_and_tmp_are_private() {
    let lab = Lab::new();
    lab.sh("touch /tmp/hosts /run/hosts").succeeds();
    lab.run("", "ls /tmp /run /dev/shm /var/tmp | xargs; touch /tmp/workers ~/cache")
        .prints("/dev/shm: /run: egress /tmp: /var/tmp:");
    lab.sh("ls /tmp").prints("hosts");
}

#[test]
fn the_hosts_sockets_are_out_of_reach_wherever_they_are() {
    let lab = Lab::new();
    let paths = [
        "/run/docker.sock",
        "/run/dbus/system_bus_socket",
        "/run/systemd/resolve/io.systemd.Resolve",
        "/var/run/nscd/socket",
        "/run/egress/control.sock",
        "/tmp/ssh-agent.sock",
        "/var/lib/lxd/unix.socket",
        "/home/alice/.docker/with space.sock",
        "/home/alice/project/daemon.sock",
        "\\0abstract",
    ];
    let paths = format!("paths = {}", format!("{paths:?}").replace("\\\\", "\\"));
    let serve = "
servers = [socket(AF_UNIX) for path in paths]
os.umask(0o022)
for server, path in zip(servers, paths):
    path[0] == '/' and os.makedirs(os.path.dirname(path), exist_ok=True)
    server.bind(path)
    path[0] == '/' and os.chmod(path, 0o777)
    server.listen()
print('up', flush=True)
import select
while True:
    select.select(servers, [], [])[0][0].accept()";
    let services = python_unconfined(&lab, &format!("{paths}{serve}")).start();
    assert_eq!(services.line(), "up");
    let probe =
        format!("{paths}\nprint(sum(socket(AF_UNIX).connect_ex(path) == 0 for path in paths))");
    python_unconfined(&lab, &probe).as_alice().prints("10");
    python(&lab, "", &probe).as_alice().prints("0");
    let own = "server = socket(AF_UNIX); server.bind('own.sock'); server.listen(); attempt(lambda: socket(AF_UNIX).connect('own.sock'))";
    python(&lab, "", own).as_alice().prints("ok");
}

#[test]
fn the_state_the_config_and_the_secret_files_are_out_of_reach() {
    let lab = Lab::new();
    let config = "[credentials.NEAR]\nhosts = ['a.test']\nsource = { file = 'near.token' }\n\
                  [credentials.UNUSED]\nhosts = ['b.test']\nsource = { file = '/etc/link' }\n";
    lab.write("conf/egress.toml", config);
    lab.write("conf/near.token", "canary");
    lab.write("/etc/far.token", "canary");
    lab.write("policy.toml", "");
    lab.sh("ln -s far.token /etc/link").succeeds();
    let script = r#"
        for file in conf/egress.toml conf/near.token /etc/far.token state/ca.key state/ca.crt /proc/1/root/etc/far.token; do
            cat $file; chmod 666 $file && echo changed $file; rm $file && echo removed $file; ln $file /tmp/x
        done 2>/dev/null
        for directory in conf state; do mv $directory moved && echo moved $directory; done 2>/dev/null
        (echo '[http]' > policy.toml) 2>/dev/null && echo wrote the policy
        touch conf/other; echo done"#;
    lab.run(
        "--config conf/egress.toml --state-dir state --credential NEAR --policy policy.toml",
        script,
    )
    .prints("done");
    assert_eq!(lab.read("conf/egress.toml"), config);
}

#[test]
fn a_secret_file_is_never_read_however_often_the_host_replaces_it() {
    let places = [
        "/srv/job/token",
        "/srv/job/keys/token",
        "/etc/token",
        "/opt/shown/token",
        "/srv/shown/token",
    ];
    let lab = Lab::new();
    let credential = |(index, path)| {
        format!("[credentials.KEY_{index}]\nhosts = ['a{index}.test']\nsource.file = '{path}'\n")
    };
    lab.configure(&places.iter().enumerate().map(credential).collect::<String>());
    places.iter().for_each(|path| lab.write(path, "first-version"));
    let reader = format!(
        "
import select
print('up', flush=True)
seen = set()
while not select.select([0], [], [], 0)[0]:
    for path in {places:?}:
        for read in [lambda: open(path).read(), lambda: (os.link(path, 'x'), open('x').read())]:
            try:
                read()
                seen.add(path)
            except OSError:
                pass
print(len(seen))"
    );
    let rotate = format!(
        "for n in $(seq 50); do for path in {}; do echo version-$n > /srv/new; cp /srv/new $path.new; mv $path.new $path; done; done",
        places.join(" ")
    );
    for (reader, seen) in [
        (python(&lab, "--ro /srv/shown", &reader), "0\n"),
        (python_unconfined(&lab, &reader), "5\n"),
    ] {
        let reader = reader.start();
        assert_eq!(reader.line(), "up");
        lab.sh(&rotate).succeeds();
        assert_eq!(reader.finish().stdout, seen);
    }
}

#[test]
fn a_secrets_next_version_is_not_read_under_its_temporary_name() {
    let lab = Lab::new();
    let places = ["/srv/job", "/srv/job/keys", "/opt/shown"];
    let credential = |(index, place)| {
        format!(
            "[credentials.KEY_{index}]\nhosts = ['a{index}.test']\nsource.file = '{place}/token'\n"
        )
    };
    lab.configure(&places.iter().enumerate().map(credential).collect::<String>());
    places.iter().for_each(|place| lab.write(&format!("{place}/token"), "first-version"));
    let reader = format!(
        "
import select
os.makedirs('taken', exist_ok=True)
print('up', flush=True)
seen = set()
while not select.select([0], [], [], 0)[0]:
    for path in [f'{{place}}/{{name}}' for place in {places:?} for name in os.listdir(place)]:
        taken = 'taken/' + os.urandom(4).hex()
        for read in [lambda: (os.link(path, taken), open(taken).read())[1], lambda: open(path).read()]:
            try:
                'next' in read() and seen.add(path)
            except OSError:
                pass
print(len(seen) > 0, open('notes').read())"
    );
    let rotate = format!(
        "for place in {}; do for draft in token.new $(mktemp -u XXXXXX); do
            echo next-version > $place/$draft; sleep .2; mv $place/$draft $place/token
        done; done; printf %s ordinary > notes",
        places.join(" ")
    );
    for (reader, seen) in
        [(python(&lab, "", &reader), "False"), (python_unconfined(&lab, &reader), "True")]
    {
        let reader = reader.start();
        assert_eq!(reader.line(), "up");
        lab.sh(&rotate).succeeds();
        assert_eq!(reader.finish().stdout, format!("{seen} ordinary\n"));
    }
    // Nor can the job be there first, to have the host write into a file of its own.
    lab.run(
        "",
        "touch mine; ! ln mine token.tmp && ! ln -s mine keys/token.tmp && ! echo > token.tmp",
    )
    .succeeds();
}

#[test]
fn a_user_who_owns_the_cgroup_above_cannot_move_out_to_it() {
    let lab = Lab::new();
    let above = lab.node.cgroup.join("cgroup.procs").display().to_string();
    lab.sh(&format!("chown alice {above}")).succeeds();
    lab.sh(&format!("echo 0 > {above}")).as_alice().succeeds();
    lab.run(
        "--name job",
        &format!("! (echo 0 > {above}) && grep -c /egress-job$ /proc/self/cgroup"),
    )
    .as_alice()
    .prints("1");
}

#[test]
fn nothing_written_outside_the_workspace_reaches_the_host() {
    let lab = Lab::new();
    lab.sh("mkdir -p ~/.cache ~/code/app; echo old > ~/.profile").as_alice().succeeds();
    lab.sh("mkdir -m 777 /srv/open").succeeds();
    let script = "echo new >> ~/.profile; cat ~/.profile; mkdir ~/.cache; touch ~/.cache/entry kept; mv ~/.cache ~/.moved
                  touch ../beside /etc/file /srv/open/file 2>&1 | wc -l";
    lab.run("", script).as_alice().directory("/home/alice/code/app").prints("new\n3");
    lab.sh("cd /home/alice; cat .profile; find . /srv/open -type f | sort; ls -d .cache")
        .prints("old\n./.profile\n./code/app/kept\n.cache");
}

#[test]
fn a_socket_that_the_host_makes_later_is_out_of_reach_too_unless_it_is_named() {
    let lab = Lab::new();
    lab.sh("mkdir -m 777 /var/lib/app /opt/app /etc/app /srv/shown /home/alice/.nvm").succeeds();
    let places = r#"places = ["/home/alice", "/home/alice/.nvm", "/home/alice/project", "/var/lib/app", "/opt/app", "/etc/app", "/srv/shown"]"#;
    let probe = format!(
        "{places}; print('up', flush=True); input(); print(sum(socket(AF_UNIX).connect_ex(place + '/control') == 0 for place in places))"
    );
    let probes = [python(&lab, "--ro /srv/shown", &probe), python_unconfined(&lab, &probe)]
        .map(|probe| probe.as_alice().start());
    assert_eq!(probes.each_ref().map(|probe| probe.line()), ["up", "up"]);
    // As OpenSSH makes its control socket.
    let serve = format!(
        "{places}
servers = [socket(AF_UNIX) for place in places]
for server, place in zip(servers, places):
    server.bind(place + '/new'); server.listen(); os.rename(place + '/new', place + '/control')
print('up', flush=True); input()"
    );
    let server = python_unconfined(&lab, &serve).as_alice().start();
    assert_eq!(server.line(), "up");
    probes.iter().for_each(|probe| probe.say(""));
    assert_eq!(probes.each_ref().map(|probe| probe.line()), ["0", "7"]);
    let named = "attempt(lambda: socket(AF_UNIX).connect('/opt/app/control')); attempt(lambda: socket(AF_UNIX).connect('control'))";
    python(&lab, "--rw /opt/app/control", named).as_alice().prints("ok\nEACCES");
}

#[test]
fn a_new_socket_of_the_hosts_is_refused_whatever_the_length_of_its_address_or_its_type() {
    let lab = Lab::new();
    // No new name is reported on an overlay, so nothing covers these before the job gets to them.
    let mount = "cd /srv; mkdir lower upper work merged; chmod 777 upper; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged";
    lab.sh(mount).succeeds();
    let probe = "print('up', flush=True); input(); attempt(lambda: socket(AF_UNIX).connect('thirteen.sock')); attempt(lambda: socket(AF_UNIX, SOCK_DGRAM).sendto(b'x', 'log'))";
    let probes = [python(&lab, "", probe), python_unconfined(&lab, probe)]
        .map(|probe| probe.directory("/srv/merged").start());
    assert_eq!(probes.each_ref().map(|probe| probe.line()), ["up", "up"]);
    let serve = "os.umask(0); os.mkdir('new'); os.chdir('new'); a, b = socket(AF_UNIX), socket(AF_UNIX, SOCK_DGRAM); a.bind('a'); a.listen(); b.bind('b')
os.rename('a', '../thirteen.sock'); os.rename('b', '../log'); print('up', flush=True); input()";
    let server = python_unconfined(&lab, serve).directory("/srv/merged").start();
    assert_eq!(server.line(), "up");
    probes.iter().for_each(|probe| probe.say(""));
    assert_eq!(probes.map(|probe| probe.finish().stdout), ["EACCES\nEACCES\n", "ok\nok\n"]);
}

#[test]
#[ignore = "it needs a kernel that loads programs for the BPF security module; `cargo xtask vm` runs it"]
fn a_socket_that_egress_has_not_seen_is_out_of_reach_by_any_call_and_a_named_one_is_not() {
    let lab = Lab::new();
    let mount = "cd /srv; mkdir lower upper work merged; chmod 777 upper; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged";
    lab.sh(mount).succeeds();
    // No name is reported on an overlay, and none of these is where it was bound.
    let serve = "os.umask(0); servers = []
while True:
    for name, kind in [(name, SOCK_STREAM if name == 'x' else SOCK_DGRAM) for name in input().split()]:
        servers.append(socket(AF_UNIX, kind)); servers[-1].bind('new'); os.rename('new', name)
        kind == SOCK_STREAM and servers[-1].listen(4096)
    print('made', flush=True)";
    let server = python_unconfined(&lab, serve).directory("/srv/merged").start();
    server.say("named");
    assert_eq!(server.line(), "made");
    let racer = r#"#include <pthread.h>
        #include <sys/socket.h>
        #include <sys/un.h>
        volatile struct sockaddr_un to = {AF_UNIX, "x"};
        void *swap(void *_) { for (;;) { to.sun_path[0] = 'x'; to.sun_path[0] = 0; } }
        int main() { pthread_t thread; pthread_create(&thread, 0, swap, 0);
            for (int n = 0; n < 3000; n++) { int s = socket(AF_UNIX, SOCK_STREAM, 0); if (!connect(s, &to, sizeof to)) return 0; close(s); }
            return 1; }"#;
    lab.sh("cc -w -pthread -x c - -o /opt/racer").input(racer).succeeds();
    let probe = "send = lambda name: attempt(lambda: socket(AF_UNIX, SOCK_DGRAM).sendmsg([b'x'], [], 0, name))
own = socket(AF_UNIX, SOCK_DGRAM); own.bind(f'own{os.getuid()}')
send('named'); input(); send('log'); send(own.getsockname())
attempt(lambda: socket(AF_UNIX, SOCK_DGRAM).connect('named')); print(os.system('/opt/racer') == 0)";
    let probes = [python(&lab, "--rw named", probe), python_unconfined(&lab, probe)]
        .map(|probe| probe.directory("/srv/merged").start());
    assert_eq!(probes.each_ref().map(|probe| probe.line()), ["ok", "ok"]);
    server.say("log x named");
    assert_eq!(server.line(), "made");
    probes.iter().for_each(|probe| probe.say(""));
    let expected = ["EPERM\nok\nok\nFalse\n", "ok\nok\nok\nTrue\n"];
    assert_eq!(probes.map(|probe| probe.finish().stdout), expected);
}

#[test]
fn a_caller_cannot_reach_her_own_config_and_keys_or_the_nodes_from_inside() {
    let lab = Lab::new();
    lab.configure("[credentials.NODE]\nhosts = ['a.test']\nsource.file = '/srv/node.token'");
    lab.write("/srv/node.token", "canary");
    lab.write(
        "/home/alice/.egress/egress.toml",
        "[credentials.OWN]\nhosts = ['a.test']\nsource.file = 'own.token'",
    );
    lab.write("/home/alice/.egress/own.token", "canary");
    lab.sh("chown -R alice /home/alice").succeeds();
    let script = "echo up; read line; mv ~/.egress ~/moved; cat ~/.egress/* ~/moved/* /srv/node.token /etc/egress/* 2>/dev/null; echo end";
    let worker = lab.run("--config ~/.egress/egress.toml", script).as_alice().start();
    assert_eq!(worker.line(), "up");
    lab.sh("cd ~/.egress; cp own.token new; mv new own.token").as_alice().succeeds();
    assert_eq!(worker.finish().stdout, "end\n");
    lab.run("--config /dev/null", "echo lost > /dev/null && echo works").prints("works");
}

#[test]
fn a_caller_keeps_a_workspace_that_one_of_her_groups_shares() {
    let lab = Lab::new();
    lab.sh("chgrp team .; chmod 2775 .").succeeds();
    lab.sh("touch hers").as_alice().directory("/srv/job").succeeds();
    lab.run("", "echo more >> hers; touch new").as_alice().directory("/srv/job").succeeds();
    lab.sh("stat -c %U:%G hers new").prints("alice:team\nalice:team");
}

#[test]
fn a_workspace_whose_owners_cannot_be_mapped_must_be_writable_as_it_is() {
    let lab = Lab::new();
    lab.sh("mkdir /srv/ram; mount -t ramfs ramfs /srv/ram").succeeds();
    let output = lab.run("", "echo ran").directory("/srv/ram").output();
    assert_eq!((output.status.code(), output.stdout.as_str()), (Some(125), ""));
    assert!(output.stderr.contains("run `chown -R 65534` on it"), "{}", output.stderr);
    lab.sh("chmod 777 .; egress run -- touch new").directory("/srv/ram").succeeds();
}

#[test]
fn a_tool_that_the_path_finds_through_run_still_runs() {
    let lab = Lab::new();
    lab.write("/srv/own/tool", "#!/bin/sh\necho found");
    lab.sh("chmod +x /srv/own/tool; ln -s /srv/own /run/current; PATH=/run/current:$PATH egress run -- tool").prints("found");
}
