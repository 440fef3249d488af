//! What must hold of this module's parsers, for the fuzz targets.

use super::{
    facts::{Facts, Question, Stop, gist},
    judge::{Approved, Call},
    shape::is_default,
};
use egress_ipc::docker::{LABEL, Scope, Shared};
use http::{Method, Uri};
use serde_json::{Value, json};

/// Of a host config. The daemon would find them in any case.
const DANGEROUS: [&str; 5] =
    ["Privileged", "CapAdd", "Devices", "CgroupParent", "DeviceCgroupRules"];

/// `METHOD TARGET BODY`. Nothing dangerous reaches the daemon, however it is spelt.
pub fn docker(request: &[u8]) {
    let mut parts = request.splitn(3, |byte| *byte == b' ');
    let [method, target, body] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let (Ok(method), Ok(uri)) = (Method::from_bytes(method), Uri::try_from(target)) else { return };
    let shared = Shared {
        sandbox: "job".parse().unwrap(),
        cgroups: Vec::new(),
        bridges: Some(vec!["docker0".parse().unwrap()]),
        variables: Default::default(),
        trust: "/job/trust".into(),
    };
    for scope in [Scope::Own { workspace: "/job".into() }, Scope::Shared(shared)] {
        let Some(Approved { target, json }) = judge(&scope, &method, &uri, body) else { continue };
        let sent = target.parse::<Uri>().unwrap();
        assert!(
            sent.path()
                .trim_end_matches('/')
                .split('/')
                .skip(1)
                .all(|part| !["", ".", ".."].contains(&part)),
            "{target}"
        );
        let json = json.unwrap_or_default();
        for (name, value) in
            [&json, &json["HostConfig"]].into_iter().filter_map(Value::as_object).flatten()
        {
            let is = |known: &&str| known.to_lowercase() == name.to_lowercase();
            assert!(!DANGEROUS.iter().any(is) || is_default(value), "{json}");
            assert!(!name.ends_with("Mode") || value != "host" || name == "CgroupnsMode", "{json}");
            assert!(!is(&"HostConfig") || name == "HostConfig", "{json}");
        }
    }
}

fn judge(scope: &Scope, method: &Method, uri: &Uri, body: &[u8]) -> Option<Approved> {
    let call = Call::parse(method, uri).ok()?;
    let (json, mut facts) =
        (call.read_body(body).ok()?, Facts { scope, answers: Default::default() });
    loop {
        match call.judge(&json, &facts) {
            Err(Stop::Ask(question)) => {
                let answer = gist(answer(&question));
                assert!(facts.answers.insert(question, answer).is_none(), "it asks in circles");
            }
            judged => return judged.ok(),
        }
    }
}

/// As a daemon on which all is the sandbox's.
fn answer(question: &Question) -> Value {
    let labels = json!({LABEL: "job"});
    match question {
        Question::Path(path) => path.as_str().into(),
        Question::Mounted(_) => true.into(),
        Question::Network(name) if name == "host" => json!({"Driver": "host"}),
        _ => {
            json!({"Id": "0123456789abcdef", "Driver": "bridge", "Labels": labels, "Config": {"Labels": labels}})
        }
    }
}
