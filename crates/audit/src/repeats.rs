//! Merges the repeats of a denial. The first is logged at once, and the rest as one line with a count.

use foldhash::HashMap;
use memchr::memmem;
use std::{
    io::Write,
    ops::Range,
    time::{Duration, Instant},
};

const WINDOW: Duration = Duration::from_secs(10);
/// Past this, further denials are logged one by one.
const MAX_BYTES: usize = 4 << 20;
/// What an entry takes besides its text.
const OVERHEAD_BYTES: usize = 128;

#[derive(Default)]
pub struct Repeats {
    /// By the part of a line that repeats have in common.
    held: HashMap<Box<[u8]>, Merged>,
    bytes: usize,
    due: Option<Instant>,
    numbered: usize,
    has_changed: bool,
}

#[derive(Default)]
struct Merged {
    count: u64,
    latest: Vec<u8>,
    /// Tells it from the others, from its first repeat until the next release.
    number: Option<usize>,
    has_changed: bool,
}

impl Repeats {
    /// `line` stands for `count` denials, and does not say so yet.
    pub fn add(&mut self, line: &[u8], count: u64, now: Instant, out: &mut Vec<u8>) {
        let key = &line[common_part(line)];
        if let Some(held) = self.held.get_mut(key) {
            held.count = held.count.saturating_add(count);
            (held.has_changed, self.has_changed) = (true, true);
            return line.clone_into(&mut held.latest);
        }
        if self.bytes < MAX_BYTES {
            self.bytes += size(key);
            self.held.insert(key.into(), Merged::default());
            self.due.get_or_insert(now + WINDOW);
        }
        write_counted(line, count, out);
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Hands `each` the line that a release would write, for each denial that has repeated since the
    /// last call. The number tells which earlier line it replaces.
    pub fn take_changes(&mut self, mut each: impl FnMut(usize, &[u8])) {
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        let mut line = Vec::new();
        for held in self.held.values_mut().filter(|held| held.has_changed) {
            self.numbered += usize::from(held.number.is_none());
            held.has_changed = false;
            line.clear();
            write_counted(&held.latest, held.count, &mut line);
            each(*held.number.get_or_insert(self.numbered), &line);
        }
    }

    /// Writes what is held. A denial that is still repeating goes on being merged.
    pub fn release(&mut self, now: Instant, out: &mut Vec<u8>) {
        self.held.retain(|_, held| held.count > 0);
        let mut released: Vec<_> = self.held.values_mut().map(std::mem::take).collect();
        // A line starts with its time.
        released.sort_by(|a, b| a.latest.cmp(&b.latest));
        for held in &released {
            write_counted(&held.latest, held.count, out);
        }
        self.bytes = self.held.keys().map(|key| size(key)).sum();
        self.due = (!self.held.is_empty()).then(|| now + WINDOW);
    }

    /// The same, and the next of any denial is logged at once.
    pub fn end(&mut self, now: Instant, out: &mut Vec<u8>) {
        self.release(now, out);
        *self = Self::default();
    }
}

/// All but the time, which comes first, and the duration and process ID, which come last. A quote
/// within a value is escaped, so no text of a worker's can pass for one of these keys.
fn common_part(line: &[u8]) -> Range<usize> {
    let start = memchr::memchr(b',', line).unwrap_or(0);
    let find = |key: &[u8]| memmem::find(&line[start..], key).map(|at| start + at);
    start..find(b",\"duration_ms\":").or_else(|| find(b",\"pid\":")).unwrap_or(line.len())
}

fn size(key: &[u8]) -> usize {
    2 * key.len() + OVERHEAD_BYTES
}

fn write_counted(line: &[u8], count: u64, out: &mut Vec<u8>) {
    match line.strip_suffix(b"}\n").filter(|_| count > 1) {
        Some(open) => {
            out.extend_from_slice(open);
            // Writing to memory cannot fail.
            let _ = writeln!(out, ",\"count\":{count}}}");
        }
        None => out.extend_from_slice(line),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_add_up_whatever_is_merged_and_memory_stays_bounded() {
        let (mut repeats, now, mut out) = (Repeats::default(), Instant::now(), Vec::new());
        for n in 0..100_000 {
            let host = if n % 2 == 0 { 0 } else { n };
            let line = format!("{{\"time\":\"{n}\",\"host\":\"h{host}\",\"pid\":{n}}}\n");
            repeats.add(line.as_bytes(), 1, now, &mut out);
        }
        assert!(repeats.bytes < MAX_BYTES + 1024);
        repeats.release(now, &mut out);
        let text = String::from_utf8(out).unwrap();
        assert_eq!(text.lines().count(), 50_002);
        assert!(
            text.ends_with("{\"time\":\"99998\",\"host\":\"h0\",\"pid\":99998,\"count\":49999}\n")
        );
    }
}
