//! The filter's process. Each request gets a connection of its own to the daemon, and no byte is
//! passed on unread unless the daemon has said that the connection is now a stream.

use super::{
    facts::{Facts, Judged, Question, Stop, gist, refuse},
    judge::{Approved, Call},
    reporter::Reporter,
    routes::{Body, Role},
};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use egress_ipc::docker::{LABEL, Report, Scope, Setup};
use egress_net as net;
use egress_sys::{
    self as sys, Channel, Hierarchy,
    jail::{self, Jail},
};
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::{body::Incoming, client, server, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use nix::sched::{self, CloneFlags};
use serde_json::{Value, json};
use std::{
    cell::Cell,
    convert::Infallible,
    os::unix::net::UnixListener as StdListener,
    path::{Component, Path},
    rc::Rc,
    time::Duration,
};
use tokio::{
    io::{self, AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::{JoinSet, spawn_local},
};

const MAX_CONNECTIONS: usize = 512;
const MAX_JSON_BYTES: usize = 1 << 20;
/// Parsed, a body can be a hundred times its size.
const MAX_JUDGED: usize = 2;
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// Of containers, networks, volumes and paths that one request names.
const MAX_QUESTIONS: usize = 256;
/// The Docker 20.10 client hangs if a build fails while its BuildKit session is still being opened.
const SESSION_TIME: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_millis(10);

type Message = Either<Full<Bytes>, Incoming>;

struct Filter {
    setup: Setup,
    supervisor: Reporter,
    judging: Semaphore,
}

/// The two halves of a connection that has become a stream.
type Hijacked = Cell<Option<[OnUpgrade; 2]>>;

pub fn main() -> Result<()> {
    let supervisor = Channel::<Report, Setup>::from_stdin()?;
    let (setup, mut descriptors) = supervisor.expect("the supervisor")?;
    let [listener] = sys::take(descriptors.drain(..1))?;
    descriptors.iter().try_for_each(|mounts| sched::setns(mounts, CloneFlags::CLONE_NEWNS))?;
    sys::allow_many_files()?;
    sys::leave_root(setup.user)?;
    jail::enter(Jail::DockerFilter)?;
    let listener = StdListener::from(listener);
    listener.set_nonblocking(true)?;
    let runtime = sys::runtime()?;
    runtime.block_on(async {
        let supervisor = Reporter::new(supervisor)?;
        Rc::new(Filter { setup, supervisor, judging: Semaphore::new(MAX_JUDGED) })
            .serve(UnixListener::from_std(listener)?)
            .await
    })
}

impl Filter {
    async fn serve(self: Rc<Self>, listener: UnixListener) -> Result<()> {
        if matches!(self.setup.scope, Scope::Own { .. }) {
            while self.fetch(Method::GET, "/version", None).await.is_err() {
                tokio::time::sleep(PING_INTERVAL).await;
            }
            self.supervisor.report(&Report::Ready).await?;
        }
        let mut connections = JoinSet::new();
        loop {
            net::make_room(&mut connections, MAX_CONNECTIONS).await;
            let Ok((stream, _)) = listener.accept().await else {
                // Most likely out of descriptors.
                tokio::time::sleep(PING_INTERVAL).await;
                continue;
            };
            if self.is_from_sandbox(&stream).unwrap_or(false) {
                connections.spawn_local(self.clone().converse(stream));
            }
        }
    }

    fn is_from_sandbox(&self, stream: &UnixStream) -> Result<bool> {
        let Some(shared) = self.setup.scope.shared() else { return Ok(true) };
        let cgroup = Hierarchy::find()?
            .directory_of(stream.peer_cred()?.pid().context("it has no process")?)?;
        Ok(shared.cgroups.iter().any(|own| cgroup.starts_with(own)))
    }

    async fn converse(self: Rc<Self>, stream: UnixStream) {
        let hijacked = Hijacked::default();
        let service =
            service_fn(async |request| Ok::<_, Infallible>(self.answer(request, &hijacked).await));
        let mut builder = server::conn::http1::Builder::new();
        builder
            .header_read_timeout(None)
            .auto_date_header(false)
            .title_case_headers(true)
            .max_buf_size(256 << 10);
        // A failure of any of this ends only this connection.
        let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
        if let Some([worker, daemon]) = hijacked.take()
            && let (Ok(worker), Ok(daemon)) = (worker.await, daemon.await)
        {
            let (from_worker, to_worker) = io::split(TokioIo::new(worker));
            let (from_daemon, to_daemon) = io::split(TokioIo::new(daemon));
            // Output must drain even after the container has stopped reading its input.
            tokio::join!(pour(from_worker, to_daemon), pour(from_daemon, to_worker));
        }
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        hijacked: &Hijacked,
    ) -> Response<Message> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let mut body = Some(body);
        let answer = async {
            let judged = self.judge(&head, &mut body).await?;
            let refused_field = if let Err(Stop::Refused { field, .. }) = &judged {
                Some(field.clone())
            } else {
                None
            };
            let (method, path) = (head.method.to_string(), head.uri.path().into());
            self.supervisor.report(&Report::Request { method, path, refused_field }).await?;
            let mut parameters =
                form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
            if judged.is_err()
                && parameters.any(|(name, value)| name == "session" && !value.is_empty())
            {
                tokio::time::sleep(SESSION_TIME).await;
            }
            let mut response = match judged {
                Ok(request) => self.send(request).await?.map(Either::Right),
                Err(Stop::Refused { field, why }) => error(
                    StatusCode::FORBIDDEN,
                    &format!("egress refused {}: {why}", field.escape_debug()),
                ),
                Err(Stop::Missing(what)) => error(StatusCode::NOT_FOUND, &what),
                Err(Stop::Ask(_)) => error(
                    StatusCode::BAD_REQUEST,
                    &format!("egress: a request names at most {MAX_QUESTIONS} things"),
                ),
            };
            // The path may hold a secret, which only the supervisor can tell.
            tracing::debug!(status = response.status().as_u16(), "answering a Docker request");
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                hijacked.set(Some([upgrade, hyper::upgrade::on(&mut response)]));
            }
            // The CLI builds with BuildKit where the daemon offers it.
            if let (Some(_), Some(offer)) =
                (self.setup.scope.shared(), response.headers_mut().get_mut("builder-version"))
            {
                *offer = HeaderValue::from_static("1");
            }
            anyhow::Ok(response)
        };
        let answer = answer.await;
        // A client whose upload is cut off reports a broken pipe, and not the answer.
        if let Some(mut unread) = body {
            spawn_local(async move { while let Some(Ok(_)) = unread.frame().await {} });
        }
        answer.unwrap_or_else(|cause| {
            error(
                StatusCode::BAD_GATEWAY,
                &format!("egress cannot reach the Docker daemon: {cause:#}"),
            )
        })
    }

    /// The outer error is a daemon that does not answer. It takes `body` only to pass it on.
    async fn judge(
        &self,
        head: &Parts,
        body: &mut Option<Incoming>,
    ) -> Result<Judged<Request<Message>>> {
        let call = match Call::parse(&head.method, &head.uri) {
            Ok(call) => call,
            Err(stop) => return Ok(Err(stop)),
        };
        let is_archive = matches!(call.route.body, Body::Archive);
        let bytes = match body.as_mut().filter(|_| !is_archive) {
            None => Bytes::new(),
            Some(body) => match Limited::new(body, MAX_JSON_BYTES).collect().await {
                Ok(bytes) => bytes.to_bytes(),
                Err(_) => {
                    return Ok(refuse("it broke off, or is over 1 MiB")
                        .map_err(|stop| stop.within("body")));
                }
            },
        };
        let _turn = self.judging.acquire().await?;
        let (mut facts, json) = match call.read_body(&bytes) {
            Ok(json) => (Facts { scope: &self.setup.scope, answers: Default::default() }, json),
            Err(stop) => return Ok(Err(stop)),
        };
        loop {
            match call.judge(&json, &facts) {
                Err(Stop::Ask(question)) if facts.answers.len() < MAX_QUESTIONS => {
                    let answer = self.find_out(&question).await?;
                    facts.answers.insert(question, gist(answer));
                }
                Err(stop) => return Ok(Err(stop)),
                Ok(approved) => {
                    let archive = body.take_if(|_| is_archive);
                    return rebuild(head, call.route.role, approved, archive).map(Ok);
                }
            }
        }
    }

    async fn find_out(&self, question: &Question) -> Result<Value> {
        let inspect = async |path: String| self.fetch(Method::GET, &path, None).await;
        match (question, self.setup.scope.shared()) {
            (Question::Container(name), _) => inspect(format!("/containers/{name}/json")).await,
            (Question::Network(name), _) => inspect(format!("/networks/{name}")).await,
            // For one that exists, this changes nothing and describes it.
            (Question::Volume { name, is_needed: true }, Some(shared)) => {
                let volume = json!({"Name": name, "Labels": {LABEL: shared.sandbox}});
                self.fetch(Method::POST, "/volumes/create", Some(volume)).await
            }
            (Question::Volume { name, .. }, _) => inspect(format!("/volumes/{name}")).await,
            (Question::Mounted(name), shared) => {
                let label = shared.map(|shared| format!("{LABEL}={}", shared.sandbox));
                let filters = json!({"volume": [name], "label": Vec::from_iter(label)}).to_string();
                let filters: String = form_urlencoded::byte_serialize(filters.as_bytes()).collect();
                let users = inspect(format!("/containers/json?all=1&filters={filters}")).await?;
                // The filter also matches a mount's target, which the worker chooses.
                let mut mounts = users
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|user| user["Mounts"].as_array())
                    .flatten();
                Ok(mounts.any(|mount| mount["Name"] == **name).into())
            }
            (Question::Path(path), _) => Ok(resolve(Path::new(path)).into()),
        }
    }

    async fn fetch(&self, method: Method, target: &str, json: Option<Value>) -> Result<Value> {
        let (head, ()) = Request::builder().method(method).body(())?.into_parts();
        let response = self
            .send(rebuild(&head, Role::Plain, Approved { target: target.into(), json }, None)?)
            .await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(Value::Null);
        }
        ensure!(response.status().is_success(), "it answered {} to {target}", response.status());
        let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await;
        Ok(serde_json::from_slice(&body.map_err(anyhow::Error::from_boxed)?.to_bytes())?)
    }

    async fn send(&self, request: Request<Message>) -> Result<Response<Incoming>> {
        let stream = TokioIo::new(UnixStream::connect(&self.setup.daemon).await?);
        let (mut sender, connection) = client::conn::http1::handshake(stream).await?;
        spawn_local(connection.with_upgrades());
        Ok(sender.send_request(request).await?)
    }
}

async fn pour(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
}

fn rebuild(
    head: &Parts,
    role: Role,
    Approved { target, json }: Approved,
    archive: Option<Incoming>,
) -> Result<Request<Message>> {
    let mut request =
        Request::builder().method(&head.method).uri(target).header(header::HOST, "docker");
    let may_upgrade = matches!(role, Role::Hijack | Role::BuildKit);
    for (name, value) in &head.headers {
        let is_passed = match name.as_str() {
            "accept" | "user-agent" | "x-registry-auth" | "x-registry-config" => true,
            "connection" | "upgrade" => may_upgrade,
            name => role == Role::BuildKit && name.starts_with("x-docker-expose-session-"),
        };
        if is_passed {
            request = request.header(name, value);
        }
    }
    // Under the type of a form, the daemon would take parameters from the body.
    Ok(match (archive, json) {
        (Some(archive), _) => {
            request.header(header::CONTENT_TYPE, "application/x-tar").body(Either::Right(archive))
        }
        (None, Some(json)) => request
            .header(header::CONTENT_TYPE, "application/json")
            .body(Either::Left(json.to_string().into())),
        (None, None) => request.body(Either::Left(Full::default())),
    }?)
}

/// The daemon makes what is missing of a bind's path.
fn resolve(path: &Path) -> Option<String> {
    let existing =
        path.ancestors().find(|part| part.is_absolute() && part.symlink_metadata().is_ok())?;
    let missing = path.strip_prefix(existing).ok()?.components();
    let mut real = existing.canonicalize().ok()?;
    for part in missing {
        let Component::Normal(part) = part else { return None };
        real.push(part);
    }
    real.into_os_string().into_string().ok()
}

fn error(status: StatusCode, message: &str) -> Response<Message> {
    let mut response =
        Response::new(Either::Left(format!("{}\n", json!({"message": message})).into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
