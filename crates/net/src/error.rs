//! What went wrong between the proxy and an origin.

use std::{error::Error, fmt::Display, io};

#[derive(Clone, Debug)]
pub struct UpstreamError {
    pub kind: UpstreamErrorKind,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpstreamErrorKind {
    Dns,
    DnsTimeout,
    Refused,
    Unreachable,
    Timeout,
    Certificate,
    Tls,
    /// The origin speaks none of the protocols that were offered.
    Alpn,
    Terminated,
    Http,
    /// It was not sent, because it could not be put on record first.
    Unrecorded,
}

impl UpstreamErrorKind {
    /// The error type of RFC 9209.
    pub fn code(self) -> &'static str {
        match self {
            Self::Dns => "dns_error",
            Self::DnsTimeout => "dns_timeout",
            Self::Refused => "connection_refused",
            Self::Unreachable => "destination_unavailable",
            Self::Timeout => "connection_timeout",
            Self::Certificate => "tls_certificate_error",
            Self::Tls | Self::Alpn => "tls_protocol_error",
            Self::Terminated => "connection_terminated",
            Self::Http => "http_protocol_error",
            Self::Unrecorded => "proxy_internal_error",
        }
    }

    pub fn because(self, cause: impl Display) -> UpstreamError {
        UpstreamError { kind: self, cause: cause.to_string() }
    }
}

impl From<io::Error> for UpstreamError {
    fn from(error: io::Error) -> Self {
        let kind = match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
            (Some(rustls::Error::InvalidCertificate(_)), _) => UpstreamErrorKind::Certificate,
            (
                Some(rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol)),
                _,
            ) => UpstreamErrorKind::Alpn,
            (Some(_), _) => UpstreamErrorKind::Tls,
            (None, io::ErrorKind::ConnectionRefused) => UpstreamErrorKind::Refused,
            (None, io::ErrorKind::TimedOut) => UpstreamErrorKind::Timeout,
            (None, io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof) => {
                UpstreamErrorKind::Terminated
            }
            (None, _) => UpstreamErrorKind::Unreachable,
        };
        kind.because(error)
    }
}

impl From<hyper::Error> for UpstreamError {
    fn from(error: hyper::Error) -> Self {
        let kind =
            if error.is_parse() { UpstreamErrorKind::Http } else { UpstreamErrorKind::Terminated };
        match error.source() {
            Some(source) => kind.because(format_args!("{error}: {source}")),
            None => kind.because(error),
        }
    }
}
