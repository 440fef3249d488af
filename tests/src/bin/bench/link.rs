//! The wall time of jobs whose origin is far away, with egress and without it.

use crate::{Options, cell, chart::Ratio, tools};
use egress_lab::{Lab, RUST, address, start_daemon};

/// The targets are for the first.
const ROUND_TRIPS: [u32; 2] = [40, 150];

/// nginx would otherwise let an HTTP/2 client send only 64 KiB in each round trip.
const NGINX: &str = "daemon off; pid /tmp/nginx.pid; error_log stderr notice; events {}
    http { access_log off; default_type application/json; types { text/html html; } output_buffers 2 128k;
        client_body_temp_path /tmp/nginx; client_max_body_size 0; client_body_buffer_size 32m; http2_body_preread_size 32m;
        server { listen @ORIGIN@:443 ssl http2; root /srv/www; ssl_protocols TLSv1.3;
            ssl_certificate /srv/pki/registry.test.pem; ssl_certificate_key /srv/pki/registry.test.pem;
            location = /v2/ { return 200; }
            location /v2/app/manifests { default_type application/vnd.docker.distribution.manifest.v2+json; }
            location /upload { proxy_pass http://unix:/run/sink.sock; proxy_pass_request_body off; proxy_set_header Content-Length ''; } }
        server { listen unix:/run/sink.sock; return 200; } }";

/// It leaves out the start of the run.
const TIMED: &str =
    r#"set -e; start=$(date +%s%N); eval "$1" > /dev/null; echo $(($(date +%s%N) - start))"#;

/// Each job's title, its target as a share of the time unconfined, and its script.
const JOBS: [(&str, f64, &str); 11] = [
    ("A download of 200 MiB, HTTP/2", 1.05, "curl -sf $URL/large"),
    ("The same download, HTTP/1.1", 1.05, "curl -sf --http1.1 $URL/large"),
    ("An upload of 30 MiB, HTTP/2", 1.05, "curl -sf -T ../upload $URL/upload"),
    ("The same upload, HTTP/1.1", 1.05, "curl -sf -T ../upload --http1.1 $URL/upload"),
    (
        "300 files of 100 KiB, 100 at a time",
        1.0,
        r#"curl -sf -Z --parallel-max 100 "$URL/small?[1-$FILES]""#,
    ),
    ("20 `curl` commands in a row", 0.4, "for n in $PACKAGES; do curl -sf $URL/small; done"),
    ("`git clone` of 30 MiB", 1.0, "git clone -q $URL/app"),
    ("`pip install` of 20 packages", 1.0, "$PIP $PACKAGES"),
    ("`npm install` of 20 packages", 1.0, "$NPM $PACKAGES"),
    ("`cargo fetch` of 20 crates", 1.0, "CARGO_HOME=$PWD/cargo cargo fetch -q"),
    ("`docker pull` of 30 MiB in 5 layers", 1.0, "docker pull -q registry.test/app"),
];

/// Leaves only a project that depends on each crate, and no image.
const RESET: &str = r#"set -e; rm -rf /home/alice/project/job; cp -a /srv/project /home/alice/project/job
    if [ -S /run/docker.sock ]; then docker image prune -af; fi"#;

pub fn report(options: &Options) {
    for milliseconds in &ROUND_TRIPS[..if options.quick { 1 } else { 2 }] {
        let name = format!("link-{milliseconds}");
        let wants = |title| options.wants("link") || options.wants_row(&name, title);
        let jobs = Vec::from_iter(JOBS.into_iter().filter(|(title, ..)| wants(title)));
        if !jobs.is_empty() {
            measure(options, &name, *milliseconds, &jobs);
        }
    }
}

fn measure(options: &Options, name: &str, milliseconds: u32, jobs: &[(&'static str, f64, &str)]) {
    let lab = Lab::new();
    let (variables, _link) = (prepare(&lab, options), lab.delay(milliseconds));
    let server = lab.world.sh("exec nginx -e stderr -c /tmp/nginx.conf 2>&1").start();
    while !server.line().contains("start worker process ") {}
    let title = format!("With a round trip of {milliseconds} ms");
    let titles = [&title, "Unconfined, s", "Under `egress run`, s", "Ratio", "Target"];
    let has_targets = milliseconds == ROUND_TRIPS[0];
    let mut table = options.table(name, &titles[..if has_targets { 5 } else { 4 }]);
    let mut ratios = Vec::new();
    for &(name, target, script) in jobs {
        let has_docker = script.starts_with("docker");
        let _daemon = has_docker.then(|| start_daemon(&lab, "daemon"));
        let flags = if has_docker { "--docker" } else { "" };
        let confined = format!("egress run {flags} --write registry.test --ro ../upload --");
        let seconds = options.medians(&["", &confined], |wrapper| {
            lab.sh(RESET).succeeds();
            let run = lab.sh(&format!(r#"exec {wrapper} env {variables} sh -c "$1" sh "$2""#));
            // Only root may use the node's own daemon.
            let run = if has_docker && wrapper.is_empty() { run } else { run.as_alice() };
            let run = run.directory("/home/alice/project/job");
            let run = run.env("PATH", &format!("{RUST}/bin:/usr/local/bin:/usr/sbin:/usr/bin"));
            let run = run.env("NODE_EXTRA_CA_CERTS", "/srv/pki/root.pem");
            let printed = run.argument(TIMED).argument(script).succeeds().stdout;
            Some(printed.trim().parse::<f64>().unwrap() / 1e9)
        });
        let ratio = Ratio { name, reached: seconds[1].unwrap() / seconds[0].unwrap(), target };
        let cells = [seconds[0], seconds[1], Some(ratio.reached)].map(cell).into_iter();
        let cells = Vec::from_iter(cells.chain(has_targets.then(|| ratio.verdict())));
        table.row(format!("{name} | {}", cells.join(" | ")));
        ratios.push(ratio);
    }
    if has_targets {
        table.chart("Wall time under egress, 40 ms from the origin", "unconfined", &ratios);
    }
}

/// Writes what the origin serves, and returns the variables that the jobs use.
fn prepare(lab: &Lab, options: &Options) -> String {
    let [large, upload, files, packages] =
        [200 << 20, 30 << 20, 300, 20].map(|work| options.share_of(work));
    lab.certify("registry.test");
    lab.prepare_for_docker();
    lab.write("/srv/pki/root.pem", lab.pki.root_pem());
    lab.write("/tmp/nginx.conf", NGINX.replace("@ORIGIN@", &address::SPARE.to_string()));
    let names = tools::publish_packages(lab, packages as usize);
    lab.sh(&format!(
        r#"set -e; cd /srv/www; head -c {large} /dev/urandom > large; head -c 102400 large > small
         python3 -c "$1" {upload} {names}; chown -R alice /srv/project; head -c {upload} /dev/zero > /home/alice/project/upload
         git init -q /tmp/app; cd /tmp/app; head -c {upload} /srv/www/large | split -b 100000; git add .
         git -c user.name=a -c user.email=a@example.com commit -qm all; git clone -q --bare . /srv/www/app
         cd /srv/www/app; git gc -q; git update-server-info; sync"#
    ))
    .argument(include_str!("registries.py"))
    .succeeds();
    let (pip, npm) = (tools::PIP, tools::NPM);
    format!("URL=https://registry.test FILES={files} PACKAGES='{names}' PIP='{pip}' NPM='{npm}'")
}
