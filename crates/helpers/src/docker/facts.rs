//! What a verdict on a request may ask of the daemon, and how it ends if it is no approval.

use egress_ipc::docker::{BRIDGE_NAME, LABEL, Scope};
use serde_json::{Value, json};
use std::collections::HashMap;

pub type Judged<T> = Result<T, Stop>;

pub enum Stop {
    Refused {
        field: String,
        why: String,
    },
    /// As the daemon words it, since clients look for that.
    Missing(String),
    Ask(Question),
}

/// Each is answered with the daemon's description, or with null if there is no such thing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Question {
    Container(String),
    Network(String),
    /// One that `is_needed` is made if it is missing. The daemon would make it without our label.
    Volume {
        name: String,
        is_needed: bool,
    },
    /// Whether a container of the sandbox's has this volume. An anonymous one has no label.
    Mounted(String),
    /// Answered with the same path without symlinks.
    Path(String),
}

pub struct Facts<'a> {
    pub scope: &'a Scope,
    pub answers: HashMap<Question, Value>,
}

pub fn refuse<T>(why: impl Into<String>) -> Judged<T> {
    Err(Stop::Refused { field: String::new(), why: why.into() })
}

/// All of a description that a verdict depends on. The worker can make the rest large.
pub fn gist(answer: Value) -> Value {
    let ours = |labels: &Value| json!({LABEL: labels[LABEL]});
    match answer {
        Value::Object(_) => json!({
            "Id": answer["Id"],
            "Driver": answer["Driver"],
            "Labels": ours(&answer["Labels"]),
            "Config": {"Labels": ours(&answer["Config"]["Labels"])},
            "Options": {BRIDGE_NAME: answer["Options"][BRIDGE_NAME]},
        }),
        plain => plain,
    }
}

/// Whether it means the same in a path. No container or volume can have any other name.
pub fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

pub fn checked_name(name: &str) -> Judged<&str> {
    if is_name(name) { Ok(name) } else { refuse(format!("{name:?} is not a name")) }
}

impl Question {
    pub fn missing(&self) -> Stop {
        Stop::Missing(match self {
            Self::Container(name) => format!("No such container: {name}"),
            Self::Network(name) => format!("network {name} not found"),
            Self::Volume { name, .. } | Self::Mounted(name) | Self::Path(name) => {
                format!("get {name}: no such volume")
            }
        })
    }
}

impl Stop {
    /// Says which field it is about, from the inside out.
    pub fn within(self, outer: &str) -> Self {
        let Self::Refused { field, why } = self else { return self };
        let outer = &outer[..outer.floor_char_boundary(128)];
        Self::Refused {
            field: if field.is_empty() { outer.into() } else { format!("{outer}.{field}") },
            why,
        }
    }
}

impl Facts<'_> {
    pub fn answer(&self, question: Question) -> Judged<&Value> {
        self.answers.get(&question).ok_or(Stop::Ask(question))
    }

    pub fn existing(&self, question: Question) -> Judged<&Value> {
        let found = self.answer(question.clone())?;
        if found.is_null() { Err(question.missing()) } else { Ok(found) }
    }

    /// `labels` points to them in the description.
    pub fn own(&self, question: Question, labels: &str) -> Judged<&Value> {
        let found = self.existing(question)?;
        let owner = found.pointer(labels).and_then(|labels| labels[LABEL].as_str());
        if self.scope.shared().is_none_or(|shared| owner == Some(shared.sandbox.as_str())) {
            Ok(found)
        } else {
            refuse("it is not this sandbox's")
        }
    }
}
