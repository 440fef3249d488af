//! One connection from the worker: finds out what it speaks, and serves its requests.

use super::{ThisThread, exchange, head::Channel, tenant::Tenant};
use crate::{
    audit::{Actor, Kind, Record},
    kernel::Way,
    net::{Stream, Wire},
    policy::{Host, Reason},
};
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use rustls::{AlertDescription, server::Acceptor};
use std::{
    cell::Cell,
    io,
    net::{SocketAddr, TcpStream},
    pin::Pin,
    rc::Rc,
    time::{Duration, SystemTime},
};
use tokio_rustls::LazyConfigAcceptor;

/// From `accept` to the end of the TLS handshake, or to the first byte of plain HTTP.
const GREETING_TIME: Duration = Duration::from_secs(30);
pub const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 256;

const TLS_HANDSHAKE_RECORD: u8 = 22;

pub struct Client {
    pub tenant: Rc<Tenant>,
    pub channel: Channel,
    pub actor: Option<Actor>,
    /// Where the worker meant to go. It is recorded, and never dialled.
    asked: SocketAddr,
    /// What takes over the connection once HTTP is done with it.
    successor: Cell<Option<Pin<Box<dyn Future<Output = ()>>>>>,
}

/// The successor holds the client, so it must be taken out however the connection ends.
struct Served(Rc<Client>);

impl Drop for Served {
    fn drop(&mut self) {
        self.0.successor.take();
    }
}

pub async fn serve(tenant: Rc<Tenant>, way: Way, stream: TcpStream, peer: SocketAddr) {
    let Some((asked, actor)) = tenant.sandbox.origin(way, &stream, peer) else {
        return tenant.sandbox.record_closed(Reason::DeniedAddress);
    };
    let channel = Channel { port: asked.port(), tls_name: None };
    let mut client = Client { tenant, channel, actor, asked, successor: Cell::default() };
    // Boxed, so that the handshake's state does not weigh on the connection for its whole life.
    let greeting = Box::pin(tokio::time::timeout(GREETING_TIME, client.greet(stream)));
    let stream = match greeting.await.unwrap_or(Ok(None)) {
        Ok(Some(stream)) => stream,
        Ok(None) => return,
        Err(error) => return client.record_refusal(handshake_reason(&error)),
    };
    let owner = Served(client.into());
    let client = &owner.0;
    let service = service_fn(|request| exchange::handle(client.clone(), request));
    let served = if stream.speaks_http2() {
        let mut builder = http2::Builder::new(ThisThread);
        builder.auto_date_header(false).max_concurrent_streams(MAX_STREAMS);
        builder.max_header_list_size(MAX_HEAD_BYTES as u32);
        Box::pin(builder.serve_connection(TokioIo::new(stream), service)).await
    } else {
        let mut builder = http1::Builder::new();
        builder.auto_date_header(false).preserve_header_case(true).header_read_timeout(None);
        builder.max_header_size(MAX_HEAD_BYTES);
        builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await
    };
    if served.is_err_and(|error| error.is_parse()) {
        client.record_refusal(Reason::ProtocolNotAllowed);
    }
    if let Some(successor) = client.successor.take() {
        successor.await;
    }
}

impl Client {
    pub fn succeed_with(&self, successor: impl Future<Output = ()> + 'static) {
        self.successor.set(Some(Box::pin(successor)));
    }

    /// `None` if the worker left without a word.
    async fn greet(&mut self, stream: TcpStream) -> io::Result<Option<Stream>> {
        let mut wire = Wire::new(tokio::net::TcpStream::from_std(stream)?)?;
        match wire.peek().await {
            Ok(Some(TLS_HANDSHAKE_RECORD)) => {}
            Ok(Some(_)) => return Ok(Some(Stream::Plain(wire))),
            Ok(None) | Err(_) => return Ok(None),
        }
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), wire).await?;
        // TLS has no way to name an address, so a client that dials one sends no name.
        let name = match handshake.client_hello().server_name() {
            Some(name) => name.parse().map_err(io::Error::other)?,
            None => Host::Ip(self.asked.ip()),
        };
        let name = self.channel.tls_name.insert(name);
        let config = self.tenant.sandbox.certificates.config_for(name, SystemTime::now());
        match handshake.into_stream(config.map_err(io::Error::other)?).await {
            Ok(tls) => Ok(Some(Stream::tls(tls))),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(error),
            Err(_) => Ok(None),
        }
    }

    fn record_refusal(&self, reason: Reason) {
        self.tenant.sandbox.terms.load().audit.record(&Record {
            denied: Some(reason),
            host: Some(self.channel.tls_name.as_ref().unwrap_or(&Host::Ip(self.asked.ip()))),
            address: Some(self.asked.ip()),
            port: Some(self.asked.port()),
            protocol: Some("tcp"),
            actor: self.actor.as_ref(),
            ..Record::new(Kind::Connect)
        });
    }
}

fn handshake_reason(error: &io::Error) -> Reason {
    use AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::AlertReceived(UnknownCA | BadCertificate | CertificateUnknown)) => {
            Reason::CaRejected
        }
        _ => Reason::ProtocolNotAllowed,
    }
}
