//! The connections to origins, and the bodies that pass over them.

pub mod connection;
mod pool;
mod replay;
mod request_body;
mod response_body;
mod rewrite;
mod window;

pub use pool::Pools;
pub use request_body::RequestBody;
pub use response_body::{Error, Polled, UpstreamBody, data_length, while_allowed};
pub use rewrite::{for_http1, for_http2, remove_hop_headers};

use crate::context::RequestContext;
use egress_net::{ForwardError, Stream, Target};
use egress_policy::Permit;
use http::{HeaderValue, Response, request::Parts};

/// Where a request is going, with the proof that it may.
pub struct Outbound {
    pub permit: Permit,
    pub target: Target,
    pub host_header: HeaderValue,
    /// A read may be sent again if its connection turns out to be stale.
    pub is_read: bool,
}

/// The way to origins. Tests put one in its place that needs no network.
pub trait Upstream {
    /// If no connection comes about, `body` is left as it was.
    async fn send(
        &self,
        outbound: &Outbound,
        head: Parts,
        body: &mut RequestBody,
        context: &RequestContext,
    ) -> Result<Response<UpstreamBody>, ForwardError>;

    /// Opens a connection that is not shared or kept.
    async fn dial_apart(
        &self,
        permit: &Permit,
        target: &Target,
        context: &RequestContext,
    ) -> Result<Stream, ForwardError>;
}
