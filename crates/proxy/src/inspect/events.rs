//! Where the events of a stream end, and what each holds. No I/O.

/// Finds the ends of server-sent events, whose lines end in CR, LF or both.
#[derive(Default)]
pub struct EventEnds {
    /// How much of the current event has been looked at.
    scanned: usize,
    is_within_line: bool,
    follows_cr: bool,
}

impl EventEnds {
    /// Returns the length of the event that `text` starts with, if all of it is there. Until then,
    /// each call must bring the same text or more.
    pub fn find(&mut self, text: &[u8]) -> Option<usize> {
        while let Some(offset) = memchr::memchr2(b'\r', b'\n', &text[self.scanned..]) {
            let at = self.scanned + offset;
            let is_end_of_crlf = self.follows_cr && offset == 0 && text[at] == b'\n';
            let is_blank = offset == 0 && !self.is_within_line && !is_end_of_crlf;
            let is_crlf = text[at..].starts_with(b"\r\n");
            self.scanned = at + 1 + usize::from(is_crlf);
            (self.is_within_line, self.follows_cr) = (false, text[at] == b'\r' && !is_crlf);
            if is_blank {
                return Some(std::mem::take(&mut self.scanned));
            }
        }
        if self.scanned < text.len() {
            (self.scanned, self.is_within_line, self.follows_cr) = (text.len(), true, false);
        }
        None
    }
}

fn lines(event: &[u8]) -> impl Iterator<Item = &[u8]> {
    event.split(|byte| matches!(byte, b'\r' | b'\n')).filter(|line| !line.is_empty())
}

/// Returns the event's data, as JSON would read it.
pub fn data(event: &[u8]) -> Vec<u8> {
    Vec::from_iter(lines(event).filter_map(|line| line.strip_prefix(b"data:"))).join(&b' ')
}

/// Returns the event with other data, which must be one line.
pub fn with_data(event: &[u8], data: &[u8]) -> Vec<u8> {
    let others = lines(event).filter(|line| !line.starts_with(b"data:"));
    let mut pieces: Vec<_> = others.flat_map(|line| [line, b"\n"]).collect();
    pieces.extend([b"data: ", data.trim_ascii(), b"\n\n"]);
    pieces.concat()
}

/// Returns the length of the AWS event that `bytes` start with, and its payload, if all of it is there.
pub fn aws_event(bytes: &[u8]) -> Option<(usize, &[u8])> {
    /// Two lengths and a checksum come before the headers, and a checksum after the payload.
    const PRELUDE_BYTES: usize = 12;
    const CHECKSUM_BYTES: usize = 4;
    let [length, headers] = bytes.as_chunks().0.first_chunk()?.map(u32::from_be_bytes);
    let event = bytes.get(..(length as usize).max(PRELUDE_BYTES))?;
    let payload = event.get(PRELUDE_BYTES + headers as usize..event.len() - CHECKSUM_BYTES);
    Some((event.len(), payload.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_however_their_lines_end_and_their_bytes_arrive() {
        for ending in ["\n", "\r\n", "\r"] {
            let stream =
                ": hello\n\nid: 1\ndata: [1,\ndata:2]\n\ndata: 3\n\n".replace('\n', ending);
            for size in 1..stream.len() {
                let (mut ends, mut pending, mut found) =
                    (EventEnds::default(), Vec::new(), Vec::new());
                for piece in stream.as_bytes().chunks(size) {
                    pending.extend_from_slice(piece);
                    while let Some(length) = ends.find(&pending) {
                        found.push(
                            String::from_utf8(data(pending.drain(..length).as_slice())).unwrap(),
                        );
                    }
                }
                assert_eq!(found, ["", " [1, 2]", " 3"], "{ending:?} {size}");
            }
        }
    }
}
