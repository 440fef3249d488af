//! The check of a change, and of each commit that a push would send.

use super::{
    github::{GitHub, Pack},
    large_files::{LargeFiles, Pointer},
    objects::{Commit, Id, Kind, Mode, Objects},
    protected::Protected,
    trees::{Change, Comparison},
};
use anyhow::{Context, Result, ensure};
use egress_ipc::publisher::{Destination, Offence, Outcome};
use egress_scan::{Content, Filter, Format, MemoryBudget, OnMatch, Scanner, Stop};
use std::collections::HashSet;

const MAX_COMMITS: usize = 10_000;
const MAX_OFFENCES: usize = 1000;
const LEAK: &str = "it holds a managed secret";
/// For the decoders of one compressed file.
const UNPACKING_BYTES: usize = 512 << 20;

pub struct Gate<'o> {
    objects: &'o mut Objects,
    base: Id,
    /// It was given by its full ID, which the job cannot have moved.
    is_base_fixed: bool,
    head: Id,
    base_tree: Id,
    protected: Protected,
    comparison: Comparison,
    refused: Vec<Offence>,
}

impl<'o> Gate<'o> {
    pub fn new(objects: &'o mut Objects, [named, head]: &[String; 2]) -> Result<Self> {
        let (base, head) =
            (objects.resolve(named).context("--base")?, objects.resolve(head).context("--head")?);
        let base_tree = objects.commit(base)?.tree;
        let listed = Comparison::default().changes(objects, None, base_tree).context("the base")?;
        let files: Vec<_> = listed
            .into_iter()
            .filter(|one| one.verb().is_some())
            .filter_map(|one| Some((one.path, one.new?)))
            .collect();
        let protected = Protected::new(&files, objects)?;
        Ok(Self {
            objects,
            base,
            is_base_fixed: base.to_string().eq_ignore_ascii_case(named),
            head,
            base_tree,
            protected,
            comparison: Comparison::default(),
            refused: Vec::new(),
        })
    }

    pub fn check(mut self) -> Result<Outcome> {
        let tree = self.objects.commit(self.head)?.tree;
        let has_changes = !self.compare(tree, None)?.is_empty();
        self.protected.exposures.retain(|_| has_changes);
        Ok(self.outcome())
    }

    pub fn push(mut self, destination: &Destination, store: &LargeFiles) -> Result<Outcome> {
        let scanner = Scanner::new(
            destination.secrets.iter().chain([&destination.token]).map(|secret| secret.expose()),
        );
        let (mut pack, mut packed) = (Pack::default(), HashSet::new());
        for (id, tree) in self.new_commits()? {
            let changes = self.compare(tree, Some(id))?;
            let changed = changes.iter().filter_map(|Change { path, new, .. }| match (*new)? {
                entry if entry.mode == Mode::Submodule => None,
                entry => Some((
                    path.as_str(),
                    entry.id,
                    if entry.mode == Mode::Directory { Kind::Tree } else { Kind::Blob },
                )),
            });
            for (path, object, kind) in [
                ("the commit's message", id, Kind::Commit),
                ("a name at the top", tree, Kind::Tree),
            ]
            .into_iter()
            .chain(changed)
            {
                if packed.insert(object) {
                    let bytes = self.objects.read(object, kind)?;
                    pack.add(kind, &bytes)?;
                    let pointer = Pointer::parse(&bytes).filter(|_| kind == Kind::Blob);
                    let large =
                        pointer.map(|one| pack.add_large(one, store)).transpose()?.flatten();
                    // No one tree holds a whole path.
                    let why = if scanner.finds(path.as_bytes()) {
                        Some(LEAK.into())
                    } else {
                        [bytes]
                            .into_iter()
                            .chain(large)
                            .find_map(|bytes| find_leak(&scanner, bytes))
                    };
                    if let Some(why) = why {
                        self.refuse(path, why, Some(id));
                    }
                }
            }
        }
        let proposal = &destination.proposal;
        let title = proposal
            .title
            .clone()
            .map_or_else(|| self.objects.commit(self.head).map(|head| head.subject), Ok)?;
        let branch = proposal.branch.clone().map_or_else(
            || format!("egress/{:.12}", self.head.to_string()).parse().map_err(anyhow::Error::msg),
            Ok,
        )?;
        if [&title, &proposal.body, &branch.to_string()]
            .iter()
            .any(|text| scanner.finds(text.as_bytes()))
        {
            self.refuse("the pull request", LEAK.into(), None);
        }
        let (base, head, mut outcome) =
            ((self.base, self.is_base_fixed), self.head, self.outcome());
        for offence in &mut outcome.refused {
            let mut path = std::mem::take(&mut offence.path).into_bytes();
            scanner.mask(&mut path);
            offence.path = String::from_utf8_lossy(&path).into();
        }
        if outcome.clean {
            outcome.pull_request =
                Some(GitHub::publish(destination, base, head, (pack, store), &branch, &title)?);
            outcome.branch = Some(branch);
        }
        Ok(outcome)
    }

    /// Notes what is wrong with `tree`, and returns the differences that no earlier one had.
    fn compare(&mut self, tree: Id, commit: Option<Id>) -> Result<Vec<Change>> {
        let changes = self
            .comparison
            .changes(self.objects, Some(self.base_tree), tree)
            .context("the change")?;
        for change in &changes {
            if let Some((verb, what)) =
                change.verb().and_then(|verb| Some((verb, self.protected.objection(&change.path)?)))
            {
                self.refuse(&change.path, format!("{verb}, and it is {what}"), commit);
            }
        }
        Ok(changes)
    }

    fn refuse(&mut self, path: &str, why: String, commit: Option<Id>) {
        if self.refused.len() < MAX_OFFENCES {
            self.refused.push(Offence {
                path: path.into(),
                why,
                commit: commit.map(|id| id.to_string()),
            });
        }
    }

    /// Those of the head that the base does not have, each with its tree, the oldest first.
    fn new_commits(&mut self) -> Result<Vec<(Id, Id)>> {
        ensure!(self.head != self.base, "the head is the base, so there is nothing to publish");
        let (mut old, mut has_history) = (HashSet::from([self.base]), false);
        let (mut new, mut waiting, mut seen, mut has_base) =
            (Vec::new(), vec![self.head], HashSet::new(), false);
        while let Some(id) = waiting.pop() {
            has_base |= id == self.base;
            if old.contains(&id) || !seen.insert(id) {
                continue;
            }
            ensure!(
                new.len() < MAX_COMMITS,
                "the head has over {MAX_COMMITS} commits that the base has not"
            );
            let Commit { tree, parents, .. } =
                self.objects.commit(id).context("the head must descend from the base")?;
            // Only through a merge can the walk pass the base by.
            if parents.len() > 1 && !std::mem::replace(&mut has_history, true) {
                old = self.history()?;
            }
            waiting.extend(parents);
            new.push((id, tree));
        }
        ensure!(has_base, "the head does not descend from the base; rebase it");
        new.reverse();
        Ok(new)
    }

    fn history(&mut self) -> Result<HashSet<Id>> {
        let (mut all, mut waiting) = (HashSet::from([self.base]), vec![self.base]);
        while let Some(id) = waiting.pop() {
            let commit =
                self.objects.find(id, Kind::Commit)?.and_then(|bytes| Commit::parse(&bytes));
            waiting.extend(
                commit
                    .into_iter()
                    .flat_map(|commit| commit.parents)
                    .filter(|parent| all.insert(*parent)),
            );
        }
        Ok(all)
    }

    fn outcome(mut self) -> Outcome {
        self.refused.sort_by(|a, b| a.path.cmp(&b.path));
        Outcome {
            clean: self.refused.is_empty(),
            base: self.base.to_string(),
            head: self.head.to_string(),
            refused: self.refused,
            exposed_workflows: self.protected.exposures,
            branch: None,
            pull_request: None,
        }
    }
}

/// Why an object may not be sent, if it may not. Compressed files in it are searched too.
fn find_leak(scanner: &Scanner, object: Vec<u8>) -> Option<String> {
    let format = Format { framing: None, content: Content::Unstated };
    let mut filter = Filter::new(format, OnMatch::Stop, &MemoryBudget::new(UNPACKING_BYTES));
    filter.feed(object.into(), true);
    loop {
        match filter.next(scanner) {
            Ok(Some(_)) => {}
            Ok(None) => return None,
            Err(Stop::Secret) => return Some(LEAK.into()),
            Err(_) => {
                return Some("it is too large to be unpacked and searched for secrets".into());
            }
        }
    }
}
