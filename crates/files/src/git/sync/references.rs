//! A round's work on branches, tags and other refs.

use super::{Direction, Round, Versions};
use crate::git::{
    directory::GitDir,
    ids::ObjectId,
    refs::{self, Packed, Refs, Target},
};
use anyhow::Result;
use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::SystemTime,
};

const STASH: &str = "refs/stash";

impl Round<'_> {
    pub(super) fn read_refs(&mut self) -> Result<Versions<Refs>> {
        let refs = Versions::read(self.layer, GitDir::refs)?;
        self.wanted.complete.extend(refs.host.values().filter_map(Target::object));
        for (_, target) in
            refs.job.iter().filter(|(name, target)| refs.base.get(*name) != Some(target))
        {
            self.require(Some(target));
        }
        Ok(refs)
    }

    pub(super) fn merge_refs(&mut self, refs: &Versions<Refs>) -> Result<()> {
        let names: BTreeSet<_> =
            refs.base.keys().chain(refs.host.keys()).chain(refs.job.keys()).collect();
        let versions = |name: &PathBuf| Versions {
            base: refs.base.get(name),
            host: refs.host.get(name),
            job: refs.job.get(name),
        };
        let mut changed: Vec<_> = names
            .into_iter()
            .map(|name| (name, versions(name)))
            .filter(|(_, one)| !one.is_settled())
            .collect();
        // A ref that goes may make room for another.
        changed
            .sort_by_key(|(_, one)| one.host.is_some() && one.job.is_some() || one.base.is_none());
        let mut packed =
            Versions { base: Packed::default(), host: Packed::default(), job: Packed::default() };
        let (mut hosts, mut outcome) = (refs.host.clone(), Ok(()));
        for (name, one) in changed {
            outcome = outcome.and(self.merge_ref(name, &one, &mut hosts, &mut packed));
        }
        outcome
    }

    fn merge_ref(
        &mut self,
        name: &Path,
        one: &Versions<Option<&Target>>,
        hosts: &mut Refs,
        packed: &mut Versions<Packed>,
    ) -> Result<()> {
        let direction = match one.direction() {
            // The entries of the stash are in its log, which has both sides' by now.
            Direction::Conflict if name == STASH && one.job.is_some() => Direction::ToHost,
            Direction::ToHost if refs::is_in_the_way(hosts, name) => Direction::Conflict,
            direction => direction,
        };
        let agreed = match direction {
            Direction::Neither => one.job,
            // It would have the host's git show other commits than a branch holds.
            Direction::ToHost if name.starts_with("refs/replace") => {
                self.note(format!("held back the ref {name:?}"));
                return Ok(());
            }
            Direction::ToHost => {
                self.layer.host.set_ref(name, one.host, one.job, &mut packed.host)?;
                let is_new = one
                    .job
                    .and_then(Target::object)
                    .is_some_and(|id| !self.wanted.complete.contains(&id));
                if is_new && name.starts_with("refs/heads") {
                    self.notes.extend(self.layer.note.on_commit.iter().cloned());
                }
                match one.job {
                    Some(target) => hosts.insert(name.into(), target.clone()),
                    None => hosts.remove(name),
                };
                self.log(
                    name,
                    one.host.and_then(Target::object),
                    one.job.and_then(Target::object),
                )?;
                one.job
            }
            Direction::ToJob if self.has_ended => return Ok(()),
            Direction::ToJob => {
                self.layer.job.set_ref(name, one.job, one.host, &mut packed.job)?;
                one.host
            }
            Direction::Conflict if name.starts_with("refs/remotes") => return Ok(()),
            Direction::Conflict => {
                return self.keep_apart(name, one.job, "was changed on the host too");
            }
        };
        self.layer.base.set_ref(name, one.base, agreed, &mut packed.base)
    }

    pub(super) fn keep_branches_apart(&mut self, refs: Versions<Refs>) -> Result<()> {
        if !self.has_ended {
            return Ok(());
        }
        self.bring_objects()?;
        let common = &self.layer.note.repository.common;
        self.note(format!("the job removed its copy of {common:?}, and the host's is as it was"));
        let mut new = refs.job.iter().filter(|(name, target)| refs.host.get(*name) != Some(target));
        new.try_for_each(|(name, target)| {
            self.keep_apart(name, Some(target), "is in a repository that the job made anew")
        })
    }

    /// Gives the job's `target` of `name` a name that only this job writes.
    pub(super) fn keep_apart(
        &mut self,
        name: &Path,
        target: Option<&Target>,
        why: &str,
    ) -> Result<()> {
        let Some(id) = target.and_then(Target::object) else { return Ok(()) };
        let (kind, short) = match (name.strip_prefix("refs/heads"), name.strip_prefix("refs")) {
            (Ok(branch), _) => ("refs/heads", branch),
            (_, Ok(other)) => ("refs", other),
            _ => ("refs/heads", name),
        };
        let sandbox = self.layer.note.sandbox.replace('.', "-");
        let (short, host) = (short.to_string_lossy(), &self.layer.host);
        let apart = format!("egress/{sandbox}-{}/{short}", self.layer.note.id);
        let full = Path::new(kind).join(&apart);
        let before = host.refs()?.remove(&full);
        if before.as_ref() != target {
            host.set_ref(&full, before.as_ref(), target, &mut Packed::default())?;
            self.log(&full, before.as_ref().and_then(Target::object), Some(id))?;
        }
        self.note(format!("{short:?} {why}, so the job's is kept as {apart:?}"));
        Ok(())
    }

    /// So that whatever a job has moved a ref away from can be found again.
    fn log(&mut self, name: &Path, old: Option<ObjectId>, new: Option<ObjectId>) -> Result<()> {
        let is_branch = name.starts_with("refs/heads");
        if !is_branch && !name.starts_with("refs/tags") {
            return Ok(());
        }
        let (zero, now) =
            (self.layer.note.repository.hash.zero(), SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
        let entry = |old: ObjectId, new: ObjectId, what: &str| {
            format!(
                "{old} {new} egress <> {now} +0000\tegress: {} {what}\n",
                self.layer.note.sandbox
            )
        };
        match (old, new) {
            (_, Some(new)) if is_branch => self.layer.host.append(
                &Path::new("logs").join(name),
                entry(old.unwrap_or(zero), new, "moved it").as_bytes(),
            )?,
            (Some(old), _) => {
                let log = self.layer.note.repository.own.join("logs/HEAD");
                let what = format!(
                    "{} {}",
                    if new.is_some() { "moved" } else { "deleted" },
                    name.display()
                );
                self.layer.host.append(&log, entry(old, old, &what).as_bytes())?
            }
            (None, _) => {}
        }
        Ok(())
    }
}
