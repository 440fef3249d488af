//! A quiet sandbox beside a hostile one, while the proxy is killed at random.
//!
//! The quiet one runs alone for a tenth of the time. The kills then come in the first half, so that
//! one proxy lives through the second and any growth shows. The hostile worker and its origin run
//! at idle priority: what slows the quiet one is then the proxy, and not a neighbour's own use of the CPU.

mod world;

use clap::Parser;
use egress_lab::{CANARY, Lab, Running, address, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    collections::HashSet,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

const CONFIG: &str =
    "[audit]\nmax_mib = 1024\nkeep = 100\n[credentials.KEY]\nhosts = ['api.test']\nwrite = true";
const HOSTILE_POLICY: &str = "--credential OTHER --read '*.hostile.test' --write sink.hostile.test";
const MAX_SLOWDOWN: f64 = 3.0;
/// From the third quarter's peak to the last one's.
const MAX_GROWTH: f64 = 1.25;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    /// How long the hostile sandbox is at work
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(10..=86_400))]
    seconds: u32,
    /// Use a debug build, and judge only leaks and records, to see that it runs
    #[arg(long)]
    quick: bool,
}

/// MiB and descriptors, of the proxy and then of the agent.
type Usage = [f64; 4];

fn main() {
    let Options { seconds, quick } = Options::parse();
    let (lab, time) = (Lab::new(), Duration::from_secs(seconds.into()));
    let _origins = world::start(&lab);
    start_agent(&lab);
    let alone =
        Requests::of(worker(&lab, "quiet", "", include_str!("quiet.py"), time / 10, "alone"));

    let hostile = worker(&lab, "hostile", "chrt --idle 0", include_str!("hostile.py"), time, "");
    let quiet = worker(&lab, "quiet", "", include_str!("quiet.py"), time, "beside");
    let kills = kill_at_random(&lab, time / 2);
    let [earlier, later] = [(); 2].map(|()| peak_usage(&lab, time / 4));
    let (beside, attacks) = (Requests::of(quiet), hostile.finish());
    assert!(attacks.status.success(), "{attacks:?}");
    lab.sh("egress status && egress stop").succeeds();

    println!("The hostile sandbox: {}. The proxy was killed {kills} times.", attacks.stdout.trim());
    let limits = r#"cat /var/lib/egress/audit.log* | grep -o '"limit":"[a-z_]*' | cut -c10- | sort -u | xargs"#;
    println!("It met these limits: {}", lab.sh(limits).succeeds().stdout.trim());
    println!(
        "\n| The quiet sandbox | Completed | Failed | p50, µs | p99, µs | p99 of the small ones, µs |\n| --- | --- | --- | --- | --- | --- |"
    );
    [("Alone", &alone), ("Beside it", &beside)].iter().for_each(|(name, one)| one.print(name));
    println!(
        "\n| Peak | Proxy, MiB | Its descriptors | Agent, MiB | Its descriptors |\n| --- | --- | --- | --- | --- |"
    );
    for (name, usage) in [("Third quarter", earlier), ("Last quarter", later)] {
        println!("| {name} | {} |", usage.map(|figure| format!("{figure:.0}")).join(" | "));
    }

    world::assert_no_leak(&lab);
    let logged = r#"cat /var/lib/egress/audit.log* | grep '"sandbox":"quiet"' | grep '"status":200' | grep -o '"path":"[^"]*' | cut -c9-"#;
    let logged = lab.sh(logged).succeeds().stdout;
    let logged: HashSet<_> = logged.lines().collect();
    let lost = [&alone, &beside]
        .into_iter()
        .flat_map(|one| &one.paths)
        .filter(|path| !logged.contains(path.as_str()));
    assert_eq!(lost.collect::<Vec<_>>(), [""; 0], "completed requests have no record");
    let restarts =
        lab.sh("cat /var/lib/egress/audit.log* | grep -c proxy-restart; true").succeeds();
    assert_eq!(restarts.stdout.trim(), kills.to_string(), "the proxy died of something else");
    // A kill breaks each of its three connections, and perhaps their first successors.
    assert!(alone.failed == 0 && beside.failed <= 6 * kills && !beside.paths.is_empty());
    println!("\nNothing leaked, and each completed request is on record.");
    if !quick {
        let [alone, beside] = [alone, beside].map(|one| percentile(&one.microseconds, 99));
        assert!(beside <= MAX_SLOWDOWN * alone, "it was slowed down");
        assert!(
            earlier.iter().zip(later).all(|(earlier, later)| later <= MAX_GROWTH * earlier),
            "it grew"
        );
    }
}

fn start_agent(lab: &Lab) {
    lab.configure(&format!("{CONFIG}\n[credentials.OTHER]\nhosts = ['other.test']"));
    lab.sh("egress start").env("KEY", CANARY).env("OTHER", "the-hostile-ones-own").succeeds();
    for (name, policy) in [("quiet", "--credential KEY"), ("hostile", HOSTILE_POLICY)] {
        let cgroup = lab.node.cgroup.join(name);
        lab.sh(&format!("egress attach {name} --cgroup {} {policy}", cgroup.display())).succeeds();
    }
}

/// The script gets its seconds and `tag`, and the hostile one has found the key.
fn worker(
    lab: &Lab,
    name: &str,
    wrapper: &str,
    script: &str,
    time: Duration,
    tag: &str,
) -> Running {
    let (cgroup, seconds) = (lab.node.cgroup.join(name), time.as_secs_f64());
    let enter =
        format!(r#"eval "$(egress env {name})"; echo $$ > {}/cgroup.procs"#, cgroup.display());
    let python = format!(
        r#"setpriv --reuid bob --regid bob --clear-groups python3 -c "$1" {seconds} {tag}"#
    );
    let command = lab.sh(&format!("{enter}; exec {wrapper} {python}")).argument(script);
    let command = command.env("FOUND", CANARY).env("ORIGIN", &address::SECOND_SPARE.to_string());
    command.start().with_patience(time + Duration::from_secs(120))
}

fn process(lab: &Lab, name: &str) -> u32 {
    let mut found = None;
    eventually("it runs", || {
        found = lab.node.processes().into_iter().find(|(_, own)| own == name);
        found.is_some()
    });
    found.unwrap().0
}

fn kill_at_random(lab: &Lab, time: Duration) -> usize {
    let (end, mut kills) = (Instant::now() + time, 0);
    while Instant::now() < end {
        let pause = (time / 8).mul_f64(fastrand::f64()) + Duration::from_secs(1);
        sleep(pause.min(end.saturating_duration_since(Instant::now())).max(Duration::from_secs(1)));
        kill_process(Pid::from_raw(process(lab, "egress-proxy") as i32).unwrap(), Signal::KILL)
            .unwrap();
        kills += 1;
    }
    sleep(Duration::from_secs(1));
    kills
}

fn peak_usage(lab: &Lab, time: Duration) -> Usage {
    let (end, mut peak) = (Instant::now() + time, Usage::default());
    let processes = ["egress-proxy", "egress-agent"].map(|name| process(lab, name));
    while Instant::now() < end {
        let now = processes.map(|pid| {
            let pages = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap();
            let pages: f64 = pages.split(' ').nth(1).unwrap().parse().unwrap();
            // Listing thousands would itself disturb the quiet one; since Linux 6.2 this is their number.
            [pages / 256.0, fs::metadata(format!("/proc/{pid}/fd")).unwrap().len() as f64]
        });
        peak.iter_mut().zip(now.as_flattened()).for_each(|(peak, now)| *peak = peak.max(*now));
        sleep(SAMPLE_INTERVAL);
    }
    assert!(peak.iter().all(|peak| *peak > 0.0), "the soak needs Linux 6.2 or later");
    peak
}

/// What the quiet worker reports.
#[derive(Default)]
struct Requests {
    paths: Vec<String>,
    microseconds: Vec<f64>,
    /// The same, of the small ones on a connection that is kept.
    small: Vec<f64>,
    failed: usize,
}

impl Requests {
    fn of(worker: Running) -> Self {
        let (output, mut all) = (worker.finish(), Self::default());
        assert!(output.status.success(), "{}", output.stderr);
        for line in output.stdout.lines() {
            match line.split_once(' ') {
                Some((path, time)) => {
                    all.paths.push(path.into());
                    let time = time.parse().unwrap();
                    all.microseconds.push(time);
                    all.small.extend(path.starts_with("/small/").then_some(time));
                }
                None => all.failed += 1,
            }
        }
        all.microseconds.sort_by(f64::total_cmp);
        all.small.sort_by(f64::total_cmp);
        all
    }

    fn print(&self, name: &str) {
        let (all, small) = (&self.microseconds, &self.small);
        let times = [(all, 50), (all, 99), (small, 99)]
            .map(|(times, percent)| format!("{:.0}", percentile(times, percent)));
        println!("| {name} | {} | {} | {} |", self.paths.len(), self.failed, times.join(" | "));
    }
}

fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[sorted.len() * percent / 100]
}
