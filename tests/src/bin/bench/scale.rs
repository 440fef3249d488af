//! Whether a request's cost depends on the rules, the secrets, the sandboxes or the cores that there are.

use crate::{
    ON_PROXY_CORE, Options, cell,
    contender::{CONFIG, Contender},
    node::Shell,
    rounded, usage,
    workload::SMALL,
};
use egress_lab::Lab;

/// Of rules, secrets and sandboxes.
type Size = [u64; 3];

const SIZES: [Size; 5] =
    [[10, 1, 1], [10_000, 1, 1], [10, 1, 200], [1000, 20, 20], [10_000, 200, 200]];

fn node([rules, secrets, sandboxes]: Size) -> Contender {
    let rule = |n| match n % 3 {
        0 => format!("'h{n}.test'"),
        1 => format!("'*.d{n}.test'"),
        _ => format!("'api.test/p{n}/*'"),
    };
    let (lab, rules) = (Lab::new(), (0..rules).map(rule).collect::<Vec<_>>().join(","));
    let others: String =
        (1..secrets).map(|n| format!("[credentials.K{n}]\nhosts = ['k{n}.test']\n")).collect();
    let start = format!(
  "for n in $(seq 1 {secrets}); do export K$n=sk-$(head -c 36 /dev/urandom | base64 | tr +/ ab); done
  {ON_PROXY_CORE} egress start >&2; for n in $(seq 2 {sandboxes}); do egress attach s$n --cgroup {}/s$n >&2; done;", lab.node.cgroup.display());
    Contender::egress(
        lab,
        &format!("[http]\nread = [{rules}]\n{CONFIG}{others}"),
        &format!("{start} {ON_PROXY_CORE}"),
    )
}

pub fn report(options: &Options) {
    let sizes = SIZES.map(|size| size.map(|amount| options.share_of(amount)));
    let (all, requests) = (sizes.map(node), options.share_of(SMALL.requests));
    let memory = all.each_ref().map(|one| rounded(usage::mebibytes(&one.lab)));
    let mut table = options.table(
        "scale",
        &[
            "Rules",
            "Secrets",
            "Sandboxes",
            "CPU µs a keep-alive request",
            "Memory, MiB",
            "`reload`, ms",
        ],
    );
    let cpu = options.medians(&all, |one| one.cpu(&SMALL, requests));
    for (index, [rules, secrets, sandboxes]) in sizes.into_iter().enumerate() {
        let reload =
            Shell::new(all[index].lab.sh("exec sh")).median("egress reload", options.rounds.into());
        table.row(format!(
            "{rules} | {secrets} | {sandboxes} | {} | {} | {reload}",
            cell(cpu[index]),
            memory[index]
        ));
    }
    drop(all);

    let spread = Contender::egress(Lab::new(), CONFIG, "taskset -c 0,1");
    spread.load(&SMALL, requests);
    let mut times: Vec<_> =
        usage::cpu_times(&spread.lab).into_iter().map(|time| time.as_secs_f64()).collect();
    times.sort_by(|a, b| b.total_cmp(a));
    let [first, second] =
        [0, 1].map(|rank| rounded(100.0 * times[rank] / times.iter().sum::<f64>()));
    options
        .table("cores", &["Given two cores", "Share of egress's CPU, %"])
        .row(format!("The busiest thread | {first}"))
        .row(format!("The next | {second}"));
}
