//! The table of egress beside the other proxies.

use crate::{
    Options, cell,
    chart::Ratio,
    contender::{Contender, Kind},
    workload::WORKLOADS,
};
use clap::ValueEnum;

const LATENCY: &str = "Added latency, one request at a time";
const MEMORY: &str = "Memory with 5,000 idle connections";

pub fn report(options: &Options) {
    let wants = |name: &str| options.wants_row("proxies", name);
    if !WORKLOADS.iter().map(|workload| workload.name).chain([LATENCY, MEMORY]).any(wants) {
        return;
    }
    let kinds = if options.with.is_empty() { Kind::value_variants() } else { &options.with };
    let all: Vec<_> =
        kinds.iter().filter_map(|kind| Contender::start(*kind, &options.relay)).collect();
    let titles = all.iter().map(|one| one.kind.title());
    let ends = ["egress ÷ nginx", "Target"];
    let mut table = options
        .table("proxies", &Vec::from_iter(["Workload"].into_iter().chain(titles).chain(ends)));
    let mut ratios = Vec::new();
    let mut print = |name, unit, target: Option<f64>, figures: Vec<Option<f64>>| {
        let of = |kind| figures[all.iter().position(|one| one.kind == kind)?];
        let reached = of(Kind::Egress).zip(of(Kind::Nginx)).map(|(egress, nginx)| egress / nginx);
        let ratio = reached.zip(target).map(|(reached, target)| Ratio { name, reached, target });
        let verdict = ratio.as_ref().map_or("–".into(), Ratio::verdict);
        let cells: Vec<_> = figures.iter().copied().chain([reached]).map(cell).collect();
        table.row(format!("{name}, {unit} | {} | {verdict}", cells.join(" | ")));
        ratios.extend(ratio);
    };
    // First and only once, since a process keeps much of what it has used.
    if wants(MEMORY) {
        let figures = all.iter().map(|one| one.idle_memory(options.share_of(5000))).collect();
        print(MEMORY, "MiB", Some(0.9), figures);
    }
    if wants(LATENCY) {
        let figures = options.medians(&all, |one| Some(one.added_latency(options.share_of(5000))));
        print(LATENCY, "µs", Some(1.0), figures);
    }
    for workload in WORKLOADS.iter().filter(|workload| wants(workload.name)) {
        let figures =
            options.medians(&all, |one| one.cpu(workload, options.share_of(workload.requests)));
        print(workload.name, workload.unit, workload.target, figures);
    }
    table.chart("egress as a share of nginx", "nginx", &ratios);
}
