//! A request to `git-upload-pack`, in any version of the protocol.

use super::is_name;

/// Of names and options, which a worker can fill as it likes. The head of a GET has as much room.
const MAX_FREE_BYTES: usize = 64 << 10;

pub fn is_fetch(mut body: &[u8]) -> bool {
    let mut free_bytes = 0;
    loop {
        let Some((line, rest)) = split_packet(body) else { return false };
        let Some(free) = line.map_or(Some(""), free_text) else { return false };
        (free_bytes, body) = (free_bytes + free.len(), rest);
        if body.is_empty() || free_bytes > MAX_FREE_BYTES {
            return free_bytes <= MAX_FREE_BYTES;
        }
    }
}

/// The first packet's line, or `None` for a flush or a delimiter, and what follows it.
fn split_packet(body: &[u8]) -> Option<(Option<&str>, &[u8])> {
    let digits = body.get(..4).filter(|digits| digits.iter().all(u8::is_ascii_hexdigit))?;
    match usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()? {
        0 | 1 => Some((None, &body[4..])),
        length => {
            let line = str::from_utf8(body.get(4..length)?).ok()?;
            Some((Some(line.strip_suffix('\n').unwrap_or(line)), &body[length..]))
        }
    }
}

/// The part of a line that no grammar fixes. `None` if a fetch has no such line.
fn free_text(line: &str) -> Option<&str> {
    let (word, value) = line.split_once([' ', '=']).unwrap_or((line, ""));
    let free = match (word, value) {
        // The client's capabilities follow the first `want`.
        ("want" | "have" | "shallow" | "oid", _) => {
            let (id, capabilities) = value.split_once(' ').unwrap_or((value, ""));
            (matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
                .then_some(capabilities)?
        }
        ("command", "bundle-uri" | "fetch" | "ls-refs" | "object-info") => "",
        (
            "deepen-relative" | "done" | "include-tag" | "no-progress" | "ofs-delta" | "peel"
            | "sideband-all" | "size" | "symrefs" | "thin-pack" | "unborn" | "wait-for-done",
            "",
        ) => "",
        (
            "agent" | "deepen" | "deepen-not" | "deepen-since" | "filter" | "object-format"
            | "packfile-uris" | "promisor-remote" | "ref-prefix" | "server-option" | "session-id"
            | "want-ref",
            _,
        ) => value,
        _ => return None,
    };
    is_name(free).then_some(free)
}
