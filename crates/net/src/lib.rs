//! Connections: the one resolver, dialler and TLS client, and the streams on either side of the proxy.

#![forbid(unsafe_code)]

mod dial;
mod error;
mod io;
mod listed;
mod memory;
pub mod mend;
mod rate;
mod resolver;
mod tls;
mod upstream_proxy;

pub use self::io::{BufferedTcp, Descriptors, Held, Stream, accept, accept_or_tell, make_room};
pub use dial::{Dialler, ForwardError, Target, keep_alive};
pub use error::{UpstreamError, UpstreamErrorKind};
pub use memory::memory_limit;
pub use rate::RateLimit;
pub use resolver::{Answer, Resolver};
pub use tls::{Alpn, Handshake, crypto, parse_roots};
