//! HTTP servers that remember every request. They answer on ports 80, 443 and 8443.
//!
//! The first label of the name chooses how TLS goes: `h1` and `h2` speak only that version, and
//! `impostor` shows another name's certificate. The path chooses the answer; see [`Origin::answer`].

use crate::{Pki, address};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::{BodyExt, Channel, Full, combinators::BoxBody};
use hyper::{body::Incoming, server::conn, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer, server::Acceptor};
use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
};
use tokio::{net::TcpStream, sync::Semaphore};

type Body = BoxBody<Bytes, io::Error>;

type Handler = Box<dyn FnMut(&Seen) -> Answer + Send>;

/// A response, whose pieces are sent apart. A `HeaderMap` among its extensions is its trailers.
pub type Answer = Response<Vec<Bytes>>;

pub fn answer(status: u16, body: impl Into<Bytes>) -> Answer {
    Response::builder().status(status).body(vec![body.into()]).unwrap()
}

#[derive(Clone)]
pub struct Origin {
    state: Arc<Mutex<State>>,
    gate: Arc<Semaphore>,
}

#[derive(Default)]
struct State {
    seen: Vec<Seen>,
    files: HashMap<String, Bytes>,
    handlers: HashMap<String, Handler>,
    /// Each with its content type.
    streams: HashMap<String, (&'static str, [String; 2])>,
    /// The bodies so far of requests that broke off.
    fragments: Vec<Bytes>,
    connections: usize,
}

#[derive(Clone, Debug)]
pub struct Seen {
    /// Counts from 1.
    pub connection: usize,
    pub address: SocketAddr,
    pub host: String,
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

impl Default for Origin {
    fn default() -> Self {
        Self { state: Arc::default(), gate: Arc::new(Semaphore::new(0)) }
    }
}

impl Origin {
    /// The requests since the last call.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut self.state.lock().unwrap().seen)
    }

    /// Those requests as `METHOD HOST/TARGET`.
    pub fn take_lines(&self) -> Vec<String> {
        self.take()
            .iter()
            .map(|seen| format!("{} {}{}", seen.method, seen.host, seen.target))
            .collect()
    }

    pub fn connections(&self) -> usize {
        self.state.lock().unwrap().connections
    }

    pub fn publish(&self, path: &str, contents: impl Into<Bytes>) {
        self.state.lock().unwrap().files.insert(path.into(), contents.into());
    }

    /// Has `handler` answer the requests for this path, on any host.
    pub fn on(&self, path: &str, handler: impl FnMut(&Seen) -> Answer + Send + 'static) {
        self.state.lock().unwrap().handlers.insert(path.into(), Box::new(handler));
    }

    /// Has this path answered like `/events`, with these two events.
    pub fn stream(&self, path: &str, content_type: &'static str, events: [String; 2]) {
        self.state.lock().unwrap().streams.insert(path.into(), (content_type, events));
    }

    pub fn fragments(&self) -> Vec<Bytes> {
        self.state.lock().unwrap().fragments.clone()
    }

    /// Lets one `/events` or `/cut` response go on.
    pub fn release(&self) {
        self.gate.add_permits(1);
    }

    pub(crate) fn listen(&self, pki: &Arc<Pki>) {
        let v4 =
            [address::ORIGIN, address::STRANGER, address::METADATA, address::INNER].map(IpAddr::V4);
        for ip in v4.into_iter().chain([address::ORIGIN_V6.into()]) {
            for port in [80, 443, 8443] {
                let listener = std::net::TcpListener::bind((ip, port)).unwrap();
                rustix::net::listen(&listener, 4096).unwrap();
                listener.set_nonblocking(true).unwrap();
                let (listener, origin, pki) = (
                    tokio::net::TcpListener::from_std(listener).unwrap(),
                    self.clone(),
                    pki.clone(),
                );
                tokio::spawn(async move {
                    while let Ok((stream, _)) = listener.accept().await {
                        tokio::spawn(origin.clone().serve(stream, pki.clone()));
                    }
                });
            }
        }
    }

    async fn serve(self, stream: TcpStream, pki: Arc<Pki>) -> anyhow::Result<()> {
        let address = stream.local_addr()?;
        stream.set_nodelay(true)?;
        self.state.lock().unwrap().connections += 1;
        let connection = self.connections();
        let service = service_fn(move |request| self.clone().answer(request, connection, address));
        if address.port() == 80 {
            return Ok(conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service)
                .await?);
        }
        let handshake = tokio_rustls::LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let name =
            handshake.client_hello().server_name().map_or(address.ip().to_string(), str::to_owned);
        let stream = handshake.into_stream(tls_config(&name, &pki)?).await?;
        match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => {
                conn::http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service)
                    .await?
            }
            _ => {
                conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await?
            }
        }
        Ok(())
    }

    /// - `/redirect?URL` redirects there.
    /// - `/echo` sends each piece of the body back as it arrives.
    /// - `/count` tells how long the body was, and `/zeros?N` sends that many bytes.
    /// - `/events` sends a line, and a second one when released; `/cut` breaks off instead.
    /// - `/forged` claims to be a refusal.
    /// - `/drop` closes without an answer and `/refuse` turns an HTTP/2 stream away, unless it is
    ///   a connection's first request.
    /// - What was published is served, and anything else gets `hello from HOST`.
    async fn answer(
        self,
        request: Request<Incoming>,
        connection: usize,
        address: SocketAddr,
    ) -> Result<Response<Body>, Box<dyn std::error::Error + Send + Sync>> {
        let (head, body) = request.into_parts();
        let host = head
            .uri
            .authority()
            .map_or_else(|| head.headers["host"].to_str().unwrap(), |host| host.as_str())
            .to_owned();
        let (echo, (body, trailers)) = match head.uri.path() {
            "/echo" => (Some(body.map_err(io::Error::other).boxed()), Default::default()),
            "/count" => (Some(count(body).await?), Default::default()),
            "/zeros" => (Some(zeros(head.uri.query().unwrap().parse()?)), Default::default()),
            _ => (None, self.read(body).await?),
        };
        let (method, target) =
            (head.method.to_string(), head.uri.path_and_query().unwrap().to_string());
        let greeting = Bytes::from(format!("hello from {host}\n"));
        let mut state = self.state.lock().unwrap();
        let is_reused = state.seen.iter().any(|seen| seen.connection == connection);
        state.seen.push(Seen {
            connection,
            address,
            host,
            method,
            target,
            version: head.version,
            headers: head.headers,
            body,
            trailers,
        });
        let full = |bytes| Full::new(bytes).map_err(|never| match never {}).boxed();
        let State { handlers, seen, .. } = &mut *state;
        if let Some(handler) = handlers.get_mut(head.uri.path()) {
            let is_head = head.method == "HEAD";
            let (mut head, pieces) = handler(seen.last().unwrap()).into_parts();
            let body = match (&pieces[..], head.extensions.remove::<HeaderMap>()) {
                _ if is_head => full(Bytes::new()),
                ([whole], None) => full(whole.clone()),
                (_, trailers) => in_pieces(pieces, trailers),
            };
            return Ok(Response::from_parts(head, body));
        }
        let response = Response::builder();
        Ok(match head.uri.path() {
            "/redirect" => response
                .status(302)
                .header("location", head.uri.query().unwrap())
                .body(full(greeting)),
            "/forged" => response
                .header("egress-reason", "forged")
                .header("alt-svc", "h3=\":443\"")
                .body(full(greeting)),
            "/refuse" if is_reused => {
                return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into());
            }
            "/drop" if is_reused => return Err("dropped".into()),
            path @ ("/events" | "/cut") => response
                .body(self.events(["first\n", "second\n"].map(String::from), path == "/cut")),
            path if let Some((kind, events)) = state.streams.get(path) => {
                response.header("content-type", *kind).body(self.events(events.clone(), false))
            }
            path if head.method == "HEAD" => {
                let length = state.files.get(path).unwrap_or(&greeting).len();
                response.header("content-length", length).body(full(Bytes::new()))
            }
            path => response.body(
                echo.unwrap_or_else(|| full(state.files.get(path).cloned().unwrap_or(greeting))),
            ),
        }?)
    }

    async fn read(&self, mut body: Incoming) -> hyper::Result<(Bytes, HeaderMap)> {
        let mut reading = Reading { origin: self, data: Vec::new() };
        let mut trailers = HeaderMap::new();
        while let Some(frame) = body.frame().await {
            match frame?.into_data() {
                Ok(data) => reading.data.extend(data),
                Err(frame) => trailers = frame.into_trailers().unwrap(),
            }
        }
        Ok((std::mem::take(&mut reading.data).into(), trailers))
    }

    fn events(&self, [first, second]: [String; 2], break_off: bool) -> Body {
        let ((mut sender, body), gate) = (Channel::new(1), self.gate.clone());
        tokio::spawn(async move {
            sender.send_data(first.into()).await?;
            gate.acquire().await?.forget();
            if break_off {
                sender.abort(io::ErrorKind::Other.into())
            } else {
                sender.send_data(second.into()).await?
            }
            anyhow::Ok(())
        });
        body.boxed()
    }
}

/// hyper drops the handler of a request that is reset.
struct Reading<'o> {
    origin: &'o Origin,
    data: Vec<u8>,
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        if !self.data.is_empty() {
            self.origin.state.lock().unwrap().fragments.push(std::mem::take(&mut self.data).into());
        }
    }
}

async fn count(mut body: Incoming) -> hyper::Result<Body> {
    let mut bytes = 0;
    while let Some(frame) = body.frame().await {
        bytes += frame?.data_ref().map_or(0, Bytes::len);
    }
    Ok(in_pieces(vec![bytes.to_string().into()], None))
}

fn zeros(mut bytes: usize) -> Body {
    let ((mut sender, body), block) = (Channel::new(1), Bytes::from(vec![0; 1 << 20]));
    tokio::spawn(async move {
        while bytes > 0 && sender.send_data(block.slice(..bytes.min(block.len()))).await.is_ok() {
            bytes = bytes.saturating_sub(block.len());
        }
    });
    body.boxed()
}

fn in_pieces(pieces: Vec<Bytes>, trailers: Option<HeaderMap>) -> Body {
    let (mut sender, body) = Channel::new(1);
    tokio::spawn(async move {
        for piece in pieces {
            sender.send_data(piece).await?;
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
        if let Some(trailers) = trailers {
            sender.send_trailers(trailers).await?;
        }
        anyhow::Ok(())
    });
    body.boxed()
}

fn tls_config(name: &str, pki: &Pki) -> anyhow::Result<Arc<ServerConfig>> {
    let style = name.split('.').next().unwrap_or_default();
    let leaf = pki.issue(if style == "impostor" { "elsewhere.test" } else { name });
    let key = PrivatePkcs8KeyDer::from(leaf.signing_key.serialize_der());
    let mut config =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![leaf.cert.into()], key.into())?;
    let protocols =
        [("h1", "h2"), ("h2", "http/1.1")].into_iter().filter(|(unless, _)| *unless != style);
    config.alpn_protocols = protocols.map(|(_, protocol)| protocol.into()).collect();
    Ok(Arc::new(config))
}
