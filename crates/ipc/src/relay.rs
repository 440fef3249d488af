//! What the supervisor tells the relay of a published port.

use egress_sys::Ids;
use serde::{Deserialize, Serialize};

/// Comes with the host's listener and the worker's network namespace.
#[derive(Serialize, Deserialize)]
pub struct RelaySetup {
    pub user: Ids,
    pub port: u16,
}
