//! Serves HTTP/1 to the worker.
//!
//! hyper keeps some 20 KiB for a connection, idle or not. So it has one only from the first byte of
//! a request until all is answered, and the next request gets buffers that are still in the cache.

use super::h1_framing::{FramingTracker, TrackedStream};
use crate::{context::Downstream, request::Handler};
use egress_net::Stream;
use egress_policy::head;
use hyper::{server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{future::poll_fn, pin::Pin, rc::Rc, task::Poll};

pub async fn serve(
    handler: &Rc<Handler>,
    downstream: &Rc<Downstream>,
    mut stream: Stream,
) -> hyper::Result<()> {
    let (framing, mut builder) = (FramingTracker::default(), Builder::new());
    builder.auto_date_header(false).preserve_header_case(true).header_read_timeout(None);
    builder.max_header_size(head::MAX_BYTES);
    // If this fails, the connection is broken and nothing is owed on it.
    while poll_fn(|cx| stream.poll_input(cx)).await.is_ok() {
        let service = service_fn(|mut request| {
            framing.inspect(&mut request);
            handler.handle(downstream, request)
        });
        let tracked = TokioIo::new(TrackedStream::new(stream, framing.clone()));
        let mut connection = Box::new(builder.serve_connection(tracked, service).with_upgrades());
        let ended = poll_fn(|cx| match Pin::new(&mut *connection).poll(cx) {
            Poll::Pending if downstream.open_requests() == 0 && framing.is_at_rest() => {
                Poll::Ready(None)
            }
            polled => polled.map(Some),
        });
        stream = match (ended.await, connection.into_parts()) {
            (None, Some(parts)) => parts.io.into_inner().into_stream(),
            // To HTTP/1.0, a close would pass for the end of the body that broke off.
            (Some(Err(error)), Some(parts)) if error.is_user() && framing.is_unusual() => {
                parts.io.into_inner().into_stream().socket().reset_on_close(true);
                return Err(error);
            }
            (outcome, _) => return outcome.unwrap_or(Ok(())),
        };
    }
    Ok(())
}
