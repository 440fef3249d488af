//! The proxy's life: leave root, take its set-up, serve, and stop when told.

use super::{CaFiles, Shared, certificates::Certificates, lanes::Lanes};
use crate::{
    audit::{Actor, Audit, Format, Kind, Record, Ring},
    config::SandboxName,
    credentials::{Credential, Keyring},
    dns::{self, Names, Responder},
    kernel::{Denials, Listeners, ProxyMaps},
    net::{self, Dialler, Resolver, TlsClient},
    policy::{DenyRanges, Host, HostName, Policy, Rules},
    sys::{self, Channel, Ids},
};
use anyhow::{Context, Result};
use egress_common::{Denial, Protocol};
use rustix::process::{self, DumpableBehavior, Resource, Signal};
use serde::{Deserialize, Serialize};
use std::{
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, UdpSocket, UnixStream},
    task::spawn_local,
};

/// Comes with the descriptors of the audit ring, the [`ProxyMaps`] and the [`Listeners`].
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub user: Ids,
    pub sandbox: SandboxName,
    pub sandbox_id: u32,
    pub rules: Rules,
    pub credentials: Vec<Credential>,
    pub ranges: DenyRanges,
    pub resolvers: Vec<SocketAddr>,
    pub search: Vec<HostName>,
    /// PEM files of the roots that origins are verified against.
    pub roots: Vec<String>,
    pub ca: CaFiles,
}

/// The supervisor's end. The proxy answers once, when it serves or has failed to.
pub type SetupChannel = Channel<Setup, Result<(), String>>;

pub fn main() -> Result<()> {
    let channel = Channel::<Result<(), String>, Setup>::from_stdin()?;
    let Some((setup, descriptors)) = channel.receive()? else { return Ok(()) };
    let started = leave_root(setup.user).and_then(|()| {
        let runtime = super::lanes::runtime()?;
        let proxy = runtime.block_on(Proxy::start(setup, descriptors))?;
        Ok((runtime, proxy))
    });
    channel.send(&started.as_ref().map(drop).map_err(|error| format!("{error:#}")), &[])?;
    let Ok((runtime, proxy)) = started else { return Ok(()) };
    // Dropping the runtime then drops each open request, which records it.
    runtime.block_on(async {
        // The supervisor sends nothing more, so a read returns when it hangs up.
        let mut supervisor = UnixStream::from_std(channel.into_nonblocking()?)?;
        proxy.serve_until(supervisor.read_u8()).await
    })
}

fn leave_root(user: Ids) -> Result<()> {
    let mut files = process::getrlimit(Resource::Nofile);
    files.current = files.maximum;
    process::setrlimit(Resource::Nofile, files)?;
    process::chdir("/")?;
    sys::become_user(user).context("cannot become the proxy's user")?;
    // A change of user resets both of these.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

struct Proxy {
    listener: TcpListener,
    lanes: Lanes,
    denials: Denials,
    responder: Arc<Responder>,
}

impl Proxy {
    async fn start(setup: Setup, descriptors: Vec<OwnedFd>) -> Result<Self> {
        let mut descriptors = descriptors.into_iter();
        let ring = Ring::open(sys::take(&mut descriptors)?)?;
        let maps = ProxyMaps::open(setup.sandbox_id, sys::take(&mut descriptors)?)?;
        let listeners = Listeners::from_descriptors(&mut descriptors)?;

        let mut roots = rustls::RootCertStore::empty();
        for pem in &setup.roots {
            roots.extend(net::parse_roots(pem)?.roots);
        }
        let resolver = Resolver::new(&setup.resolvers)?;
        let secrets = setup.credentials.iter().map(|credential| credential.secret.expose());
        let shared = Shared {
            audit: Arc::new(Audit::new(Format::new(setup.sandbox.as_str(), secrets)?, ring)),
            policy: Arc::new(Policy::new(setup.rules)),
            dialler: Arc::new(Dialler::new(resolver, setup.ranges, TlsClient::new(roots)?)),
            keyring: Keyring::new(setup.credentials),
            certificates: Certificates::new(&setup.ca)?,
            origins: maps.origins,
        };
        let responder = Arc::new(Responder {
            policy: shared.policy.clone(),
            dialler: shared.dialler.clone(),
            audit: shared.audit.clone(),
            search: setup.search,
            names: Names::new(maps.synthetic.issued()).into(),
            kernel: maps.synthetic.into(),
        });
        spawn_local(dns::serve_tcp(TcpListener::from_std(listeners.dns_tcp)?, responder.clone()));
        for socket in listeners.dns_udp {
            spawn_local(dns::serve_udp(UdpSocket::from_std(socket)?, responder.clone()));
        }
        Ok(Self {
            listener: TcpListener::from_std(listeners.proxy)?,
            lanes: Lanes::new(Arc::new(shared)),
            denials: maps.denials,
            responder,
        })
    }

    async fn serve_until(mut self, stop: impl Future) -> Result<()> {
        let record_denials = async {
            loop {
                record_denial(&self.responder, self.denials.next().await?);
            }
        };
        let outcome = tokio::select! {
            _ = stop => Ok(()),
            failed = self.lanes.accept_from(&self.listener) => failed,
            failed = record_denials => failed,
        };
        self.denials.waiting().for_each(|denial| record_denial(&self.responder, denial));
        outcome
    }
}

fn record_denial(responder: &Responder, denial: Denial) {
    let to = SocketAddr::from(denial.destination);
    let name = match to.ip() {
        IpAddr::V4(ip) => responder.name_of(ip),
        IpAddr::V6(_) => None,
    };
    // A socket that was refused at its creation had no destination yet.
    let address = Some(to.ip()).filter(|ip| !ip.is_unspecified());
    responder.audit.record(&Record {
        denied: Some(egress_common::Reason::from_number(denial.reason).into()),
        host: name.map(Host::Name).or(address.map(Host::Ip)).as_ref(),
        address,
        port: Some(to.port()).filter(|port| *port != 0),
        protocol: Some(match Protocol::from_number(denial.protocol.into()) {
            Protocol::Tcp => "tcp",
            Protocol::Udp => "udp",
            Protocol::Icmp => "icmp",
            Protocol::Raw => "raw",
            Protocol::Other => "other",
        }),
        actor: Actor::from_kernel(denial.process).as_ref(),
        ..Record::new(Kind::Connect)
    });
}
