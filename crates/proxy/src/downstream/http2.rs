//! Serves HTTP/2 to the worker.

use super::{h2_refusals, hello::ConnectionRefusal};
use crate::{ThisThread, context::Downstream, request::Handler};
use egress_net::{
    Stream,
    mend::{Http2Requests, Mended},
};
use egress_policy::head;
use hyper::{server::conn::http2::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{future::poll_fn, rc::Rc};

/// Up to this, a head that is too long gets the proxy's own refusal. Past it, the library answers.
const MAX_DECODED_HEAD_BYTES: u32 = 4 * head::MAX_BYTES as u32;
const MAX_STREAMS: u32 = 256;
/// The worker is near, so a small window is enough. Its connection's covers many, so that a few
/// uploads that an origin does not read cannot stall their neighbours.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;

/// Calls `on_refusal` for each request that the library refuses by itself.
pub async fn serve(
    handler: &Rc<Handler>,
    downstream: &Rc<Downstream>,
    stream: Stream,
    on_refusal: impl Fn(ConnectionRefusal),
) -> hyper::Result<()> {
    let mut builder = Builder::new(ThisThread);
    builder
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(MAX_DECODED_HEAD_BYTES);
    let service = service_fn(|mut request| {
        Http2Requests::deliver(&mut request);
        handler.handle(downstream, request)
    });
    let stream = Mended::new(stream, Http2Requests::default());
    let mut connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service));
    poll_fn(|cx| {
        let (polled, refused) = h2_refusals::during(|| connection.as_mut().poll(cx));
        refused.into_iter().for_each(&on_refusal);
        polled
    })
    .await
}
