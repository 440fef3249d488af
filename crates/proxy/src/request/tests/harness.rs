//! A sandbox with no kernel and no network: its worker and its origins are pipes in memory.

use crate::{
    context::{Downstream, RequestContext, Shard},
    inject::{Keyring, SecretCache},
    request::{Handler, Searches},
    sandbox::{AddressBook, Sandbox, SandboxConfig, TokenCounter},
    upstream::{Outbound, RequestBody, Upstream, UpstreamBody},
};
use egress_audit::{Audit, Format, Journals, LOG_NAME, Ring, Store};
use egress_config::{Config, Document};
use egress_ipc::{Issued, Keys, KnownSecret, Route, Secret, SecretState, Value, ca::Ca};
use egress_net::{Descriptors, Dialler, ForwardError, Stream, Target, UpstreamErrorKind};
use egress_policy::{Permit, Policy, Rotation, head::ConnectionInfo};
use egress_scan::MemoryBudget;
use egress_sys::Environment;
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Bytes, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{cell::RefCell, fs, rc::Rc, sync::Arc, time::SystemTime};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, duplex},
    task::spawn_local,
};

/// The real value of every credential.
pub const KEY: &str = "sk-live-4f9a0c1d7e2b48a6b3c5";
const PIPE_BYTES: usize = 1 << 20;

pub struct Harness {
    pub handler: Rc<Handler<Origins>>,
    shard: Rc<Shard>,
    secrets: Arc<SecretCache>,
    ring: Arc<Ring>,
    store: RefCell<Store>,
    ca: Ca,
    /// The first credential's.
    pub placeholder: String,
    directory: TempDir,
}

/// Stands in for all origins.
#[derive(Default)]
pub struct Origins {
    /// The requests that have arrived whole.
    pub received: RefCell<Vec<Request<Bytes>>>,
    /// The next answer, as HTTP/1.1. Without one it is a 200 with the body `ok`.
    pub answer: RefCell<Option<Vec<u8>>>,
}

/// Runs a test on a sandbox with this config.
pub fn with_sandbox(config: &str, test: impl AsyncFnOnce(&Harness)) {
    egress_sys::runtime().unwrap().block_on(async { test(&Harness::new(config)).await });
}

impl Harness {
    fn new(config: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let journals = Journals::new(directory.path(), directory.path()).unwrap();
        let store = journals.open_store(Rotation::DEFAULT).unwrap();
        let drain = store.drain().unwrap();
        let descriptors = drain.descriptors().map(|one| one.try_clone_to_owned().unwrap());
        let ring = Arc::new(Ring::open(descriptors).unwrap());

        let secret = Secret::new(KEY).unwrap();
        let state =
            SecretState { value: Some(Value::lasting(secret.clone()).into()), is_failing: false };
        let secrets = SecretCache::new();
        secrets.update(Keys {
            states: [(1, state)].into(),
            guarded: vec![KnownSecret { value_of: None, secret }],
        });

        let ca = Ca::generate(SystemTime::now()).unwrap();
        let (config, placeholder) = sandbox_config(config, &secrets, &ring);
        let sandbox = Sandbox::new(
            1,
            config,
            &ca,
            AddressBook::new([]),
            Descriptors::new(1024),
            TokenCounter::new([].into()),
        );
        Self {
            handler: Rc::new(Handler {
                upstream: Origins::default(),
                searches: Searches::new().into(),
            }),
            shard: Shard::new(sandbox.unwrap().into()),
            secrets,
            ring,
            store: RefCell::new(store),
            ca,
            placeholder,
            directory,
        }
    }

    pub fn reload(&self, config: &str) {
        let (config, _) = sandbox_config(config, &self.secrets, &self.ring);
        self.shard.sandbox.reconfigure(config, &self.ca).unwrap();
        self.shard.config();
    }

    /// Sends `METHOD HOST/PATH` as if over TLS, and returns the whole response.
    pub async fn send(&self, line: &str, headers: &[&str], body: impl AsRef<[u8]>) -> String {
        let length = format!("content-length: {}", body.as_ref().len());
        let mut worker = self.begin(line, &[headers, &[&length]].concat()).await;
        worker.write_all(body.as_ref()).await.unwrap();
        read_all(worker).await
    }

    /// Sends only the head, and returns the worker's end of the connection.
    pub async fn begin(&self, line: &str, headers: &[&str]) -> tokio::io::DuplexStream {
        let (method, url) = line.split_once(' ').unwrap();
        let (host, path) = url.split_at(url.find('/').unwrap());
        let info = ConnectionInfo {
            port: Some(443),
            connected_to: None,
            tls_name: Some(host.parse().unwrap()),
        };
        let downstream = Rc::new(Downstream::new(self.shard.clone(), info, None));
        let (handler, (mut worker, proxy)) = (self.handler.clone(), duplex(PIPE_BYTES));
        let service = service_fn(move |request| handler.handle(&downstream, request));
        spawn_local(
            server::conn::http1::Builder::new().serve_connection(TokioIo::new(proxy), service),
        );
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let head = format!(
            "{method} {path} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n{headers}\r\n"
        );
        worker.write_all(head.as_bytes()).await.unwrap();
        worker
    }

    pub async fn wait_for_open_request(&self) {
        while self.shard.open_requests().is_empty() {
            tokio::task::yield_now().await;
        }
    }

    pub fn answer_with(&self, response: impl Into<Vec<u8>>) {
        self.handler.upstream.answer.replace(Some(response.into()));
    }

    /// Returns what has reached the origins since the last call.
    pub fn received(&self) -> Vec<Request<Bytes>> {
        self.handler.upstream.received.take()
    }

    pub fn log(&self) -> String {
        self.store.borrow_mut().write(true, |_, _, _| ()).unwrap();
        fs::read_to_string(self.directory.path().join(LOG_NAME)).unwrap()
    }
}

pub async fn read_all(mut worker: tokio::io::DuplexStream) -> String {
    let mut response = Vec::new();
    worker.read_to_end(&mut response).await.unwrap();
    String::from_utf8_lossy(&response).into_owned()
}

fn sandbox_config(
    text: &str,
    secrets: &Arc<SecretCache>,
    ring: &Arc<Ring>,
) -> (SandboxConfig, String) {
    let document = Document::new("egress.toml".into(), text.into());
    let config = Config::parse(&document, &Environment::default()).unwrap();
    let credentials = config.credentials.iter().map(|one| &one.value);
    let issued: Vec<_> = credentials.clone().map(|one| Issued::new(one, 1, "salt")).collect();
    let placeholder = issued.first().map(|one| one.placeholder.clone()).unwrap_or_default();
    let mut rules = config.rules.clone();
    rules.credentials = credentials.map(|one| one.scope(None)).collect();
    let sandbox = SandboxConfig {
        container: Default::default(),
        policy: Policy::new(rules).into(),
        limits: config.limits,
        memory_budget: MemoryBudget::new(config.limits.memory_bytes() / 2),
        keyring: Keyring::new(issued, secrets.clone()),
        max_tokens: None,
        dialler: Dialler::new(Route::default(), config.ranges).unwrap().into(),

        rejected: Vec::new(),
        audit: Audit::new(Format::new(secrets.scanner.clone()).named("job"), ring.clone()),
    };
    (sandbox, placeholder)
}

impl Upstream for Origins {
    async fn send(
        &self,
        _: &Outbound,
        head: Parts,
        body: &mut RequestBody,
        context: &RequestContext,
    ) -> Result<Response<UpstreamBody>, ForwardError> {
        context.begin()?;
        context.connected(([203, 0, 113, 1], 443).into())?;
        let body = std::mem::take(body).collect().await;
        let body = body.map_err(|error| UpstreamErrorKind::Terminated.because(error))?;
        self.received.borrow_mut().push(Request::from_parts(head, body.to_bytes()));

        // Only hyper can make the type of body that a real origin's response has.
        let answer =
            self.answer.take().unwrap_or("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok".into());
        let (proxy, mut origin) = duplex(PIPE_BYTES);
        let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(proxy)).await?;
        spawn_local(connection);
        spawn_local(async move {
            origin.read_u8().await?;
            origin.write_all(&answer).await
        });
        let response = sender.send_request(Request::new(Empty::<Bytes>::new())).await?;
        Ok(response.map(|body| UpstreamBody::new(body, None)))
    }

    async fn dial_apart(
        &self,
        _: &Permit,
        _: &Target,
        _: &RequestContext,
    ) -> Result<Stream, ForwardError> {
        Err(UpstreamErrorKind::Refused.because("these origins speak only plain requests").into())
    }
}
