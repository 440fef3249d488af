//! Cached answers, beside dnsmasq's.

use crate::{ON_OTHER_CORE, ON_PROXY_CORE, Options, cell, usage};
use egress_lab::{Lab, Running, address, eventually};

const NAMES: u64 = 100;

pub fn report(options: &Options) {
    let (own, theirs) = (Lab::new(), Lab::new());
    let _dnsmasq = theirs
        .sh(&format!(
            "exec {ON_PROXY_CORE} dnsmasq -k -C /dev/null -x '' -u root -R -S {} -z -a 127.0.0.1 -c 1000",
            address::RESOLVER
        ))
        .start();
    eventually("dnsmasq answers", || theirs.sh("dig @127.0.0.1 a.test").output().status.success());
    let sides = [
        (&own, format!("{ON_PROXY_CORE} egress run --read '*.names.test' --"), address::RESOLVER),
        (&theirs, String::new(), std::net::Ipv4Addr::LOCALHOST),
    ]
    .map(|(lab, prefix, server)| {
        lab.write("names", (0..NAMES).map(|n| format!("n{n}.names.test A\n")).collect::<String>());
        let shell =
            lab.sh(&format!("exec {prefix} env SERVER={server} {ON_OTHER_CORE} sh")).start();
        dnsperf(&shell, 1);
        (lab, shell)
    });
    let passes = options.share_of(1000);
    let rates = options.medians(&sides, |(_, shell)| Some(dnsperf(shell, passes)));
    let cpu = options.medians(&sides, |(lab, shell)| {
        Some(usage::cpu_time_of(lab, || _ = dnsperf(shell, passes)) * 1e6 / (passes * NAMES) as f64)
    });
    let mut table = options.table("dns", &["Cached DNS", "egress", "dnsmasq"]);
    for (name, figures) in [("Answers a second", rates), ("CPU µs an answer", cpu)] {
        table.row(format!("{name} | {} | {}", cell(figures[0]), cell(figures[1])));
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
