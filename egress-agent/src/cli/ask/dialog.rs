//! Shows a question over the worker's screen, and takes the key that answers it.
//!
//! The worker's output waits meanwhile. It can still have made the terminal send it replies, and
//! the person may have typed ahead. So the question appears only once the keyboard has been
//! silent for a moment, and only a single key after such a silence answers it.

use super::{Asker, SharedScreen, screen::Overlay};
use crate::{
    cli::{grants, pending},
    report::{Escaped, question},
};
use anyhow::Result;
use egress_api::Question;
use egress_sys as sys;
use jiff::Timestamp;
use std::{os::fd::BorrowedFd, time::Duration};

const SILENCE: Duration = Duration::from_millis(400);
/// Escape, Ctrl-C, Ctrl-] and `q`.
const CLOSING_KEYS: &[u8] = b"\x1b\x03\x1dq";

struct Keyboard<'f> {
    input: BorrowedFd<'f>,
    /// The question closes when one of these is readable.
    interruptions: [BorrowedFd<'f>; 2],
}

enum Event {
    Silence,
    Key(u8),
    /// More than one key at once.
    Noise,
    Closed,
}

impl Asker {
    /// Puts each question that waits. Returns false if there was none.
    pub fn converse(
        &self,
        input: BorrowedFd,
        screen: &SharedScreen,
        interruptions: [BorrowedFd; 2],
    ) -> bool {
        let mut waiting = self.waiting();
        if waiting.is_empty() {
            return false;
        }
        let (keyboard, mut screen, mut last) =
            (Keyboard { input, interruptions }, sys::lock(screen), None);
        let mut overlay = screen.overlay();
        while !waiting.is_empty() || matches!(last, Some(Err(_))) {
            let (Ok(said) | Err(said)) = last.unwrap_or(Ok(String::new()));
            last = self
                .put(&waiting, &said, &keyboard, &mut overlay)
                .map(|outcome| outcome.map_err(|error| format!("{error:#}")));
            if last.is_none() {
                break;
            }
            waiting = self.waiting();
        }
        true
    }

    /// Puts the first of `waiting`, beneath what was `said` of the last. Returns `None` if it is closed with no answer.
    fn put(
        &self,
        waiting: &[Question],
        said: &str,
        keyboard: &Keyboard,
        overlay: &mut Overlay,
    ) -> Option<Result<String>> {
        // The keys come a moment after the question, so that one that is held down answers only once.
        let (mut is_shown, mut is_armed) = (false, false);
        overlay.show(&[]);
        loop {
            match (keyboard.next(), waiting.first()) {
                (Event::Silence, Some(asked)) if asked.until <= Timestamp::now() => {
                    return Some(Ok(String::new()));
                }
                (Event::Silence, _) => {
                    (is_shown, is_armed) = (true, is_shown);
                    overlay.show(&self.text(waiting, said, is_armed));
                }
                (Event::Key(key), Some(asked))
                    if is_armed && let Some(outcome) = self.answer(asked, key) =>
                {
                    return Some(outcome);
                }
                (Event::Key(key), _) if CLOSING_KEYS.contains(&key) => return None,
                (Event::Key(_) | Event::Noise, _) => is_armed = false,
                (Event::Closed, _) => return None,
            }
        }
    }

    /// Returns `None` if `key` is no answer.
    fn answer(&self, asked: &Question, key: u8) -> Option<Result<String>> {
        let save_in = self.save_in.as_deref().filter(|_| key == b's');
        let answer = pending::answer_of(if save_in.is_some() { 'y' } else { key.into() })?;
        let file = save_in.map(grants::open_for_saving).transpose();
        Some(file.and_then(|file| {
            pending::answer(&self.client, asked.id.clone(), answer, file.as_ref())
        }))
    }

    fn text(&self, waiting: &[Question], said: &str, is_armed: bool) -> Vec<String> {
        let mut lines = vec![Escaped(said).to_string()];
        if let Some(asked) = waiting.first() {
            lines.extend([
                format!("egress: may the job send this? (1 of {})", waiting.len()),
                String::new(),
            ]);
            lines.extend(question::lines(asked, Timestamp::now()));
            if !is_armed {
                return lines;
            }
            lines.extend([String::new(), pending::KEYS.into()]);
            let path = self.save_in.as_ref().map(|path| path.to_string_lossy());
            lines.extend(path.map(|path| format!("s allow, and save in {}", Escaped(&path))));
        }
        lines.push("Esc back to the job".into());
        lines
    }
}

impl Keyboard<'_> {
    fn next(&self) -> Event {
        let ([first, second], mut keys) = (self.interruptions, [0; 4096]);
        match sys::wait_readable([self.input, first, second], Some(SILENCE)) {
            Ok([false, false, false]) => Event::Silence,
            Ok([true, false, false]) => match rustix::io::read(self.input, &mut keys) {
                Ok(1) => Event::Key(keys[0]),
                Ok(2..) => Event::Noise,
                _ => Event::Closed,
            },
            _ => Event::Closed,
        }
    }
}
