//! One message, which may be compressed or hold compressed files, on its way past the scanner.

use crate::{
    Content, OnMatch, Pieces, Scanner, Stop,
    coding::FileFinder,
    memory_budget::InflationLimit,
    packed::{Outcome, Packed},
    window::Window,
};
use bytes::Bytes;

pub struct MessageFilter {
    /// The bytes as they are. A compressed stream has room for plain text too.
    window: Window,
    content: Content,
    /// Whether the window passes bytes at once, and only stops the rest of a match.
    holds_nothing: bool,
    /// What has passed the window, and has not yet been unpacked or searched for files.
    input: Pieces,
    is_last: bool,
    is_busy: bool,
    finder: FileFinder,
    packed: Option<Box<Packed>>,
    budget: InflationLimit,
}

impl MessageFilter {
    pub fn new(content: Content, on_match: OnMatch, budget: InflationLimit) -> Self {
        let is_coded = matches!(content, Content::Coded(_) | Content::Claimed(_));
        Self {
            window: Window::new(if is_coded { OnMatch::Stop } else { on_match }),
            content,
            // An event of a compressed response may end in any byte, and must not wait for the next.
            holds_nothing: is_coded && on_match == OnMatch::Mask,
            input: Pieces::new(),
            is_last: false,
            is_busy: false,
            finder: FileFinder::default(),
            packed: None,
            budget,
        }
    }

    pub fn has_masked(&self) -> bool {
        self.window.has_masked
    }

    /// Whether it ran out of its turn, and must be resumed before it is given more.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn has_ended(&self) -> bool {
        self.is_last && !self.is_busy
    }

    pub fn is_unpacking(&self) -> bool {
        self.packed.is_some()
    }

    pub fn is_holding(&self) -> bool {
        self.window.is_holding() || self.packed.as_ref().is_some_and(|one| one.text.is_holding())
    }

    pub fn push(
        &mut self,
        scanner: &Scanner,
        chunk: Bytes,
        is_last: bool,
        out: &mut Pieces,
    ) -> Result<(), Stop> {
        self.is_last = is_last;
        self.window.push(scanner, chunk, is_last, &mut self.input)?;
        if self.holds_nothing {
            self.window.let_all_go(scanner, &mut self.input)?;
        }
        self.resume(scanner, out)
    }

    /// See [`Window::let_go`].
    pub fn let_go(&mut self, scanner: &Scanner, out: &mut Pieces) -> Result<(), Stop> {
        self.window.let_go(scanner, &mut self.input)?;
        if let Some(packed) = &mut self.packed {
            packed.let_go(scanner)?;
        }
        self.resume(scanner, out)
    }

    pub fn resume(&mut self, scanner: &Scanner, out: &mut Pieces) -> Result<(), Stop> {
        self.is_busy = false;
        loop {
            if let Some(packed) = &mut self.packed {
                match packed.run(scanner, &mut self.input, self.is_last, out)? {
                    Outcome::Ended => {
                        (self.packed, self.content) = (None, Content::Unstated);
                        self.holds_nothing = false;
                    }
                    outcome => {
                        self.is_busy = outcome == Outcome::OutOfTurn;
                        return Ok(());
                    }
                }
            }
            let Some(mut piece) = self.input.pop_front() else { return Ok(()) };
            let (coding, magic) = match self.content {
                Content::Coded(coding) | Content::Claimed(coding) => (coding, &[][..]),
                Content::Unstated if let Some(start) = self.finder.find(&piece) => {
                    out.push_back(piece.split_to(start.end));
                    (start.coding, start.magic)
                }
                Content::Unstated | Content::Plain => {
                    out.push_back(piece);
                    continue;
                }
            };
            self.input.push_front(piece);
            let must_be_valid = matches!(self.content, Content::Coded(_));
            self.packed = Some(Packed::new(coding, magic, must_be_valid, &self.budget).into());
        }
    }
}
