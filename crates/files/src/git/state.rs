//! The plain files in which git notes a merge, a rebase or the like that is under way.

use super::ids;
use std::{collections::HashMap, path::Path};

pub const MAX_BYTES: u64 = 64 << 20;

/// Each worktree has its own of these files and directories.
pub const OF_WORKTREE: [&str; 18] = [
    "AUTO_MERGE",
    "BISECT_EXPECTED_REV",
    "BISECT_HEAD",
    "BISECT_LOG",
    "BISECT_START",
    "BISECT_TERMS",
    "CHERRY_PICK_HEAD",
    "FETCH_HEAD",
    "MERGE_AUTOSTASH",
    "MERGE_HEAD",
    "MERGE_MODE",
    "MERGE_MSG",
    "ORIG_HEAD",
    "REBASE_HEAD",
    "REVERT_HEAD",
    "SQUASH_MSG",
    "rebase-merge",
    "sequencer",
];

/// The same goes for these, which hold no object's name.
pub const OF_WORKTREE_TEXTS: [&str; 6] = [
    "BISECT_ANCESTORS_OK",
    "BISECT_FIRST_PARENT",
    "BISECT_NAMES",
    "info/sparse-checkout",
    "locked",
    "rebase-apply",
];

/// What the host may have of such a file. `None` for one that would choose a program or its options.
pub fn harmless_part(name: &Path, text: &[u8]) -> Option<Vec<u8>> {
    let lines = || text.split_inclusive(|byte| *byte == b'\n');
    let name = name.file_name()?.to_str()?;
    match name {
        "strategy" | "strategy_opts" | "gpg_sign_opt" => None,
        // Older versions of git give these paths to a shell.
        "BISECT_NAMES" if text.iter().any(|byte| b"$`;&|<>()".contains(byte)) => Some(b"\n".into()),
        "apply-opt" if text.trim_ascii().is_empty() => Some(text.into()),
        "apply-opt" => Some(b"\n".into()),
        "opts" => {
            let chooses = |line: &[u8]| {
                [&b"strategy"[..], b"gpg", b"include"]
                    .iter()
                    .any(|word| memchr::memmem::find(&line.to_ascii_lowercase(), word).is_some())
            };
            Some(lines().filter(|line| !chooses(line)).collect::<Vec<_>>().concat())
        }
        // A step that is rescheduled comes from `done`, and `--edit-todo` restores the backup.
        "todo" | "done" | "git-rebase-todo" | "git-rebase-todo.backup" => {
            let runs = |line: &[u8]| {
                let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
                words.next().is_some_and(|word| word == b"x" || word.starts_with(b"exec"))
            };
            Some(lines().filter(|line| !runs(line)).collect::<Vec<_>>().concat())
        }
        _ => Some(text.into()),
    }
}

/// The whole lines of `after` that neither of `known` has as often, if they start with an object's
/// name. A log has the same line twice if git did the same twice in a second.
pub fn new_lines(known: [&[u8]; 2], after: &[u8]) -> Vec<u8> {
    let lines = |text| <[u8]>::split_inclusive(text, |byte| *byte == b'\n');
    let mut counts = HashMap::<&[u8], [usize; 3]>::new();
    for (side, text) in known.into_iter().enumerate() {
        lines(text).for_each(|line| counts.entry(line).or_default()[side] += 1);
    }
    let mut is_new = |line| {
        let [first, second, seen] = counts.entry(line).or_default();
        *seen += 1;
        *seen > *first.max(second)
    };
    let names_object = |line: &[u8]| {
        line.split(u8::is_ascii_whitespace).next().and_then(ids::ObjectId::from_hex).is_some()
    };
    let new =
        lines(after).filter(|line| line.ends_with(b"\n") && names_object(line) && is_new(*line));
    new.collect::<Vec<_>>().concat()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_that_a_log_has_twice_is_carried_twice() {
        let line = format!("{} reset\n", "a".repeat(40));
        let [once, thrice] = [1, 3].map(|times| line.repeat(times).into_bytes());
        assert_eq!(super::new_lines([&once, &once], &thrice), line.repeat(2).as_bytes());
        assert_eq!(super::new_lines([&once, &thrice], &thrice), b"");
    }
}
