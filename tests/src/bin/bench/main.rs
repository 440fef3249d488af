//! Measures egress beside other proxies, each in a lab of its own, and then each of its features.
//!
//! The proxy has one core, and the client and the origin share another. The origin answers 200 only
//! to a request that carries the real key, so each figure is for requests that were injected.

mod chart;
mod compare;
mod contender;
mod dns;
mod files;
mod flows;
mod job;
mod link;
mod models;
mod node;
mod origin;
mod reports;
mod scale;
mod tools;
mod usage;
mod workload;

use clap::Parser;
use std::path::PathBuf;

const ON_PROXY_CORE: &str = "taskset -c 0";
const ON_OTHER_CORE: &str = "taskset -c 1";

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench --")]
struct Options {
    /// How many times each figure is measured; the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Do a fiftieth of the work with a debug build, to see that everything runs
    #[arg(long)]
    quick: bool,
    /// Only the workloads with this in their name, or one of `proxies`, `link`, `flows`, `models`, `dns`, `scale`,
    /// `tools`, `files`, `sandboxes`, `reports`, `job` and `scanner`
    #[arg(long)]
    only: Option<String>,
    /// Only these proxies, as when profiling
    #[arg(long, value_delimiter = ',')]
    with: Vec<contender::Kind>,
    /// Draw the comparison in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

impl Options {
    fn wants(&self, part: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only == part)
    }

    fn share_of(&self, work: u64) -> u64 {
        work.div_ceil(if self.quick { 50 } else { 1 })
    }

    /// They take turns, so that a drift of the machine's speed falls on all alike.
    fn medians<T>(&self, sides: &[T], measure: impl Fn(&T) -> Option<f64>) -> Vec<Option<f64>> {
        let mut samples = vec![Vec::new(); sides.len()];
        for _ in 0..self.rounds {
            sides.iter().zip(&mut samples).for_each(|(side, own)| own.extend(measure(side)));
        }
        samples.into_iter().map(median).collect()
    }
}

fn main() {
    let options = Options::parse();
    compare::report(&options);
    let parts: [(_, fn(&Options)); 10] = [
        ("link", link::report),
        ("flows", flows::report),
        ("models", models::report),
        ("dns", dns::report),
        ("scale", scale::report),
        ("tools", |options| tools::report(options.rounds, options.quick)),
        ("files", files::report),
        ("reports", |options| reports::report(options.quick)),
        ("job", |options| job::report(options.quick)),
        ("sandboxes", |options| node::report(options.quick)),
    ];
    parts.iter().filter(|(name, _)| options.wants(name)).for_each(|(_, report)| report(&options));
}

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

/// To three significant figures, or to a whole number.
fn rounded(figure: f64) -> String {
    format!("{figure:.*}", (2.0 - figure.abs().log10().floor()).clamp(0.0, 2.0) as usize)
}

fn cell(figure: Option<f64>) -> String {
    figure.map_or("–".into(), rounded)
}

fn print_head(titles: &[&str]) {
    println!("\n| {} |\n|{}", titles.join(" | "), " --- |".repeat(titles.len()));
}
