//! The node's CAs, and the files that make workers trust them.

mod ca_set;
mod java;
mod nss;
mod roots;
pub mod run_trust;
pub mod trust;

pub use ca_set::CaSet;
pub use roots::Roots;
