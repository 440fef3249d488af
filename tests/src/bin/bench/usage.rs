//! What a proxy's processes have used: all on the node but the clients.

use egress_lab::Lab;
use std::{fs, time::Duration};

const CLIENTS: [&str; 5] = ["sh", "h2load", "awk", "dnsperf", "python3"];

/// Of each of their threads, in user space and in the kernel.
pub fn cpu_times(lab: &Lab) -> Vec<Duration> {
    let threads = processes(lab).flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    let times = threads.filter_map(|thread| {
        let statistics = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        Some(Duration::from_nanos(statistics.split(' ').next()?.parse().unwrap()))
    });
    times.collect()
}

/// In seconds.
pub fn cpu_time_of(lab: &Lab, work: impl FnOnce()) -> f64 {
    let total = || cpu_times(lab).into_iter().sum::<Duration>();
    let before = total();
    work();
    (total() - before).as_secs_f64()
}

/// Their proportional set size.
pub fn mebibytes(lab: &Lab) -> f64 {
    processes(lab).map(mebibytes_of).sum()
}

pub fn mebibytes_of_proxy(lab: &Lab) -> f64 {
    let proxy = lab.node.processes().into_iter().find(|(_, name)| name == "egress-proxy");
    mebibytes_of(proxy.unwrap().0)
}

pub fn mebibytes_of(pid: u32) -> f64 {
    let summary = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let mut words = summary.split_whitespace().skip_while(|word| *word != "Pss:");
    words.nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

fn processes(lab: &Lab) -> impl Iterator<Item = u32> {
    let all = lab.node.processes().into_iter();
    all.filter(|(_, name)| !CLIENTS.contains(&name.as_str())).map(|(pid, _)| pid)
}
