//! A stream of frames on its way past the scanner. The payloads of each message go through a gate
//! of their own, and come out with the headers back in their places.

use crate::{
    Content, Framing, OnMatch, Pieces, Scanner, Stop, framing::Frame, gate::Gate, room::Budget,
};
use bytes::{Buf, Bytes};
use std::collections::VecDeque;

/// Behind one frame whose end is held back. It takes frames of a byte or none to get there.
const MAX_WAITING_FRAMES: usize = 1 << 15;

pub struct Framed {
    framing: Framing,
    content: Content,
    on_match: OnMatch,
    budget: Budget,
    header: Vec<u8>,
    /// The frame that is being read, with what is left of its length.
    frame: Option<Frame>,
    /// Of the message that is being read.
    gate: Option<Gate>,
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
    pub fn new(framing: Framing, content: Content, on_match: OnMatch, budget: Budget) -> Self {
        Self {
            framing,
            content,
            on_match,
            budget,
            header: Vec::new(),
            frame: None,
            gate: None,
            apart: Vec::new(),
            waiting: VecDeque::new(),
            clean: Pieces::new(),
            has_masked: false,
        }
    }

    pub fn is_between_frames(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn push(
        &mut self,
        scanner: &Scanner,
        mut chunk: Bytes,
        is_last: bool,
        out: &mut Pieces,
    ) -> Result<(), Stop> {
        loop {
            match self.frame.take() {
                Some(frame) if frame.length == 0 || !chunk.is_empty() => {
                    self.read_payload(scanner, frame, &mut chunk)?;
                    self.pass_on(out);
                }
                None if !chunk.is_empty() => self.read_header(scanner, chunk.get_u8())?,
                frame => {
                    self.frame = frame;
                    break;
                }
            }
        }
        if is_last {
            if let Some(cut) = self.frame.take_if(|frame| frame.stands_apart) {
                self.finish_apart(scanner, cut.key)?;
            }
            self.search(scanner, None, Bytes::new(), true)?;
            self.pass_on(out);
            // The stream broke off in a header. That is for its reader to complain of.
            let rest = self.checked_header(scanner)?;
            out.push_back(rest);
        }
        Ok(())
    }

    fn read_header(&mut self, scanner: &Scanner, byte: u8) -> Result<(), Stop> {
        self.header.push(byte);
        let Some(frame) = self.framing.parse(&self.header)? else { return Ok(()) };
        if self.waiting.len() >= MAX_WAITING_FRAMES {
            return Err(Stop::Framing);
        }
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

    fn read_payload(
        &mut self,
        scanner: &Scanner,
        mut frame: Frame,
        chunk: &mut Bytes,
    ) -> Result<(), Stop> {
        let piece = chunk.split_to(frame.length.min(chunk.len() as u64) as usize);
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
        let start =
            || Gate::new(content.unwrap_or(self.content), self.on_match, self.budget.clone());
        let gate = self.gate.get_or_insert_with(start);
        gate.push(scanner, piece, is_last, &mut self.clean)?;
        self.has_masked |= gate.window.has_masked;
        self.gate.take_if(|_| is_last);
        Ok(())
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
    words.iter_mut().for_each(|word| *word = (u32::from_ne_bytes(*word) ^ whole_key).to_ne_bytes());
    rest.iter_mut().zip(*key).for_each(|(byte, key)| *byte ^= key);
    key.rotate_left(rest.len());
    bytes.into()
}
