//! How much longer work on files takes in a job, where egress looks at each call that changes one.

use crate::{Options, job::REPOSITORY, rounded};
use egress_lab::Lab;

/// Each with what prepares it. Only the command is timed, and not the start of its run.
const WORK: [(&str, &str, &str); 5] = [
    ("`tar x` of them all", "rm -rf out; mkdir out", "tar xf ../files.tar -C out"),
    ("`rm -r` of them all", "mkdir -p out; tar xf ../files.tar -C out", "rm -r out"),
    ("`grep -r` through them all", "true", "grep -r --exclude-dir=.git none . || true"),
    ("`git status`", "git status", "git status"),
    ("`git commit -a` of one change", "date +%N >> 0/0/1", "git commit -qam more"),
];

pub fn report(options: &Options) {
    let (lab, files) = (Lab::new(), options.share_of(50_000));
    let repository = "/home/alice/project/repo";
    lab.sh(&format!("{REPOSITORY}; git archive HEAD > ../files.tar"))
        .argument(&files.to_string())
        .as_alice()
        .succeeds();
    let title = format!("In a repository of {files} files");
    let mut table =
        options.table("files", &[&title, "Unconfined, ms", "Under `egress run`, ms", "Ratio"]);
    for (name, prepare, command) in WORK {
        let timed = format!(
            "set -e; ({prepare}) >&2; sync; start=$(date +%s%N); ({command}) >&2; echo $(($(date +%s%N) - start))"
        );
        let figures = options.medians(&[false, true], |is_confined| {
            let run =
                if *is_confined { lab.run("--ro ../files.tar", &timed) } else { lab.sh(&timed) };
            run.as_alice().directory(repository).succeeds().stdout.trim().parse::<f64>().ok()
        });
        let [alone, confined] = [0, 1].map(|side| figures[side].unwrap() / 1e6);
        table.row(format!(
            "{name} | {} | {} | {:.2}",
            rounded(alone),
            rounded(confined),
            confined / alone
        ));
    }
}
