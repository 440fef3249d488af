//! The messages that the processes of egress exchange, and the secrets that those carry.

#![forbid(unsafe_code)]

pub mod ca;
mod ca_key;
pub mod cni;
pub mod docker;
mod fetched;
pub mod fetcher;
mod issued;
mod jwt;
mod keys;
mod listeners;
pub mod probe;
pub mod proxy;
pub mod publisher;
pub mod relay;
mod route;
mod secret;
pub mod trust;

pub use ca_key::Signer;
pub use fetched::{Fetched, plain_words};
pub use issued::{Issued, derive};
pub use jwt::SigningKey;
pub use keys::{Keys, KnownSecret, SecretId, SecretState};
pub use listeners::{Listeners, Redirection};
pub use route::{Route, UpstreamProxy};
pub use secret::{AwsIdentity, Secret, Value};
