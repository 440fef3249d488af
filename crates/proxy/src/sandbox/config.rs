//! All that decides the fate of one sandbox's flows. A reload replaces it whole, so no request or
//! query sees a mix of old and new.

use crate::inject::Keyring;
use egress_audit::{Audit, Stalled};
use egress_net::{Dialler, ForwardError, UpstreamErrorKind};
use egress_policy::{HostName, Limits, Policy, Topic};
use std::sync::Arc;

pub struct SandboxConfig {
    pub policy: Arc<Policy>,
    pub limits: Limits,
    /// For the bodies that are being unpacked or read whole.
    pub memory_budget: egress_scan::MemoryBudget,
    pub keyring: Keyring,
    /// Its budget, for all of its credentials together.
    pub max_tokens: Option<u64>,
    pub dialler: Arc<Dialler>,
    pub search: Vec<HostName>,
    /// What a person has rejected.
    pub rejected: Vec<Topic>,
    pub audit: Audit,
}

/// Why a request or a query that could not be put on record is not sent.
pub fn unrecorded(_: Stalled) -> ForwardError {
    UpstreamErrorKind::Unrecorded.because("the audit log cannot be written").into()
}
