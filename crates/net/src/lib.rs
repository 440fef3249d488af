//! Connections: the one resolver, dialler and TLS client, and the streams on either side of the proxy.

#![forbid(unsafe_code)]

mod dial;
mod error;
mod io;
mod rate;
mod resolver;
mod tls;
mod upstream_proxy;

pub use self::io::{Descriptors, Held, Stream, Wire, accept, accept_or_tell, make_room};
pub use dial::{Dialler, Failure, Target, keep_alive};
pub use error::{Trouble, TroubleKind};
pub use rate::RateLimit;
pub use resolver::{Answer, Resolver};
pub use tls::{Alpn, crypto, parse_roots};
