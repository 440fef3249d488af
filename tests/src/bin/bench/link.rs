//! The wall time of jobs whose origin is far away, with egress and without it.

use crate::{Options, cell, print_head, tools};
use egress_lab::{Lab, address};

const ROUND_TRIPS: [u32; 2] = [40, 150];

/// nginx would otherwise let an HTTP/2 client send only 64 KiB in each round trip.
const NGINX: &str = "daemon off; pid /tmp/nginx.pid; error_log stderr notice; events {}
    http { access_log off; default_type application/json; types { text/html html; } output_buffers 2 128k;
        client_body_temp_path /tmp/nginx; client_max_body_size 0; client_body_buffer_size 32m; http2_body_preread_size 32m;
        server { listen @ORIGIN@:443 ssl http2; root /srv/www; ssl_protocols TLSv1.3;
            ssl_certificate /srv/pki/registry.test.pem; ssl_certificate_key /srv/pki/registry.test.pem;
            location /upload { proxy_pass http://unix:/run/sink.sock; proxy_pass_request_body off; proxy_set_header Content-Length ''; } }
        server { listen unix:/run/sink.sock; return 200; } }";

/// It leaves out the start of the run.
const TIMED: &str =
    r#"set -e; start=$(date +%s%N); eval "$1" > /dev/null; echo $(($(date +%s%N) - start))"#;

pub fn report(options: &Options) {
    print_head(&["Job", "Round trip, ms", "Unconfined, s", "Under `egress run`, s", "Ratio"]);
    for milliseconds in &ROUND_TRIPS[..if options.quick { 1 } else { 2 }] {
        let lab = Lab::new();
        let (jobs, _link) = (prepare(&lab, options), lab.delay(*milliseconds));
        let server = lab.world.sh("exec nginx -e stderr -c /tmp/nginx.conf 2>&1").start();
        while !server.line().contains("start worker process ") {}
        for (title, job) in jobs {
            let seconds =
                options.medians(&["", "egress run --write registry.test --"], |wrapper| {
                    lab.sh("rm -rf /home/alice/project/*").succeeds();
                    let run = lab.sh(&format!(r#"exec {wrapper} sh -c "$1" sh "$2""#)).as_alice();
                    let run = run.env("NODE_EXTRA_CA_CERTS", "/etc/ssl/certs/ca-certificates.crt");
                    let printed = run.argument(TIMED).argument(&job).succeeds().stdout;
                    Some(printed.trim().parse::<f64>().unwrap() / 1e9)
                });
            let ratio = seconds[1].zip(seconds[0]).map(|(confined, alone)| confined / alone);
            let [alone, confined, ratio] = [seconds[0], seconds[1], ratio].map(cell);
            println!("| {title} | {milliseconds} | {alone} | {confined} | {ratio} |");
        }
    }
}

/// Writes what the origin serves, and returns each job's title and command.
fn prepare(lab: &Lab, options: &Options) -> Vec<(&'static str, String)> {
    let [large, upload, files, calls, packages] =
        [200 << 20, 30 << 20, 300, 20, 20].map(|work| options.share_of(work));
    lab.certify("registry.test");
    lab.write("/tmp/nginx.conf", NGINX.replace("@ORIGIN@", &address::SPARE.to_string()));
    let names = tools::publish_packages(lab, packages as usize);
    lab.sh(&format!(
        "set -e; cd /srv/www; head -c {large} /dev/urandom > large; head -c 102400 large > small
         git init -q /tmp/app; cd /tmp/app; head -c {upload} /srv/www/large | split -b 100000; git add .
         git -c user.name=a -c user.email=a@example.com commit -qm all; git clone -q --bare . /srv/www/app
         cd /srv/www/app; git gc -q; git update-server-info"
    ))
    .succeeds();
    let (curl, url) = ("curl -sf", "https://registry.test");
    let put = format!("head -c {upload} /dev/zero > upload; {curl} -T upload");
    vec![
        ("A download of 200 MiB, HTTP/2", format!("{curl} {url}/large")),
        ("The same, HTTP/1.1", format!("{curl} --http1.1 {url}/large")),
        ("An upload of 30 MiB, HTTP/2", format!("{put} {url}/upload")),
        ("The same, HTTP/1.1", format!("{put} --http1.1 {url}/upload")),
        (
            "300 files of 100 KiB, 100 at a time",
            format!("{curl} -Z --parallel-max 100 '{url}/small?[1-{files}]'"),
        ),
        (
            "20 `curl` commands in a row",
            format!("for n in $(seq {calls}); do {curl} {url}/small; done"),
        ),
        ("`git clone` of 30 MiB", format!("git clone -q {url}/app")),
        ("`pip install` of 20 packages", format!("{} {names}", tools::PIP)),
        ("`npm install` of 20 packages", format!("{} {names}", tools::NPM)),
    ]
}
