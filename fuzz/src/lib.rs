//! What must hold of each parser of our own, for any input. A function here panics where it does not.
//!
//! The targets in `fuzz/` call these, and its test replays their seeds.

#![forbid(unsafe_code)]

mod inspect;
mod policy;
mod scanner;

pub use egress_files::git::fuzzing::git_directory;
pub use egress_helpers::docker::fuzzing::docker;
pub use egress_helpers::publish::fuzzing::git_object;
pub use egress_net::mend::fuzzing::mend;
pub use egress_proxy::fuzzing::head;
pub use inspect::{mcp, model_request};
pub use policy::{host, path, rule};
pub use scanner::scanner;

#[cfg(test)]
mod replay;

use egress_audit::{Flow, fuzzing::frames};
use egress_config::{Config, Document};
use egress_ipc::proxy::ProxyCommand;
use egress_policy::ReadOnlyPost;
use egress_supervisor::node::{Reply, Request};
use egress_sys::Environment;
use serde::{Serialize, de::DeserializeOwned};

/// A body that passes for a read has no room for binary data.
pub fn read_only_post(body: &[u8]) {
    use ReadOnlyPost::*;
    let [is_fetch, rest @ ..] = [GitFetch, GithubQuery, LfsDownload, NpmAdvisories, NpmAudit]
        .map(|read_only_post| read_only_post.matches_body(body));
    assert!(!is_fetch || body.iter().all(|byte| !byte.is_ascii_control() || *byte == b'\n'));
    assert!(!rest.contains(&true) || serde_json::from_slice::<serde::de::IgnoredAny>(body).is_ok());
}

/// The messages between egress's processes, and what the supervisor takes from the proxy's memory.
pub fn control(message: &[u8]) {
    fn reads_back<T: Serialize + DeserializeOwned>(message: &[u8]) {
        let Ok(parsed) = serde_json::from_slice::<T>(message) else { return };
        let written = serde_json::to_string(&parsed).unwrap();
        let again = serde_json::from_str::<T>(&written).unwrap();
        assert_eq!(serde_json::to_string(&again).unwrap(), written);
    }
    reads_back::<Request>(message);
    reads_back::<Reply>(message);
    reads_back::<ProxyCommand>(message);
    reads_back::<Flow>(message);
    frames(message);
}

/// An error says where it is, and holds nothing that a terminal would act on.
pub fn config(text: &[u8]) {
    let document = Document::new("egress.toml".into(), String::from_utf8_lossy(text).into());
    if let Err(error) = Config::parse(&document, &Environment::default()) {
        let said = format!("{error:#}");
        assert!(said.starts_with("egress.toml:") && !said.contains(char::is_control), "{said:?}");
    }
}
