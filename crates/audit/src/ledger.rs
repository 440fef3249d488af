//! The counters, in a file for each sandbox: `flows/NAME.N`. They are written with each batch of
//! the log, so they outlive every process and are read with no agent.
//!
//! A row is its four counts, then the length and text of its flow, padded to eight bytes. The row
//! of a model's flow ends with its two counts of tokens. Rows are only added, and counts are overwritten in place. A writer keeps its file locked; a second one for
//! the same sandbox takes the next N, and readers add the files up.
//!
//! A journal commits the totals that a batch leads to before they are written here. Writing a total
//! again changes nothing, so a kill can neither lose a batch nor have it counted twice.

use crate::{
    Counts, Flow, Verdict,
    directory::Directory,
    frame::{split_sized, write_sized},
};
use egress_policy::SandboxName;
use egress_sys::if_found;
use foldhash::HashMap;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File},
    io::{self, Read},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt},
    path::Path,
    sync::Arc,
};

pub const LEDGERS_NAME: &str = "flows";
/// Of the file that an attached sandbox has in the state directory.
pub const SANDBOX_ENDING: &str = ".sandbox";

/// For what was let through, and as many again for what was not, so that neither can hide the other.
const MAX_ROWS: usize = 1000;
const MAX_WRITERS: usize = 4;
/// Of sandboxes that have ended.
const MAX_KEPT: usize = 1000;

/// The counts that every row starts with.
const TRAFFIC_BYTES: usize = 32;
const TOKEN_BYTES: usize = Counts::BYTES - TRAFFIC_BYTES;

pub type Rows = BTreeMap<Flow, Counts>;

pub struct Ledgers {
    directory: Arc<Directory>,
    open: BTreeMap<SandboxName, Ledger>,
}

struct Ledger {
    file: File,
    /// Its path within the state directory.
    name: String,
    /// What the file holds, once it is saved.
    bytes: Vec<u8>,
    offsets: HashMap<Flow, Range<usize>>,
    /// How many rows are not denials, and how many are.
    rows: [usize; 2],
    /// Where each row starts and ends that has changed since the last save.
    unsaved: BTreeSet<(usize, usize)>,
}

impl Ledgers {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self { directory, open: BTreeMap::new() }
    }

    /// If it fails, nothing was added.
    pub fn add(&mut self, sandbox: &SandboxName, flow: &Flow, counts: Counts) -> io::Result<()> {
        if !self.open.contains_key(sandbox) {
            self.open.insert(sandbox.clone(), Ledger::open(&self.directory, sandbox)?);
            prune(&self.directory)?;
        }
        if let Some(ledger) = self.open.get_mut(sandbox) {
            ledger.add(flow, counts);
        }
        Ok(())
    }

    /// The rows that the next [`Self::save`] will write, for [`Self::restore`].
    pub(super) fn unsaved_totals(&self) -> Vec<u8> {
        let mut totals = Vec::new();
        for ledger in self.open.values().filter(|ledger| !ledger.unsaved.is_empty()) {
            write_sized(&mut totals, |out| out.extend_from_slice(ledger.name.as_bytes()));
            write_sized(&mut totals, |out| {
                for &(start, end) in &ledger.unsaved {
                    out.extend_from_slice(&ledger.bytes[start..end]);
                }
            });
        }
        totals
    }

    /// Completes a save that a kill may have prevented or cut short.
    pub(super) fn restore(&self, mut totals: &[u8]) -> io::Result<()> {
        while let Some((name, rest)) = split_sized(totals)
            && let Some((rows, rest)) = split_sized(rest)
        {
            totals = rest;
            let name = str::from_utf8(name).ok().filter(|name| is_file_name(name));
            let Some(name) = name else { continue };
            let Some(mut ledger) = Ledger::try_open(&self.directory, name.into())? else {
                continue;
            };
            for (flow, total) in rows_in(rows) {
                ledger.add(&flow, total - ledger.total_of(&flow));
            }
            ledger.save()?;
        }
        Ok(())
    }

    /// Returns the tokens that a sandbox has used with each credential, as far as they are saved.
    pub fn tokens_by_credential(&self, sandbox: &SandboxName) -> io::Result<BTreeMap<String, u64>> {
        let mut spent = BTreeMap::<_, u64>::new();
        for (flow, counts) in read_rows(&self.directory.path(""), sandbox)? {
            if let Some(inference) = flow.inference {
                let own = spent.entry(inference.credential).or_default();
                *own = own.saturating_add(counts.tokens());
            }
        }
        Ok(spent)
    }

    pub fn save(&mut self) -> io::Result<()> {
        self.open.values_mut().try_for_each(Ledger::save)
    }

    /// Forgets an earlier sandbox of this name, whose rows would leave the new one no room.
    pub fn start_anew(&self, sandbox: &SandboxName) -> io::Result<()> {
        let files = (0..MAX_WRITERS).map(|writer| self.directory.path(&file_name(sandbox, writer)));
        files.map(fs::remove_file).try_for_each(|removed| if_found(removed).map(drop))
    }

    pub fn close(&mut self, sandbox: &SandboxName) {
        self.open.retain(|name, ledger| name != sandbox || !ledger.unsaved.is_empty());
    }
}

impl Ledger {
    fn open(directory: &Directory, sandbox: &SandboxName) -> io::Result<Self> {
        for writer in 0..MAX_WRITERS {
            if let Some(ledger) = Self::try_open(directory, file_name(sandbox, writer))? {
                return Ok(ledger);
            }
        }
        Err(io::Error::other(format!("over {MAX_WRITERS} processes are counting for {sandbox}")))
    }

    /// `None` if another writer has it.
    fn try_open(directory: &Directory, name: String) -> io::Result<Option<Self>> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory.path(LEDGERS_NAME))?;
        let mut file = directory.create(&name, false)?;
        // It may have been pruned before the lock was ours.
        if file.try_lock().is_err() || file.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        let mut stored = Vec::new();
        file.read_to_end(&mut stored)?;
        let mut ledger = Self {
            file,
            name,
            bytes: Vec::new(),
            offsets: HashMap::default(),
            rows: [0; 2],
            unsaved: BTreeSet::new(),
        };
        rows_in(&stored).for_each(|(flow, counts)| ledger.add(&flow, counts));
        // What a power cut has torn is dropped.
        ledger.file.set_len(ledger.bytes.len() as u64)?;
        Ok(Some(ledger))
    }

    fn total_of(&self, flow: &Flow) -> Counts {
        self.offsets
            .get(flow)
            .map(|row| read_counts(flow, &self.bytes[row.clone()]))
            .unwrap_or_default()
    }

    fn add(&mut self, flow: &Flow, mut counts: Counts) {
        let class = usize::from(flow.verdict == Verdict::Deny);
        let row = match self.offsets.get(flow) {
            Some(row) => row.clone(),
            None if self.rows[class] >= MAX_ROWS && *flow != flow.as_other() => {
                return self.add(&flow.as_other(), counts);
            }
            None => {
                let start = self.bytes.len();
                self.bytes.resize(start + TRAFFIC_BYTES, 0);
                write_sized(&mut self.bytes, |out| flow.write(out));
                self.bytes.resize(self.bytes.len().next_multiple_of(8) + token_bytes(flow), 0);
                self.offsets.insert(flow.clone(), start..self.bytes.len());
                self.rows[class] += 1;
                start..self.bytes.len()
            }
        };
        self.unsaved.insert((row.start, row.end));
        let row = &mut self.bytes[row];
        counts += read_counts(flow, row);
        let (counts, tokens_at) = (counts.to_bytes(), row.len() - token_bytes(flow));
        let (traffic, tokens) = counts.as_flattened().split_at(TRAFFIC_BYTES);
        row[..TRAFFIC_BYTES].copy_from_slice(traffic);
        row[tokens_at..].copy_from_slice(&tokens[..token_bytes(flow)]);
    }

    fn save(&mut self) -> io::Result<()> {
        if let Some((&(start, _), &(_, end))) = self.unsaved.first().zip(self.unsaved.last()) {
            self.file.write_all_at(&self.bytes[start..end], start as u64)?;
            self.unsaved.clear();
        }
        Ok(())
    }
}

fn token_bytes(flow: &Flow) -> usize {
    if flow.inference.is_some() { TOKEN_BYTES } else { 0 }
}

fn read_counts(flow: &Flow, row: &[u8]) -> Counts {
    let (mut counts, tokens) = ([0; Counts::BYTES], &row[row.len() - token_bytes(flow)..]);
    counts[..TRAFFIC_BYTES].copy_from_slice(&row[..TRAFFIC_BYTES]);
    counts[TRAFFIC_BYTES..][..tokens.len()].copy_from_slice(tokens);
    Counts::from_bytes(&counts)
}

fn file_name(sandbox: &SandboxName, writer: usize) -> String {
    format!("{LEDGERS_NAME}/{sandbox}.{writer}")
}

/// The proxy can write the journal that such a name comes from, so it must lead nowhere else.
fn is_file_name(name: &str) -> bool {
    let sandbox = Path::new(name).file_stem().and_then(|stem| stem.to_str()?.parse().ok());
    sandbox
        .is_some_and(|sandbox| (0..MAX_WRITERS).any(|writer| file_name(&sandbox, writer) == name))
}

/// It stops at the first that is not whole.
pub(super) fn rows_in(mut bytes: &[u8]) -> impl Iterator<Item = (Flow, Counts)> {
    std::iter::from_fn(move || {
        let (flow, rest) = split_sized(bytes.get(TRAFFIC_BYTES..)?)?;
        let flow = str::from_utf8(flow).ok()?.parse().ok()?;
        let length = (bytes.len() - rest.len()).next_multiple_of(8) + token_bytes(&flow);
        let row;
        (row, bytes) = bytes.split_at_checked(length)?;
        let counts = read_counts(&flow, row);
        Some((flow, counts))
    })
}

/// Removes the files that have gone unchanged the longest, but none of a sandbox that is still there.
fn prune(directory: &Directory) -> io::Result<()> {
    let entries: Vec<_> = fs::read_dir(directory.path(LEDGERS_NAME))?.flatten().collect();
    // Looking at each file takes a while, so it is done only now and then.
    if entries.len() <= MAX_KEPT || entries.len() % 64 != 0 {
        return Ok(());
    }
    let has_ended = |path: &Path| {
        let record = path.file_stem().map(|name| format!("{}{SANDBOX_ENDING}", name.display()));
        record.is_some_and(|record| !directory.path(&record).exists())
    };
    let mut ended: Vec<_> = (entries.iter().filter(|entry| has_ended(&entry.path())))
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    ended.sort();
    for (_, path) in ended.iter().rev().skip(MAX_KEPT) {
        if let Some(file) = if_found(File::open(path))?
            && file.try_lock().is_ok()
        {
            if_found(fs::remove_file(path))?;
        }
    }
    Ok(())
}

/// The rows of one sandbox.
pub fn read_rows(state_dir: &Path, sandbox: &SandboxName) -> io::Result<Rows> {
    let mut rows = Rows::new();
    for writer in 0..MAX_WRITERS {
        add_file(&state_dir.join(file_name(sandbox, writer)), &mut rows)?;
    }
    Ok(rows)
}

pub fn read_all_rows(state_dir: &Path) -> io::Result<BTreeMap<SandboxName, Rows>> {
    let mut all = BTreeMap::new();
    for entry in if_found(fs::read_dir(state_dir.join(LEDGERS_NAME)))?.into_iter().flatten() {
        let path = entry?.path();
        if let Some(name) = path.file_stem().and_then(|name| name.to_str()?.parse().ok()) {
            add_file(&path, all.entry(name).or_default())?;
        }
    }
    Ok(all)
}

fn add_file(path: &Path, rows: &mut Rows) -> io::Result<()> {
    let bytes = if_found(fs::read(path))?.unwrap_or_default();
    rows_in(&bytes).for_each(|(flow, counts)| *rows.entry(flow).or_default() += counts);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Counts = Counts {
        connections: 1,
        requests: 2,
        bytes_out: 3,
        bytes_in: 4,
        tokens_in: 5,
        tokens_out: 6,
    };

    fn ledgers(state: &Path) -> Ledgers {
        Ledgers::new(Directory::open(state).unwrap().into())
    }

    #[test]
    fn a_spray_fills_one_row_and_leaves_room_for_what_is_allowed() {
        let (state, name) = (tempfile::tempdir().unwrap(), "job".parse().unwrap());
        let allowed = "allow - https read 443 a.example".parse().unwrap();
        for _restart in 0..2 {
            let mut ledgers = ledgers(state.path());
            for n in 0..5000 {
                let flow = format!("deny host-not-listed dns - 53 n{n}.example").parse().unwrap();
                ledgers.add(&name, &flow, ONE).unwrap();
            }
            ledgers.add(&name, &allowed, ONE).and_then(|()| ledgers.save()).unwrap();
        }
        let rows = read_rows(state.path(), &name).unwrap();
        let other = "deny host-not-listed dns - - other".parse().unwrap();
        assert_eq!(
            (rows.len(), rows[&other].connections, rows[&allowed].bytes_in),
            (1002, 8000, 8)
        );
    }

    #[test]
    fn a_file_of_the_first_release_keeps_its_bytes_and_takes_rows_with_tokens() {
        let (state, name) = (tempfile::tempdir().unwrap(), "job".parse().unwrap());
        let mut released = [1u64, 2, 3, 4].map(u64::to_le_bytes).concat();
        released.extend(b"\x1d\0\0\0allow - https - 443 a.example\0\0\0\0\0\0\0");
        fs::create_dir(state.path().join("flows")).unwrap();
        fs::write(state.path().join("flows/job.0"), &released).unwrap();
        let of_model = "allow - https - 443 a.example KEY web_search -".parse().unwrap();
        for _restart in 0..2 {
            let mut ledgers = ledgers(state.path());
            ledgers.add(&name, &of_model, ONE).and_then(|()| ledgers.save()).unwrap();
        }
        assert!(fs::read(state.path().join("flows/job.0")).unwrap().starts_with(&released));
        let rows = read_rows(state.path(), &name).unwrap();
        let values: Vec<_> = rows.values().map(|counts| counts.values()).collect();
        assert_eq!(values, [[1, 2, 3, 4, 0, 0], [2, 4, 6, 8, 10, 12]]);
        assert_eq!(ledgers(state.path()).tokens_by_credential(&name).unwrap()["KEY"], 22);
    }

    #[test]
    fn two_writers_add_up_and_a_torn_file_loses_only_its_end() {
        let (state, name) = (tempfile::tempdir().unwrap(), "job.1".parse().unwrap());
        let flows = ["a", "b"].map(|host| format!("allow - tcp tcp 22 {host}").parse().unwrap());
        let add = |ledgers: &mut Ledgers| {
            for flow in &flows {
                ledgers.add(&name, flow, ONE).unwrap();
            }
            ledgers.save().unwrap();
        };
        [ledgers(state.path()), ledgers(state.path())].iter_mut().for_each(add);
        let file = File::options().write(true).open(state.path().join("flows/job.1.0")).unwrap();
        file.set_len(file.metadata().unwrap().len() - 9).unwrap();
        add(&mut ledgers(state.path()));
        let rows = &read_all_rows(state.path()).unwrap()[&name];
        assert_eq!(flows.each_ref().map(|flow| rows[flow].connections), [3, 2]);
    }

    #[test]
    fn old_sandboxes_make_way_but_not_one_that_is_attached_or_counting() {
        let (state, flow) = (tempfile::tempdir().unwrap(), "allow - dns - 53 a".parse().unwrap());
        fs::write(state.path().join("s1.sandbox"), "").unwrap();
        let mut ledgers = ledgers(state.path());
        for n in 0..1200 {
            let name = format!("s{n}").parse().unwrap();
            ledgers.add(&name, &flow, ONE).and_then(|()| ledgers.save()).unwrap();
            if n > 0 {
                ledgers.close(&name);
            }
        }
        let all = read_all_rows(state.path()).unwrap();
        let kept = ["s0", "s1", "s2", "s1199"].map(|name| all.contains_key(&name.parse().unwrap()));
        assert_eq!(kept, [true, true, false, true]);
        assert!((MAX_KEPT..MAX_KEPT + 64).contains(&all.len()));
    }
}
