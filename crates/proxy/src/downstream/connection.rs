//! One connection from the worker: finds out what it speaks, and serves it.

use super::{
    hello::{self, ConnectionRefusal, Hello},
    http1, oversize, tunnel,
};
use crate::{
    ThisThread,
    context::Shard,
    explicit::{self, FirstRequest},
    request::exchange,
};
use egress_audit::{Actor, Counts, Protocol, Record};
use egress_ipc::Redirection;
use egress_net::{BufferedTcp, Stream};
use egress_policy::{
    Host, Limit, Reason, Tunnel,
    head::{self, ConnectionInfo},
};
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{
    cell::Cell,
    error::Error,
    future::poll_fn,
    net::{IpAddr, SocketAddr, TcpStream},
    pin::Pin,
    rc::Rc,
    time::{Duration, SystemTime},
};
use tokio::time::{self, Instant};

/// On a port that is open only because the sandbox is learning. A client that waits for its server
/// to speak first is refused after this.
const LEARNING_GREETING_TIME: Duration = Duration::from_secs(2);
/// Up to this, a head that is too long gets the proxy's own refusal. Past it, the library answers.
const MAX_DECODED_HEAD_BYTES: u32 = 4 * head::MAX_BYTES as u32;
const MAX_STREAMS: u32 = 256;
/// The worker is near, so a small window is enough. Its connection's covers many, so that a few
/// uploads that an origin does not read cannot stall their neighbours.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;

/// How a connection came to its sandbox.
pub enum Arrival {
    Steered { redirection: Redirection, peer: SocketAddr },
    Explicit(FirstRequest),
}

pub struct Downstream {
    pub shard: Rc<Shard>,
    pub info: ConnectionInfo,
    pub actor: Option<Actor>,
    /// Whether it is in the counters yet.
    pub is_counted: Cell<bool>,
    pub open_requests: Cell<usize>,
    /// When it was opened, or its last request ended.
    pub last_used: Cell<Instant>,
    /// Where the worker meant to go. That address is recorded, and never dialled.
    asked: Option<Host>,
    address: Option<IpAddr>,
    /// What takes over the connection once HTTP is done with it.
    successor: Cell<Option<Pin<Box<dyn Future<Output = ()>>>>>,
}

/// The successor holds the client, so it must be taken out however the connection ends.
struct Served(Rc<Downstream>);

enum Greeted {
    Http(Stream),
    Tunnel(Tunnel, Host, BufferedTcp),
    /// The worker left without a word, or has had its answer.
    Gone,
}

pub async fn serve(shard: Rc<Shard>, arrival: Arrival, stream: TcpStream) {
    let Some(mut downstream) = Downstream::new(shard, &arrival, &stream).await else { return };
    // Boxed, so that the handshake's state does not weigh on the connection for its whole life.
    match Box::pin(downstream.greet(stream, arrival)).await {
        Ok(Greeted::Http(stream)) => speak_http(Served(downstream.into()), stream).await,
        Ok(Greeted::Tunnel(kind, host, socket)) => {
            Box::pin(tunnel::relay(downstream.into(), kind, host, socket)).await
        }
        Ok(Greeted::Gone) => {}
        Err(refusal) => downstream.record_refusal(refusal),
    }
}

async fn speak_http(owner: Served, stream: Stream) {
    let downstream = &owner.0;
    let served = tokio::select! {
        biased;
        served = serve_http(downstream, stream) => served,
        () = downstream.idles() => return downstream.record_idle(),
    };
    served
        .err()
        .as_ref()
        .and_then(blame)
        .into_iter()
        .for_each(|why| downstream.record_refusal(why));
    if let Some(successor) = downstream.successor.take() {
        successor.await;
    }
}

async fn serve_http(downstream: &Rc<Downstream>, stream: Stream) -> hyper::Result<()> {
    if !stream.speaks_http2() {
        return http1::serve(downstream, stream).await;
    }
    let mut builder = http2::Builder::new(ThisThread);
    builder.auto_date_header(false).max_concurrent_streams(MAX_STREAMS);
    builder
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    builder.max_header_list_size(MAX_DECODED_HEAD_BYTES);
    let service = service_fn(|request| exchange::handle(downstream.clone(), request));
    let mut connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service));
    poll_fn(|cx| {
        let (polled, refused) = oversize::count_during(|| connection.as_mut().poll(cx));
        for _ in 0..refused {
            downstream.record_refusal(ConnectionRefusal::Over(Limit::Head));
        }
        polled
    })
    .await
}

/// `None` if the connection just broke.
fn blame(error: &hyper::Error) -> Option<ConnectionRefusal> {
    let http2 = error.source().and_then(|source| source.downcast_ref::<h2::Error>());
    match http2.filter(|error| error.is_library()).and_then(h2::Error::reason) {
        Some(h2::Reason::ENHANCE_YOUR_CALM) => Some(ConnectionRefusal::Over(Limit::Resets)),
        Some(_) => Some(Reason::ProtocolNotAllowed.into()),
        None if error.is_parse_too_large() => Some(ConnectionRefusal::Over(Limit::Head)),
        None => error.is_parse().then_some(Reason::ProtocolNotAllowed.into()),
    }
}

impl Downstream {
    async fn new(shard: Rc<Shard>, arrival: &Arrival, stream: &TcpStream) -> Option<Self> {
        let (mut info, mut actor, mut address) = (ConnectionInfo::default(), None, None);
        let asked = match arrival {
            Arrival::Steered { redirection, peer } => {
                let Some((to, opener)) = shard.sandbox.origin(*redirection, stream, *peer).await
                else {
                    shard.sandbox.record_closed(Reason::DeniedAddress);
                    return None;
                };
                (info.port, actor, address) = (Some(to.port()), opener, Some(to.ip()));
                Some(
                    shard
                        .sandbox
                        .responder
                        .synthetic_name(to.ip())
                        .map_or(Host::Ip(to.ip()), Host::Name),
                )
            }
            Arrival::Explicit(FirstRequest { connect: Some((host, port)), .. }) => {
                (info.port, info.connected_to) = (Some(*port), Some(host.clone()));
                Some(host.clone())
            }
            Arrival::Explicit(_) => None,
        };
        if matches!(arrival, Arrival::Explicit(_)) {
            actor = stream.peer_addr().ok().map(|peer| Actor::Machine(peer.ip()));
        }
        let (is_counted, open_requests, successor) = Default::default();
        let last_used = Instant::now().into();
        Some(Self {
            shard,
            info,
            actor,
            is_counted,
            open_requests,
            last_used,
            asked,
            address,
            successor,
        })
    }

    pub fn succeed_with(&self, successor: impl Future<Output = ()> + 'static) {
        self.successor.set(Some(Box::pin(successor)));
    }

    async fn greet(
        &mut self,
        stream: TcpStream,
        arrival: Arrival,
    ) -> Result<Greeted, ConnectionRefusal> {
        let Ok(mut socket) = tokio::net::TcpStream::from_std(stream).and_then(BufferedTcp::new)
        else {
            return Ok(Greeted::Gone);
        };
        if let Arrival::Explicit(FirstRequest { unread, .. }) = arrival {
            socket.unread(&unread);
        }
        let Some((host, port)) = self.asked.clone().zip(self.info.port) else {
            return Ok(Greeted::Http(Stream::Plain(socket)));
        };
        let config = self.shard.sandbox.config.load_full();
        // Before anything is read: in such protocols the server may speak first.
        if config.policy.is_tunnel(Tunnel::Tcp, &host, port) {
            return Ok(Greeted::Tunnel(Tunnel::Tcp, host, socket));
        }
        let is_connect = self.info.connected_to.is_some();
        if let Err(refusal) = config.policy.check_web_port(&host, port) {
            let reason = refusal.reason;
            tunnel::turn_away(socket, &refusal.into(), &host, is_connect, &config).await;
            return Err(reason.into());
        }
        if is_connect && explicit::confirm(&mut socket).await.is_err() {
            return Ok(Greeted::Gone);
        }
        if self.is_on_unnamed_port() {
            let spoke = time::timeout(LEARNING_GREETING_TIME, socket.peek()).await;
            drop(spoke.or(Err(Reason::PortNotAllowed))?);
        } else if time::timeout(config.limits.idle_seconds.seconds(), socket.peek()).await.is_err()
        {
            self.record_idle();
            return Ok(Greeted::Gone);
        }
        let shaken = time::timeout(
            config.limits.handshake_seconds.seconds(),
            self.shake_hands(socket, host, port),
        );
        shaken.await.unwrap_or(Err(ConnectionRefusal::Over(Limit::HandshakeSeconds)))
    }

    async fn shake_hands(
        &mut self,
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
        let name = hello.name()?.or(self.address.map(Host::Ip)).unwrap_or(host);
        let name = self.info.tls_name.insert(name);
        let sandbox = &self.shard.sandbox;
        if sandbox.config.load().policy.is_tunnel(Tunnel::Passthrough, name, port) {
            return Ok(Greeted::Tunnel(Tunnel::Passthrough, name.clone(), hello.into_socket()));
        }
        let config = sandbox.certificates.load().config_for(name, SystemTime::now());
        let config = config.or(Err(Reason::ProtocolNotAllowed))?;
        Ok(Greeted::Http(
            hello
                .answer(config.ok_or(ConnectionRefusal::Over(Limit::CertificatesPerSecond))?)
                .await?,
        ))
    }

    /// Ends once no request has been open for as long as the limit allows.
    async fn idles(&self) {
        loop {
            let limit = self.shard.sandbox.config.load().limits.idle_seconds.seconds();
            let since =
                if self.open_requests.get() > 0 { Instant::now() } else { self.last_used.get() };
            if since.elapsed() >= limit {
                return;
            }
            time::sleep_until(since + limit).await;
        }
    }

    /// It is no denial: the client just opens another.
    fn record_idle(&self) {
        self.shard.sandbox.config.load().audit.record(&Record {
            host: self.info.tls_name.as_ref().or(self.asked.as_ref()),
            port: self.info.port,
            actor: self.actor.as_ref(),
            ..Record::event("idle-closed")
        });
    }

    fn is_on_unnamed_port(&self) -> bool {
        let Some((host, port)) = self.asked.as_ref().zip(self.info.port) else { return false };
        let policy = &self.shard.sandbox.config.load().policy;
        !policy.is_web_port(port) && !policy.is_tunnel(Tunnel::Tcp, host, port)
    }

    fn record_refusal(&self, refusal: ConnectionRefusal) {
        let sandbox = &self.shard.sandbox;
        let refused = match refusal {
            // What is not HTTP there needs a `tcp` rule, just as if the kernel had refused it.
            ConnectionRefusal::For(Reason::ProtocolNotAllowed) if self.is_on_unnamed_port() => {
                Record::refused(Protocol::Tcp, Reason::PortNotAllowed, 1)
            }
            ConnectionRefusal::For(reason) => Record::refused(Protocol::Tcp, reason, 1),
            ConnectionRefusal::Over(limit) => Record::over(limit, 1),
        };
        let resolved =
            self.address.and_then(|address| sandbox.responder.name_of(address)).map(Host::Name);
        let named = self.info.tls_name.as_ref().filter(|host| matches!(host, Host::Name(_)));
        let is_counted = self.is_counted.replace(true);
        sandbox.config.load().audit.record(&Record {
            counts: Counts {
                connections: (!is_counted).into(),
                requests: is_counted.into(),
                ..Counts::default()
            },
            host: named.or(resolved.as_ref()).or(self.asked.as_ref()),
            address: self.address,
            port: self.info.port,
            actor: self.actor.as_ref(),
            ..refused
        });
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.0.successor.take();
    }
}
