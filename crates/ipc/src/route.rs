//! How origins are reached.

use base64::prelude::*;
use egress_config::ProxyTarget;
use egress_policy::Authority;
use egress_sys::SecretText;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use zeroize::Zeroizing;

/// How origins are reached.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Route {
    pub resolvers: Vec<SocketAddr>,
    /// PEM files of the roots that they are verified against.
    pub roots: Vec<String>,
    pub proxy: Option<UpstreamProxy>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct UpstreamProxy {
    pub address: Authority,
    /// `USER:PASSWORD`.
    pub login: Option<SecretText>,
    pub target: ProxyTarget,
}

impl UpstreamProxy {
    pub fn authorization(&self) -> Option<Zeroizing<String>> {
        let encoded = Zeroizing::new(BASE64_STANDARD.encode(self.login.as_ref()?.expose()));
        Some(["Basic ", &encoded].concat().into())
    }
}
