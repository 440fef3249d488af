//! Finds the rules that bear on a request in a time that does not grow with the number of others.

use crate::{Host, HostName, HostPattern, Rule, path::needs_normalising};
use foldhash::{HashMap, HashSet};
use std::hash::Hash;

pub struct Index<E> {
    exact: HashMap<Host, Bucket<E>>,
    subdomains: HashMap<HostName, Bucket<E>>,
    any: Bucket<E>,
    /// All names of the host's loopback are one.
    localhost: Bucket<E>,
}

/// The rules with one host pattern.
struct Bucket<E> {
    entries: Vec<(Rule, E)>,
    /// Those with no stem, and the first of each kind, which shows that there are such.
    general: Vec<usize>,
    kinds: HashSet<(Option<u16>, E)>,
    /// The rest.
    by_stem: HashMap<String, Vec<usize>>,
    longest_stem: usize,
}

impl<E: Copy + Eq + Hash> Index<E> {
    pub fn new() -> Self {
        Self {
            exact: HashMap::default(),
            subdomains: HashMap::default(),
            any: Bucket::new(),
            localhost: Bucket::new(),
        }
    }

    pub fn insert(&mut self, rule: Rule, effect: E) {
        match rule.host.clone() {
            HostPattern::Exact(host) if host.is_localhost() => &mut self.localhost,
            HostPattern::Exact(host) => self.exact.entry(host).or_insert_with(Bucket::new),
            HostPattern::Subdomains(domain) => {
                self.subdomains.entry(domain).or_insert_with(Bucket::new)
            }
            HostPattern::Any => &mut self.any,
        }
        .push(rule, effect);
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Rule, E)> {
        let buckets =
            self.exact.values().chain(self.subdomains.values()).chain([&self.any, &self.localhost]);
        buckets.flat_map(|bucket| &bucket.entries)
    }

    /// The rules for `host`. It may leave out one that cannot match `path`, but never all that have
    /// some port and effect.
    pub fn matching(&self, host: &Host, path: &str) -> Vec<&(Rule, E)> {
        let name = if let Host::Name(name) = host { Some(name) } else { None };
        let wider = name
            .into_iter()
            .flat_map(HostName::parents)
            .filter_map(|domain| self.subdomains.get(domain));
        let mut found = Vec::new();
        let exact = if host.is_localhost() { Some(&self.localhost) } else { self.exact.get(host) };
        for bucket in exact.into_iter().chain(wider).chain([&self.any]) {
            bucket.find(path, &mut found);
        }
        found
    }
}

impl<E: Copy + Eq + Hash> Bucket<E> {
    fn new() -> Self {
        Self {
            entries: Vec::new(),
            general: Vec::new(),
            kinds: HashSet::default(),
            by_stem: HashMap::default(),
            longest_stem: 0,
        }
    }

    fn push(&mut self, rule: Rule, effect: E) {
        let stem = rule.stem();
        if stem.is_empty() || self.kinds.insert((rule.port, effect)) {
            self.general.push(self.entries.len());
        } else {
            self.longest_stem = self.longest_stem.max(stem.len());
            self.by_stem.entry(stem).or_default().push(self.entries.len());
        }
        self.entries.push((rule, effect));
    }

    /// In the order in which they were written.
    fn find<'s>(&'s self, path: &str, found: &mut Vec<&'s (Rule, E)>) {
        if self.by_stem.is_empty() || needs_normalising(path) {
            return found.extend(&self.entries);
        }
        let lower = path.to_ascii_lowercase();
        let ends = lower.match_indices('/').map(|(at, _)| at).chain([lower.len()]);
        let stems = ends.take_while(|end| *end <= self.longest_stem).map(|end| &lower[..end]);
        let mut places: Vec<_> = stems
            .filter_map(|stem| self.by_stem.get(stem))
            .flatten()
            .chain(&self.general)
            .collect();
        places.sort_unstable();
        found.extend(places.into_iter().map(|place| &self.entries[*place]));
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::path::{Case, Reading},
        *,
    };

    #[test]
    fn it_leaves_out_nearly_all_rules_but_none_that_matches() {
        let odd = ["first", "A/b", "a/**", "a/b/*", "a/*/c", "**/c", "%61/b", "a/%62", "a/b/c"]
            .map(String::from);
        let paths = odd.into_iter().chain((0..1000).map(|n| format!("a/r{n}/**")));
        let rules: Vec<Rule> =
            paths.map(|path| format!("a.example/{path}").parse().unwrap()).collect();
        let (mut index, host) = (Index::new(), "a.example".parse().unwrap());
        for rule in &rules {
            index.insert(rule.clone(), ());
        }
        for path in [
            "/",
            "/a",
            "/a/",
            "/a/B",
            "/A/b/",
            "/a/b/c",
            "/a/r7",
            "/a/R70/x/c",
            "/x/../a/r7",
            "/a/%727",
        ] {
            let found = index.matching(&host, path);
            let matches = |rule: &&Rule| {
                let mut readings = Reading::normalised(path).chain([Reading::raw(path)]);
                readings.any(|reading| rule.path.as_ref().unwrap().matches(&reading, Case::Ignore))
            };
            assert!(
                rules
                    .iter()
                    .filter(matches)
                    .eq(found.iter().map(|(rule, ())| rule).filter(matches)),
                "{path}"
            );
            assert!(found.len() <= 10 || needs_normalising(path), "{path}");
        }
    }
}
