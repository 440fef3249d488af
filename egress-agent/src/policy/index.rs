//! Finds the entries for a host in a time that does not grow with the number of other hosts.

use super::{Host, HostName, HostPattern};
use foldhash::HashMap;

pub struct HostIndex<T> {
    exact: HashMap<Host, Vec<T>>,
    subdomains: HashMap<HostName, Vec<T>>,
    any: Vec<T>,
}

impl<T> HostIndex<T> {
    pub fn new() -> Self {
        Self { exact: HashMap::default(), subdomains: HashMap::default(), any: Vec::new() }
    }

    pub fn insert(&mut self, pattern: HostPattern, entry: T) {
        match pattern {
            HostPattern::Exact(host) => self.exact.entry(host).or_default(),
            HostPattern::Subdomains(domain) => self.subdomains.entry(domain).or_default(),
            HostPattern::Any => &mut self.any,
        }
        .push(entry);
    }

    pub fn matching(&self, host: &Host) -> Vec<&T> {
        let mut found: Vec<&T> = self.exact.get(host).into_iter().flatten().collect();
        if let Host::Name(name) = host {
            found.extend(name.parents().filter_map(|domain| self.subdomains.get(domain)).flatten());
        }
        found.extend(&self.any);
        found
    }
}
