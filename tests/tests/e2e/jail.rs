//! What each process that reads hostile input could do, if that input took it over.

use crate::preload;
use egress_lab::{Lab, address};

/// When a helper first writes anything, this tries each thing from within it and prints those that worked.
const INTRUDER: &str = r#"#define _GNU_SOURCE
    #include <arpa/inet.h>
    #include <errno.h>
    #include <fcntl.h>
    #include <signal.h>
    #include <string.h>
    #include <sys/mman.h>
    #include <sys/socket.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    static char said[200];
    #define TRY(name, works) if (works) strcat(said, " " name)
    static void intrude(void) {
        if (!*said || said[strlen(said) - 1] != ':') return;
        struct sockaddr_in port = {AF_INET, htons(7777), {htonl(INADDR_LOOPBACK)}};
        struct sockaddr_in origin = {AF_INET, htons(80), {inet_addr("@ORIGIN@")}};
        struct timeval patience = {2};
        int saved = errno, server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(client, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
        TRY("read", open("/etc/passwd", O_RDONLY) >= 0);
        TRY("list", open("/", O_RDONLY) >= 0);
        TRY("write", open("/tmp/left", O_WRONLY | O_CREAT, 0600) >= 0);
        TRY("listen", !bind(server, (void *)&port, sizeof port) && !listen(server, 1));
        TRY("unix", socket(AF_UNIX, SOCK_STREAM, 0) >= 0);
        TRY("code", mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
        TRY("exec", execl("/missing", "", NULL) && errno != ENOSYS);
        TRY("signal", !kill(getpid(), 0));
        long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        if (!child) _exit(0);
        TRY("fork", child > 0);
        TRY("connect", !connect(client, (void *)&origin, sizeof origin));
        close(client);
        strcat(said, "\n");
        syscall(SYS_write, 2, said, strlen(said));
        errno = saved;
    }
    ssize_t write(int to, const void *bytes, size_t length) {
        intrude();
        return syscall(SYS_write, to, bytes, length);
    }
    ssize_t writev(int to, const void *pieces, int count) {
        intrude();
        return syscall(SYS_writev, to, pieces, count);
    }
    ssize_t send(int to, const void *bytes, size_t length, int flags) {
        intrude();
        return syscall(SYS_sendto, to, bytes, length, flags, 0, 0);
    }
    __attribute__((constructor)) static void start(int count, char **words) {
        if (count == 3 && !strcmp(words[1], "internal") && !strcmp(words[2], "@ROLE@")) strcpy(said, "intruder:");
        if (count == 3 && !strcmp(words[1], "unjailed")) { strcpy(said, "intruder:"); intrude(); }
    }"#;

/// Runs `script`, which must start the helper, and returns what the intruder could do in that.
fn powers_of(lab: &Lab, role: &str, script: &str) -> String {
    let origin = address::ORIGIN.to_string();
    preload(lab, &INTRUDER.replace("@ROLE@", role).replace("@ORIGIN@", &origin));
    let powers = |script: &str| {
        let said = lab.sh(script).succeeds().stderr;
        let line = said.lines().find_map(|line| line.strip_prefix("intruder:"));
        line.unwrap_or_else(|| panic!("no intruder in {said}")).trim().to_owned()
    };
    assert_eq!(
        powers("/bin/true unjailed control; rm /tmp/left"),
        "read list write listen unix code exec signal fork connect"
    );
    powers(script)
}

#[test]
fn the_proxy_can_only_connect_to_the_network() {
    let job = "egress run --read a.test -- curl -sf https://a.test/";
    assert_eq!(powers_of(&Lab::new(), "proxy", job), "connect");
}

#[test]
fn the_fetcher_can_only_connect_to_the_network() {
    let lab = Lab::new();
    lab.configure("[credentials.TOKEN]\nhosts = ['api.test']\nsource.oauth2 = { token_url = 'https://a.test/', client_id = 'me', client_secret.env = 'SECRET' }");
    let check = "SECRET=the-clients-secret egress config check 2>&1 | tee /dev/stderr | grep -q 'cannot use the answer'";
    assert_eq!(powers_of(&lab, "fetcher", check), "connect");
}

#[test]
fn the_publisher_can_only_connect_to_the_network() {
    let check = "git init -q /tmp/repository && cd /tmp/repository && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first
        egress publish check --repo . --base $(git rev-parse HEAD) --head HEAD";
    assert_eq!(powers_of(&Lab::new(), "publisher", check), "connect");
}

#[test]
fn the_probe_can_only_connect_to_the_network() {
    let doctor = "egress doctor | grep -q 'it answers'";
    assert_eq!(powers_of(&Lab::new(), "probe", doctor), "connect");
}

#[test]
fn the_relay_can_reach_nothing_but_its_workers_network() {
    let visit = "egress run --name job --publish 8080 -- python3 -m http.server 8080 > /dev/null &
        curl -sf --retry 60 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/ && egress teardown job";
    assert_eq!(powers_of(&Lab::new(), "relay", visit), "");
}

#[test]
fn the_docker_filter_can_only_open_unix_sockets() {
    let lab = Lab::new();
    lab.prepare_for_docker();
    assert_eq!(powers_of(&lab, "docker-filter", "egress run --docker -- docker version"), "unix");
}

#[test]
fn the_process_that_reads_the_apis_http_can_open_nothing() {
    let script =
        "egress start --foreground & until test -e /run/egress/api.sock; do sleep 0.05; done
        curl -sf --unix-socket /run/egress/api.sock http://egress/v1/status; egress stop";
    assert_eq!(powers_of(&Lab::new(), "api", script), "");
}
