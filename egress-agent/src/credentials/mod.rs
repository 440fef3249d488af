//! Keys that the worker uses and never sees.

mod fetched;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod issued;
mod keyring;
mod presentation;
mod secret;
mod sigv4;
mod vault;

pub use fetched::{Fetched, plain_words};
pub use issued::{Issued, derive};
pub use keyring::Keyring;
pub use presentation::{names_a_key, query_pairs};
pub use secret::{AwsIdentity, Secret, Value};
pub use sigv4::Signing;
pub use vault::{FeedId, Guarded, Keys, Supply, Vault};
