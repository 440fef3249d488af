//! One connection from the worker: finds out what it speaks, and serves it.

use super::{
    explicit::{self, FirstRequest},
    hello::{self, ConnectionRefusal, Hello},
    http1, http2,
    tunnel::{self, Flow},
};
use crate::{
    context::{Downstream, Shard},
    kernel_events::Callers,
    request::Handler,
};
use egress_audit::{Actor, Counts, Protocol, Record};
use egress_ipc::Redirection;
use egress_net::{BufferedTcp, Stream};
use egress_policy::{Host, Limit, Reason, Tunnel, head::ConnectionInfo};
use egress_sys as sys;
use std::{
    error::Error,
    net::{IpAddr, SocketAddr, TcpStream},
    rc::Rc,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::time::{self, Instant};
use tracing::debug;

/// On a port that is open only because the sandbox learns or asks. A client that waits for its server
/// to speak first is taken for one that needs a `tcp` rule after this.
const GREETING_TIME: Duration = Duration::from_secs(2);

/// How a connection came to its sandbox.
pub enum Arrival {
    Steered { redirection: Redirection, peer: SocketAddr },
    Explicit(FirstRequest),
}

/// Serves the connections of one shard.
pub struct Server {
    pub shard: Rc<Shard>,
    pub handler: Rc<Handler>,
    pub callers: Arc<Callers>,
}

/// Where the worker meant to go.
#[derive(Default)]
struct Destination {
    host: Option<Host>,
    /// This address is recorded, and never dialled.
    address: Option<IpAddr>,
}

/// A successor holds its connection, so it must be taken out however the connection ends.
struct ClearSuccessor<'d>(&'d Downstream);

enum Greeted {
    Http(Stream),
    Tunnel(Flow),
    /// The worker left without a word, or has had its answer.
    Gone,
}

impl Server {
    pub async fn serve(self: Rc<Self>, arrival: Arrival, stream: TcpStream) {
        let Some((mut downstream, to)) = self.identify(&arrival, &stream).await else {
            return self.shard.sandbox.record_closed(Reason::DeniedAddress);
        };
        // Boxed, so that the handshake's state does not weigh on the connection for its whole life.
        match Box::pin(greet(&mut downstream, &to, stream, arrival)).await {
            Ok(Greeted::Http(stream)) => self.serve_http(&Rc::new(downstream), &to, stream).await,
            Ok(Greeted::Tunnel(flow)) => {
                Box::pin(tunnel::relay(&self.handler.upstream, downstream.into(), flow)).await
            }
            Ok(Greeted::Gone) => {}
            Err(refusal) => record_refusal(&downstream, &to, refusal),
        }
    }

    /// Returns `None` for a connection that is not this sandbox's.
    async fn identify(
        &self,
        arrival: &Arrival,
        stream: &TcpStream,
    ) -> Option<(Downstream, Destination)> {
        let sandbox = &self.shard.sandbox;
        let (mut info, mut to) = (ConnectionInfo::default(), Destination::default());
        let mut searched = Vec::new();
        let actor = match arrival {
            Arrival::Steered { redirection, peer } => {
                let (asked, actor) =
                    self.callers.origin(sandbox.id, *redirection, stream, *peer).await?;
                debug!(sandbox = sandbox.config.load().audit.sandbox(), to = %asked, "accepted a connection");
                info.port = Some(asked.port());
                to.address = Some(asked.ip());
                let config = sandbox.config.load();
                let named = sandbox
                    .synthetic_name(asked.ip())
                    .map(Host::Name)
                    .or_else(|| config.tunnel_name(asked.ip(), asked.port()));
                to.host = Some(named.unwrap_or(if asked.ip().is_loopback() {
                    Host::localhost()
                } else {
                    Host::Ip(asked.ip())
                }));
                if let IpAddr::V4(address) = asked.ip()
                    && !config.search().is_empty()
                {
                    searched = sys::lock(&sandbox.addresses).searched_names(address);
                }
                actor
            }
            Arrival::Explicit(first) => {
                (info.connected_to, info.port) = first.connect.clone().unzip();
                to.host = info.connected_to.clone();
                stream.peer_addr().ok().map(|peer| Actor::Machine(peer.ip()))
            }
        };
        let mut downstream = Downstream::new(self.shard.clone(), info, actor);
        downstream.searched = searched;
        Some((downstream, to))
    }

    async fn serve_http(&self, downstream: &Rc<Downstream>, to: &Destination, stream: Stream) {
        let _clear = ClearSuccessor(downstream);
        let on_refusal = |refusal| record_refusal(downstream, to, refusal);
        let serve = async {
            if stream.speaks_http2() {
                http2::serve(&self.handler, downstream, stream, on_refusal).await
            } else {
                http1::serve(&self.handler, downstream, stream).await
            }
        };
        let served = tokio::select! {
        biased;
        served = serve => served,
        () = wait_until_idle(downstream) => return record_idle(downstream, to),
        };
        if let Err(error) = served
            && let Some(refusal) = blame(&error)
        {
            record_refusal(downstream, to, refusal);
        }
        if let Some(successor) = downstream.take_successor() {
            successor.await;
        }
    }
}

impl Drop for ClearSuccessor<'_> {
    fn drop(&mut self) {
        self.0.take_successor();
    }
}

/// Ends once no request has been open for as long as the limit allows.
async fn wait_until_idle(downstream: &Downstream) {
    loop {
        let limit = downstream.shard.sandbox.config.load().limits.idle_seconds.seconds();
        let since = downstream.idle_since().unwrap_or_else(Instant::now);
        if since.elapsed() >= limit {
            return;
        }
        time::sleep_until(since + limit).await;
    }
}

/// Returns `None` if the connection just broke.
fn blame(error: &hyper::Error) -> Option<ConnectionRefusal> {
    let http2 = error.source().and_then(|source| source.downcast_ref::<h2::Error>());
    match http2.filter(|error| error.is_library()).and_then(h2::Error::reason) {
        Some(h2::Reason::ENHANCE_YOUR_CALM) => Some(ConnectionRefusal::Over(Limit::Resets)),
        Some(_) => Some(Reason::ProtocolNotAllowed.into()),
        None if error.is_parse_too_large() => Some(ConnectionRefusal::Over(Limit::Head)),
        None => error.is_parse().then_some(Reason::ProtocolNotAllowed.into()),
    }
}

async fn greet(
    downstream: &mut Downstream,
    to: &Destination,
    stream: TcpStream,
    arrival: Arrival,
) -> Result<Greeted, ConnectionRefusal> {
    let Ok(mut socket) = tokio::net::TcpStream::from_std(stream).and_then(BufferedTcp::new) else {
        return Ok(Greeted::Gone);
    };
    if let Arrival::Explicit(FirstRequest { unread, .. }) = arrival {
        socket.unread(&unread);
    }
    let Some((host, port)) = to.host.clone().zip(downstream.info.port) else {
        return Ok(Greeted::Http(Stream::Plain(socket)));
    };
    let config = downstream.shard.sandbox.config.load_full();
    let is_connect = downstream.info.connected_to.is_some();
    // Before anything is read: in such protocols the server may speak first.
    if config.policy.is_tunnel(Tunnel::Tcp, &host, port) {
        return Ok(Greeted::Tunnel(Flow {
            kind: Tunnel::Tcp,
            host,
            worker: socket,
            owes_answer: is_connect,
        }));
    }

    if let Err(refusal) = config.policy.check_web_port(&host, port) {
        let reason = refusal.reason;
        tunnel::turn_away(socket, &refusal.into(), &host, is_connect, &config).await;
        return Err(reason.into());
    }
    if is_connect && explicit::confirm(&mut socket).await.is_err() {
        return Ok(Greeted::Gone);
    }
    if is_on_unnamed_port(downstream, to) {
        let spoke = time::timeout(GREETING_TIME, socket.peek()).await;
        let has_left = matches!(spoke, Ok(Ok(None) | Err(_)));
        if config.policy.asks_about(&host) && !has_left && !hello::may_be_web(socket.unread_bytes())
        {
            return Ok(Greeted::Tunnel(Flow {
                kind: Tunnel::Tcp,
                host,
                worker: socket,
                owes_answer: false,
            }));
        }
        drop(spoke.or(Err(Reason::PortNotAllowed))?);
    } else if time::timeout(config.limits.idle_seconds.seconds(), socket.peek()).await.is_err() {
        record_idle(downstream, to);
        return Ok(Greeted::Gone);
    }
    let shaken = time::timeout(
        config.limits.handshake_seconds.seconds(),
        shake_hands(downstream, to, socket, host, port),
    );
    shaken.await.unwrap_or(Err(ConnectionRefusal::Over(Limit::HandshakeSeconds)))
}

async fn shake_hands(
    downstream: &mut Downstream,
    to: &Destination,
    socket: BufferedTcp,
    host: Host,
    port: u16,
) -> Result<Greeted, ConnectionRefusal> {
    let hello = match hello::read(socket).await? {
        Hello::Tls(hello) => hello,
        Hello::Other(socket) => return Ok(Greeted::Http(Stream::Plain(socket))),
        Hello::None => return Ok(Greeted::Gone),
    };
    // TLS has no way to name an address, so a client that dials one sends no name.
    let name = hello.name()?.or(to.address.map(Host::Ip)).unwrap_or(host);
    let (sandbox, config) = (&downstream.shard.sandbox, downstream.shard.sandbox.config.load());
    let host = downstream.full_name(&name, &config).unwrap_or(name.clone());
    let name = downstream.info.tls_name.insert(name);
    if config.policy.is_tunnel(Tunnel::Passthrough, &host, port) {
        let worker = hello.into_socket();
        return Ok(Greeted::Tunnel(Flow {
            kind: Tunnel::Passthrough,
            host,
            worker,
            owes_answer: false,
        }));
    }
    let config = sandbox.certificates.load().config_for(name, SystemTime::now());
    let config = config.or(Err(Reason::ProtocolNotAllowed))?;
    Ok(Greeted::Http(
        hello.answer(config.ok_or(ConnectionRefusal::Over(Limit::CertificatesPerSecond))?).await?,
    ))
}

/// It is no denial: the client just opens another.
fn record_idle(downstream: &Downstream, to: &Destination) {
    downstream.shard.sandbox.config.load().audit.record(&Record {
        host: downstream.info.tls_name.as_ref().or(to.host.as_ref()),
        port: downstream.info.port,
        actor: downstream.actor.as_ref(),
        ..Record::event("idle-closed")
    });
}

fn is_on_unnamed_port(downstream: &Downstream, to: &Destination) -> bool {
    let Some((host, port)) = to.host.as_ref().zip(downstream.info.port) else { return false };
    let policy = &downstream.shard.sandbox.config.load().policy;
    !policy.is_web_port(port) && !policy.is_tunnel(Tunnel::Tcp, host, port)
}

fn record_refusal(downstream: &Downstream, to: &Destination, refusal: ConnectionRefusal) {
    let sandbox = &downstream.shard.sandbox;
    let refused = match refusal {
        // What is not HTTP there needs a `tcp` rule, just as if the kernel had refused it.
        ConnectionRefusal::For(Reason::ProtocolNotAllowed)
            if is_on_unnamed_port(downstream, to) =>
        {
            Record::refused(Protocol::Tcp, Reason::PortNotAllowed, 1)
        }
        ConnectionRefusal::For(reason) => Record::refused(Protocol::Tcp, reason, 1),
        ConnectionRefusal::Over(limit) => Record::over(limit, 1),
    };
    debug!(
        sandbox = sandbox.config.load().audit.sandbox(),
        reason = refused.denied.map(Reason::code),
        "refused a connection"
    );
    let resolved = to.address.and_then(|address| sandbox.name_of(address)).map(Host::Name);
    let named = downstream.info.tls_name.as_ref().filter(|host| matches!(host, Host::Name(_)));
    let is_first = downstream.count_once();
    sandbox.config.load().audit.record(&Record {
        counts: Counts {
            connections: is_first.into(),
            requests: (!is_first).into(),
            ..Counts::default()
        },
        host: named.or(resolved.as_ref()).or(to.host.as_ref()),
        address: to.address,
        port: downstream.info.port,
        actor: downstream.actor.as_ref(),
        ..refused
    });
}
