//! The paths that decide what CI runs, going by the base.

use super::{
    objects::{Entry, Kind, Mode, Objects},
    workflows::Workflow,
};
use anyhow::{Result, ensure};
use egress_ipc::publisher::Exposure;
use std::collections::{BTreeMap, BTreeSet};

const WORKFLOWS: [&str; 2] = [".github", "workflows"];
const ACTIONS: [&str; 2] = [".github", "actions"];
const MAX_PLACES: usize = 10_000;

/// A path as any file system might read it, by its segments.
type Folded = Vec<String>;

pub struct Protected {
    /// Each with why. All that is beneath one counts, and so does a link or file on the way to it.
    places: BTreeMap<Folded, String>,
    pub exposures: Vec<Exposure>,
}

impl Protected {
    /// `base` is all of the base's files, links and submodules.
    pub fn new(base: &[(String, Entry)], objects: &mut Objects) -> Result<Self> {
        let base: Vec<_> = base.iter().map(|(path, entry)| (fold(path), path, entry)).collect();
        let metadata =
            || base.iter().filter(|(folded, ..)| is_metadata(folded)).map(|(folded, ..)| folded);
        let actions: BTreeSet<_> = metadata().map(|file| &file[..file.len() - 1]).collect();
        let mut waiting: Vec<(Folded, String)> = vec![
            (WORKFLOWS.map(String::from).into(), "a workflow".into()),
            (ACTIONS.map(String::from).into(), "part of an action".into()),
        ];
        waiting.extend(metadata().map(|file| (file.clone(), "an action's metadata".into())));
        let (mut protected, mut opened) =
            (Self { places: BTreeMap::new(), exposures: Vec::new() }, BTreeSet::new());
        // Each with whether CI reads it as YAML.
        let mut is_yaml: BTreeSet<Folded> = BTreeSet::new();
        while let Some((place, why)) = waiting.pop() {
            if protected.places.contains_key(&place) {
                continue;
            }
            ensure!(protected.places.len() < MAX_PLACES, "the base's symlinks lead in circles");
            let in_workflows = |path: &Folded| path.starts_with(&WORKFLOWS.map(String::from));
            let holds_yaml =
                in_workflows(&place) || is_metadata(&place) || is_yaml.contains(&place);
            for (folded, path, entry) in base
                .iter()
                .filter(|(folded, ..)| folded.starts_with(&place) || place.starts_with(folded))
            {
                match entry.mode {
                    Mode::Submodule => waiting.push((
                        vec![".gitmodules".into()],
                        format!("the source of the submodule {path}"),
                    )),
                    Mode::Symlink => {
                        let target = String::from_utf8_lossy(&objects.read(entry.id, Kind::Blob)?)
                            .into_owned();
                        let rest = place.get(folded.len()..).unwrap_or_default().join("/");
                        // One that leads out of the repository, or round and round, leads to nothing of the change's.
                        let led = Some(fold(&format!("{path}/../{target}/{rest}")))
                            .filter(|led| !target.starts_with('/') && led.len() <= 64);
                        is_yaml.extend(led.clone().filter(|_| holds_yaml || is_metadata(folded)));
                        waiting.extend(led.map(|led| (led, format!("behind the symlink {path}"))));
                    }
                    _ if !holds_yaml || !folded.starts_with(&place) => {}
                    _ if *folded != place
                        && !(path.ends_with(".yml") || path.ends_with(".yaml"))
                        || !opened.insert(path) => {}
                    _ => {
                        let used = |folder: &[String]| {
                            (folder.to_vec(), format!("part of an action that {path} uses"))
                        };
                        match Workflow::parse(&objects.read(entry.id, Kind::Blob)?) {
                            // GitHub may be able to read what we cannot.
                            None => waiting.extend(actions.iter().map(|folder| used(folder))),
                            Some(Workflow { uses, triggers, secrets }) => {
                                waiting.extend(
                                    uses.iter()
                                        .flat_map(|action| folders_of(action, &actions))
                                        .map(|folder| used(&folder)),
                                );
                                let exposure = Exposure {
                                    path: path.to_string(),
                                    triggers,
                                    secrets: secrets.into_iter().collect(),
                                };
                                protected.exposures.extend(Some(exposure).filter(|one| {
                                    !one.triggers.is_empty() && !one.secrets.is_empty()
                                }));
                            }
                        }
                    }
                }
            }
            protected.places.insert(place, why);
        }
        protected.exposures.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(protected)
    }

    /// Why a file, link or submodule at `path` may not change, if it may not.
    pub fn objection(&self, path: &str) -> Option<String> {
        // Linux would see a name in a folder where Windows sees a way out of it.
        if path.split(['/', '\\']).any(|part| part == "..") {
            return Some("a path with `..` in it".into());
        }
        let path = fold(path);
        let within = (0..=path.len()).find_map(|length| self.places.get(&path[..length]));
        let beneath =
            self.places.range(path.clone()..).next().filter(|(place, _)| place.starts_with(&path));
        (within.cloned())
            .or_else(|| is_metadata(&path).then(|| "an action's metadata".into()))
            .or_else(|| beneath.map(|(place, _)| format!("on the way to {}", place.join("/"))))
            .or_else(|| {
                path.iter().any(|part| part == ".git").then(|| "one of git's own files".into())
            })
    }
}

fn is_metadata(path: &[String]) -> bool {
    path.last().is_some_and(|name| name == "action.yml" || name == "action.yaml")
}

/// The folders of this repository that a `uses` may mean. A workflow can check the repository out
/// into a folder, or name it as `OWNER/NAME`, so any ending of the path counts that holds an action.
fn folders_of(action: &str, actions: &BTreeSet<&[String]>) -> Vec<Folded> {
    let is_local = action.starts_with('.');
    let path = fold(if is_local { action } else { action.split('@').next().unwrap_or_default() });
    // Without a folder after `OWNER/NAME`, every action in the world would pass for this repository's root.
    let endings = (1..path.len()
        + usize::from(is_local && !actions.contains(&path[..]) && path.len() == 1))
        .map(|start| &path[start..]);
    let endings = endings.filter(|ending| actions.contains(ending)).map(<[_]>::to_vec);
    endings.chain(is_local.then(|| path.clone())).collect()
}

/// Runners on macOS and Windows ignore case and certain characters, and Windows has short names.
fn fold(path: &str) -> Folded {
    let is_ignored = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let mut folded = Folded::new();
    for part in path.split(['/', '\\']) {
        let plain: String = part
            .chars()
            .filter(|c| !is_ignored(c))
            .flat_map(char::to_uppercase)
            .flat_map(char::to_lowercase)
            .collect();
        match plain.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']) {
            _ if part == ".." => drop(folded.pop()),
            "" => {}
            "git~1" => folded.push(".git".into()),
            "github~1" => folded.push(".github".into()),
            "workfl~1" => folded.push("workflows".into()),
            name => folded.push(name.into()),
        }
    }
    folded
}
