//! A round's work on settings, and on the files that are carried over whole.

use super::{Direction, Round, Versions};
use crate::git::{config, directory::GitDir, logins, state};
use anyhow::{Context, Result, ensure};
use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

const SHALLOW: &str = "shallow";
const STASH_LOG: &str = "logs/refs/stash";
/// The files that all worktrees share.
pub const COMMON: [&str; 3] = ["info/exclude", SHALLOW, STASH_LOG];
/// With another value of these, the host's repository could not be read, or not be merged.
const FIXED_SETTINGS: [&str; 4] =
    ["core.bare", "core.sharedrepository", "extensions.objectformat", "extensions.refstorage"];

/// A file that has changed on one side at least.
pub struct Change {
    name: PathBuf,
    /// The job's is cut down to what the host may have.
    versions: Versions<Option<Vec<u8>>>,
    /// The job's as it is.
    jobs: Option<Vec<u8>>,
}

impl Round<'_> {
    pub(super) fn read_common_files(&mut self) -> Result<Vec<Change>> {
        let shallow = self.read_file(SHALLOW.as_ref(), state::MAX_BYTES)?;
        if matches!(shallow.direction(), Direction::ToHost | Direction::Conflict) {
            // History has been deepened or cut, so the host's refs say nothing of what it has.
            self.wanted.optional.append(&mut self.wanted.complete);
        }
        self.wanted.shallow = match shallow.direction() {
            Direction::ToHost => shallow.job.unwrap_or_default(),
            Direction::Conflict => with_both(&shallow),
            _ => shallow.host.unwrap_or_default(),
        };
        let mut changes = Vec::new();
        for name in COMMON {
            self.read_files(name.as_ref(), name == STASH_LOG, &mut changes)?;
        }
        Ok(changes)
    }

    /// Adds those at or beneath `place` that have changed.
    pub(super) fn read_files(
        &mut self,
        place: &Path,
        names_objects: bool,
        changes: &mut Vec<Change>,
    ) -> Result<()> {
        for name in self.names_beneath(place) {
            if self.layer.host.is_linked(&name) {
                continue;
            }
            let mut versions = self.read_file(&name, state::MAX_BYTES)?;
            let jobs = versions.job.clone();
            if versions.job != versions.base {
                versions.job = jobs.as_ref().and_then(|text| state::harmless_part(&name, text));
            }
            if self.has_ended && versions.job != jobs {
                self.note_held(&name);
            }
            if names_objects && versions.job != versions.base {
                self.wish_for(versions.job.as_deref().unwrap_or_default());
            }
            if !versions.is_settled() {
                changes.push(Change { name, versions, jobs });
            }
        }
        Ok(())
    }

    pub(super) fn merge_file(&mut self, Change { name, versions, jobs }: &Change) -> Result<()> {
        let [base, host, job] =
            [&versions.base, &versions.host, &versions.job].map(Option::as_deref);
        let agreed = match versions.direction() {
            Direction::Neither => job,
            Direction::ToHost => self.layer.host.replace(name, host, job).map(|()| job)?,
            Direction::Conflict if (name == STASH_LOG || name == SHALLOW) && job.is_some() => {
                self.layer.host.replace(name, host, Some(&with_both(versions))).map(|()| job)?
            }
            _ if self.has_ended => return Ok(()),
            Direction::ToJob | Direction::Conflict => {
                self.layer.job.replace(name, jobs.as_deref(), host).map(|()| host)?
            }
        };
        self.layer.base.replace(name, base, agreed)
    }

    pub(super) fn merge_settings(&mut self, name: &Path) -> Result<()> {
        let texts = Versions::read(self.layer, |side| side.read(name, config::MAX_BYTES))?;
        if texts.is_settled() {
            return Ok(());
        }
        let parse = |text: &Option<Vec<u8>>| config::parse(text.as_deref().unwrap_or_default());
        let (base, host) = (
            parse(&texts.base)?,
            parse(&texts.host).with_context(|| format!("cannot read the host's {name:?}"))?,
        );
        let Ok(job) = parse(&texts.job) else {
            self.note_held(name);
            return Ok(());
        };
        // A login that the job has set itself stays with it.
        let mut for_job = config::changes(&base, &logins::without(&host));
        for_job.retain(|key, _| !base.contains_key(key) || base.get(key) != host.get(key));
        let jobs =
            config::changes(&base, &job).into_iter().filter(|(key, _)| !for_job.contains_key(key));
        let (for_host, held): (config::Changes, config::Changes) =
            jobs.partition(|(key, values)| {
                config::is_harmless(key, values) && !FIXED_SETTINGS.contains(&key.as_str())
            });
        if self.has_ended {
            held.keys().for_each(|key| {
                self.note(format!(
                    "held back the git setting {key:?}; to keep it, set it on the host"
                ))
            });
        }
        let (layer, for_job) =
            (self.layer, if self.has_ended { config::Changes::new() } else { for_job });
        let both = for_host.clone().into_iter().chain(for_job.clone()).collect();
        let sides = [
            (&layer.host, &texts.host, for_host),
            (&layer.job, &texts.job, for_job),
            (&layer.base, &texts.base, both),
        ];
        for (side, text, changes) in sides.iter().filter(|(.., changes)| !changes.is_empty()) {
            let changed = config::apply(text.as_deref().unwrap_or_default(), changes)?;
            ensure!(changed.len() as u64 <= config::MAX_BYTES, "{name:?} would be too large");
            side.replace(name, text.as_deref(), Some(&changed))?;
        }
        Ok(())
    }

    pub(super) fn note_held_files(&mut self) {
        let names = ["hooks", "info/attributes", "info/grafts"]
            .map(|place| self.names_beneath(place.as_ref()));
        for name in names
            .iter()
            .flatten()
            .filter(|name| name.extension().is_none_or(|ending| ending != "sample"))
        {
            let read = |side: &GitDir| side.read(name, state::MAX_BYTES).ok().flatten();
            if read(&self.layer.job) != read(&self.layer.base) {
                self.note_held(name);
            }
        }
    }

    fn note_held(&mut self, name: &Path) {
        let path = self.layer.note.repository.common.join(name);
        self.note(format!(
            "held back the job's changes to {path:?}, which git would obey on the host"
        ));
    }

    fn names_beneath(&self, place: &Path) -> BTreeSet<PathBuf> {
        let sides = [&self.layer.base, &self.layer.host, &self.layer.job];
        sides.into_iter().flat_map(|side| side.files(place)).map(|(name, _)| name).collect()
    }
}

/// The host's lines, and those that the job has added.
fn with_both(Versions { base, host, job }: &Versions<Option<Vec<u8>>>) -> Vec<u8> {
    let [base, host, job] = [base, host, job].map(|text| text.as_deref().unwrap_or_default());
    [host, &state::new_lines([base, host], job)].concat()
}
