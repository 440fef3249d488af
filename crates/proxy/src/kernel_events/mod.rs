//! What the kernel knows of flows: where each was going, and which it has refused.

mod containers;
mod denials;
mod maps;
mod origin;
mod record;
mod rejections;

pub use denials::Denials;
pub use maps::{Callers, IssuedNames, ProxyMaps, SharedMaps, SyntheticMap};
pub use rejections::Rejections;
