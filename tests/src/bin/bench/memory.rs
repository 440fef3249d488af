//! What the proxy keeps of a job that has made it hold all that it may.

use crate::{Options, origin, rounded, usage};
use egress_lab::Lab;
use std::{thread::sleep, time::Duration};

/// Asks for `$1` downloads, and reads none of them.
const JOB: &str = r#"
import os, resource, socket, ssl, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
context, held = ssl.create_default_context(), []
for _ in range(int(sys.argv[1])):
    held.append(context.wrap_socket(socket.create_connection(("api.test", 443)), server_hostname="api.test"))
    held[-1].sendall(f"GET /large HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer {os.environ['KEY']}\r\n\r\n".encode())
print("asked", flush=True)
sys.stdin.read()"#;

pub fn report(options: &Options) {
    let lab = Lab::new();
    lab.node.cap(8192, 1000);
    let _origin = origin::start(&lab);
    lab.configure(crate::contender::CONFIG);
    lab.sh("egress start").env("KEY", origin::KEY).succeeds();
    lab.run("", r#"curl -sf -H "Authorization: Bearer $KEY" https://api.test/small"#).succeeds();
    let mut table = options.table("memory", &["The proxy", "Memory, MiB", "÷ idle"]);
    let idle = usage::mebibytes_of_proxy(&lab);
    let mut note = |title, seconds: u64| {
        sleep(Duration::from_millis(options.share_of(seconds * 1000)));
        let used = usage::mebibytes_of_proxy(&lab);
        table.row(format!("{title} | {} | {}", rounded(used), rounded(used / idle)));
    };
    note("Idle", 0);
    let downloads = options.share_of(1000).to_string();
    let job = lab.sh(r#"exec egress run -- python3 -c "$1" "$2""#).argument(JOB);
    let job = job.argument(&downloads).start();
    assert_eq!(job.line(), "asked");
    note("With 1,000 downloads that are not read", 2);
    assert!(job.finish().status.success());
    note("30 s after that job has ended", 30);
}
