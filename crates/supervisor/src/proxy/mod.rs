//! The proxy's process, and all that it is told.

mod child;
mod listeners;
mod manager;
mod resolved_config;

pub use listeners::{bind_listeners, listen_on};
pub use manager::ProxyManager;
pub use resolved_config::{ResolvedConfig, SandboxParams, ServedSandbox, rules_of};
