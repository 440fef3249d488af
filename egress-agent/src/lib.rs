//! egress confines untrusted commands to the network that policy allows, and keeps their API keys
//! from them. `docs/architecture.md` describes the parts; imports point down this list.

pub mod cli;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;

mod supervisor;

mod filesystem;
mod proxy;
mod publish;

mod dns;
mod docker;
mod fetcher;
mod worker;

mod kernel;
mod report;
mod terms;

mod credentials;
mod inquiry;

mod audit;

mod config;

mod net;

mod policy;
mod sys;

pub use sys::Metered;
