//! What is particular to a connection that came to the explicit proxy.

use crate::request::ResponseBody;
use egress_net::BufferedTcp;
use egress_policy::Host;
use http::Response;
use http_body_util::BodyExt;
use std::{io, time::Duration};
use tokio::io::AsyncWriteExt;

/// How long a client has to read the answer that ends its connection.
const CLOSING_TIME: Duration = Duration::from_secs(10);

/// A connection's first request.
pub struct FirstRequest {
    /// `None` for plain HTTP.
    pub connect: Option<(Host, u16)>,
    /// What has been read, and is still to be served.
    pub unread: Vec<u8>,
}

/// Answers a CONNECT.
pub async fn confirm(socket: &mut BufferedTcp) -> io::Result<()> {
    socket.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await
}

/// Sends one of the proxy's own responses, as the last on its connection.
pub async fn send(socket: &mut BufferedTcp, response: Response<ResponseBody>) {
    let (head, body) = response.into_parts();
    let body = body.collect().await.unwrap_or_default().to_bytes();
    let mut text = format!(
        "HTTP/1.1 {}\r\nconnection: close\r\ncontent-length: {}\r\n",
        head.status,
        body.len()
    )
    .into_bytes();
    for (name, value) in &head.headers {
        text.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    let say = async {
        socket.write_all(&[&text, &b"\r\n"[..], &body].concat()).await?;
        socket.shutdown().await?;
        // Closing on a client that is still sending resets the connection, and it would never see why.
        tokio::io::copy(socket, &mut tokio::io::sink()).await
    };
    // The connection closes either way.
    let _ = tokio::time::timeout(CLOSING_TIME, say).await;
}
