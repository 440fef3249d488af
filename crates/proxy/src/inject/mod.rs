//! Keys that the worker uses and never sees.

mod credential;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod keyring;
mod presentation;
mod secret_cache;
mod sigv4;

pub use keyring::Keyring;
pub use secret_cache::SecretCache;
pub use sigv4::Signing;
