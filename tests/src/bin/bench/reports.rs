//! How long the commands that read counters and records take, on a large state.

use crate::{Options, node::Shell, rounded};
use egress_lab::Lab;

/// Ten sandboxes ask for 1,000 names each, which leaves 10,000 rows. Then one makes 5,000 requests.
const WORKLOAD: &str = r#"set -e
for n in $(seq 10); do
    seq -f "n%g.job$n.test" $1 | egress run --name job-$n --read '*' -- dig +short -f /dev/stdin >/dev/null
done
egress run --name web --read '*.test' -- sh -c "
    curl -s 'https://mirror[1-50].test/packages/some-library/-/some-library-1.0.[1-$(($1 / 11))].tgz'
    curl -s -d x 'https://ci.test/builds/[1-$(($1 / 2))]/log'" >/dev/null 2>&1"#;

/// Repeats those requests' records, which are the longest kind.
const MULTIPLY: &str = r#"cd /var/lib/egress; grep '"kind":"http"' audit.log > /tmp/some
for n in $(seq 200); do cat /tmp/some; done | head -n $1 > audit.log; test $(wc -l < audit.log) = $1"#;

pub fn report(options: &Options) {
    let (names, records, runs) = if options.quick { (22, 1000, 1) } else { (1000, 1_000_000, 5) };
    let lab = Lab::new();
    lab.sh(WORKLOAD).argument(&names.to_string()).succeeds();
    lab.sh(MULTIPLY).argument(&records.to_string()).succeeds();
    let (rows, shell) = (lab.flows(serde_json::json!({})).len(), Shell::new(lab.sh("exec sh")));
    let title = format!("With {rows} rows and {records} records");
    let mut table = options.table("reports", &[&title, "ms", "Peak memory, MiB"]);
    for command in [
        "flows",
        "flows --json",
        "logs",
        "logs --json",
        "logs --denied",
        "suggest",
        "explain GET github.com --read @github",
    ] {
        let peak =
            lab.sh(&format!("/usr/bin/time -f %M egress {command} >/dev/null")).succeeds().stderr;
        let peak = rounded(peak.trim().parse::<f64>().unwrap() / 1024.0);
        table.row(format!(
            "`{command}` | {} | {peak}",
            shell.median(&format!("egress {command}"), runs)
        ));
    }
}
