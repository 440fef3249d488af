//! What the Docker filter and the publication gate cost.

use crate::{Options, median, node::Shell, rounded};
use egress_lab::Lab;

/// Takes the `runc` wrapper away from the daemon of the run `direct`, and prints its own socket.
const STRIP: &str = r#"for pid in $(cat $(tr '\0' '\n' < /run/egress/direct.run | head -1)/cgroup.procs); do
    if [ "$(cat /proc/$pid/comm)" = dockerd ]; then
        nsenter -t $pid -m mount --bind $(command -v runc) /run/egress/docker/bin/runc; echo /proc/$pid/root/run/daemon.sock
    fi
done"#;

/// `$1` files, and then a commit that changes a hundredth of them.
pub const REPOSITORY: &str = r#"set -e; rm -rf repo; git init -q repo; cd repo; git config user.name a; git config user.email a@example.com
seq $1 | awk '{ print int($1 / 400) "/" int($1 / 20) }' | sort -u | xargs mkdir -p
seq $1 | awk '{ file = int($1 / 400) "/" int($1 / 20) "/" $1; print $1 > file; close(file) }'
git add .; git commit -qm base; git tag base; git ls-files | awk 'NR % 100 == 0' | xargs sed -i s/$/changed/; git commit -qam change"#;

pub fn report(options: &Options) {
    let (lab, runs) = (Lab::new(), options.runs(41));
    lab.prepare_for_docker();
    let shell = Shell::new(lab.sh("exec sh"));
    let _jobs = ["direct", "filtered"].map(|name| {
        let job = lab
            .run(&format!("--docker --name {name}"), "docker import image.tar tools; read line")
            .start();
        job.line();
        job
    });
    let sockets = [
        lab.sh(STRIP).succeeds().stdout.trim().to_owned(),
        "/var/lib/egress/filtered.docker/socket".into(),
    ];
    let mut table =
        options.table("docker", &["Docker, ms", "Direct", "Through the filter", "Ratio"]);
    for command in ["run --rm tools true", "ps", "save tools"] {
        let turns: Vec<_> = (0..runs)
            .map(|_| {
                sockets.each_ref().map(|socket| {
                    shell.milliseconds(&format!("docker -H unix://{socket} {command}"))
                })
            })
            .collect();
        let [direct, filtered] =
            [0, 1].map(|side| median(turns.iter().map(|turn| turn[side]).collect()).unwrap());
        table.row(format!(
            "`docker {command}` | {} | {} | {:.2}",
            rounded(direct),
            rounded(filtered),
            filtered / direct
        ));
    }
    let mut table = options.table("publish", &["Files in the repository", "`publish check`, ms"]);
    for files in if options.quick { &[200][..] } else { &[200, 50_000] } {
        lab.sh(REPOSITORY).argument(&files.to_string()).succeeds();
        let check = "egress publish check --repo repo --base base --head HEAD";
        table.row(format!("{files} | {}", shell.median(check, runs.min(5))));
    }
}
