//! What sandboxes cost the node's agent, and how long commands take.

use crate::{Options, median, rounded, usage};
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

    pub fn median_of(&self, command: &str, runs: usize) -> f64 {
        median((0..runs).map(|_| self.milliseconds(command)).collect()).unwrap()
    }

    pub fn median(&self, command: &str, runs: usize) -> String {
        rounded(self.median_of(command, runs))
    }
}

pub fn report(options: &Options) {
    let (sizes, runs) =
        (if options.quick { &[1, 4][..] } else { &[1, 200, 1000] }, options.runs(5));
    let titles =
        ["Sandboxes", "`attach`, ms", "`status`, ms", "`reload`, ms", "`start`, ms", "Memory, MiB"];
    let mut table = options.table("sandboxes", &titles);
    for kind in ["cgroup", "interface"] {
        let lab = Lab::new();
        lab.configure("[http]\nread = ['@github']\n[credentials.KEY]\nhosts = ['api.test']");
        let shell = Shell::new(lab.sh("exec sh").env("KEY", "key"));
        shell.milliseconds("egress start");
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
            table.row(format!(
                "{size} by `--{kind}` | {last} | {status} | {reload} | {start} | {memory}"
            ));
        }
    }
}

/// Times each from the start of the call until a request that needs the grant has had its answer.
pub fn report_grants(options: &Options) {
    let lab = Lab::new();
    lab.sh("egress start").succeeds();
    let titles = [
        "Sandboxes",
        "A grant by the API, ms",
        "The slowest",
        "By `egress allow`, ms",
        "The slowest",
        "`PUT`, ms",
    ];
    let mut table = options.table("grants", &titles);
    let (runs, sizes) = (options.runs(45), if options.quick { "1 4" } else { "1 20 200" });
    let script = lab.sh(&format!("exec python3 - {} {runs} {sizes}", lab.node.cgroup.display()));
    for row in script.input(include_str!("grants.py")).succeeds().stdout.lines() {
        table.row(row);
    }
}
