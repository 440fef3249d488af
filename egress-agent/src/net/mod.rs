//! Connections: the one resolver, dialler and TLS client, and the streams on either side of the proxy.

mod accept;
mod descriptors;
mod dial;
mod host;
mod pace;
mod resolver;
mod stream;
mod tls;
mod trouble;
mod upstream;
mod wire;

pub use accept::{accept, accept_or_tell, make_room};
pub use descriptors::{Descriptors, Held};
pub use dial::{Dialler, Failure, Route, Target, keep_alive};
pub use host::{HostDns, RESOLV_CONF, SystemRoots, own_addresses};
pub use resolver::{Answer, Resolver};
pub use stream::Stream;
pub use tls::{Alpn, TlsClient, crypto, parse_roots};
pub use trouble::{Trouble, TroubleKind};
pub use upstream::{ProxyTarget, UpstreamProxy};
pub use wire::Wire;
