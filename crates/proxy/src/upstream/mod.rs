//! The connections to origins, and the bodies that pass over them.

pub mod connection;
mod pool;
mod request_body;
mod response_body;
mod rewrite;

pub use pool::Pool;
pub use request_body::RequestBody;
pub use response_body::{ResponseBody, UpstreamBody};
pub use rewrite::{for_http1, for_http2, remove_hop_headers};
