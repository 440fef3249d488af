//! What the proxy could do, if a worker took it over.

use crate::{preload, process};
use egress_lab::Lab;
use rustix::process::{Signal, kill_process};

/// On a signal, it tries each thing from within the process and prints those that worked.
const INTRUDER: &str = r#"#define _GNU_SOURCE
    #include <fcntl.h>
    #include <netinet/in.h>
    #include <signal.h>
    #include <string.h>
    #include <sys/mman.h>
    #include <sys/socket.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #include <errno.h>
    static void say(const char *text) { write(2, text, strlen(text)); }
    #define TRY(name, works) if (works) say(name " ")
    static void intrude(int signal) {
        struct sockaddr_in port = {AF_INET, htons(7777), {htonl(INADDR_LOOPBACK)}};
        int saved = errno, server = socket(AF_INET, SOCK_STREAM, 0);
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
        say("connect\n" + (server < 0) * 7);
        errno = saved;
    }
    __attribute__((constructor)) static void start(void) { signal(SIGURG, intrude); }"#;

#[test]
fn it_can_open_no_file_start_no_program_and_reach_no_service_of_the_hosts() {
    let lab = Lab::new();
    preload(&lab, INTRUDER);
    lab.sh("exec 2>&1; kill -URG $$; rm /tmp/left")
        .prints("read list write listen unix code exec signal fork connect");
    let script = "echo up; read line; curl -s https://a.test/";
    let job =
        lab.sh(r#"exec egress run --read a.test -- sh -c "$1" 2>&1"#).argument(script).start();
    assert_eq!(job.line(), "up");
    kill_process(process(&lab, "egress-proxy"), Signal::URG).unwrap();
    assert_eq!(job.line(), "connect");
    job.say("");
    assert_eq!(job.line(), "hello from a.test");
}
