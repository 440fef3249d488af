//! The explicit proxy's one port, for sandboxes that this kernel does not host. A connection's
//! first request says whose it is, and it is then served like any other of that sandbox.

use crate::{
    downstream::{
        Arrival,
        explicit::{FirstRequest, send},
    },
    request::local_response,
    shards::Shards,
};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::*;
use egress_audit::{Actor, Audit, Protocol, Record};
use egress_net::{self as net, BufferedTcp, Descriptors};
use egress_policy::{Authority, Reason};
use foldhash::HashMap;
use std::{
    cell::RefCell,
    collections::VecDeque,
    io,
    net::{SocketAddr, TcpStream},
    rc::Rc,
    sync::Arc,
    time::Duration,
};
use tokio::{
    net::TcpListener,
    task::{AbortHandle, JoinSet},
};

const FIRST_REQUEST_TIME: Duration = Duration::from_secs(10);
/// Of connections that have not said whose they are. Past it, the oldest is closed, so that idle
/// ones cannot keep a sandbox out.
const MAX_STRANGERS: usize = 4096;
const MAX_HEADERS: usize = 100;

/// By the hash of their tokens, so that the time of a look-up tells nothing of one.
#[derive(Default)]
pub struct TokenTable(RefCell<HashMap<Vec<u8>, Shards>>);

pub struct ExplicitListener {
    pub tokens: Rc<TokenTable>,
    pub descriptors: Arc<Descriptors>,
    pub audit: Audit,
}

impl TokenTable {
    pub fn set(&self, shards: &Shards, token: Option<&str>) {
        let mut tokens = self.0.borrow_mut();
        tokens.retain(|_, other| other.shared().sandbox.id != shards.shared().sandbox.id);
        tokens.extend(token.map(|token| (hash(token.as_bytes()), shards.clone())));
    }

    /// The token is the password of Basic authentication, or a bearer token.
    fn find(&self, authorization: &[u8]) -> Option<Shards> {
        let (scheme, value) = str::from_utf8(authorization).ok()?.split_once(' ')?;
        let token = match scheme.to_ascii_lowercase().as_str() {
            "basic" => BASE64_STANDARD
                .decode(value.trim())
                .ok()?
                .splitn(2, |byte| *byte == b':')
                .nth(1)?
                .into(),
            "bearer" => value.trim().as_bytes().to_vec(),
            _ => return None,
        };
        self.0.borrow().get(&hash(&token)).cloned()
    }
}

impl ExplicitListener {
    /// Dropping this future closes the connections that are still strangers.
    pub async fn serve(self, listener: TcpListener) {
        let (explicit, mut strangers, mut order) =
            (Rc::new(self), JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            let ((stream, peer), explicit) = (net::accept(&listener).await, explicit.clone());
            while strangers.try_join_next().is_some() {}
            while order.pop_front_if(|oldest| oldest.is_finished()).is_some() {}
            let counted = explicit.descriptors.take();
            if (order.len() >= MAX_STRANGERS || counted.is_err())
                && let Some(oldest) = order.pop_front()
            {
                oldest.abort();
            }
            order.push_back(strangers.spawn_local(async move {
                let _counted = counted;
                // One that says nothing in time, or leaves, is just closed.
                let _ =
                    tokio::time::timeout(FIRST_REQUEST_TIME, explicit.answer(stream, peer)).await;
            }));
        }
    }

    async fn answer(&self, stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
        net::keep_alive(&stream)?;
        let mut socket = BufferedTcp::new(tokio::net::TcpStream::from_std(stream)?)?;
        let (head, mut fields) = (socket.read_head().await?, [httparse::EMPTY_HEADER; MAX_HEADERS]);
        let mut request = httparse::Request::new(&mut fields);
        request.parse(&head).map_err(io::Error::other)?;
        let login = request
            .headers
            .iter()
            .find(|field| field.name.eq_ignore_ascii_case("proxy-authorization"));
        let Some(shards) = login.and_then(|field| self.tokens.find(field.value)) else {
            // Many clients try without a token first, and send it when they are asked.
            if login.is_some() {
                let refused = Record::refused(Protocol::Tcp, Reason::ProxyTokenRequired, 1);
                self.audit.record(&Record { actor: Some(&Actor::Machine(peer.ip())), ..refused });
            }
            send(&mut socket, local_response::ask_for_token()).await;
            return Ok(());
        };
        let connect = match (request.method, request.path.map(str::parse)) {
            (Some("CONNECT"), Some(Ok(Authority { host, port: Some(port) }))) => Some((host, port)),
            // A CONNECT that is not valid is refused there too.
            _ => {
                socket.unread(&head);
                None
            }
        };
        let (stream, unread) = socket.into_parts()?;
        shards.admit(Arrival::Explicit(FirstRequest { connect, unread }), stream);
        Ok(())
    }
}

fn hash(token: &[u8]) -> Vec<u8> {
    digest(&SHA256, token).as_ref().into()
}
