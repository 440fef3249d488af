//! Upload links: the URLs with which an origin answers a write, and that then stand in for the key.
//!
//! Anyone can get such a link for storage of their own, and nothing in it says whose it is. So the
//! only ones that count are those which the proxy has seen given in answer to the sandbox's key.

use egress_policy::{Authority, Host};
use egress_sys as sys;
use http::{HeaderMap, Uri, uri::Scheme};
use lru::LruCache;
use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    sync::Mutex,
};

/// Git LFS gets two for each object, and asks for a hundred objects at a time.
const MAX_LINKS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// A request that needs no key of the sandbox's.
pub struct Link {
    pub host: Host,
    pub port: u16,
    pub target: Uri,
}

/// One sandbox's links. It has only their hashes, under a key that no worker knows.
pub struct Links {
    hasher: RandomState,
    known: Mutex<LruCache<u64, ()>>,
}

impl Link {
    /// `url` is an HTTPS URL, or a path at the origin that gave it.
    pub fn parse(url: &[u8], host: &Host, port: u16) -> Option<Self> {
        let target = Uri::try_from(url).ok()?;
        let Some(authority) = target.authority() else {
            return Some(Self { host: host.clone(), port, target });
        };
        let Authority { host, port } = authority.as_str().parse().ok()?;
        (target.scheme() == Some(&Scheme::HTTPS)).then(|| Self {
            host,
            port: port.unwrap_or(443),
            target,
        })
    }
}

impl Default for Links {
    fn default() -> Self {
        Self { hasher: RandomState::new(), known: Mutex::new(LruCache::sparse(MAX_LINKS)) }
    }
}

impl Links {
    /// `keys` are the headers with keys that go with it. `owner` is its credential's placeholder.
    pub(super) fn add(&self, owner: &str, link: &Link, keys: &HeaderMap) {
        sys::lock(&self.known).put(self.hash(owner, link, keys), ());
    }

    pub(super) fn has(&self, owner: &str, link: &Link, keys: &HeaderMap) -> bool {
        sys::lock(&self.known).get(&self.hash(owner, link, keys)).is_some()
    }

    fn hash(&self, owner: &str, Link { host, port, target }: &Link, keys: &HeaderMap) -> u64 {
        let mut keys: Vec<_> = keys.iter().map(|(name, value)| (name.as_str(), value)).collect();
        keys.sort();
        self.hasher.hash_one((owner, host, port, target.path(), target.query(), keys))
    }
}
