//! Decides which lines make room in a full log.
//!
//! The sandbox that has the most gives up its oldest lines, until it has no more than the next, and
//! then both do. Each keeps its first records. Only when all are down to those do whole sandboxes
//! go, starting with the one that has been silent the longest.

use super::{
    census::{Bytes, Census, Class},
    summary::Summary,
};
use foldhash::HashMap;

/// A sandbox keeps this much of its first records of each class, which is some 200 of them.
const FIRST_BYTES: Bytes = [64 << 10, 64 << 10, 64 << 10, 0];

pub struct Plan {
    sandboxes: Vec<Sandbox>,
    /// For each file, the index of the sandbox that each share belongs to.
    owners: Vec<Vec<usize>>,
    /// How many sandboxes have lines still to give up.
    unfinished: usize,
    /// Of the sandboxes that go whole.
    forgotten: Summary,
}

#[derive(Default)]
struct Sandbox {
    name: Box<str>,
    total: Bytes,
    /// What the lines so far have had of that.
    seen: Bytes,
    /// The file and the offset of its last line.
    last: (usize, u64),
    fate: Fate,
}

#[derive(Default)]
enum Fate {
    #[default]
    Keep,
    /// It gives up lines until they come to `quota` more than their summary.
    Trim {
        quota: u64,
        summary: Box<Summary>,
    },
    Forget,
}

impl Plan {
    /// `files` start with the oldest. `summary_rows` bounds each summary, for each class.
    pub fn new(files: &[&Census], bytes_to_free: u64, summary_rows: usize) -> Self {
        let (mut sandboxes, owners) = identify(files);
        let quota = |one: &Sandbox, level: u64| one.spare().min(one.size().saturating_sub(level));
        let freed = |level| sandboxes.iter().map(|one| quota(one, level)).sum::<u64>();
        // The highest level that frees enough, or else zero.
        let level = (0..u64::BITS).rev().fold(0, |level, bit| {
            if freed(level | 1 << bit) >= bytes_to_free { level | 1 << bit } else { level }
        });
        let mut lacking = bytes_to_free.saturating_sub(freed(level));
        let mut by_silence: Vec<_> = sandboxes.iter_mut().collect();
        by_silence.sort_by_key(|one| one.last);
        for one in by_silence {
            if lacking > 0 {
                lacking = lacking.saturating_sub(one.size() - one.spare());
                one.fate = Fate::Forget;
            } else if let quota @ 1.. = quota(one, level) {
                one.fate = Fate::Trim { quota, summary: Summary::new(summary_rows).into() };
            }
        }
        let unfinished = sandboxes.iter().filter(|one| !matches!(one.fate, Fate::Keep)).count();
        Self { sandboxes, owners, unfinished, forgotten: Summary::new(summary_rows) }
    }

    /// No later line is to be dropped.
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Passes over the next file if it loses no line, and says whether it did.
    pub fn skip(&mut self, file: usize, census: &Census) -> bool {
        let shares = || census.shares.iter().zip(&self.owners[file]);
        if shares().any(|(share, owner)| self.sandboxes[*owner].loses_any_of(share.bytes)) {
            return false;
        }
        for (share, owner) in shares() {
            add(&mut self.sandboxes[*owner].seen, share.bytes);
        }
        true
    }

    /// Takes the next line, as its [`Census`] has sorted it, and appends what is to stand in its place.
    pub fn sift(
        &mut self,
        file: usize,
        (share, class): (usize, Class),
        line: &[u8],
        out: &mut Vec<u8>,
    ) {
        let keep = |out: &mut Vec<u8>| {
            out.extend_from_slice(line);
            out.push(b'\n');
        };
        // Another hand may have changed the file since its census.
        let Some(owner) = self.owners[file].get(share) else { return keep(out) };
        let sandbox = &mut self.sandboxes[*owner];
        sandbox.seen[class as usize] += line.len() as u64 + 1;
        let is_among_first = sandbox.seen[class as usize] <= FIRST_BYTES[class as usize];
        let has_more = spare(sandbox.seen) < sandbox.spare();
        let is_done = match &mut sandbox.fate {
            Fate::Keep if class == Class::Summary && sandbox.name.is_empty() => {
                return self.forgotten.add(line, class);
            }
            Fate::Keep => return keep(out),
            Fate::Trim { .. } if is_among_first => return keep(out),
            Fate::Trim { quota, summary } => {
                summary.add(line, class);
                let is_done = !has_more || class != Class::Summary && summary.saving() >= *quota;
                if is_done {
                    summary.write(&sandbox.name, out);
                }
                is_done
            }
            Fate::Forget => {
                self.forgotten.add(line, class);
                sandbox.seen == sandbox.total
            }
        };
        if is_done {
            sandbox.fate = Fate::Keep;
            self.unfinished -= 1;
        }
    }

    /// Appends the summaries that have not been written yet.
    pub fn finish(self, out: &mut Vec<u8>) {
        for sandbox in self.sandboxes {
            if let Fate::Trim { summary, .. } = sandbox.fate {
                summary.write(&sandbox.name, out);
            }
        }
        self.forgotten.write("", out);
    }
}

impl Sandbox {
    fn size(&self) -> u64 {
        self.total.iter().sum()
    }

    fn spare(&self) -> u64 {
        spare(self.total)
    }

    /// `bytes` are what it has next.
    fn loses_any_of(&self, bytes: Bytes) -> bool {
        let mut seen = self.seen;
        add(&mut seen, bytes);
        match self.fate {
            Fate::Keep => false,
            Fate::Trim { .. } => spare(seen) > 0 || bytes[Class::Summary as usize] > 0,
            Fate::Forget => true,
        }
    }
}

/// How much of that is neither first records nor a summary.
fn spare(bytes: Bytes) -> u64 {
    [Class::Denial, Class::Write, Class::Other]
        .map(|class| bytes[class as usize].saturating_sub(FIRST_BYTES[class as usize]))
        .iter()
        .sum()
}

fn add(sum: &mut Bytes, more: Bytes) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

/// Joins the shares of all files into sandboxes. Also returns [`Plan::owners`].
fn identify(files: &[&Census]) -> (Vec<Sandbox>, Vec<Vec<usize>>) {
    let mut sandboxes = Vec::<Sandbox>::new();
    let mut latest = HashMap::<&str, usize>::default();
    let mut owners = vec![Vec::new(); files.len()];
    for (file, census) in files.iter().enumerate() {
        for share in &census.shares {
            if share.is_new || !latest.contains_key(&*share.sandbox) {
                latest.insert(&share.sandbox, sandboxes.len());
                sandboxes.push(Sandbox { name: share.sandbox.clone(), ..Sandbox::default() });
            }
            let owner = latest[&*share.sandbox];
            add(&mut sandboxes[owner].total, share.bytes);
            sandboxes[owner].last = (file, share.end);
            owners[file].push(owner);
        }
    }
    (sandboxes, owners)
}
