//! Speaks HTTP on one connection to the API. The agent knows who is calling, and allows or refuses each
//! operation itself, so this process can do no more than its caller could.

use anyhow::{Context, Result};
use bytes::Bytes;
use egress_api::{
    ApiError, Code, Operation, RecordBatch, Reply, Session,
    routes::{self, JSON, JSON_LINES, MAX_BODY_BYTES},
};
use egress_audit::FlowRow;
use egress_sys::{
    self as sys, Channel, Ids,
    jail::{self, Jail},
};
use futures_util::stream;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited, StreamBody};
use hyper::{
    body::{Body as _, Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use std::{convert::Infallible, os::unix::net::UnixStream, pin::Pin, rc::Rc, time::Duration};

/// A connection with no request is closed after this.
const IDLE_TIME: Duration = Duration::from_secs(300);
const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);

type Body = Pin<Box<dyn hyper::body::Body<Data = Bytes, Error = ApiError>>>;

pub fn main() -> Result<()> {
    let (user, descriptors) = Channel::<(), Ids>::from_stdin()?.expect("the agent")?;
    let [client] = sys::take(descriptors)?.map(UnixStream::from);
    let agent = Rc::new(Session::from_stdin()?);
    sys::leave_root(user)?;
    jail::enter(Jail::Api)?;
    client.set_nonblocking(true)?;
    sys::runtime()?.block_on(async {
        let service =
            service_fn(async |request| Ok::<_, Infallible>(answer(&agent, request).await));
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIME).max_buf_size(64 << 10);
        // A failure concerns only this caller, who has seen it.
        let _ = builder
            .serve_connection(TokioIo::new(tokio::net::UnixStream::from_std(client)?), service)
            .await;
        Ok(())
    })
}

async fn answer(agent: &Rc<Session>, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
    let answered = async {
        let operation = routes::parse(head.method.as_str(), path, query, &read(body).await?)?;
        let follows = matches!(&operation, Operation::Records(query) if query.follow);
        respond(call(agent, Some(&operation))?, agent, follows)
    };
    answered.await.unwrap_or_else(|error| {
        let mut response = with_json(&json!({"error": error}));
        *response.status_mut() = StatusCode::from_u16(error.code.http_status()).unwrap_or_default();
        // The agent gives a stranger only this one answer.
        if error.code == Code::Forbidden {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        if error.code == Code::MethodNotAllowed {
            response
                .headers_mut()
                .extend(routes::methods(path).parse().map(|methods| (header::ALLOW, methods)));
        }
        response
    })
}

async fn read(body: Incoming) -> Result<Bytes, ApiError> {
    let too_large =
        || Code::TooLarge.because(format_args!("a body has at most {} MiB", MAX_BODY_BYTES >> 20));
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    match Limited::new(body, MAX_BODY_BYTES).collect().await {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(Code::BadRequest.because(format_args!("the body: {error}"))),
    }
}

/// Without an operation, it takes the next reply to the last one.
fn call(agent: &Session, operation: Option<&Operation>) -> Result<Reply, ApiError> {
    operation.map(|operation| agent.send(operation, &[])).transpose()?;
    agent.expect("the agent")?.0
}

fn respond(reply: Reply, agent: &Rc<Session>, follows: bool) -> Result<Response<Body>, ApiError> {
    Ok(match reply {
        Reply::Done => {
            let mut response = Response::new(whole(String::new()));
            *response.status_mut() = StatusCode::NO_CONTENT;
            response
        }
        Reply::Flows(counted) => {
            let rows = counted.iter().flat_map(|(name, rows)| egress_audit::rows(name, rows));
            with_json(&json!(Vec::from_iter(rows.map(FlowRow::from))))
        }
        Reply::Records(first) => with_type(JSON_LINES, records(first, agent.clone(), follows)),
        other => with_json(&json!(other)["body"]),
    })
}

/// The next batch is fetched only once the client has taken the last.
fn records(first: RecordBatch, agent: Rc<Session>, follows: bool) -> Body {
    enum Next {
        Send(RecordBatch),
        Receive,
        AskForMore,
        End,
    }
    let batches = stream::try_unfold((Next::Send(first), agent), move |(next, agent)| async move {
        let fetch = |operation| {
            Ok::<_, ApiError>(
                call(&agent, operation)?.try_as_records().context("the agent sent no records")?,
            )
        };
        let batch = match next {
            Next::Send(batch) => batch,
            Next::Receive => fetch(None)?,
            Next::AskForMore => {
                tokio::time::sleep(FOLLOW_INTERVAL).await;
                fetch(Some(&Operation::MoreRecords))?
            }
            Next::End => return Ok(None),
        };
        let next = match (batch.is_last, follows) {
            (false, _) => Next::Receive,
            (true, true) => Next::AskForMore,
            (true, false) => Next::End,
        };
        let with_cursor = |(cursor, line): &(_, String)| {
            Some(format!("{},\"cursor\":\"{cursor}\"}}\n", line.trim_end().strip_suffix('}')?))
        };
        let text = String::from_iter(batch.lines.iter().filter_map(with_cursor));
        Ok(Some((Frame::data(text.into()), (next, agent))))
    });
    Box::pin(StreamBody::new(batches))
}

fn with_json(value: &Value) -> Response<Body> {
    with_type(JSON, whole(format!("{value}\n")))
}

fn with_type(media_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

fn whole(text: String) -> Body {
    Box::pin(Full::from(text).map_err(|never| match never {}))
}
