//! The start of a connection: a TLS ClientHello, however it is split, or something else.

use egress_net::{BufferedTcp, Stream};
use egress_policy::{Host, Limit, Reason};
use rustls::{AlertDescription, ServerConfig, server::Acceptor};
use std::{io, sync::Arc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::server::StartHandshake;

const HANDSHAKE_RECORD: u8 = 22;
/// With the records around it. One with a post-quantum key share has about 2 KiB.
const MAX_BYTES: usize = 32 << 10;

/// Why a connection gets no further.
#[derive(Clone, Copy, PartialEq)]
pub enum ConnectionRefusal {
    For(Reason),
    Over(Limit),
}

impl From<Reason> for ConnectionRefusal {
    fn from(reason: Reason) -> Self {
        Self::For(reason)
    }
}

pub enum Hello {
    Tls(Box<ClientHello>),
    /// With nothing taken from it.
    Other(BufferedTcp),
    None,
}

pub struct ClientHello {
    handshake: StartHandshake<BufferedTcp>,
    /// All that was read.
    bytes: Vec<u8>,
}

/// Whether a connection that starts with these bytes may speak TLS or HTTP.
pub fn may_be_web(start: &[u8]) -> bool {
    let parsed = httparse::Request::new(&mut []).parse(start);
    let is_http = matches!(parsed, Ok(_) | Err(httparse::Error::TooManyHeaders));
    start.first().is_some_and(|first| *first == HANDSHAKE_RECORD || is_http)
}

pub async fn read(mut socket: BufferedTcp) -> Result<Hello, ConnectionRefusal> {
    match socket.peek().await {
        Ok(Some(HANDSHAKE_RECORD)) => {}
        Ok(Some(_)) => return Ok(Hello::Other(socket)),
        Ok(None) | Err(_) => return Ok(Hello::None),
    }
    let (mut acceptor, mut bytes, mut given) = (Acceptor::default(), Vec::new(), 0);
    loop {
        if given > MAX_BYTES {
            return Err(ConnectionRefusal::Over(Limit::ClientHello));
        }
        if given == bytes.len() {
            bytes.reserve(2 << 10);
            if !matches!(socket.read_buf(&mut bytes).await, Ok(1..)) {
                break;
            }
        }
        given += acceptor.read_tls(&mut &bytes[given..]).or(Err(Reason::ProtocolNotAllowed))?;
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                socket.unread(&bytes.split_off(given));
                let handshake = StartHandshake::from_parts(accepted, socket);
                return Ok(Hello::Tls(ClientHello { handshake, bytes }.into()));
            }
            Err((_, mut alert)) => {
                let mut record = Vec::new();
                // The connection closes whether or not the client hears why.
                let _ = (alert.write_all(&mut record), socket.write_all(&record).await);
                break;
            }
        }
    }
    Err(Reason::ProtocolNotAllowed.into())
}

impl ClientHello {
    pub fn name(&self) -> Result<Option<Host>, Reason> {
        let name = self.handshake.client_hello().server_name().map(str::parse);
        name.transpose().or(Err(Reason::ProtocolNotAllowed))
    }

    /// The connection, as though nothing had been read.
    pub fn into_socket(self) -> BufferedTcp {
        let mut socket = self.handshake.io;
        socket.unread(&self.bytes);
        socket
    }

    pub async fn answer(self, config: Arc<ServerConfig>) -> Result<Stream, Reason> {
        use AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA};
        let error = match self.handshake.into_stream(config).await {
            Ok(tls) => return Ok(Stream::tls(tls)),
            Err(error) => error,
        };
        match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
            // OpenSSL sends its alert unencrypted, where TLS 1.3 expects otherwise.
            (
                Some(
                    rustls::Error::AlertReceived(UnknownCA | BadCertificate | CertificateUnknown)
                    | rustls::Error::DecryptError,
                ),
                _,
            ) => Err(Reason::CaRejected),
            (_, io::ErrorKind::InvalidData) => Err(Reason::ProtocolNotAllowed),
            // Node hangs up without a word.
            _ => Err(Reason::CaRejected),
        }
    }
}
