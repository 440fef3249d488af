//! The site's own proxy, through which the public internet is reached.

use super::{Trouble, TroubleKind, Wire};
use crate::{
    policy::{Authority, Host},
    sys::SecretText,
};
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use tokio::io::AsyncWriteExt;
use zeroize::Zeroizing;

#[derive(Clone, Serialize, Deserialize)]
pub struct UpstreamProxy {
    pub address: Authority,
    /// `USER:PASSWORD`.
    pub login: Option<SecretText>,
    pub target: ProxyTarget,
}

/// What the upstream proxy is told to connect to.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyTarget {
    /// The one that was checked against the denied ranges.
    #[default]
    Address,
    /// It resolves the name again, and may get another address than the one that was checked.
    Name,
}

impl UpstreamProxy {
    pub fn authorization(&self) -> Option<Zeroizing<String>> {
        let encoded = Zeroizing::new(BASE64_STANDARD.encode(self.login.as_ref()?.expose()));
        Some(["Basic ", &encoded].concat().into())
    }

    pub(super) async fn tunnel(
        &self,
        wire: &mut Wire,
        host: &Host,
        checked: SocketAddr,
    ) -> Result<(), Trouble> {
        let target = match self.target {
            ProxyTarget::Address => checked.to_string(),
            ProxyTarget::Name => format!("{host}:{}", checked.port()),
        };
        let mut request =
            Zeroizing::new(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"));
        if let Some(value) = self.authorization() {
            request.extend(["Proxy-Authorization: ", &value, "\r\n"]);
        }
        request.push_str("\r\n");
        wire.write_all(request.as_bytes()).await?;
        let (head, mut fields) = (wire.read_head().await?, [httparse::EMPTY_HEADER; 64]);
        let mut response = httparse::Response::new(&mut fields);
        let problem = match response.parse(&head).ok().and(response.code) {
            Some(200..300) => return Ok(()),
            Some(407) => "wants a login; check `upstream.proxy_login`".into(),
            Some(403) if self.target == ProxyTarget::Address => {
                "answered CONNECT with 403; if it goes by host names, see `upstream.proxy_target`"
                    .into()
            }
            Some(status) => format!("answered CONNECT with {status}"),
            None => "does not speak HTTP".into(),
        };
        Err(TroubleKind::Unreachable.because(format_args!("the upstream proxy {problem}")))
    }
}
