//! Serves `/metrics` and `/health`. The supervisor has the facts, but must read nothing from the network.

use bytes::Bytes;
use egress_audit::Ring;
use egress_ipc::proxy::Report;
use egress_net as net;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{convert::Infallible, rc::Rc, sync::Arc, time::Duration};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, watch},
    task::JoinSet,
    time::{self, Instant},
};

const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const REPORT_TIME: Duration = Duration::from_secs(5);
/// So that no scraper can keep the supervisor busy.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);

const PLAIN_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct MetricsServer {
    ring: Arc<Ring>,
    reports: watch::Sender<Rc<Report>>,
    next_turn: Mutex<Instant>,
}

impl MetricsServer {
    pub fn new(ring: Arc<Ring>) -> Rc<Self> {
        Rc::new(Self { ring, reports: Default::default(), next_turn: Instant::now().into() })
    }

    pub fn post(&self, report: Report) {
        self.reports.send_replace(report.into());
    }

    pub async fn serve(self: Rc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            net::make_room(&mut connections, MAX_CONNECTIONS).await;
            let ((stream, _), metrics) = (net::accept(&listener).await, self.clone());
            let Ok(stream) = TcpStream::from_std(stream) else { continue };
            connections.spawn_local(async move {
                let service =
                    service_fn(async |request| Ok::<_, Infallible>(metrics.answer(request).await));
                let mut builder = http1::Builder::new();
                builder.keep_alive(false).header_read_timeout(None).max_buf_size(16 << 10);
                // Only this scraper is affected by its failure.
                let _ = time::timeout(
                    CONNECTION_TIME,
                    builder.serve_connection(TokioIo::new(stream), service),
                )
                .await;
            });
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
        let (status, text) = match request.uri().path() {
            path @ ("/metrics" | "/health" | "/healthz") if is_read => {
                match time::timeout(REPORT_TIME, self.fresh_report()).await {
                    Ok(report) if path == "/metrics" => (StatusCode::OK, report.metrics.clone()),
                    Ok(report) if report.is_healthy => (StatusCode::OK, "ok\n".into()),
                    _ => (
                        StatusCode::SERVICE_UNAVAILABLE,
                        "not healthy; run `egress status`\n".into(),
                    ),
                }
            }
            _ => (StatusCode::NOT_FOUND, "GET /metrics or /health\n".into()),
        };
        let mut response = Response::new(text.into());
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(PLAIN_TEXT));
        response
    }

    async fn fresh_report(&self) -> Rc<Report> {
        let mut reports = self.reports.subscribe();
        let mut next_turn = self.next_turn.lock().await;
        // One that came while this waited for its turn will do.
        if !reports.has_changed().unwrap_or(true) {
            time::sleep_until(*next_turn).await;
            *next_turn = Instant::now() + REPORT_INTERVAL;
            self.ring.ask_for_report();
            // The sender is this server's own, so it is still there.
            let _ = reports.changed().await;
        }
        reports.borrow().clone()
    }
}
