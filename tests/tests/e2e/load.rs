//! Many connections and large bodies, with the default limits and every check on.

use crate::{credentials::lab_with_token, process, python};
use egress_lab::Lab;
use std::time::Duration;

/// The most that the proxy has ever had besides its code, in MiB.
pub fn peak_memory(lab: &Lab) -> u64 {
    // The pages of its code come in as they are first used.
    (kibibytes(lab, "VmHWM") - kibibytes(lab, "RssFile")) >> 10
}

/// What the proxy has now, in MiB.
pub fn heap(lab: &Lab) -> u64 {
    kibibytes(lab, "RssAnon") >> 10
}

fn kibibytes(lab: &Lab, field: &str) -> u64 {
    let proxy = process(lab, "egress-proxy").as_raw_nonzero();
    let status = std::fs::read_to_string(format!("/proc/{proxy}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn two_and_a_half_thousand_connections_are_open_at_once_and_all_complete() {
    let lab = lab_with_token("hosts = ['h1.test']");
    let script = r#"
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (3000, 3000))
context = ssl.create_default_context()
streams = [tls("h1.test", context) for _ in range(2500)]
def read_until(word):
    for stream in streams:
        while word not in (got := stream.recv(4096)):
            assert got
for stream in streams:
    stream.sendall(f"GET /events HTTP/1.1\r\nHost: h1.test\r\nAuthorization: {os.environ['TOKEN']}\r\n\r\n".encode())
read_until(b"first")
print("open", flush=True)
read_until(b"second")
"#;
    let worker = python(&lab, "", script).start();
    assert_eq!(worker.line(), "open");
    (0..2500).for_each(|_| lab.origin.release());
    assert!(worker.finish().status.success());
    assert_eq!(lab.origin.connections(), 2500);
}

#[test]
fn four_gibibytes_each_way_leave_memory_flat() {
    let lab = lab_with_token("hosts = ['h1.test']\nwrite = true");
    let script = r#"while read bytes; do
        head -c $bytes /dev/zero | curl -sf --http1.1 -T - -H "Authorization: $TOKEN" https://h1.test/count
        curl -sf --http1.1 -o /dev/null -w ' %{size_download}\n' -H "Authorization: $TOKEN" https://h1.test/zeros?$bytes
    done"#;
    let worker = lab.run("", script).start().with_patience(Duration::from_secs(600));
    let [before, after] = [64u64 << 20, 4 << 30].map(|bytes| {
        worker.say(&bytes.to_string());
        assert_eq!(worker.line(), format!("{bytes} {bytes}"));
        peak_memory(&lab)
    });
    assert!(after <= before + 16, "from {before} to {after} MiB");
    worker.finish();
}
