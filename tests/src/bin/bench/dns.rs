//! Cached answers, beside dnsmasq's.

use crate::{ON_OTHER_CORE, ON_PROXY_CORE, Options, cell, usage};
use egress_lab::{Lab, Running, address, eventually};

const NAMES: u64 = 100;
const RULE: &str = "--read '*.names.test'";

pub fn report(options: &Options) {
    let [attached, run, theirs] = [(); 3].map(|()| Lab::new());
    let _dnsmasq = theirs
        .sh(&format!(
            "exec {ON_PROXY_CORE} dnsmasq -k -C /dev/null -x '' -u root -R -S {} -z -a 127.0.0.1 -c 1000",
            address::RESOLVER
        ))
        .start();
    eventually("dnsmasq answers", || theirs.sh("dig @127.0.0.1 a.test").output().status.success());
    let cgroup = format!("{}/job", attached.node.cgroup.display());
    attached
        .sh(&format!("{ON_PROXY_CORE} egress start && egress attach job --cgroup {cgroup} {RULE}"))
        .succeeds();
    let sides = [
        (&attached, format!("echo $$ > {cgroup}/cgroup.procs; exec"), address::RESOLVER),
        (&run, format!("exec {ON_PROXY_CORE} egress run {RULE} --"), address::RESOLVER),
        (&theirs, "exec".into(), std::net::Ipv4Addr::LOCALHOST),
    ]
    .map(|(lab, prefix, server)| {
        lab.write("names", (0..NAMES).map(|n| format!("n{n}.names.test A\n")).collect::<String>());
        let shell = lab.sh(&format!("{prefix} env SERVER={server} {ON_OTHER_CORE} sh")).start();
        dnsperf(&shell, 1);
        (lab, shell)
    });
    let passes = options.share_of(1000);
    let rates = options.medians(&sides, |(_, shell)| Some(dnsperf(shell, passes)));
    let cpu = options.medians(&sides, |(lab, shell)| {
        Some(usage::cpu_time_of(lab, || _ = dnsperf(shell, passes)) * 1e6 / (passes * NAMES) as f64)
    });
    let mut table = options
        .table("dns", &["Cached DNS", "An attached worker", "Under `egress run`", "dnsmasq"]);
    for (name, figures) in [("Answers a second", rates), ("CPU µs an answer", cpu)] {
        table
            .row(format!("{name} | {}", Vec::from_iter(figures.into_iter().map(cell)).join(" | ")));
    }
}

/// Returns the answers a second.
fn dnsperf(shell: &Running, passes: u64) -> f64 {
    shell.say(&format!(
        "dnsperf -s $SERVER -d names -n {passes} -q 50 | awk '/NOERROR/ {{ n = $4 }} /Queries per second/ {{ print n, $4 }}'"
    ));
    let line = shell.line();
    let (answered, rate) = line.split_once(' ').unwrap();
    assert_eq!(answered.parse(), Ok(passes * NAMES));
    rate.parse().unwrap()
}
