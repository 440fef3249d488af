//! Keeps the controller's tables in step with the API server, by one watch for each kind.

use super::{
    Controller,
    cluster::{self, Cluster, Custom, Key, Reach, Table},
    reports::ENVIRONMENT,
};
use crate::{
    assignment,
    resources::{self, LABEL},
};
use egress_ipc::cni::CONFINED;
use egress_sys as sys;
use futures_util::{StreamExt, future::join_all};
use ipnet::Ipv4Net;
use k8s_openapi::api::{
    core::v1::{ConfigMap, Namespace, Node, Pod, Secret, Service},
    discovery::v1::EndpointSlice,
    networking::v1::ServiceCIDR,
};
use kube::{
    Api, Resource, ResourceExt,
    api::DynamicObject,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Event, watcher},
    },
};
use serde::de::DeserializeOwned;
use std::{collections::BTreeSet, fmt::Debug, mem, net::Ipv4Addr, pin::pin, rc::Rc};
use tokio::{
    sync::{oneshot, watch},
    task,
};

/// The digits of a container's ID that records have.
const ID_DIGITS: usize = 12;

/// How the objects of one kind are kept.
struct Kind<K, T> {
    table: fn(&mut Cluster) -> &mut Table<T>,
    key: fn(&K) -> Key,
    trim: fn(K) -> T,
    on_change: fn(&mut Cluster, &Key) -> Reach,
}

impl Controller {
    /// Returns once each kind has been listed.
    pub(super) async fn start_watches(self: &Rc<Self>) {
        let (client, all) = (|| self.client.clone(), Config::default);
        let live = all().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
        let pods = Kind { key: pod_key, ..Kind::new(|all| &mut all.pods, pod) }
            .on_change(Cluster::note_pod);
        let namespaces = Kind::new(|all| &mut all.namespaces, namespace)
            .on_change(|_, (_, name)| Reach::Namespace(name.clone()));
        let policies = Kind::new(|all| &mut all.policies, custom)
            .on_change(|_, (namespace, _)| Reach::Namespace(namespace.clone()));
        let services =
            Kind::new(|all| &mut all.services, service).on_change(Cluster::reach_of_service);
        let environments =
            Kind::new(|all| &mut all.environments, variables).on_change(|_, _| Reach::Reports);
        let custom_api = |resource| Api::all_with(client(), &resource);
        let named = |name| all().fields(&format!("metadata.name={name}"));
        let listed = [
            self.follow(Api::all(client()), live, pods),
            self.follow(Api::all(client()), all(), namespaces),
            self.follow(custom_api(resources::policies()), all(), policies),
            self.follow(
                custom_api(resources::credentials()),
                all(),
                Kind::new(|all| &mut all.credentials, custom),
            ),
            // Helm keeps each release in a Secret.
            self.follow(
                Api::default_namespaced(client()),
                all().labels("owner!=helm"),
                Kind::new(|all| &mut all.secrets, secret),
            ),
            self.follow(Api::all(client()), all(), services),
            self.follow(Api::all(client()), named(ENVIRONMENT), environments),
            self.follow(Api::all(client()), all(), Kind::new(|all| &mut all.ranges[0], node)),
            self.follow(
                Api::all(client()),
                all(),
                Kind::new(|all| &mut all.ranges[1], service_ranges),
            ),
            self.follow(
                Api::namespaced(client(), "default"),
                named("kubernetes"),
                Kind::new(|all| &mut all.ranges[2], endpoints),
            ),
        ];
        join_all(listed).await;
    }

    fn follow<K, T>(
        self: &Rc<Self>,
        api: Api<K>,
        config: Config,
        kind: Kind<K, T>,
    ) -> oneshot::Receiver<()>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
        T: PartialEq + 'static,
    {
        let ((listed, has_listed), this) = (oneshot::channel(), self.clone());
        task::spawn_local(async move {
            let path = api.resource_url().to_owned();
            let mut events = pin!(watcher(api, config).default_backoff());
            let (mut listed, mut listing) = (Some(listed), Table::new());
            while let Some(event) = events.next().await {
                let event = match event {
                    Ok(event) => event,
                    Err(error) => {
                        sys::warn(format_args!("cannot watch {path}: {error}"));
                        continue;
                    }
                };
                let is_whole = matches!(event, Event::InitDone);
                let changed = kind.apply(event, &mut this.cluster.borrow_mut(), &mut listing);
                this.note(&changed, kind.on_change);
                listed.take_if(|_| is_whole).map(|listed| listed.send(()));
            }
        });
        has_listed
    }

    fn note(&self, changed: &[Key], on_change: fn(&mut Cluster, &Key) -> Reach) {
        let (mut cluster, changed_on) = (self.cluster.borrow_mut(), self.changed_on.borrow());
        let reaches = BTreeSet::from_iter(changed.iter().map(|key| on_change(&mut cluster, key)));
        let wake = |sender: &watch::Sender<()>| sender.send_replace(());
        match cluster.note_changes(&reaches) {
            Some(nodes) => nodes.iter().filter_map(|node| changed_on.get(node)).for_each(wake),
            None => changed_on.values().for_each(wake),
        }
        if reaches.iter().any(|reach| !matches!(reach, Reach::Node(_))) {
            wake(&self.changed);
        }
    }
}

impl<K: Resource, T: PartialEq> Kind<K, T> {
    fn new(table: fn(&mut Cluster) -> &mut Table<T>, trim: fn(K) -> T) -> Self {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        Self { table, key, trim, on_change: |_, _| Reach::All }
    }

    fn on_change(self, on_change: fn(&mut Cluster, &Key) -> Reach) -> Self {
        Self { on_change, ..self }
    }

    /// Returns the keys of what has changed. A new list takes effect only once it is whole.
    fn apply(&self, event: Event<K>, cluster: &mut Cluster, listing: &mut Table<T>) -> Vec<Key> {
        let table = (self.table)(cluster);
        match event {
            Event::Init => listing.clear(),
            Event::InitApply(object) => {
                drop(listing.insert((self.key)(&object), (self.trim)(object)))
            }
            Event::InitDone => {
                let old = mem::replace(table, mem::take(listing));
                let keys = BTreeSet::from_iter(old.keys().chain(table.keys()));
                return keys
                    .into_iter()
                    .filter(|key| old.get(key) != table.get(key))
                    .cloned()
                    .collect();
            }
            Event::Apply(object) => {
                let key = (self.key)(&object);
                if table.insert(key.clone(), (self.trim)(object)).as_ref() != table.get(&key) {
                    return vec![key];
                }
            }
            Event::Delete(object) => {
                return Vec::from_iter(table.remove_entry(&(self.key)(&object)).map(|old| old.0));
            }
        }
        Vec::new()
    }
}

fn pod_key(pod: &Pod) -> Key {
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    (node.unwrap_or_default(), pod.uid().unwrap_or_default())
}

fn pod(pod: Pod) -> cluster::Pod {
    let (namespace, name, uid) =
        (pod.namespace().unwrap_or_default(), pod.name_any(), pod.uid().unwrap_or_default());
    let (policy, is_marked) =
        (pod.labels().get(LABEL).cloned(), pod.annotations().contains_key(CONFINED));
    let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
    let statuses = [
        status.init_container_statuses,
        status.container_statuses,
        status.ephemeral_container_statuses,
    ];
    let containers = statuses.into_iter().flatten().flatten().filter_map(|container| {
        let id = container.container_id?.split_once("://")?.1.get(..ID_DIGITS)?.to_owned();
        Some((id, container.name))
    });
    let search = spec.dns_config.and_then(|dns| dns.searches).into_iter().flatten();
    let search = search.filter_map(|domain| domain.parse().ok()).collect();
    let is_on_host = spec.host_network == Some(true);
    let mut addresses = status.pod_ips.into_iter().flatten().filter(|_| !is_on_host);
    cluster::Pod {
        identity: assignment::Pod {
            namespace,
            name,
            uid,
            containers: containers.collect(),
            search,
            is_on_host,
        },
        policy,
        is_marked,
        address: addresses.find_map(|address| address.ip.parse().ok()),
    }
}

fn namespace(namespace: Namespace) -> cluster::Namespace {
    cluster::Namespace {
        uid: namespace.uid().unwrap_or_default(),
        labels: namespace.labels().clone(),
    }
}

fn custom(mut object: DynamicObject) -> Custom {
    let spec = object.data.get_mut("spec").map_or(serde_json::json!({}), serde_json::Value::take);
    let conditions =
        serde_json::from_value(object.data["status"]["conditions"].clone()).unwrap_or_default();
    Custom { generation: object.metadata.generation, spec, conditions }
}

fn secret(secret: Secret) -> cluster::Secret {
    let version =
        [secret.uid(), secret.resource_version()].map(Option::unwrap_or_default).join(".");
    let data = secret.data.into_iter().flatten().map(|(key, value)| (key, value.0));
    cluster::Secret { version, data: data.collect() }
}

fn service(service: Service) -> cluster::Service {
    let spec = service.spec.unwrap_or_default();
    let ports = spec
        .ports
        .into_iter()
        .flatten()
        .filter(|port| port.protocol.as_deref().is_none_or(|own| own == "TCP"));
    cluster::Service {
        address: spec.cluster_ips.into_iter().flatten().find_map(|address| address.parse().ok()),
        tcp_ports: ports.filter_map(|port| port.port.try_into().ok()).collect(),
    }
}

fn variables(map: ConfigMap) -> cluster::Variables {
    map.data.unwrap_or_default()
}

fn node(node: Node) -> Vec<Ipv4Net> {
    let addresses = node.status.and_then(|status| status.addresses).into_iter().flatten();
    let pods = node.spec.and_then(|spec| spec.pod_cidrs).into_iter().flatten();
    ranges(addresses.map(|one| one.address).chain(pods))
}

fn service_ranges(ranges_of: ServiceCIDR) -> Vec<Ipv4Net> {
    ranges(ranges_of.spec.and_then(|spec| spec.cidrs).unwrap_or_default())
}

fn endpoints(slice: EndpointSlice) -> Vec<Ipv4Net> {
    ranges(slice.endpoints.into_iter().flat_map(|endpoint| endpoint.addresses))
}

/// Leaves out host names, and IPv6, which is never forwarded.
fn ranges(texts: impl IntoIterator<Item = String>) -> Vec<Ipv4Net> {
    let parse =
        |text: String| text.parse().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from)).ok();
    texts.into_iter().filter_map(parse).collect()
}
