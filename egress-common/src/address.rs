//! Addresses as byte arrays in network order, so that no side has to swap them.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Ipv4(pub [u8; 4]);

impl Ipv4 {
    pub const LOCALHOST: Self = Self([127, 0, 0, 1]);

    /// The address as the kernel's context structures hold it.
    #[inline(always)]
    pub const fn word(self) -> u32 {
        u32::from_ne_bytes(self.0)
    }

    #[inline(always)]
    pub const fn from_word(word: u32) -> Self {
        Self(word.to_ne_bytes())
    }

    /// Linux delivers a connection to 0.0.0.0 on loopback too.
    #[inline(always)]
    pub const fn is_loopback(self) -> bool {
        self.0[0] == 127 || self.word() == 0
    }
}

// One comparison of words; the derived one calls `memcmp`, a loop for the verifier to walk.
impl PartialEq for Ipv4 {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.word() == other.word()
    }
}

/// An IPv6 address, or an IPv4 address in its mapped form `::ffff:a.b.c.d`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ip(pub [u32; 4]);

const MAPPED_PREFIX: u32 = u32::from_ne_bytes([0, 0, 0xff, 0xff]);

impl Ip {
    #[inline(always)]
    pub const fn mapped(ip: Ipv4) -> Self {
        Self([0, 0, MAPPED_PREFIX, ip.word()])
    }

    #[inline(always)]
    pub const fn ipv4(self) -> Option<Ipv4> {
        match self.0 {
            [0, 0, MAPPED_PREFIX, word] => Some(Ipv4::from_word(word)),
            _ => None,
        }
    }

    /// Whether it is one of the addresses that `localhost` has, or one that Linux delivers there.
    #[inline(always)]
    pub const fn is_localhost(self) -> bool {
        match self.ipv4() {
            Some(ip) => ip.word() == Ipv4::LOCALHOST.word() || ip.word() == 0,
            None => self.is_ipv6_loopback(),
        }
    }

    /// `::1`, or `::`, which Linux delivers there.
    #[inline(always)]
    pub const fn is_ipv6_loopback(self) -> bool {
        matches!(self.0, [0, 0, 0, last] if u32::from_be(last) <= 1)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub ip: Ip,
    /// In host order. Wider than a port, so that the structure has no padding.
    pub port: u32,
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        let bits = (endpoint.ip.0.iter())
            .fold(0, |bits, word| bits << 32 | u128::from(u32::from_be(*word)));
        Self::new(Ipv6Addr::from_bits(bits).to_canonical(), endpoint.port as u16)
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        let bits = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let ip = Ip([96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_be()));
        Self { ip, port: address.port().into() }
    }
}

/// Where the addresses that egress makes up come from: 198.18.0.0/15, which is set aside for benchmarks.
pub const SYNTHETIC_START: core::net::Ipv4Addr = core::net::Ipv4Addr::new(198, 18, 0, 0);
pub const SYNTHETIC_PREFIX_BITS: u8 = 15;
