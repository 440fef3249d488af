//! What sandboxes cost the node's agent, and how long commands take.

use crate::{median, rounded, usage};
use egress_lab::{Command, Lab, Running};
use std::time::Instant;

/// A shell on the node, so that a command's time holds nothing of entering the lab.
pub struct Shell(Running);

impl Shell {
    pub fn new(shell: Command) -> Self {
        Self(shell.start())
    }

    pub fn milliseconds(&self, command: &str) -> f64 {
        let started = Instant::now();
        self.0.say(&format!("{command} </dev/null >/dev/null 2>&1; echo $?"));
        assert_eq!(self.0.line(), "0", "{command}");
        started.elapsed().as_secs_f64() * 1e3
    }

    pub fn median(&self, command: &str, runs: usize) -> String {
        rounded(median((0..runs).map(|_| self.milliseconds(command)).collect()).unwrap())
    }
}

pub fn report(is_quick: bool) {
    let (sizes, runs) = if is_quick { (&[1, 4][..], 1) } else { (&[1, 20, 200][..], 9) };
    println!(
        "\n| Sandboxes | `attach`, ms | `status`, ms | `reload`, ms | `start`, ms | Memory, MiB |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    let mut run_times = String::new();
    for kind in ["cgroup", "interface"] {
        let lab = Lab::new();
        lab.configure("[http]\nread = ['@github']\n[credentials.KEY]\nhosts = ['api.test']");
        let shell = Shell::new(lab.sh("exec sh").env("KEY", "key"));
        let alone = (kind == "cgroup").then(|| shell.median("egress run -- true", runs));
        shell.milliseconds("egress start");
        let joined = alone.as_ref().map(|_| shell.median("egress run -- true", runs));
        let attach = |n: usize| match kind {
            "cgroup" => format!("egress attach s{n} --cgroup {}/s{n}", lab.node.cgroup.display()),
            _ => format!("egress attach s{n} --interface tap{n}"),
        };
        let mut attached = 0;
        for size in sizes {
            (attached + 1..*size).for_each(|n| _ = shell.milliseconds(&attach(n)));
            let last = (0..runs).map(|_| {
                [
                    shell.milliseconds(&attach(*size)),
                    shell.milliseconds(&format!("egress detach s{size}")),
                ][0]
            });
            let last = rounded(median(last.collect()).unwrap());
            shell.milliseconds(&attach(*size));
            attached = *size;
            let memory = rounded(usage::mebibytes(&lab));
            let [status, reload] =
                ["egress status", "egress reload"].map(|command| shell.median(command, runs));
            shell.milliseconds("egress stop");
            let start = shell.median("egress start", 1);
            println!(
                "| {size} by `--{kind}` | {last} | {status} | {reload} | {start} | {memory} |"
            );
        }
        if let Some((alone, joined)) = alone.zip(joined) {
            run_times =
                format!("`egress run -- true`: {alone} ms alone, {joined} ms with an agent");
        }
    }
    println!("\n{run_times}");
    report_grants(sizes, runs * 5);
}

/// Times each from the start of the call until a request that needs the grant has had its answer.
fn report_grants(sizes: &[usize], runs: usize) {
    let lab = Lab::new();
    lab.sh("egress start").succeeds();
    crate::print_head(&[
        "Sandboxes",
        "A grant by the API, ms",
        "The slowest",
        "By `egress allow`, ms",
        "The slowest",
        "`PUT`, ms",
    ]);
    let mut arguments = vec![lab.node.cgroup.display().to_string(), runs.to_string()];
    arguments.extend(sizes.iter().map(ToString::to_string));
    let script =
        lab.sh(&format!("exec python3 - {}", arguments.join(" "))).input(include_str!("grants.py"));
    print!("{}", script.succeeds().stdout);
}
