//! Sockets and streams, on either side of the proxy.

mod accept;
mod buffered_tcp;
mod descriptors;
mod read_coalescer;
mod stream;

pub use accept::{accept, accept_or_tell, make_room};
pub use buffered_tcp::BufferedTcp;
pub use descriptors::{Descriptors, Held};
pub use stream::Stream;
