//! How much longer everyday commands take under `egress run`, its own start included.

use crate::{Options, median, rounded};
use egress_lab::{CANARY, Lab, Running};
use std::time::Instant;

/// A key for each host, so that both guards are at work.
const CONFIG: &str = "[credentials.TOKEN]\nhosts = ['git.test', 'registry.test']";

const NGINX: &str = "daemon off; pid /tmp/nginx.pid; error_log stderr notice; events {}
    http { access_log off; default_type application/json; types { text/html html; } client_body_temp_path /tmp/nginx;
        server { listen 203.0.113.21:443 ssl; root /srv/www; ssl_protocols TLSv1.3;
            ssl_certificate /srv/pki/registry.test.pem; ssl_certificate_key /srv/pki/registry.test.pem; } }";

pub const NPM: &str =
    "npm install --no-audit --no-update-notifier --cache cache --registry https://registry.test";
pub const PIP: &str =
    "python3 -m pip --isolated install -q --no-cache-dir -i https://registry.test/simple -t out";

pub fn report(options: &Options) {
    let (lab, packages) = (Lab::new(), if options.quick { 2 } else { 60 });
    let names = publish_packages(&lab, packages);
    let _servers = (serve_registry(&lab), serve_repository(&lab, packages));
    lab.configure(CONFIG);
    let mut table =
        options.table("tools", &["Command", "Unconfined, s", "Under `egress run`, s", "Ratio"]);
    for (name, command) in [
        ("git clone", "git clone -q https://git.test/app".to_owned()),
        ("pip install", format!("{PIP} {names}")),
        ("npm install", format!("{NPM} {names}")),
    ] {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..options.rounds {
            for (wrapper, samples) in ["", "egress run --"].iter().zip(&mut samples) {
                lab.sh("rm -rf /home/alice/project/*").succeeds();
                let run = lab.sh(&format!("{wrapper} {command}")).as_alice().env("TOKEN", CANARY);
                let started = Instant::now();
                run.env("NODE_EXTRA_CA_CERTS", "/etc/ssl/certs/ca-certificates.crt").succeeds();
                samples.push(started.elapsed().as_secs_f64());
            }
        }
        let [alone, confined] = samples.map(|samples| median(samples).unwrap());
        table.row(format!(
            "{name} | {} | {} | {:.2}",
            rounded(alone),
            rounded(confined),
            confined / alone
        ));
    }
}

/// Returns their names. Most packages are small, and one in ten has 5 MB.
pub fn publish_packages(lab: &Lab, packages: usize) -> String {
    for n in 0..packages {
        let (name, bytes) = (format!("package{n}"), if n % 10 == 0 { 5_000_000 } else { 50_000 });
        for (path, contents) in [lab.wheel(&name, bytes), lab.npm_package(&name, bytes)].concat() {
            lab.write(
                &format!("/srv/www{path}{}", if path.ends_with('/') { "index.html" } else { "" }),
                contents,
            );
        }
    }
    (0..packages).map(|n| format!("package{n}")).collect::<Vec<_>>().join(" ")
}

fn serve_registry(lab: &Lab) -> Running {
    lab.certify("registry.test");
    lab.resolver.point("registry.test", egress_lab::address::SECOND_SPARE);
    lab.write("/tmp/nginx.conf", NGINX);
    let server = lab.world.sh("exec nginx -e stderr -c /tmp/nginx.conf 2>&1").start();
    while !server.line().contains("start worker process ") {}
    server
}

/// Each commit adds 100 files of 10 KB.
fn serve_repository(lab: &Lab, commits: usize) -> Running {
    lab.sh(&format!(
        "set -e; git init -q /srv/git/app; cd /srv/git/app
        for n in $(seq {commits}); do
            mkdir $n; head -c 750000 /dev/urandom | base64 | split -b 10000 - $n/; git add .
            git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm $n
        done; git gc -q"
    ))
    .succeeds();
    lab.git_server()
}
