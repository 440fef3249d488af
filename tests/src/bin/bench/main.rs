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
mod kubernetes;
mod link;
mod memory;
mod models;
mod node;
mod origin;
mod reports;
mod scale;
mod scanner;
mod start;
mod table;
mod tools;
mod usage;
mod workload;

use clap::Parser;
use std::path::PathBuf;

const ON_PROXY_CORE: &str = "taskset -c 0";
const ON_OTHER_CORE: &str = "taskset -c 1";

/// The part that runs only if it is asked for, since it needs the image and a cluster's programs.
const KUBERNETES: &str = "kubernetes";

type Part = (&'static str, fn(&Options));

/// Besides `link` and `proxies`, of which `--only` can pick rows.
const PARTS: [Part; 13] = [
    ("flows", flows::report),
    ("models", models::report),
    ("dns", dns::report),
    ("scale", scale::report),
    ("memory", memory::report),
    ("start", start::report),
    ("tools", tools::report),
    ("files", files::report),
    ("reports", reports::report),
    ("job", job::report),
    ("sandboxes", node::report),
    ("grants", node::report_grants),
    ("scanner", scanner::report),
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench --")]
struct Options {
    /// How many times each figure is measured; the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Do a fiftieth of the work with a debug build, to see that everything runs
    #[arg(long)]
    quick: bool,
    /// Only the workloads with this in their name, or one of `link` (`link-40`, `link-150`), `proxies`, `flows`,
    /// `models`, `dns`, `scale`, `memory`, `start`, `tools`, `files`, `sandboxes`, `grants`, `reports`, `job` and `scanner`.
    /// `kubernetes` runs only if it is named
    #[arg(long)]
    only: Option<String>,
    /// Only these proxies, as when profiling
    #[arg(long, value_delimiter = ',')]
    with: Vec<contender::Kind>,
    /// Put each whole table in docs/benchmarks.md, and draw its charts
    #[arg(long, conflicts_with_all = ["quick", "with"])]
    write: bool,
    /// The bare relay, which xtask builds
    #[arg(long, hide = true)]
    relay: PathBuf,
    /// The scanner's own benchmark, which xtask builds if it is wanted
    #[arg(long, hide = true)]
    scanner: Option<PathBuf>,
}

impl Options {
    fn wants(&self, part: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only == part)
    }

    fn runs(&self, usual: usize) -> usize {
        if self.quick { 1 } else { usual }
    }

    fn share_of(&self, work: u64) -> u64 {
        work.div_ceil(if self.quick { 50 } else { 1 })
    }

    /// Whether `--only` picks this row of the table `part`. The name of a part picks no row of another.
    fn wants_row(&self, part: &str, row: &str) -> bool {
        self.wants(part) || self.only.iter().any(|only| !is_part(only) && row.contains(only))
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
    link::report(&options);
    compare::report(&options);
    PARTS.iter().filter(|(name, _)| options.wants(name)).for_each(|(_, report)| report(&options));
    if options.only.as_deref() == Some(KUBERNETES) {
        kubernetes::report(&options);
    }
}

fn is_part(name: &str) -> bool {
    ["proxies", KUBERNETES].contains(&name)
        || name.starts_with("link")
        || PARTS.iter().any(|(part, _)| *part == name)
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
