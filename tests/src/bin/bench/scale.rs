//! Whether a request's cost depends on the rules, the sandboxes or the cores that there are.

use crate::{
    ON_PROXY_CORE, Options, cell,
    contender::{CONFIG, Contender},
    print_head, rounded, usage,
    workload::SMALL,
};
use egress_lab::Lab;

pub fn report(options: &Options) {
    let with = |rules: u64, sandboxes: u64| {
        let rule = |n| match n % 3 {
            0 => format!("'h{n}.test'"),
            1 => format!("'*.d{n}.test'"),
            _ => format!("'api.test/p{n}/*'"),
        };
        let rules: Vec<_> = (0..rules).map(rule).collect();
        let lab = Lab::new();
        let attach = format!(
            "{ON_PROXY_CORE} egress start >&2; for n in $(seq 2 {sandboxes}); do egress attach s$n --cgroup {}/s$n >&2; done;",
            lab.node.cgroup.display()
        );
        let config = format!("[http]\nread = [{}]\n{CONFIG}", rules.join(","));
        Contender::egress(lab, &config, &format!("{attach} {ON_PROXY_CORE}"))
    };
    let sizes = [(10, 1), (options.share_of(10_000), 1), (10, options.share_of(200))];
    let (all, requests) =
        (sizes.map(|(rules, sandboxes)| with(rules, sandboxes)), options.share_of(SMALL.requests));
    print_head(&["Rules", "Sandboxes", "CPU µs a keep-alive request"]);
    for ((rules, sandboxes), cpu) in
        sizes.iter().zip(options.medians(&all, |one| one.cpu(&SMALL, requests)))
    {
        println!("| {rules} | {sandboxes} | {} |", cell(cpu));
    }
    drop(all);

    let spread = Contender::egress(Lab::new(), CONFIG, "taskset -c 0,1");
    spread.load(&SMALL, requests);
    let mut times: Vec<_> =
        usage::cpu_times(&spread.lab).into_iter().map(|time| time.as_secs_f64()).collect();
    times.sort_by(|a, b| b.total_cmp(a));
    let [first, second] =
        [0, 1].map(|rank| rounded(100.0 * times[rank] / times.iter().sum::<f64>()));
    println!("\nGiven two cores, the two busiest threads have {first}% and {second}% of its CPU.");
}
