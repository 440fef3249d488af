//! The little that the controller keeps of each object, and what follows from that for a node. No I/O.

use super::terms::Terms;
use crate::{
    assignment::{self, Assignment},
    resources::LABEL,
};
use egress_config::Config;
use egress_policy::{Cidr, DenyRanges, HostName};
use ipnet::Ipv4Net;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
    rc::Rc,
};

/// A namespace, or nothing, and a name. For a pod, it is its node and its UID.
pub type Key = (String, String);
pub type Table<T> = BTreeMap<Key, T>;
pub type Variables = BTreeMap<String, String>;

pub struct Cluster {
    /// The admin's, with the cluster's own ranges among the denied ones.
    pub config: Config,
    /// What the admin has denied, which no listed Service may be in.
    pub admin_ranges: DenyRanges,
    pub domain: HostName,
    /// The one that egress is installed in. Its pods are never confined.
    pub own_namespace: String,
    pub shared_services: BTreeSet<Key>,
    pub namespaces: Table<Namespace>,
    pub pods: Table<Pod>,
    pub policies: Table<Custom>,
    pub credentials: Table<Custom>,
    pub secrets: Table<Secret>,
    pub services: Table<Service>,
    pub environments: Table<Variables>,
    /// Those of the nodes, of the Services and of the API server.
    pub ranges: [Table<Vec<Ipv4Net>>; 3],
    /// Not every CNI states its ranges, so these are the networks in which pods have been seen.
    pod_networks: BTreeSet<Ipv4Net>,
    /// The namespaces in which a pod has asked to be confined.
    confining: BTreeSet<String>,
    terms: HashMap<Key, Rc<Terms>>,
}

/// What the change of an object may concern, so that the work for it does not grow with the cluster.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Only what the controller writes to the cluster.
    Reports,
    /// Only this node's assignment.
    Node(String),
    Namespace(String),
    All,
}

#[derive(PartialEq)]
pub struct Namespace {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
}

#[derive(PartialEq)]
pub struct Pod {
    pub identity: assignment::Pod,
    pub policy: Option<String>,
    /// Admission has marked it, so it stays confined whatever becomes of the labels.
    pub is_marked: bool,
    /// `None` on the host's network.
    pub address: Option<Ipv4Addr>,
}

#[derive(PartialEq)]
pub struct Custom {
    pub generation: Option<i64>,
    pub spec: Value,
    pub conditions: Vec<Condition>,
}

#[derive(PartialEq)]
pub struct Secret {
    /// It differs for each content, and tells nothing of it.
    pub version: String,
    pub data: BTreeMap<String, Vec<u8>>,
}

#[derive(PartialEq)]
pub struct Service {
    pub address: Option<Ipv4Addr>,
    pub tcp_ports: Vec<u16>,
}

impl Cluster {
    pub fn new(config: Config, domain: HostName, own_namespace: String) -> Self {
        Self {
            admin_ranges: DenyRanges { built_in: false, ..config.ranges.clone() },
            config,
            domain,
            own_namespace,
            shared_services: BTreeSet::new(),
            namespaces: Table::new(),
            pods: Table::new(),
            policies: Table::new(),
            credentials: Table::new(),
            secrets: Table::new(),
            services: Table::new(),
            environments: Table::new(),
            ranges: Default::default(),
            pod_networks: BTreeSet::new(),
            confining: BTreeSet::new(),
            terms: HashMap::new(),
        }
    }

    /// Call it when a pod has changed.
    pub fn note_pod(&mut self, key: &Key) -> Reach {
        let Some(pod) = self.pods.get(key) else { return Reach::Node(key.0.clone()) };
        let network = pod.address.map(|address| Ipv4Net::new_assert(address, 24).trunc());
        let is_new_network = network.is_some_and(|network| self.pod_networks.insert(network));
        let (namespace, asks) = (&pod.identity.namespace, pod.is_marked || pod.policy.is_some());
        match (is_new_network, asks && self.confining.insert(namespace.clone())) {
            (true, _) => Reach::All,
            (_, true) => Reach::Namespace(namespace.clone()),
            _ => Reach::Node(key.0.clone()),
        }
    }

    pub fn reach_of_service(&mut self, key: &Key) -> Reach {
        if self.shared_services.contains(key) {
            Reach::All
        } else {
            Reach::Namespace(key.0.clone())
        }
    }

    /// Forgets what has followed from the objects that have changed. Returns the nodes that are concerned, or `None` for all.
    pub fn note_changes(&mut self, reaches: &BTreeSet<Reach>) -> Option<BTreeSet<String>> {
        if reaches.contains(&Reach::All) {
            self.terms.clear();
            self.update_ranges();
            return None;
        }
        let (mut nodes, mut namespaces) = (BTreeSet::new(), BTreeSet::new());
        for reach in reaches {
            match reach {
                Reach::Node(node) => drop(nodes.insert(node.clone())),
                Reach::Namespace(name) => drop(namespaces.insert(name)),
                Reach::Reports | Reach::All => {}
            }
        }
        if !namespaces.is_empty() {
            self.terms.retain(|(namespace, _), _| !namespaces.contains(namespace));
            let pods =
                self.pods.iter().filter(|(_, pod)| namespaces.contains(&pod.identity.namespace));
            nodes.extend(pods.map(|((node, _), _)| node.clone()));
        }
        Some(nodes)
    }

    fn update_ranges(&mut self) {
        let stated = self.ranges.iter().flat_map(Table::values).flatten();
        let is_covered = |range: &&Ipv4Net| {
            let ends = [range.network(), range.broadcast()];
            self.config.ranges.built_in
                && ends.iter().all(|end| DenyRanges::is_inner((*end).into()))
        };
        let own = stated.chain(&self.pod_networks).filter(|range| !is_covered(range));
        let own = Ipv4Net::aggregate(&own.copied().collect()).into_iter().map(Cidr::from);
        self.config.ranges.added = self.admin_ranges.added.iter().copied().chain(own).collect();
    }

    pub fn namespace(&self, name: &str) -> Option<&Namespace> {
        self.namespaces.get(&(String::new(), name.into()))
    }

    /// Returns the namespaces that have confined pods, or may have some at any moment.
    pub fn confining_namespaces(&mut self) -> Vec<String> {
        let namespaces = &self.namespaces;
        self.confining.retain(|name| namespaces.contains_key(&(String::new(), name.clone())));
        let has_policy = |name: &String| within(&self.policies, name).next().is_some();
        let wanted = namespaces.iter().filter(|((_, name), namespace)| {
            namespace.labels.contains_key(LABEL)
                || self.confining.contains(name)
                || has_policy(name)
        });
        wanted
            .map(|((_, name), _)| name.clone())
            .filter(|name| *name != self.own_namespace)
            .collect()
    }

    pub fn terms(&mut self, policy: &Key) -> Rc<Terms> {
        if let Some(known) = self.terms.get(policy) {
            return known.clone();
        }
        let terms = Rc::new(Terms::of(policy, self));
        // Labels can name any number of policies that do not exist.
        if self.policies.contains_key(policy) {
            self.terms.insert(policy.clone(), terms.clone());
        }
        terms
    }

    /// Its version is left empty.
    pub fn assignment(&mut self, node: &str) -> Assignment {
        let denied = self.config.ranges.added[self.admin_ranges.added.len()..].into();
        let mut assignment = Assignment { denied, ..Assignment::default() };
        let pods = within(&self.pods, node).map(|pod| (pod.identity.clone(), self.policy_of(pod)));
        for (pod, policy) in Vec::from_iter(pods) {
            let Some(policy) = policy else {
                assignment.free.push(pod.uid);
                continue;
            };
            let key = format!("{}/{policy}", pod.namespace);
            if !assignment.terms.contains_key(&key) {
                let terms = self.terms(&(pod.namespace.clone(), policy));
                assignment.keys.extend(terms.keys.clone());
                assignment.terms.insert(key.clone(), terms.spec.clone());
            }
            assignment.confined.push((pod, key));
        }
        assignment
    }

    /// No policy has the empty name, so that one opens nothing.
    fn policy_of(&self, pod: &Pod) -> Option<String> {
        let namespace = &pod.identity.namespace;
        let default = self.namespace(namespace).and_then(|found| found.labels.get(LABEL));
        let named = pod.policy.as_ref().or(default).cloned();
        named.or(pod.is_marked.then(String::new)).filter(|_| *namespace != self.own_namespace)
    }
}

/// Returns the values whose keys start with `first`.
fn within<'t, T>(table: &'t Table<T>, first: &'t str) -> impl Iterator<Item = &'t T> {
    let from = table.range((first.to_owned(), String::new())..);
    from.take_while(move |((own, _), _)| own == first).map(|(_, value)| value)
}
