//! One request to a server that the operator named. It follows no redirect.

use anyhow::{Context, Error, Result, anyhow};
use bytes::Bytes;
use egress_ipc::{Fetched, Route, plain_words};
use egress_net::{Alpn, Dialler, ForwardError, Target};
use egress_policy::{DenyRanges, HttpsUrl};
use http::{Method, Request, StatusCode, header, request::Builder};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use std::time::SystemTime;

const MAX_ANSWER_BYTES: usize = 1 << 20;

pub struct Https(Dialler);

pub struct Answer {
    pub status: StatusCode,
    pub body: Bytes,
    url: HttpsUrl,
}

impl Https {
    pub fn new(route: Route) -> Result<Self> {
        // A platform's own service is most likely on its inner network.
        let ranges = DenyRanges {
            metrics_port: None,
            built_in: false,
            added: Vec::new(),
            private: Default::default(),
        };
        Ok(Self(Dialler::new(route, ranges)?))
    }

    /// `headers` are in a builder, whose method and URI are set here.
    pub async fn send(
        &self,
        method: Method,
        url: &HttpsUrl,
        headers: Builder,
        body: impl Into<Bytes>,
    ) -> Result<Answer> {
        self.send_with_query(method, url, "", headers, body).await
    }

    /// `query` starts with its `?`. No error or diagnostic shows it.
    pub async fn send_with_query(
        &self,
        method: Method,
        url: &HttpsUrl,
        query: &str,
        headers: Builder,
        body: impl Into<Bytes>,
    ) -> Result<Answer> {
        let send = async {
            let uri: http::Uri = url.as_str().parse()?;
            let request = (headers.method(method).uri([uri.path(), query].concat()))
                .header(header::HOST, uri.authority().map_or("", |authority| authority.as_str()))
                .header(header::USER_AGENT, concat!("egress/", env!("CARGO_PKG_VERSION")))
                .body(Full::new(body.into()))?;
            let target = Target {
                host: url.host().clone(),
                port: url.port(),
                tls: Some(Alpn::Http1),
                short_name: None,
            };
            let stream = self.0.dial(&target).await.map_err(|failure| match failure {
                ForwardError::Refused(refusal) => anyhow!(refusal.explanation),
                ForwardError::Upstream(error) => {
                    anyhow!(error.cause.replace(char::is_control, " "))
                }
            })?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            tracing::debug!(%url, status = head.status.as_u16(), "a server has answered");
            let body =
                Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(Error::from_boxed)?;
            anyhow::Ok(Answer { status: head.status, body: body.to_bytes(), url: url.clone() })
        };
        send.await.with_context(|| format!("no answer from {url}"))
    }
}

pub fn accepting(media_type: &str) -> Builder {
    Request::builder().header(header::ACCEPT, media_type)
}

impl Answer {
    /// `sent` are the secrets that the server could quote.
    pub fn check(&self, sent: &[&str]) -> Result<()> {
        if self.status.is_success() {
            return Ok(());
        }
        let json: serde_json::Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let fields = ["error", "error_description", "message"].map(|field| json[field].as_str());
        let said = plain_words(
            &fields.into_iter().flatten().collect::<Vec<_>>().join(": "),
            sent.iter().copied(),
        );
        let colon = if said.is_empty() { "" } else { ": " };
        Err(anyhow!("{} answered {}{colon}{said}", self.url, self.status))
    }

    pub fn fetched(&self) -> Result<Fetched> {
        Fetched::parse_json(&self.body, SystemTime::now())
            .with_context(|| format!("cannot use the answer of {}", self.url))
    }
}
