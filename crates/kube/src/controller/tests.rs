use super::cluster::*;
use crate::{assignment, resources::LABEL};
use egress_config::{Config, Document};
use egress_sys::Environment;
use serde_json::{Value, json};

fn key(first: &str, second: &str) -> Key {
    (first.into(), second.into())
}

fn custom(spec: Value) -> Custom {
    Custom { generation: Some(1), spec, conditions: Vec::new() }
}

/// The namespace `ci` has the policy `job`, a Service and a key. The namespace `web` has no label.
fn cluster(policy: Value) -> Cluster {
    let config =
        Document::new("config".into(), "[http]\ndeny = ['vault.ci.svc.cluster.local']".into());
    let config = Config::parse(&config, &Environment::default()).unwrap();
    let mut cluster = Cluster::new(config, "cluster.local".parse().unwrap(), "egress".into());
    for (name, labels) in
        [("ci", vec![(LABEL, "job")]), ("web", vec![]), ("egress", vec![(LABEL, "job")])]
    {
        let labels = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        cluster.namespaces.insert(key("", name), Namespace { uid: format!("uid-{name}"), labels });
        cluster.policies.insert(key(name, "job"), custom(policy.clone()));
    }
    for (name, last) in [("cache", 1), ("vault", 2)] {
        let service =
            Service { address: Some([192, 0, 2, last].into()), tcp_ports: vec![80, 6379] };
        cluster.services.insert(key("ci", name), service);
    }
    let selector = json!({"matchLabels": {LABEL: "job"}});
    let spec = json!({"env": "OPENAI_API_KEY", "secretRef": {"name": "s", "key": "k"}, "namespaceSelector": selector});
    cluster.credentials.insert(key("", "openai"), custom(spec));
    let data = [("k".into(), b"the-real-key-0123456789\n".to_vec())].into();
    cluster.secrets.insert(key("egress", "s"), Secret { version: "1".into(), data });
    cluster
}

fn add_pod(
    cluster: &mut Cluster,
    node: &str,
    namespace: &str,
    policy: Option<&str>,
    is_marked: bool,
) {
    let uid = cluster.pods.len().to_string();
    let (containers, search) = Default::default();
    let identity = assignment::Pod {
        namespace: namespace.into(),
        name: "p".into(),
        uid: uid.clone(),
        containers,
        search,
        is_on_host: false,
    };
    let address = Some([198, 51, 100, 7].into());
    cluster.pods.insert(
        key(node, &uid),
        Pod { identity, policy: policy.map(Into::into), is_marked, address },
    );
    let reach = cluster.note_pod(&key(node, &uid));
    cluster.note_changes(&[reach].into());
}

#[test]
fn a_pod_takes_its_own_label_or_its_namespaces_and_cannot_opt_out() {
    let mut cluster = cluster(json!({"http": {"read": ["a.example"]}}));
    for (namespace, policy, is_marked) in [
        ("ci", None, true),
        ("ci", Some(""), false),
        ("ci", Some("other"), true),
        ("web", Some("job"), false),
        ("web", None, true),
        ("web", None, false),
        ("egress", None, false),
    ] {
        add_pod(&mut cluster, "n", namespace, policy, is_marked);
    }
    let assignment = cluster.assignment("n");
    let opens = |(_, key): &(_, String)| {
        assignment.terms[key].policy.as_ref().unwrap().contains("a.example")
    };
    assert_eq!(
        Vec::from_iter(assignment.confined.iter().map(opens)),
        [true, false, false, true, false]
    );
    assert_eq!(assignment.free, ["5", "6"]);
    assert_eq!(assignment.denied, ["198.51.100.0/24".parse().unwrap()]);
}

#[test]
fn a_node_gets_only_the_keys_that_its_own_pods_may_use() {
    let mut cluster = cluster(json!({"credentials": ["openai"]}));
    add_pod(&mut cluster, "one", "ci", None, true);
    add_pod(&mut cluster, "two", "web", Some("job"), true);
    let keys = ["one", "two", "on", "three"].map(|node| cluster.assignment(node).keys.len());
    assert_eq!(keys, [1, 0, 0, 0]);
    assert!(cluster.terms(&key("web", "job")).left_out[0].contains("namespaceSelector"));
}

#[test]
fn a_policy_that_says_enforce_or_is_invalid_enforces_where_the_config_learns() {
    use egress_policy::Mode;
    let config = Document::new("config".into(), "mode = 'learn'".into());
    let config = Config::parse(&config, &Environment::default()).unwrap();
    let modes = [json!({}), json!({"mode": "enforce"}), json!({"mode": "lern"})].map(|policy| {
        let flags = cluster(policy).terms(&key("ci", "job")).spec.policy_flags();
        config.rules_for(&flags).unwrap().mode
    });
    assert_eq!(modes, [Mode::Learn, Mode::Enforce, Mode::Enforce]);
}

#[test]
fn a_service_that_is_missing_or_denied_is_left_out_and_the_rest_holds() {
    let services = json!([{"name": "cache", "ports": [6379]}, {"name": "vault"}, {"name": "gone"}, {"name": "cache", "ports": [1]}]);
    let terms = cluster(json!({"services": services})).terms(&key("ci", "job"));
    assert_eq!(terms.spec.services, ["cache.ci.svc.cluster.local=192.0.2.1:6379".parse().unwrap()]);
    assert_eq!((&terms.fault, terms.left_out.len()), (&None, 3));
}

#[test]
fn an_invalid_policy_opens_nothing_and_says_what_is_wrong() {
    for (spec, said) in [
        (json!({"http": {"read": ["a.example", "no such host"]}}), "no such host"),
        (json!({"http": {"denyy": ["a.example"]}}), "did you mean `deny`"),
        (json!({"http": {"read": ["@nothing"]}}), "@nothing"),
        (json!({"http": {"read": null}}), "a value is empty"),
        (json!({"credentials": vec!["openai"; 100_000]}), "name fewer"),
        (json!({"services": vec![json!({"name": "cache"}); 50_000]}), "name fewer"),
        (
            json!({"tcp": Vec::from_iter((100..200).map(|port| format!("a.example:{port}")))}),
            "over 64 ports",
        ),
        (json!({"servces": []}), "servces"),
        (json!({"tcp": ["localhost:10250"]}), "a pod's `localhost` is its own"),
        (json!({"ingress": {"ports": [0]}}), "ingress.ports[0]"),
        (
            json!({"tcp": ["api.openai.com:443"], "credentials": ["openai"], "services": [{"name": "cache"}]}),
            "OPENAI_API_KEY",
        ),
    ] {
        let terms = cluster(spec).terms(&key("ci", "job"));
        let fault = terms.fault.as_deref().unwrap_or_default();
        assert!(fault.contains(said) && !fault.starts_with("policy:"), "{fault}");
        assert!(
            terms.keys.is_empty()
                && terms.spec
                    == assignment::closed(terms.spec.seed.clone(), terms.spec.local_domain.clone())
        );
    }
}

#[test]
fn a_service_of_another_namespace_needs_the_admins_consent() {
    let mut cluster = cluster(json!({"services": [{"name": "cache", "namespace": "ci"}]}));
    assert!(cluster.terms(&key("web", "job")).left_out[0].contains("sharedServices"));
    cluster.shared_services.insert(key("ci", "cache"));
    let reach = cluster.reach_of_service(&key("ci", "cache"));
    assert_eq!(cluster.note_changes(&[reach].into()), None);
    assert_eq!(cluster.terms(&key("web", "job")).spec.services.len(), 2);
}

#[test]
fn a_change_in_one_namespace_costs_nothing_for_the_others() {
    let mut cluster = cluster(json!({}));
    add_pod(&mut cluster, "one", "ci", None, true);
    add_pod(&mut cluster, "two", "web", Some("job"), true);
    let policies = [key("ci", "job"), key("web", "job")];
    let before = policies.each_ref().map(|policy| cluster.terms(policy));
    let reach = cluster.reach_of_service(&key("ci", "cache"));
    assert_eq!(cluster.note_changes(&[reach].into()), Some(["one".into()].into()));
    let is_kept = |n: usize| std::rc::Rc::ptr_eq(&before[n], &cluster.terms(&policies[n]));
    assert_eq!([0, 1].map(is_kept), [false, true]);
}
