//! Plain text on its way past the scanner.
//!
//! It holds back the run of key-like bytes that the text so far ends in, whatever that run spells.
//! An event or a line that has ended therefore passes at once.

use crate::{OnMatch, Pieces, Scanner, Stop};
use bytes::{Buf, Bytes, BytesMut};

pub struct Window {
    on_match: OnMatch,
    held: BytesMut,
    /// How many of those were let go, and stay only so that the rest of a match is seen.
    sent: usize,
    pub has_masked: bool,
}

impl Window {
    pub fn new(on_match: OnMatch) -> Self {
        Self { on_match, held: BytesMut::new(), sent: 0, has_masked: false }
    }

    pub fn is_holding(&self) -> bool {
        self.held.len() > self.sent
    }

    pub fn push(
        &mut self,
        scanner: &Scanner,
        mut chunk: Bytes,
        is_last: bool,
        out: &mut Pieces,
    ) -> Result<(), Stop> {
        let keep_from = |text: &[u8]| {
            if is_last { text.len() } else { scanner.alphabet.open_run(text, scanner.reach) }
        };
        // Most chunks are clean, and can pass without a copy of more than their two ends.
        let stands_alone = is_last || self.held.is_empty() || chunk.len() >= 2 * scanner.reach;
        if stands_alone && self.is_clean_with(scanner, &chunk) {
            self.release(self.held.len(), out);
            self.held.extend_from_slice(&chunk.split_off(keep_from(&chunk)));
            out.extend(Some(chunk).filter(|chunk| !chunk.is_empty()));
            return Ok(());
        }
        self.held.extend_from_slice(&chunk);
        let cut = keep_from(&self.held);
        // Waiting until there is a fair amount to pass on keeps a trickle from being searched anew
        // with each byte.
        let is_at_reach = self.held.len() - cut == scanner.reach;
        if cut == 0 || is_at_reach && cut < scanner.reach {
            return Ok(());
        }
        self.search(scanner)?;
        self.release(cut, out);
        Ok(())
    }

    /// For a stream that has paused: passes on a line that has ended, or a run that is at most a
    /// third of any secret.
    pub fn let_go(&mut self, scanner: &Scanner, out: &mut Pieces) -> Result<(), Stop> {
        if self.held.ends_with(b"\n") || self.held.len() <= scanner.shortest / 3 {
            self.let_all_go(scanner, out)
        } else {
            Ok(())
        }
    }

    /// If that was the start of a secret, the rest of it is still found.
    pub fn let_all_go(&mut self, scanner: &Scanner, out: &mut Pieces) -> Result<(), Stop> {
        if self.is_holding() {
            self.search(scanner)?;
            out.push_back(Bytes::copy_from_slice(&self.held[self.sent..]));
            self.sent = self.held.len();
        }
        Ok(())
    }

    fn is_clean_with(&mut self, scanner: &Scanner, chunk: &[u8]) -> bool {
        let held = self.held.len();
        if held > 0 {
            self.held.extend_from_slice(&chunk[..chunk.len().min(scanner.reach)]);
        }
        let is_clean = !scanner.finds(&self.held) && !scanner.finds(chunk);
        self.held.truncate(held);
        is_clean
    }

    fn search(&mut self, scanner: &Scanner) -> Result<(), Stop> {
        match (scanner.mask(&mut self.held), self.on_match) {
            (true, OnMatch::Stop) => return Err(Stop::Secret),
            (found, _) => self.has_masked |= found,
        }
        Ok(())
    }

    fn release(&mut self, length: usize, out: &mut Pieces) {
        let skipped = length.min(self.sent);
        if length > skipped {
            out.push_back(Bytes::copy_from_slice(&self.held[skipped..length]));
        }
        self.held.advance(length);
        self.sent -= skipped;
    }
}
