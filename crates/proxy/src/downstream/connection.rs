//! One connection from the worker: finds out what it speaks, and serves it.

use super::{
    hello::{self, Hello, Rebuff},
    http1, oversize, tunnel,
};
use crate::{
    ThisThread,
    context::Tenant,
    explicit::{self, Knock},
    request::exchange,
};
use egress_audit::{Actor, Counts, Protocol, Record};
use egress_ipc::Way;
use egress_net::{Stream, Wire};
use egress_policy::{
    Host, Limit, Reason, Tunnel,
    head::{self, Channel},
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
    Steered { way: Way, peer: SocketAddr },
    Explicit(Knock),
}

pub struct Client {
    pub tenant: Rc<Tenant>,
    pub channel: Channel,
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
struct Served(Rc<Client>);

enum Greeted {
    Http(Stream),
    Tunnel(Tunnel, Host, Wire),
    /// The worker left without a word, or has had its answer.
    Gone,
}

pub async fn serve(tenant: Rc<Tenant>, arrival: Arrival, stream: TcpStream) {
    let Some(mut client) = Client::new(tenant, &arrival, &stream).await else { return };
    // Boxed, so that the handshake's state does not weigh on the connection for its whole life.
    match Box::pin(client.greet(stream, arrival)).await {
        Ok(Greeted::Http(stream)) => speak_http(Served(client.into()), stream).await,
        Ok(Greeted::Tunnel(kind, host, wire)) => {
            Box::pin(tunnel::relay(client.into(), kind, host, wire)).await
        }
        Ok(Greeted::Gone) => {}
        Err(rebuff) => client.record_refusal(rebuff),
    }
}

async fn speak_http(owner: Served, stream: Stream) {
    let client = &owner.0;
    let served = tokio::select! {
        biased;
        served = serve_http(client, stream) => served,
        () = client.idles() => return client.record_idle(),
    };
    served.err().as_ref().and_then(blame).into_iter().for_each(|why| client.record_refusal(why));
    if let Some(successor) = client.successor.take() {
        successor.await;
    }
}

async fn serve_http(client: &Rc<Client>, stream: Stream) -> hyper::Result<()> {
    if !stream.speaks_http2() {
        return http1::serve(client, stream).await;
    }
    let mut builder = http2::Builder::new(ThisThread);
    builder.auto_date_header(false).max_concurrent_streams(MAX_STREAMS);
    builder
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    builder.max_header_list_size(MAX_DECODED_HEAD_BYTES);
    let service = service_fn(|request| exchange::handle(client.clone(), request));
    let mut connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service));
    poll_fn(|cx| {
        let (polled, refused) = oversize::count_during(|| connection.as_mut().poll(cx));
        for _ in 0..refused {
            client.record_refusal(Rebuff::Over(Limit::Head));
        }
        polled
    })
    .await
}

/// `None` if the connection just broke.
fn blame(error: &hyper::Error) -> Option<Rebuff> {
    let http2 = error.source().and_then(|source| source.downcast_ref::<h2::Error>());
    match http2.filter(|error| error.is_library()).and_then(h2::Error::reason) {
        Some(h2::Reason::ENHANCE_YOUR_CALM) => Some(Rebuff::Over(Limit::Resets)),
        Some(_) => Some(Reason::ProtocolNotAllowed.into()),
        None if error.is_parse_too_large() => Some(Rebuff::Over(Limit::Head)),
        None => error.is_parse().then_some(Reason::ProtocolNotAllowed.into()),
    }
}

impl Client {
    async fn new(tenant: Rc<Tenant>, arrival: &Arrival, stream: &TcpStream) -> Option<Self> {
        let (mut channel, mut actor, mut address) = (Channel::default(), None, None);
        let asked = match arrival {
            Arrival::Steered { way, peer } => {
                let Some((to, opener)) = tenant.sandbox.origin(*way, stream, *peer).await else {
                    tenant.sandbox.record_closed(Reason::DeniedAddress);
                    return None;
                };
                (channel.port, actor, address) = (Some(to.port()), opener, Some(to.ip()));
                Some(
                    tenant
                        .sandbox
                        .responder
                        .synthetic_name(to.ip())
                        .map_or(Host::Ip(to.ip()), Host::Name),
                )
            }
            Arrival::Explicit(Knock { connect: Some((host, port)), .. }) => {
                (channel.port, channel.connected_to) = (Some(*port), Some(host.clone()));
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
            tenant,
            channel,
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

    async fn greet(&mut self, stream: TcpStream, arrival: Arrival) -> Result<Greeted, Rebuff> {
        let Ok(mut wire) = tokio::net::TcpStream::from_std(stream).and_then(Wire::new) else {
            return Ok(Greeted::Gone);
        };
        if let Arrival::Explicit(Knock { unread, .. }) = arrival {
            wire.unread(&unread);
        }
        let Some((host, port)) = self.asked.clone().zip(self.channel.port) else {
            return Ok(Greeted::Http(Stream::Plain(wire)));
        };
        let terms = self.tenant.sandbox.terms.load_full();
        // Before anything is read: in such protocols the server may speak first.
        if terms.policy.is_tunnel(Tunnel::Tcp, &host, port) {
            return Ok(Greeted::Tunnel(Tunnel::Tcp, host, wire));
        }
        let is_connect = self.channel.connected_to.is_some();
        if let Err(refusal) = terms.policy.check_web_port(&host, port) {
            let reason = refusal.reason;
            tunnel::turn_away(wire, &refusal.into(), &host, is_connect, &terms).await;
            return Err(reason.into());
        }
        if is_connect && explicit::confirm(&mut wire).await.is_err() {
            return Ok(Greeted::Gone);
        }
        if self.is_on_unnamed_port() {
            let spoke = time::timeout(LEARNING_GREETING_TIME, wire.peek()).await;
            drop(spoke.or(Err(Reason::PortNotAllowed))?);
        } else if time::timeout(terms.limits.idle_seconds.seconds(), wire.peek()).await.is_err() {
            self.record_idle();
            return Ok(Greeted::Gone);
        }
        let shaken = time::timeout(
            terms.limits.handshake_seconds.seconds(),
            self.shake_hands(wire, host, port),
        );
        shaken.await.unwrap_or(Err(Rebuff::Over(Limit::HandshakeSeconds)))
    }

    async fn shake_hands(&mut self, wire: Wire, host: Host, port: u16) -> Result<Greeted, Rebuff> {
        let hello = match hello::read(wire).await? {
            Hello::Tls(hello) => hello,
            Hello::Other(wire) => return Ok(Greeted::Http(Stream::Plain(wire))),
            Hello::None => return Ok(Greeted::Gone),
        };
        // TLS has no way to name an address, so a client that dials one sends no name.
        let name = hello.name()?.or(self.address.map(Host::Ip)).unwrap_or(host);
        let name = self.channel.tls_name.insert(name);
        let sandbox = &self.tenant.sandbox;
        if sandbox.terms.load().policy.is_tunnel(Tunnel::Passthrough, name, port) {
            return Ok(Greeted::Tunnel(Tunnel::Passthrough, name.clone(), hello.into_wire()));
        }
        let config = sandbox.certificates.load().config_for(name, SystemTime::now());
        let config = config.or(Err(Reason::ProtocolNotAllowed))?;
        Ok(Greeted::Http(
            hello.answer(config.ok_or(Rebuff::Over(Limit::CertificatesPerSecond))?).await?,
        ))
    }

    /// Ends once no request has been open for as long as the limit allows.
    async fn idles(&self) {
        loop {
            let limit = self.tenant.sandbox.terms.load().limits.idle_seconds.seconds();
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
        self.tenant.sandbox.terms.load().audit.record(&Record {
            host: self.channel.tls_name.as_ref().or(self.asked.as_ref()),
            port: self.channel.port,
            actor: self.actor.as_ref(),
            ..Record::event("idle-closed")
        });
    }

    fn is_on_unnamed_port(&self) -> bool {
        let Some((host, port)) = self.asked.as_ref().zip(self.channel.port) else { return false };
        let policy = &self.tenant.sandbox.terms.load().policy;
        !policy.is_web_port(port) && !policy.is_tunnel(Tunnel::Tcp, host, port)
    }

    fn record_refusal(&self, rebuff: Rebuff) {
        let sandbox = &self.tenant.sandbox;
        let refused = match rebuff {
            // What is not HTTP there needs a `tcp` rule, just as if the kernel had refused it.
            Rebuff::For(Reason::ProtocolNotAllowed) if self.is_on_unnamed_port() => {
                Record::refused(Protocol::Tcp, Reason::PortNotAllowed, 1)
            }
            Rebuff::For(reason) => Record::refused(Protocol::Tcp, reason, 1),
            Rebuff::Over(limit) => Record::over(limit, 1),
        };
        let resolved =
            self.address.and_then(|address| sandbox.responder.name_of(address)).map(Host::Name);
        let named = self.channel.tls_name.as_ref().filter(|host| matches!(host, Host::Name(_)));
        let is_counted = self.is_counted.replace(true);
        sandbox.terms.load().audit.record(&Record {
            counts: Counts {
                connections: (!is_counted).into(),
                requests: is_counted.into(),
                ..Counts::default()
            },
            host: named.or(resolved.as_ref()).or(self.asked.as_ref()),
            address: self.address,
            port: self.channel.port,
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
