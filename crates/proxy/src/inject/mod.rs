//! Keys that the worker uses and never sees.

mod credential;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod keyring;
mod links;
mod presentation;
mod secret_cache;
mod sigv2;
mod sigv4;

pub use keyring::Keyring;
pub use links::{Link, Links};
pub use secret_cache::SecretCache;
pub use sigv4::Signing;
