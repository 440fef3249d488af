//! The benchmark's floor: the least that anything must do which reads a client's TLS.
//!
//! It opens each record where it was read, seals it there for the other side, and knows no HTTP.
//! It blocks on handshakes and writes, and is of no use but to be measured.

use anyhow::{Context, Result, bail};
use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use rustix::event::epoll;
use rustls::{
    ClientConfig, ClientConnection, Connection, ConnectionTrafficSecrets, ServerConfig,
    ServerConnection,
    crypto::aws_lc_rs::kx_group::X25519,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use std::{
    collections::HashMap,
    io::{Read, Write},
    mem::MaybeUninit,
    net::{TcpListener, TcpStream},
    sync::Arc,
};

const BUFFER_BYTES: usize = 128 << 10;
const HEADER_BYTES: usize = 5;
const TAG_BYTES: usize = 16;
const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;
/// The two directions of a flow have an even number and the next.
const LISTENER: u64 = u64::MAX;

/// One direction of one connection.
struct Keys {
    key: LessSafeKey,
    iv: [u8; 12],
    sequence: u64,
}

/// One direction of a flow.
struct Pipe {
    from: TcpStream,
    opening: Keys,
    to: TcpStream,
    sealing: Keys,
    /// The start of a record.
    rest: Vec<u8>,
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [listen, identity, origin, name, roots] = &arguments[..] else {
        bail!("usage: relay LISTEN IDENTITY.pem ORIGIN NAME ROOTS.pem")
    };
    let (server, client) = configs(identity, roots)?;
    let (listener, poller) =
        (TcpListener::bind(listen)?, epoll::create(epoll::CreateFlags::empty())?);
    let watch = |socket: &dyn std::os::fd::AsFd, id| {
        epoll::add(&poller, socket, epoll::EventData::new_u64(id), epoll::EventFlags::IN)
    };
    watch(&listener, LISTENER)?;
    let (mut pipes, mut next_id) = (HashMap::<u64, Pipe>::new(), 0);
    let (mut buffer, mut events) = (vec![0; BUFFER_BYTES], [MaybeUninit::uninit(); 256]);
    loop {
        for event in epoll::wait(&poller, &mut events, None)?.0 {
            let id = event.data.u64();
            if id == LISTENER {
                let near = ServerConnection::new(server.clone())?;
                let far =
                    ClientConnection::new(client.clone(), ServerName::try_from(name.clone())?)?;
                let ends = [
                    (listener.accept()?.0, near.into()),
                    (TcpStream::connect(origin)?, far.into()),
                ];
                for pipe in join(ends)? {
                    watch(&pipe.from, next_id)?;
                    pipes.insert(next_id, pipe);
                    next_id += 1;
                }
            } else if pipes.get_mut(&id).is_some_and(|pipe| pipe.pass_on(&mut buffer).is_none()) {
                pipes.retain(|other, _| other / 2 != id / 2);
            }
        }
    }
}

fn configs(identity: &str, roots: &str) -> Result<(Arc<ServerConfig>, Arc<ClientConfig>)> {
    let mut provider = Arc::unwrap_or_clone(egress_net::crypto(&[X25519]));
    provider
        .cipher_suites
        .retain(|suite| suite.suite() == rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    let (provider, versions) = (Arc::new(provider), [&rustls::version::TLS13]);
    let chain = CertificateDer::pem_file_iter(identity)?.collect::<Result<_, _>>()?;
    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(identity)?)?;
    let mut client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions)?
        .with_root_certificates(egress_net::parse_roots(&std::fs::read_to_string(roots)?)?)
        .with_no_client_auth();
    (server.enable_secret_extraction, client.enable_secret_extraction) = (true, true);
    server.alpn_protocols = vec!["http/1.1".into()];
    Ok((server.into(), client.into()))
}

fn join([near, far]: [(TcpStream, Connection); 2]) -> Result<[Pipe; 2]> {
    let ((near, from_near, to_near), (far, from_far, to_far)) =
        (shake_hands(near)?, shake_hands(far)?);
    let pipe = |from, opening, to, sealing| Pipe { from, opening, to, sealing, rest: Vec::new() };
    Ok([
        pipe(near.try_clone()?, from_near, far.try_clone()?, to_far),
        pipe(far, from_far, near, to_near),
    ])
}

/// Gives rustls a record at a time, so that it takes none that follows the handshake.
fn shake_hands((mut socket, mut tls): (TcpStream, Connection)) -> Result<(TcpStream, Keys, Keys)> {
    socket.set_nodelay(true)?;
    loop {
        while tls.wants_write() {
            tls.write_tls(&mut socket)?;
        }
        if !tls.is_handshaking() {
            let secrets = tls.dangerous_extract_secrets()?;
            return Ok((socket, Keys::new(secrets.rx)?, Keys::new(secrets.tx)?));
        }
        let mut record = vec![0; HEADER_BYTES];
        socket.read_exact(&mut record)?;
        record.resize(length_of(&record).context("no header")?, 0);
        socket.read_exact(&mut record[HEADER_BYTES..])?;
        let mut unread = &record[..];
        while !unread.is_empty() {
            tls.read_tls(&mut unread)?;
        }
        tls.process_new_packets()?;
    }
}

/// The length of the record that `bytes` start with, header included.
fn length_of(bytes: &[u8]) -> Option<usize> {
    let [.., high, low] = *bytes.first_chunk::<HEADER_BYTES>()?;
    Some(HEADER_BYTES + usize::from(u16::from_be_bytes([high, low])))
}

impl Keys {
    fn new((sequence, secrets): (u64, ConnectionTrafficSecrets)) -> Result<Self> {
        let ConnectionTrafficSecrets::Aes128Gcm { key, iv } = secrets else { bail!("not AES-128") };
        let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, key.as_ref())?);
        Ok(Self { key, iv: iv.as_ref().try_into()?, sequence })
    }

    fn next_nonce(&mut self) -> Nonce {
        let sequence = u128::from(self.sequence).to_be_bytes();
        self.sequence += 1;
        Nonce::assume_unique_for_key(std::array::from_fn(|at| self.iv[at] ^ sequence[4 + at]))
    }
}

impl Pipe {
    /// Returns `None` once the flow has ended.
    fn pass_on(&mut self, buffer: &mut [u8]) -> Option<()> {
        let kept = self.rest.len();
        buffer[..kept].copy_from_slice(&self.rest);
        let end = kept + self.from.read(&mut buffer[kept..]).ok().filter(|read| *read > 0)?;
        let (mut unsent, mut at) = (0, 0);
        while let Some(length) = length_of(&buffer[at..end]).filter(|length| at + length <= end) {
            let (header, body) = buffer[at..at + length].split_at_mut(HEADER_BYTES);
            let nonce = self.opening.next_nonce();
            match *self.opening.key.open_in_place(nonce, Aad::from(&*header), body).ok()?.last()? {
                DATA => {
                    let (text, tag) = body.split_at_mut(body.len() - TAG_BYTES);
                    let (nonce, header) = (self.sealing.next_nonce(), Aad::from(&*header));
                    let made = self.sealing.key.seal_in_place_separate_tag(nonce, header, text);
                    tag.copy_from_slice(made.ok()?.as_ref());
                }
                // A ticket of the origin's.
                HANDSHAKE => {
                    self.to.write_all(&buffer[unsent..at]).ok()?;
                    unsent = at + length;
                }
                _ => return None,
            }
            at += length;
        }
        buffer[at..end].clone_into(&mut self.rest);
        self.to.write_all(&buffer[unsent..at]).ok()
    }
}
