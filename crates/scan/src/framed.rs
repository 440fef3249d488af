//! A stream of frames on its way past the scanner. The payloads of each message go through a gate
//! of their own, and come out with the headers back in their places.

use crate::{
    Content, Framing, OnMatch, Pieces, Scanner, Stop, framing::Frame,
    memory_budget::InflationLimit, message_filter::MessageFilter,
};
use bytes::{Buf, Bytes};
use std::collections::VecDeque;

/// Behind one frame whose end is held back. It takes frames of a byte or none to get there.
const MAX_WAITING_FRAMES: usize = 1 << 15;

pub struct Framed {
    framing: Framing,
    content: Content,
    on_match: OnMatch,
    budget: InflationLimit,
    /// What is left of the last chunk, if the turn ended first.
    input: Bytes,
    is_last: bool,
    is_busy: bool,
    has_closed: bool,
    header: Vec<u8>,
    /// The frame that is being read, with what is left of its length.
    frame: Option<Frame>,
    /// Of the message that is being read.
    message_filter: Option<MessageFilter>,
    /// The payload so far of a frame that stands apart.
    apart: Vec<u8>,
    waiting: VecDeque<Waiting>,
    clean: Pieces,
    pub has_masked: bool,
}

/// What is still to be passed on of a frame.
struct Waiting {
    header: Bytes,
    length: u64,
    key: [u8; 4],
}

impl Framed {
    pub fn new(
        framing: Framing,
        content: Content,
        on_match: OnMatch,
        budget: InflationLimit,
    ) -> Self {
        Self {
            framing,
            content,
            on_match,
            budget,
            input: Bytes::new(),
            is_last: false,
            is_busy: false,
            has_closed: false,
            header: Vec::new(),
            frame: None,
            message_filter: None,
            apart: Vec::new(),
            waiting: VecDeque::new(),
            clean: Pieces::new(),
            has_masked: false,
        }
    }

    /// Whether another frame could follow what has been passed on.
    pub fn is_between_frames(&self) -> bool {
        self.waiting.is_empty() && !self.has_closed
    }

    /// Whether it ran out of its turn, and must be resumed before it is given more.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn push(
        &mut self,
        scanner: &Scanner,
        chunk: Bytes,
        is_last: bool,
        out: &mut Pieces,
    ) -> Result<(), Stop> {
        (self.input, self.is_last) = (chunk, is_last);
        self.resume(scanner, out)
    }

    pub fn resume(&mut self, scanner: &Scanner, out: &mut Pieces) -> Result<(), Stop> {
        self.is_busy = true;
        while !self.budget.is_spent() {
            if let Some(message_filter) =
                self.message_filter.as_mut().filter(|message_filter| message_filter.is_busy())
            {
                message_filter.resume(scanner, &mut self.clean)?;
                self.check_gate();
            } else if let Some(frame) =
                self.frame.take_if(|frame| frame.length == 0 || !self.input.is_empty())
            {
                self.read_payload(scanner, frame)?;
            } else if !self.input.is_empty() {
                let byte = self.input.get_u8();
                self.read_header(scanner, byte)?;
                continue;
            } else if !self.is_last {
                self.is_busy = false;
                break;
            } else if let Some(cut) = self.frame.take_if(|frame| frame.stands_apart) {
                self.finish_apart(scanner, cut.key)?;
            } else if self.message_filter.is_some() {
                self.search(scanner, None, Bytes::new(), true)?;
            } else {
                self.pass_on(out);
                // The stream broke off in a header. That is for its reader to complain of.
                out.push_back(self.checked_header(scanner)?);
                self.is_busy = false;
                break;
            }
            self.pass_on(out);
        }
        Ok(())
    }

    fn read_header(&mut self, scanner: &Scanner, byte: u8) -> Result<(), Stop> {
        self.header.push(byte);
        let Some(frame) = self.framing.parse(&self.header)? else { return Ok(()) };
        if self.waiting.len() >= MAX_WAITING_FRAMES {
            return Err(Stop::Framing);
        }
        self.has_closed |= frame.closes;
        if frame.is_trailer {
            self.search(scanner, None, Bytes::new(), true)?;
        }
        if frame.header_is_text {
            let header = self.checked_header(scanner)?;
            let length = frame.length.saturating_add(header.len() as u64);
            self.waiting.push_back(Waiting { header: Bytes::new(), length, key: frame.key });
            self.search(scanner, frame.content, header, false)?;
        } else if !frame.stands_apart {
            let header = self.checked_header(scanner)?;
            self.waiting.push_back(Waiting { header, length: frame.length, key: frame.key });
        }
        self.frame = Some(frame);
        Ok(())
    }

    fn read_payload(&mut self, scanner: &Scanner, mut frame: Frame) -> Result<(), Stop> {
        let piece = self.input.split_to(frame.length.min(self.input.len() as u64) as usize);
        frame.length -= piece.len() as u64;
        if !frame.stands_apart {
            let is_last = frame.length == 0 && frame.ends_message;
            self.search(scanner, frame.content, xor(piece, &mut frame.key), is_last)?;
        } else {
            self.apart.extend_from_slice(&piece);
            if frame.length == 0 {
                self.finish_apart(scanner, frame.key)?;
            }
        }
        self.frame = Some(frame).filter(|frame| frame.length > 0);
        Ok(())
    }

    fn finish_apart(&mut self, scanner: &Scanner, key: [u8; 4]) -> Result<(), Stop> {
        let mut text = xor(std::mem::take(&mut self.apart).into(), &mut { key }).to_vec();
        match (scanner.mask(&mut text), self.on_match) {
            (true, OnMatch::Stop) => return Err(Stop::Secret),
            (found, _) => self.has_masked |= found,
        }
        self.header.extend_from_slice(&xor(text.into(), &mut { key }));
        let header = std::mem::take(&mut self.header).into();
        self.waiting.push_back(Waiting { header, length: 0, key });
        Ok(())
    }

    fn checked_header(&mut self, scanner: &Scanner) -> Result<Bytes, Stop> {
        if scanner.finds(&self.header) {
            return Err(Stop::Secret);
        }
        Ok(std::mem::take(&mut self.header).into())
    }

    fn search(
        &mut self,
        scanner: &Scanner,
        content: Option<Content>,
        piece: Bytes,
        is_last: bool,
    ) -> Result<(), Stop> {
        let start = || {
            MessageFilter::new(content.unwrap_or(self.content), self.on_match, self.budget.clone())
        };
        let message_filter = self.message_filter.get_or_insert_with(start);
        message_filter.push(scanner, piece, is_last, &mut self.clean)?;
        self.check_gate();
        Ok(())
    }

    fn check_gate(&mut self) {
        self.has_masked |= self.message_filter.as_ref().is_some_and(MessageFilter::has_masked);
        self.message_filter.take_if(|message_filter| message_filter.has_ended());
    }

    fn pass_on(&mut self, out: &mut Pieces) {
        while let Some(frame) = self.waiting.front_mut() {
            out.extend(Some(std::mem::take(&mut frame.header)).filter(|header| !header.is_empty()));
            if frame.length == 0 {
                self.waiting.pop_front();
                continue;
            }
            let Some(clean) = self.clean.front_mut() else { return };
            let piece = clean.split_to(frame.length.min(clean.len() as u64) as usize);
            frame.length -= piece.len() as u64;
            out.push_back(xor(piece, &mut frame.key));
            self.clean.pop_front_if(|clean| clean.is_empty());
        }
    }
}

/// Leaves `key` turned so that it fits the bytes that come next.
fn xor(piece: Bytes, key: &mut [u8; 4]) -> Bytes {
    if *key == [0; 4] {
        return piece;
    }
    let mut bytes = Vec::from(piece);
    let (words, rest) = bytes.as_chunks_mut::<4>();
    let whole_key = u32::from_ne_bytes(*key);
    for word in words.iter_mut() {
        *word = (u32::from_ne_bytes(*word) ^ whole_key).to_ne_bytes();
    }
    rest.iter_mut().zip(*key).for_each(|(byte, key)| *byte ^= key);
    key.rotate_left(rest.len());
    bytes.into()
}
