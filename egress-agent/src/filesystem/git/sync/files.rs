//! A round's work on settings, and on the files that are carried over whole.

use super::{Direction, Round, Versions};
use crate::filesystem::git::{config, state};
use anyhow::{Context, Result};
use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

const SHALLOW: &str = "shallow";
const STASH_LOG: &str = "logs/refs/stash";
/// The files that all worktrees share.
pub const COMMON: [&str; 3] = ["info/exclude", SHALLOW, STASH_LOG];
/// With another value of these, the host's repository could not be read.
const FIXED_SETTINGS: [&str; 3] = ["core.bare", "extensions.objectformat", "extensions.refstorage"];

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
        let shallow = Versions::read(self.layer, |side| side.read(SHALLOW, state::MAX_BYTES))?;
        if shallow.direction() == Direction::ToHost {
            // History has been deepened or cut, so the host's refs say nothing of what it has.
            self.wanted.optional.append(&mut self.wanted.complete);
        }
        let in_force =
            if shallow.direction() == Direction::ToHost { shallow.job } else { shallow.host };
        self.wanted.shallow = in_force.unwrap_or_default();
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
            let mut versions =
                Versions::read(self.layer, |side| side.read(&name, state::MAX_BYTES))?;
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
            Direction::Conflict if name == STASH_LOG && job.is_some() => {
                let [base, hosts, jobs] = [base, host, job].map(Option::unwrap_or_default);
                let both = [hosts, &state::new_log_lines(&[base, hosts].concat(), jobs)].concat();
                self.layer.host.replace(name, host, Some(&both)).map(|()| job)?
            }
            _ if self.has_ended => return Ok(()),
            Direction::ToJob | Direction::Conflict => {
                self.layer.job.replace(name, jobs.as_deref(), host).map(|()| host)?
            }
        };
        match self.has_ended {
            true => Ok(()),
            false => self.layer.base.replace(name, base, agreed),
        }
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
        let for_job = config::changes(&base, &host);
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
        let both = for_host
            .iter()
            .chain(&for_job)
            .map(|(key, values)| (key.clone(), values.clone()))
            .collect();
        let (layer, is_live) = (self.layer, !self.has_ended);
        let sides = [
            (&layer.host, &texts.host, for_host, true),
            (&layer.job, &texts.job, for_job, is_live),
            (&layer.base, &texts.base, both, is_live),
        ];
        for (side, text, changes, _) in
            sides.iter().filter(|(_, _, changes, is_written)| *is_written && !changes.is_empty())
        {
            let changed = config::apply(text.as_deref().unwrap_or_default(), changes)?;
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
            let read = |side: &super::GitDir| side.read(name, state::MAX_BYTES).ok().flatten();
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
