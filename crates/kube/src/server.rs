//! Serves HTTP/1.1 to callers in the cluster, none of whom can hold much.

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{Request, StatusCode};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::{
    collections::HashMap,
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    task, time,
};
use tokio_rustls::TlsAcceptor;

pub const HEALTH: &str = "/healthz";

/// For a handshake, and for each request's head.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS_OF_EACH: usize = 16;
const MAX_HEAD_BYTES: usize = 16 << 10;

pub type Answer = (StatusCode, String);

pub struct Server {
    pub address: SocketAddr,
    pub tls: Option<TlsAcceptor>,
    pub max_connections: usize,
}

impl Server {
    /// Each request has its caller's `IpAddr` among its extensions.
    pub async fn serve(
        self,
        answer: impl AsyncFn(Request<Incoming>) -> Answer + 'static,
    ) -> Result<()> {
        let listener = (TcpListener::bind(self.address).await)
            .with_context(|| format!("cannot listen on {}; choose another port", self.address))?;
        let (room, answer) = (Arc::new(Semaphore::new(self.max_connections)), Rc::new(answer));
        // Each connection holds a copy of its caller's.
        let mut callers = HashMap::<IpAddr, Rc<IpAddr>>::new();
        loop {
            let place = room.clone().acquire_owned().await?;
            let Ok((stream, from)) = listener.accept().await else {
                // Most likely there is no descriptor left.
                time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            if callers.len() > self.max_connections * 2 {
                callers.retain(|_, caller| Rc::strong_count(caller) > 1);
            }
            let caller = callers.entry(from.ip()).or_insert_with(|| from.ip().into()).clone();
            if Rc::strong_count(&caller) > MAX_CONNECTIONS_OF_EACH + 1 {
                continue;
            }
            let (tls, answer) = (self.tls.clone(), answer.clone());
            task::spawn_local(async move {
                let _place = place;
                let _ = stream.set_nodelay(true);
                match tls {
                    None => converse(stream, *caller, &*answer).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = time::timeout(PATIENCE, tls.accept(stream)).await {
                            converse(stream, *caller, &*answer).await
                        }
                    }
                }
            });
        }
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    caller: IpAddr,
    answer: &impl AsyncFn(Request<Incoming>) -> Answer,
) {
    let service = service_fn(|mut request: Request<Incoming>| async move {
        request.extensions_mut().insert(caller);
        let (status, text) = answer(request).await;
        let mut response = http::Response::new(Full::new(Bytes::from(text)));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("text/plain"));
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEAD_BYTES);
    // A failure concerns only this caller.
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}
