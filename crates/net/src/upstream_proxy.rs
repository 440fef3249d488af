//! The site's own proxy, through which the public internet is reached.

use crate::{BufferedTcp, UpstreamError, UpstreamErrorKind};
use egress_config::ProxyTarget;
use egress_ipc::UpstreamProxy;
use egress_policy::{Host, VettedAddr};
use tokio::io::AsyncWriteExt;
use zeroize::Zeroizing;

/// Has `proxy` connect `wire` to the origin.
pub(super) async fn tunnel(
    proxy: &UpstreamProxy,
    socket: &mut BufferedTcp,
    host: &Host,
    origin: VettedAddr,
) -> Result<(), UpstreamError> {
    let target = match proxy.target {
        ProxyTarget::Address => origin.socket_addr().to_string(),
        ProxyTarget::Name => format!("{host}:{}", origin.socket_addr().port()),
    };
    let mut request = Zeroizing::new(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"));
    if let Some(value) = proxy.authorization() {
        request.extend(["Proxy-Authorization: ", &value, "\r\n"]);
    }
    request.push_str("\r\n");
    socket.write_all(request.as_bytes()).await?;
    let (head, mut fields) = (socket.read_head().await?, [httparse::EMPTY_HEADER; 64]);
    let mut response = httparse::Response::new(&mut fields);
    let problem = match response.parse(&head).ok().and(response.code) {
        Some(200..300) => return Ok(()),
        Some(407) => "wants a login; check `upstream.proxy_login`".into(),
        Some(403) if proxy.target == ProxyTarget::Address => {
            "answered CONNECT with 403; if it goes by host names, see `upstream.proxy_target`"
                .into()
        }
        Some(status) => format!("answered CONNECT with {status}"),
        None => "does not speak HTTP".into(),
    };
    Err(UpstreamErrorKind::Unreachable.because(format_args!("the upstream proxy {problem}")))
}
