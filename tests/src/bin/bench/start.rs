//! How long a run takes to start and end, beside a container.

use crate::{Options, cell, chart::Ratio, job::REPOSITORY, node::Shell};
use egress_lab::{Lab, start_daemon};

const RUN: &str = "egress run -- true";

pub fn report(options: &Options) {
    let (lab, files) = (Lab::new(), options.share_of(100_000));
    lab.prepare_for_docker();
    let _daemon = start_daemon(&lab, "daemon");
    lab.sh(REPOSITORY).argument(&files.to_string()).succeeds();
    lab.sh("docker import image.tar tools; mkdir empty; sync").succeeds();
    let shell = Shell::new(lab.sh("exec sh").directory("/srv/job/empty"));
    let time = |command: &str, runs| shell.median_of(command, options.runs(runs));
    let container = time("docker run --rm tools true", 9);
    let (alone, with_docker) = (time(RUN, 21), time("egress run --docker -- true", 5));
    shell.milliseconds("egress start");
    let (joined, large) = (time(RUN, 21), time(&format!("(cd ../repo; {RUN})"), 21));
    let mut table = options.table("start", &["Command", "ms", "Ratio", "Target"]);
    table.row(format!("`docker run --rm tools true` | {} | – | –", cell(Some(container))));
    for (name, own, other, target) in [
        ("`egress run -- true`, ÷ that", alone, container, 0.1),
        ("The same with an agent, ÷ `docker run`", joined, container, 0.05),
        ("The same in a repository of 100,000 files, ÷ an empty directory", large, joined, 1.2),
    ] {
        let ratio = Ratio { name, reached: own / other, target };
        let [own, reached] = [Some(own), Some(ratio.reached)].map(cell);
        table.row(format!("{name} | {own} | {reached} | {}", ratio.verdict()));
    }
    table.row(format!("`egress run --docker -- true` | {} | – | –", cell(Some(with_docker))));
}
