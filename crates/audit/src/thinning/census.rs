//! Whose lines a file of the log holds, and how many bytes of each class.

use super::RECORDS_DROPPED;
use foldhash::HashMap;
use memchr::memmem::Finder;
use std::sync::LazyLock;

/// The time, the sandbox, the kind and the verdict are within this much of a line's start.
const HEAD_BYTES: usize = 256;

/// A flood of one class cannot push out the first records of another.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Denial,
    /// A write, or a request that carried a key.
    Write,
    Other,
    /// It stands for records that were dropped earlier.
    Summary,
}

/// For each [`Class`].
pub type Bytes = [u64; 4];

/// What one sandbox has in one file.
pub struct Share {
    /// Empty for the node's own records, and for lines that are no record.
    pub sandbox: Box<str>,
    /// It begins with a `start` or an `attach`, and so is not the sandbox that had this name before.
    pub is_new: bool,
    pub bytes: Bytes,
    /// Where its last line ends.
    pub end: u64,
}

#[derive(Default)]
pub struct Census {
    /// In the order of their first lines.
    pub shares: Vec<Share>,
    /// The latest share of each name.
    by_name: HashMap<Box<str>, usize>,
    pub bytes: u64,
}

/// A quote within a value is escaped, so no text of a worker's can pass for one of these.
struct Marks {
    sandbox: Finder<'static>,
    denial: Finder<'static>,
    writes: [Finder<'static>; 2],
    event: Finder<'static>,
}

static MARKS: LazyLock<Marks> = LazyLock::new(|| Marks {
    sandbox: Finder::new(r#","sandbox":""#),
    denial: Finder::new(r#","verdict":"deny""#),
    writes: [r#","list":"write""#, r#","credential":""#].map(Finder::new),
    event: Finder::new(r#","event":""#),
});

impl Census {
    /// Takes the file's next line, without its line break. Returns its share's index and its class.
    pub fn add(&mut self, line: &[u8]) -> (usize, Class) {
        let head = &line[..line.len().min(HEAD_BYTES)];
        let (sandbox, event) = (value_after(&MARKS.sandbox, head), value_after(&MARKS.event, line));
        let class = match event {
            RECORDS_DROPPED => Class::Summary,
            _ if MARKS.denial.find(head).is_some() => Class::Denial,
            "" if MARKS.writes.iter().any(|mark| mark.find(line).is_some()) => Class::Write,
            _ => Class::Other,
        };
        let is_new = matches!(event, "start" | "attach");
        let index = self.by_name.get(sandbox).copied().filter(|_| !is_new).unwrap_or_else(|| {
            self.by_name.insert(sandbox.into(), self.shares.len());
            self.shares.push(Share { sandbox: sandbox.into(), is_new, bytes: [0; 4], end: 0 });
            self.shares.len() - 1
        });
        self.bytes += line.len() as u64 + 1;
        self.shares[index].bytes[class as usize] += line.len() as u64 + 1;
        self.shares[index].end = self.bytes;
        (index, class)
    }
}

/// Empty if there is none. Searching a line is far quicker than parsing it.
fn value_after<'l>(key: &Finder, line: &'l [u8]) -> &'l str {
    let rest = key.find(line).map_or(&b""[..], |at| &line[at + key.needle().len()..]);
    let value = memchr::memchr(b'"', rest).and_then(|end| str::from_utf8(&rest[..end]).ok());
    value.unwrap_or_default()
}
