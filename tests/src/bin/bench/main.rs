//! Measures egress beside nginx and Squid, each in a lab of its own.
//!
//! The proxy has one core, and the client and the origin share another. The origin answers 200 only
//! to a request that carries the real key, so each figure is for requests that were injected.

mod contender;
mod job;
mod node;
mod reports;
mod tools;
mod workload;

use clap::Parser;
use contender::{Contender, Kind};
use workload::{WORKLOADS, Workload};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench --")]
struct Options {
    /// How many times each figure is measured; the median is shown
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Do a fiftieth of the work, to see that everything runs
    #[arg(long)]
    quick: bool,
    /// Only the workloads with this in their name, or `tools`, `sandboxes`, `reports`, `job` or `scanner` for those figures
    #[arg(long, default_value = "")]
    only: String,
    /// Leave out nginx and Squid, as when profiling
    #[arg(long)]
    alone: bool,
}

fn main() {
    let options = Options::parse();
    if WORKLOADS.iter().any(|workload| workload.name.contains(&options.only)) {
        compare(&options);
    }
    if "tools".contains(&options.only) {
        tools::report(options.rounds, options.quick);
    }
    if "reports".contains(&options.only) {
        reports::report(options.quick);
    }
    if "job".contains(&options.only) {
        job::report(options.quick);
    }
    if "sandboxes".contains(&options.only) {
        node::report(options.quick);
    }
}

fn compare(options: &Options) {
    let kinds =
        if options.alone { &[Kind::Egress][..] } else { &[Kind::Egress, Kind::Nginx, Kind::Squid] };
    let contenders: Vec<_> = kinds.iter().map(|kind| Contender::start(*kind)).collect();
    println!(
        "| CPU of the proxy | egress | nginx | Squid | egress ÷ nginx |\n| --- | --- | --- | --- | --- |"
    );
    for workload in WORKLOADS.iter().filter(|workload| workload.name.contains(&options.only)) {
        let medians = measure(workload, &contenders, options);
        let figure = |index: usize| medians.get(index).copied().flatten();
        let [egress, nginx, squid] =
            [0, 1, 2].map(|index| figure(index).map_or("–".into(), rounded));
        let ratio = figure(0)
            .zip(figure(1))
            .map_or("–".into(), |(egress, nginx)| format!("{:.2}", egress / nginx));
        println!(
            "| {}, {} | {egress} | {nginx} | {squid} | {ratio} |",
            workload.name, workload.unit
        );
    }
}

/// The contenders take turns, so that a drift of the machine's speed falls on all alike.
fn measure(workload: &Workload, contenders: &[Contender], options: &Options) -> Vec<Option<f64>> {
    let requests = workload.requests / if options.quick { 50 } else { 1 };
    let mut samples = vec![Vec::new(); contenders.len()];
    for _ in 0..options.rounds {
        for (contender, samples) in contenders.iter().zip(&mut samples) {
            samples.extend(contender.measure(workload, requests));
        }
    }
    samples.into_iter().map(median).collect()
}

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

/// To three significant figures, or to a whole number.
fn rounded(figure: f64) -> String {
    format!("{figure:.*}", (2.0 - figure.log10().floor()).clamp(0.0, 2.0) as usize)
}
