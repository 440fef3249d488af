//! Serves HTTP/1 to the worker.
//!
//! hyper keeps some 20 KiB for a connection, idle or not. So it has one only from the first byte of
//! a request until all is answered, and the next request gets buffers that are still in the cache.

use super::h1_stream::TrackedStream;
use crate::{context::Downstream, request::Handler};
use egress_net::{Stream, mend::MAX_HEADERS};
use egress_policy::head;
use hyper::{server::conn::http1::Builder, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{future::poll_fn, pin::Pin, rc::Rc, task::Poll};

pub async fn serve(
    handler: &Rc<Handler>,
    downstream: &Rc<Downstream>,
    stream: Stream,
) -> hyper::Result<()> {
    let (stream, mut builder) = (TrackedStream::new(stream), Builder::new());
    builder.auto_date_header(false).preserve_header_case(true).header_read_timeout(None);
    builder.max_header_size(head::MAX_BYTES).max_headers(MAX_HEADERS).half_close(true);
    // If this fails, the connection is broken and nothing is owed on it.
    while poll_fn(|cx| stream.poll_input(cx)).await.is_ok() {
        let service = service_fn(|mut request| {
            stream.deliver(&mut request);
            handler.handle(downstream, request)
        });
        let connection = builder.serve_connection(TokioIo::new(stream.clone()), service);
        let mut connection = Box::new(connection.with_upgrades());
        let ended = poll_fn(|cx| match Pin::new(&mut *connection).poll(cx) {
            Poll::Pending if downstream.open_requests() > 0 => {
                stream.poll_gone(cx).map(|()| Some(Ok(())))
            }
            Poll::Pending if stream.is_at_rest() => Poll::Ready(None),
            polled => polled.map(Some),
        });
        if let Some(outcome) = ended.await {
            // To HTTP/1.0, a close would pass for the end of the body that broke off.
            if outcome.as_ref().is_err_and(hyper::Error::is_user) {
                stream.reset_if_unusual();
            }
            return outcome;
        }
    }
    Ok(())
}
