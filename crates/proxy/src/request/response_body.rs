//! The body of a response, on its way to the worker.

use crate::{
    context::{RequestContext, Side},
    inspect::Tapped,
    leak::{self, BodyScanner, Broken},
    upstream::{Error, Polled, UpstreamBody, data_length, while_allowed},
};
use bytes::Bytes;
use egress_policy::Limit;
use http_body_util::Full;
use hyper::body::{Body, SizeHint};
use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

pub enum ResponseBody {
    Own(Full<Bytes>),
    Origin { download: UpstreamBody, screen: Option<Box<BodyScanner>>, context: Rc<RequestContext> },
    Tapped(Box<Tapped<Self>>),
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        match self.get_mut() {
            Self::Own(text) => Pin::new(text).poll_frame(cx).map_err(|never| match never {}),
            Self::Tapped(body) => Pin::new(&mut **body).poll_frame(cx),
            Self::Origin { download, screen, context } => {
                let frame = ready!(while_allowed(context, Side::Response, cx, |cx| {
                    leak::poll_through(screen, cx, download, context).map_err(|broken| match broken
                    {
                        Broken::Source(error) => error.into(),
                        Broken::Stopped(stop) => {
                            context
                                .masked
                                .update(|masked| masked || stop == egress_scan::Stop::Secret);
                            if stop == egress_scan::Stop::NoRoom {
                                context.revoke(Limit::Unpacking.refusal());
                            }
                            stop.into()
                        }
                    })
                }));
                context.bytes_in.update(|received| received + data_length(&frame));
                if let Some(Err(_)) = frame {
                    context.error.set(Some("http_response_incomplete"));
                }
                Poll::Ready(frame)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Own(text) => text.is_end_stream(),
            Self::Tapped(body) => body.is_end_stream(),
            Self::Origin { screen: Some(screen), .. } => screen.has_ended(),
            Self::Origin { download, .. } => download.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Own(text) => text.size_hint(),
            // The origin's own header says it. For a HEAD, an exact zero would pass for the length.
            Self::Origin { .. } | Self::Tapped(_) => SizeHint::default(),
        }
    }
}
