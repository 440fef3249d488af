//! A proxy under test, with its own lab, origin and client.

use crate::workload::{DOWNLOAD_BYTES, Workload};
use egress_lab::{Lab, Running, address, eventually};
use std::{fs, time::Duration};

const KEY: &str = "sk-Vd7Qx2Lm9Vb4Tz8Kd3Wn6Hs5Jc1Rp0Ga8Ye4Uf2Ni6Bo3Xw9";
const ON_PROXY_CORE: &str = "taskset -c 0";
const ON_OTHER_CORE: &str = "taskset -c 1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Egress,
    Nginx,
    Squid,
}

pub struct Contender {
    lab: Lab,
    kind: Kind,
    /// Runs each line that it is sent, where a worker would.
    client: Running,
    _servers: Vec<Running>,
}

impl Contender {
    pub fn start(kind: Kind) -> Self {
        let lab = Lab::new();
        let mut servers = vec![start_origin(&lab)];
        let shell = format!("{ON_OTHER_CORE} sh");
        let client = match kind {
            Kind::Egress => {
                lab.configure("[credentials.KEY]\nhosts = ['api.test']\nwrite = true");
                lab.sh(&format!("{ON_PROXY_CORE} egress run -- {shell}")).env("KEY", KEY)
            }
            Kind::Nginx => {
                write_config(&lab, "proxy.conf", include_str!("nginx-proxy.conf"));
                servers.push(
                    lab.sh(&format!("exec {ON_PROXY_CORE} nginx -e stderr -p . -c proxy.conf"))
                        .start(),
                );
                lab.sh(&format!("exec {shell}"))
                    .env("KEY", "placeholder")
                    .env("VIA", "--connect-to=127.0.0.1:8443")
            }
            Kind::Squid => {
                write_config(&lab, "squid.conf", include_str!("squid.conf"));
                lab.sh(include_str!("squid-setup.sh")).succeeds();
                servers.push(
                    lab.sh(&format!(
                        "ulimit -n 8192; exec {ON_PROXY_CORE} squid -N -n lab$$ -f squid.conf"
                    ))
                    .start(),
                );
                lab.sh(&format!("exec {shell}"))
                    .env("KEY", "placeholder")
                    .as_bob()
                    .directory(egress_lab::WORKSPACE)
            }
        };
        let client = client.start().with_patience(Duration::from_secs(300));
        let contender = Self { lab, kind, client, _servers: servers };
        eventually("the proxy answers", || contender.successes("--h1 -n 1", "/small") == 1);
        contender
    }

    /// In the workload's unit. `None` if this proxy cannot do it.
    pub fn measure(&self, workload: &Workload, requests: u64) -> Option<f64> {
        if workload.is_http2 && self.kind == Kind::Squid {
            return None;
        }
        let version = if workload.is_http2 { "" } else { "--h1" };
        let load = |requests: u64| {
            let requests = requests.max(workload.connections);
            let arguments = format!(
                "{version} -n {requests} -c {} {}",
                workload.connections, workload.arguments
            );
            let successes = self.successes(&arguments, workload.path);
            // Squid now and then loses one of the requests that close their connection.
            let may_fail = if self.kind == Kind::Squid { requests.div_ceil(200) } else { 0 };
            assert!(
                successes + may_fail >= requests,
                "{:?}, {}: {successes} of {requests}",
                self.kind,
                workload.name
            );
            requests
        };
        // Fills the pool of connections to the origin.
        load(requests / 10);
        let before = self.cpu_time();
        let requests = load(requests);
        Some((self.cpu_time() - before).as_secs_f64() / requests as f64 * workload.scale)
    }

    fn successes(&self, arguments: &str, path: &str) -> u64 {
        self.client.say(&format!(
            "h2load $VIA -N 60 {arguments} -H \"authorization: Bearer $KEY\" https://api.test{path} \
             | awk '/^status codes/ {{ n = $3 }} END {{ print n + 0 }}'"
        ));
        self.client.line().parse().unwrap()
    }

    /// Of every thread of every process of the proxy, in user space and in the kernel.
    fn cpu_time(&self) -> Duration {
        let processes = self.lab.node.processes();
        let own =
            processes.iter().filter(|(_, name)| !["sh", "h2load", "awk"].contains(&name.as_str()));
        let threads = own.flat_map(|(pid, _)| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
        let nanoseconds = threads.map(|thread| {
            let statistics = fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap();
            statistics.split(' ').next().unwrap().parse::<u64>().unwrap()
        });
        Duration::from_nanos(nanoseconds.sum())
    }
}

fn start_origin(lab: &Lab) -> Running {
    let leaf = lab.pki.issue("api.test");
    lab.write("api.crt", leaf.cert.pem());
    lab.write("api.key", leaf.signing_key.serialize_pem());
    lab.write("www/small", [b'x'; 1024]);
    fs::File::create(lab.path("www/large")).unwrap().set_len(DOWNLOAD_BYTES).unwrap();
    lab.write("upload.json", format!(r#"{{"text":"{}"}}"#, "x".repeat((256 << 10) - 11)));
    lab.resolver.point("api.test", address::SPARE);
    write_config(lab, "origin.conf", include_str!("nginx-origin.conf"));
    let origin =
        lab.world.sh(&format!("exec {ON_OTHER_CORE} nginx -e stderr -p . -c origin.conf")).start();
    eventually("the origin refuses a request without the key", || {
        lab.sh("curl -s -o /dev/null -w '%{http_code}' https://api.test/small").output().stdout
            == "401"
    });
    origin
}

fn write_config(lab: &Lab, name: &str, template: &str) {
    lab.write(
        name,
        template.replace("@KEY@", KEY).replace("@ORIGIN@", &address::SPARE.to_string()),
    );
}
