//! The one parser for host names, wherever they come from: rules, DNS, SNI and `Host`.

use crate::serde_as_text;
use std::{
    borrow::Borrow,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
    sync::Arc,
};

/// A DNS name in lower case, without the final dot, that no resolver would read as an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostName(Arc<str>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Name(HostName),
    Ip(IpAddr),
}

/// `HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Authority {
    pub host: Host,
    pub port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    #[error("a host name needs text before each dot and cannot be empty")]
    EmptyLabel,
    #[error("a host name has at most 253 characters, and 63 between dots")]
    TooLong,
    #[error("a host name cannot hold {0:?}; write an international name in its xn-- form")]
    NotAscii(char),
    #[error("a host name cannot hold {0:?}")]
    Character(char),
    #[error("a part of a host name cannot start or end with a hyphen")]
    Hyphen,
    #[error("a host name cannot end in a number; write an address as four decimal numbers")]
    Numeric,
    #[error("an IPv6 address is written like [2001:db8::1]")]
    Ipv6,
    #[error("a port is a number from 1 to 65535")]
    Port,
}

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Every domain that this name lies beneath, the nearest first.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }

    pub fn is_localhost(&self) -> bool {
        self.as_str() == "localhost" || self.is_under("localhost")
    }

    pub fn is_single_label(&self) -> bool {
        !self.0.contains('.')
    }

    /// Returns the name that a resolver would try for this one in a search domain.
    pub fn within(&self, domain: &Self) -> Option<Self> {
        format!("{self}.{domain}").parse().ok()
    }

    /// Whether it is what a search in `domain` makes of `short`.
    pub fn is_expansion_of(&self, short: &Self, domain: &Self) -> bool {
        self.0.strip_prefix(short.as_str()).and_then(|rest| rest.strip_prefix('.'))
            == Some(domain.as_str())
    }

    pub fn is_under(&self, domain: &str) -> bool {
        self.parents().any(|parent| parent == domain)
    }
}

impl Host {
    pub fn localhost() -> Self {
        Self::Name(HostName("localhost".into()))
    }

    /// Whether it is `localhost`, a name beneath that, or one of its two addresses.
    pub fn is_localhost(&self) -> bool {
        match self {
            Self::Name(name) => name.is_localhost(),
            Self::Ip(ip) => *ip == Ipv4Addr::LOCALHOST || *ip == Ipv6Addr::LOCALHOST,
        }
    }
}

impl FromStr for HostName {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let name = text.strip_suffix('.').unwrap_or(text);
        // Underscores break RFC 1123, but service names and some real hosts have them.
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        match name.chars().find(|c| !is_allowed(*c)) {
            Some(c) if c.is_ascii() => return Err(HostError::Character(c)),
            Some(c) => return Err(HostError::NotAscii(c)),
            None if name.len() > 253 => return Err(HostError::TooLong),
            None => {}
        }
        let mut last: &[u8] = &[];
        for label in name.as_bytes().split(|byte| *byte == b'.') {
            match label {
                [] => return Err(HostError::EmptyLabel),
                [b'-', ..] | [.., b'-'] => return Err(HostError::Hyphen),
                _ if label.len() > 63 => return Err(HostError::TooLong),
                _ => last = label,
            }
        }
        // `inet_aton` reads 2130706433, 127.1 and 0x7f.1 as addresses.
        let is_number = match last {
            [b'0', b'x' | b'X', digits @ ..] => digits.iter().all(u8::is_ascii_hexdigit),
            digits => digits.iter().all(u8::is_ascii_digit),
        };
        if is_number {
            return Err(HostError::Numeric);
        }
        let mut name = Arc::<str>::from(name);
        Arc::make_mut(&mut name).make_ascii_lowercase();
        Ok(Self(name))
    }
}

impl FromStr for Host {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        if let Some(rest) = text.strip_prefix('[') {
            let ip = rest.strip_suffix(']').and_then(|ip| ip.parse::<Ipv6Addr>().ok());
            return ip.map(|ip| Self::Ip(ip.to_canonical())).ok_or(HostError::Ipv6);
        }
        match text.parse::<Ipv4Addr>() {
            Ok(ip) => Ok(Self::Ip(ip.into())),
            Err(_) => text.parse().map(Self::Name),
        }
    }
}

impl FromStr for Authority {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let (host, port) = split_port(text)?;
        Ok(Self { host: host.parse()?, port })
    }
}

pub(super) fn split_port(text: &str) -> Result<(&str, Option<u16>), HostError> {
    match text.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => {
            if host.contains(':') && !host.starts_with('[') {
                return Err(HostError::Ipv6);
            }
            let number = port.parse().ok().filter(|number| *number != 0 && !port.starts_with('+'));
            Ok((host, Some(number.ok_or(HostError::Port)?)))
        }
        _ => Ok((text, None)),
    }
}

impl Borrow<str> for HostName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Ip(IpAddr::V4(ip)) => ip.fmt(f),
            Self::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
        }
    }
}

impl fmt::Display for Authority {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.host.fmt(f)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

serde_as_text!(HostName);
serde_as_text!(Authority);

#[cfg(test)]
mod tests {
    use super::{HostError::*, *};

    #[test]
    fn spellings_of_one_host_become_one_value() {
        for (text, host, port) in [
            ("API.Example.COM.", "api.example.com", None),
            ("example.com.:8443", "example.com", Some(8443)),
            ("_sip._tcp.example.com", "_sip._tcp.example.com", None),
            ("1.example", "1.example", None),
            ("203.0.113.7:80", "203.0.113.7", Some(80)),
            ("[::ffff:203.0.113.7]", "203.0.113.7", None),
            ("[2001:DB8::1]:443", "[2001:db8::1]", Some(443)),
        ] {
            let parsed: Authority = text.parse().unwrap();
            assert_eq!((parsed.host.to_string().as_str(), parsed.port), (host, port));
        }
    }

    #[test]
    fn whatever_two_parsers_could_read_differently_is_refused() {
        for (text, error) in [
            ("", EmptyLabel),
            ("a..example", EmptyLabel),
            ("example.com..", EmptyLabel),
            ("good.example@evil.example", Character('@')),
            ("evil.example#.good.example", Character('#')),
            ("evil.example\0.good.example", Character('\0')),
            ("a%2eexample", Character('%')),
            ("a b.example", Character(' ')),
            ("bücher.example", NotAscii('ü')),
            ("-a.example", Hyphen),
            ("2130706433", Numeric),
            ("127.1", Numeric),
            ("0177.0.0.1", Numeric),
            ("1.2.3.0X7f", Numeric),
            ("203.0.113.7.", Numeric),
            ("2001:db8::1", Ipv6),
            ("[fe80::1%eth0]", Ipv6),
            ("example.com:", Port),
            ("example.com:0", Port),
            ("example.com:+443", Port),
            ("example.com:65536", Port),
            (&"a".repeat(64), TooLong),
            (&"abc.".repeat(64), TooLong),
        ] {
            assert_eq!(text.parse::<Authority>(), Err(error), "{text}");
        }
    }
}
