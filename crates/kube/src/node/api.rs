//! A client of the agent's API.

use anyhow::{Context, Result};
use bytes::Bytes;
use egress_api::routes::SOCKET;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use std::time::Duration;
use tokio::net::UnixStream;

const PATIENCE: Duration = Duration::from_secs(60);

/// It keeps its connection, since the agent starts a process for each.
#[derive(Default)]
pub struct Client(Option<SendRequest<Full<Bytes>>>);

pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

/// Whether an agent is listening.
pub fn is_served() -> bool {
    std::os::unix::net::UnixStream::connect(SOCKET).is_ok()
}

impl Client {
    /// Returns the agent's reply or its refusal, and fails if it has given neither.
    pub async fn call(
        &mut self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Result<Value, Refusal>> {
        let exchange = async {
            let response = self.send(method, path, body).await?;
            anyhow::Ok((response.status(), response.into_body().collect().await?.to_bytes()))
        };
        let (status, body) = tokio::time::timeout(PATIENCE, exchange)
            .await
            .context("the agent does not answer")??;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = reply["error"]["message"].as_str().unwrap_or(status.as_str()).to_owned();
        Ok(if status.is_success() { Ok(reply) } else { Err(Refusal { status, message }) })
    }

    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>> {
        let mut sender = match self.0.take().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let stream =
                    UnixStream::connect(SOCKET).await.context("the agent is not running")?;
                let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
                tokio::task::spawn_local(connection);
                sender
            }
        };
        let request = Request::builder().method(method).uri(path).header(header::HOST, "egress");
        sender.ready().await?;
        let response = sender.send_request(request.body(body.into())?).await?;
        self.0 = Some(sender);
        Ok(response)
    }
}
