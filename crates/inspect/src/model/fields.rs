//! The table of `data/fields.toml`: what a field means, given the keys that lead to it.

use crate::json::{Key, Short, fold};
use egress_policy::NamePattern;
use foldhash::HashMap;
use serde::Deserialize;
use std::sync::LazyLock;

pub static FIELDS: LazyLock<Fields> = LazyLock::new(|| {
    Fields::new(toml::from_str(include_str!("../../data/fields.toml")).expect("the fields parse"))
});

/// Stands for a key. All keys that the table does not have share one.
pub type KeyId = u16;
pub const UNKNOWN: KeyId = 0;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Root,
    Opaque,
    OpaqueInTool,
    MostlyOpaque,
    Read,
    Write,
    Model,
    Tools,
    KeyedTools,
    Plugins,
    ToolField,
    NeedsTools,
    Attachment,
    Copies,
    Batch,
    Map,
    Background,
}

/// A field may have several.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Roles(u32);

pub struct Fields {
    ids: HashMap<Box<[u8]>, KeyId>,
    /// The same IDs for the short keys, which are quicker to find.
    short_ids: HashMap<Short, KeyId>,
    /// For each key, the paths that end with it.
    paths: Vec<Vec<Path>>,
    uploads: Vec<String>,
    pub write_headers: Vec<String>,
    pub masks: Vec<String>,
    pub browsing_models: Vec<NamePattern>,
}

struct Path {
    parents: Vec<KeyId>,
    is_anchored: bool,
    role: Role,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    root: Vec<String>,
    opaque: Vec<String>,
    opaque_in_tool: Vec<String>,
    mostly_opaque: Vec<String>,
    read: Vec<String>,
    write: Vec<String>,
    write_headers: Vec<String>,
    uploads: Vec<String>,
    model: Vec<String>,
    browsing_models: Vec<NamePattern>,
    tools: Vec<String>,
    keyed_tools: Vec<String>,
    plugins: Vec<String>,
    tool_fields: Vec<String>,
    needs_tools: Vec<String>,
    attachment: Vec<String>,
    copies: Vec<String>,
    batches: Vec<String>,
    maps: Vec<String>,
    masks: Vec<String>,
    background: Vec<String>,
}

/// Whether the part of a form with this name may be a file.
pub fn is_upload(name: &str) -> bool {
    FIELDS.uploads.iter().any(|upload| upload == name.trim_end_matches("[]"))
}

impl Fields {
    fn new(written: Written) -> Self {
        let mut fields = Self {
            ids: HashMap::default(),
            short_ids: HashMap::default(),
            paths: vec![Vec::new()],
            uploads: written.uploads,
            write_headers: written.write_headers,
            masks: written.masks,
            browsing_models: written.browsing_models,
        };
        let in_tool = written.opaque_in_tool.iter().map(|key| format!("**.{key}")).collect();
        for (paths, role) in [
            (written.root, Role::Root),
            (written.opaque, Role::Opaque),
            (in_tool, Role::OpaqueInTool),
            (written.mostly_opaque, Role::MostlyOpaque),
            (written.read, Role::Read),
            (written.write, Role::Write),
            (written.model, Role::Model),
            (written.tools, Role::Tools),
            (written.keyed_tools, Role::KeyedTools),
            (written.plugins, Role::Plugins),
            (written.tool_fields, Role::ToolField),
            (written.needs_tools, Role::NeedsTools),
            (written.attachment, Role::Attachment),
            (written.copies, Role::Copies),
            (written.batches, Role::Batch),
            (written.maps, Role::Map),
            (written.background, Role::Background),
        ] {
            for path in paths {
                fields.add(&path, role);
            }
        }
        let short = fields.ids.iter().filter_map(|(key, id)| Some((Short::new(key)?, *id)));
        fields.short_ids = short.collect();
        fields
    }

    fn add(&mut self, path: &str, role: Role) {
        let keys = path.trim_start_matches("**.").split('.');
        let mut parents: Vec<_> = keys.map(|key| self.intern(key)).collect();
        if let Some(last) = parents.pop() {
            let is_anchored = !path.starts_with("**.");
            self.paths[usize::from(last)].push(Path { parents, is_anchored, role });
        }
    }

    fn intern(&mut self, key: &str) -> KeyId {
        *self.ids.entry(fold(key).into_bytes().into()).or_insert_with(|| {
            self.paths.push(Vec::new());
            (self.paths.len() - 1) as KeyId
        })
    }

    pub fn id(&self, folded: &[u8]) -> KeyId {
        self.ids.get(folded).copied().unwrap_or(UNKNOWN)
    }

    pub fn id_of(&self, key: &Key) -> KeyId {
        match key.short {
            Some(short) => self.short_ids.get(&short).copied().unwrap_or(UNKNOWN),
            None => self.id(key.bytes()),
        }
    }

    /// `parents` lead from a root to `key`. With `only_anchored`, paths at any depth do not count.
    pub fn roles(&self, parents: &[KeyId], key: KeyId, only_anchored: bool) -> Roles {
        let fits = |path: &&Path| {
            let (has, needs) = (parents.len(), path.parents.len());
            let has_room =
                if path.is_anchored { has == needs } else { !only_anchored && has >= needs };
            has_room && parents.iter().rev().zip(path.parents.iter().rev()).all(|(a, b)| a == b)
        };
        let fitting = self.paths[usize::from(key)].iter().filter(fits);
        fitting.fold(Roles::default(), |roles, path| roles.with(path.role))
    }
}

impl Roles {
    pub fn has(self, role: Role) -> bool {
        self.0 & 1 << role as u32 != 0
    }

    pub fn with(self, role: Role) -> Self {
        Self(self.0 | 1 << role as u32)
    }
}
