//! A proxy under test, with its own lab, origin and client.

use crate::{
    ON_OTHER_CORE, ON_PROXY_CORE,
    origin::{self, KEY, write_config},
    usage,
    workload::Workload,
};
use egress_lab::{Command, Lab, Running, TOOLS, WORKSPACE, address, eventually};
use std::{path::Path, time::Duration};

pub const CONFIG: &str = "[credentials.KEY]\nhosts = ['api.test']\nwrite = true\n";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Egress,
    /// No proxy: it shows the least that one could take.
    Relay,
    Nginx,
    NewerNginx,
    Haproxy,
    Squid,
    Mitmproxy,
}

pub struct Contender {
    pub lab: Lab,
    pub kind: Kind,
    /// Runs each line that it is sent, where a worker would.
    client: Running,
    /// Likewise, but with the key and no proxy.
    direct: Running,
    _servers: Vec<Running>,
}

impl Kind {
    pub fn title(self) -> &'static str {
        ["egress", "Bare relay", "nginx", "Newer nginx", "HAProxy", "Squid", "mitmproxy"]
            [self as usize]
    }
}

impl Contender {
    /// `None` if that proxy is not at hand.
    pub fn start(kind: Kind, relay: &Path) -> Option<Self> {
        let (lab, newer) = (Lab::new(), format!("{TOOLS}/nginx/sbin/nginx"));
        write_config(&lab, "proxy.conf", include_str!("nginx-proxy.conf"));
        let server = match kind {
            Kind::Egress => return Some(Self::egress(lab, CONFIG, ON_PROXY_CORE)),
            Kind::Relay => {
                std::fs::copy(relay, lab.path("relay")).unwrap();
                let roots = "/etc/ssl/certs/ca-certificates.crt";
                format!("./relay 127.0.0.1:8443 api.pem {}:443 api.test {roots}", address::SPARE)
            }
            Kind::Nginx => "nginx -e stderr -p . -c proxy.conf".into(),
            Kind::NewerNginx if !lab.path(&newer).exists() => return None,
            Kind::NewerNginx => {
                lab.sh("mkdir -p var/tmp/nginx").succeeds();
                format!("{newer} -g 'user root;' -e stderr -p . -c proxy.conf")
            }
            Kind::Haproxy => {
                write_config(&lab, "haproxy.cfg", include_str!("haproxy.cfg"));
                "haproxy -f haproxy.cfg > haproxy.log".into()
            }
            Kind::Squid => {
                write_config(&lab, "squid.conf", include_str!("squid.conf"));
                lab.sh(include_str!("squid-setup.sh")).succeeds();
                "squid -N -n lab$$ -f squid.conf".into()
            }
            Kind::Mitmproxy => format!(
                "mitmdump --mode reverse:https://api.test --listen-host 127.0.0.1 -p 8443 --set confdir=mitm \
                 --set ssl_verify_upstream_trusted_ca=/etc/ssl/certs/ca-certificates.crt --set stream_large_bodies=1m \
                 --modify-headers '/~q/Authorization/Bearer {KEY}' > mitm.log"
            ),
        };
        let origin = origin::start(&lab);
        let start = format!("cat api.crt api.key > api.pem; exec {ON_PROXY_CORE} {server}");
        let servers = vec![origin, lab.sh(&start).start()];
        let client = lab.sh(&format!("exec {ON_OTHER_CORE} sh")).env("KEY", "placeholder");
        let client = match kind {
            Kind::Squid => client.as_bob().directory(WORKSPACE),
            Kind::Relay => client.env("VIA", "127.0.0.1:8443").env("KEY", KEY),
            _ => client.env("VIA", "127.0.0.1:8443"),
        };
        Some(Self::new(lab, kind, client, servers))
    }

    /// `prefix` comes before `egress run`.
    pub fn egress(lab: Lab, config: &str, prefix: &str) -> Self {
        let origin = origin::start(&lab);
        lab.configure(config);
        let client = lab.sh(&format!("{prefix} egress run -- {ON_OTHER_CORE} sh")).env("KEY", KEY);
        Self::new(lab, Kind::Egress, client, vec![origin])
    }

    fn new(lab: Lab, kind: Kind, client: Command, servers: Vec<Running>) -> Self {
        lab.write("idle.py", include_str!("idle.py"));
        let direct = lab.sh(&format!("exec {ON_OTHER_CORE} sh")).env("KEY", KEY).start();
        let client = client.start().with_patience(Duration::from_secs(300));
        let contender = Self { lab, kind, client, direct, _servers: servers };
        eventually("the proxy answers", || h2load(&contender.client, "--h1 -n 1", "/small").0 == 1);
        contender
    }

    /// Its CPU, in the workload's unit. `None` if this proxy cannot do it.
    pub fn cpu(&self, workload: &Workload, requests: u64) -> Option<f64> {
        // The relay speaks no HTTP, so it can neither change the version nor pool its connections.
        let needs_http = workload.is_http2 || workload.connections.is_none();
        if workload.is_http2 && self.kind == Kind::Squid || needs_http && self.kind == Kind::Relay {
            return None;
        }
        let least = workload.connections.unwrap_or(8);
        let requests = self.bearable(requests).max(least);
        // Fills the pool of connections to the origin.
        self.load(workload, (requests / 10).max(least));
        let time = usage::cpu_time_of(&self.lab, || self.load(workload, requests));
        Some(time / requests as f64 * workload.scale)
    }

    pub fn load(&self, workload: &Workload, requests: u64) {
        let Workload { name, connections, arguments, path, .. } = workload;
        let version = if workload.is_http2 { "" } else { "--h1" };
        let connections = connections.unwrap_or(requests);
        let arguments = format!("{version} -n {requests} -c {connections} {arguments}");
        let (successes, _) = h2load(&self.client, &arguments, path);
        // Squid now and then loses one of the requests that close their connection.
        let may_fail = if self.kind == Kind::Squid { requests.div_ceil(200).max(5) } else { 0 };
        assert!(
            successes + may_fail >= requests,
            "{:?}, {name}: {successes} of {requests}",
            self.kind
        );
    }

    /// In microseconds, over the same requests with no proxy.
    pub fn added_latency(&self, requests: u64) -> f64 {
        let requests = self.bearable(requests);
        let [through, direct] = [&self.client, &self.direct].map(|shell| {
            let (successes, rate) = h2load(shell, &format!("--h1 -n {requests}"), "/small");
            assert_eq!(successes, requests, "{:?}", self.kind);
            1e6 / rate
        });
        through - direct
    }

    /// In MiB, with that many connections that have each made a request. `None` if that would take minutes, or tell nothing.
    pub fn idle_memory(&self, connections: u64) -> Option<f64> {
        if matches!(self.kind, Kind::Squid | Kind::Mitmproxy | Kind::Relay) {
            return None;
        }
        self.client.say(&format!("python3 idle.py {connections}"));
        assert_eq!(self.client.line(), "idle");
        let memory = usage::mebibytes(&self.lab);
        self.client.say("");
        assert_eq!(self.client.line(), "still open", "{:?}", self.kind);
        Some(memory)
    }

    /// The slow ones get less to do.
    fn bearable(&self, requests: u64) -> u64 {
        requests.div_ceil(match self.kind {
            Kind::Mitmproxy => 64,
            Kind::Squid => 8,
            _ => 1,
        })
    }
}

/// The requests that got a 200, and the requests a second.
fn h2load(shell: &Running, arguments: &str, path: &str) -> (u64, f64) {
    shell.say(&format!(
        "h2load ${{VIA:+--connect-to=$VIA}} -N 60 {arguments} -H \"authorization: Bearer $KEY\" https://api.test{path} \
         | awk '/^status codes/ {{ n = $3 }} /^finished in/ {{ rate = $4 }} END {{ print n + 0, rate + 0 }}'"
    ));
    let line = shell.line();
    let (successes, rate) = line.split_once(' ').unwrap();
    (successes.parse().unwrap(), rate.parse().unwrap())
}
