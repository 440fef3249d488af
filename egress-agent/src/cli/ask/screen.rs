//! The caller's screen, with a copy of what the worker has drawn there, so that it can be drawn again.

use crate::cli::streams::write_all;
use anstyle::{Ansi256Color, Effects, RgbColor, Style};
use anyhow::{Result, anyhow};
use avt::{ScreenKind, ansi::ParserState};
use rustix::{
    io::Errno,
    termios::{self, LocalModes},
};
use std::{
    fmt::Write,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex},
};

/// Saves the cursor with its colours and character set, and restores them.
const SAVE: &str = "\x1b7";
const RESTORE: &str = "\x1b8";
/// Undoes what would hide or garble text: colours, another character set, and an origin within margins.
const PLAIN: &str = "\x1b[m\x1b(B\x0f\x1b[?6l";
/// Ends a sequence or a synchronised update that the worker has left unfinished.
const INTERRUPT: &str = "\x18\x1b\\\x1b[?2026l";
const MAX_SIDE: u16 = 1000;

pub type SharedScreen = Arc<Mutex<Screen>>;

pub struct Screen {
    /// The keys that are typed come to egress.
    pub has_keyboard: bool,
    output: OwnedFd,
    /// The worker's terminal.
    pty: OwnedFd,
    decoder: utf8parse::Parser,
    parser: avt::Parser,
    copy: avt::Terminal,
    is_within_character: bool,
    has_banner: bool,
}

/// The screen while egress has it. The worker's comes back when this is dropped.
pub struct Overlay<'s>(&'s mut Screen);

#[derive(Default)]
struct Decoded(String);

impl Screen {
    pub fn new(output: &OwnedFd, pty: &OwnedFd) -> Result<SharedScreen> {
        Ok(Arc::new(Mutex::new(Self {
            has_keyboard: false,
            output: output.try_clone()?,
            pty: pty.try_clone()?,
            decoder: utf8parse::Parser::new(),
            parser: avt::Parser::new(),
            copy: avt::Terminal::new(80, 24).map_err(|error| anyhow!("{error}"))?,
            is_within_character: false,
            has_banner: false,
        })))
    }

    /// Shows the worker's output.
    pub fn pass_on(&mut self, bytes: &[u8]) -> Result<(), Errno> {
        self.follow_size();
        let mut decoded = Decoded::default();
        for byte in bytes {
            let before = decoded.0.len();
            self.decoder.advance(&mut decoded, *byte);
            self.is_within_character = decoded.0.len() == before;
        }
        // One at a time, since the copy drops the rows that have scrolled away only between calls.
        for function in self.parser.feed(&decoded.0) {
            self.copy.execute(function);
        }
        write_all(self.output.as_fd(), bytes)
    }

    /// Shows that something waits, or with `None` that nothing does. Returns false if that would break up the worker's output.
    pub fn notify(&mut self, notice: Option<&str>, is_new: bool) -> bool {
        if self.is_within_character || self.parser.state != ParserState::Ground {
            return false;
        }
        let is_full_screen = self.is_full_screen();
        let reads_lines = termios::tcgetattr(&self.pty)
            .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON));
        let text = match notice {
            Some(notice) if reads_lines && !is_full_screen && is_new => {
                format!("{}{notice}\r\n", if self.copy.cursor().col == 0 { "" } else { "\r\n" })
            }
            // A program that places its own cursor must find it where it was.
            Some(notice) if is_full_screen || is_new => {
                let width = self.copy.size().0;
                let notice = &notice[notice.len().saturating_sub(width)..];
                self.has_banner = true;
                format!("{SAVE}{PLAIN}\x1b[1;{}H\x1b[7m{notice}{RESTORE}", width - notice.len() + 1)
            }
            None if std::mem::take(&mut self.has_banner) && is_full_screen => {
                format!("{SAVE}{PLAIN}{}{RESTORE}", self.redrawn(0..1))
            }
            _ => String::new(),
        };
        self.write(&format!("{text}{}", if is_new { "\x07" } else { "" }));
        true
    }

    pub fn overlay(&mut self) -> Overlay<'_> {
        self.follow_size();
        // The alternate screen leaves the main one as it is, with all that was there before the run.
        let enter = if self.is_full_screen() { SAVE } else { "\x1b[?1049h" };
        // The rest hides the cursor, and has keys sent plainly whatever the worker has asked for.
        self.write(&format!("{INTERRUPT}{enter}{PLAIN}\x1b[?25l\x1b[>0u\x1b[2J"));
        Overlay(self)
    }

    fn is_full_screen(&self) -> bool {
        self.copy.active_screen_kind() == ScreenKind::Alternate
    }

    fn follow_size(&mut self) {
        if let Ok(size) = termios::tcgetwinsize(&self.output)
            && size.ws_col.min(size.ws_row) > 0
        {
            self.copy.resize(size.ws_col.min(MAX_SIDE).into(), size.ws_row.min(MAX_SIDE).into());
        }
    }

    /// Returns what draws these rows as the worker has them.
    fn redrawn(&self, rows: Range<usize>) -> String {
        let mut text = String::new();
        for (index, row) in
            self.copy.screen().visible_rows().enumerate().filter(|(index, _)| rows.contains(index))
        {
            let _ = write!(text, "\x1b[{};1H\x1b[2K", index + 1);
            for cells in row.chunks(|one, next| one.pen() != next.pen()) {
                let style = cells.first().map(|cell| style_of(cell.pen())).unwrap_or_default();
                let _ = write!(
                    text,
                    "{style}{}{style:#}",
                    String::from_iter(cells.iter().map(avt::Cell::char))
                );
            }
        }
        text
    }

    fn write(&self, text: &str) {
        // This fails only on a terminal that has hung up, which the session finds by itself.
        let _ = write_all(self.output.as_fd(), text.as_bytes());
    }
}

impl Overlay<'_> {
    /// `lines` are in printable ASCII. No line feed is sent, so the worker's margins play no part.
    pub fn show(&mut self, lines: &[String]) {
        let (width, height) = self.0.copy.size();
        let mut rows = lines.iter().flat_map(|line| {
            line.as_bytes().chunks(width).chain(line.is_empty().then_some(&[][..]))
        });
        let mut text = String::new();
        for number in 1..=height {
            let _ = write!(
                text,
                "\x1b[{number};1H\x1b[2K{}",
                String::from_utf8_lossy(rows.next().unwrap_or_default())
            );
        }
        self.0.write(&text);
    }
}

impl Drop for Overlay<'_> {
    fn drop(&mut self) {
        let screen = &mut *self.0;
        let back = if screen.is_full_screen() {
            screen.redrawn(0..usize::MAX) + RESTORE
        } else {
            "\x1b[?1049l".into()
        };
        screen.write(&format!(
            "\x1b[<u{back}{}",
            if screen.copy.cursor().visible { "\x1b[?25h" } else { "" }
        ));
        screen.has_banner = false;
    }
}

impl utf8parse::Receiver for Decoded {
    fn codepoint(&mut self, character: char) {
        self.0.push(character);
    }

    fn invalid_sequence(&mut self) {
        self.0.push(char::REPLACEMENT_CHARACTER);
    }
}

fn style_of(pen: &avt::Pen) -> Style {
    let colour = |colour| match colour {
        avt::Color::Indexed(index) => {
            Ansi256Color(index).into_ansi().map_or(Ansi256Color(index).into(), anstyle::Color::from)
        }
        avt::Color::RGB(avt::Rgb { r, g, b }) => RgbColor(r, g, b).into(),
    };
    let effects = [
        (Effects::BOLD, pen.is_bold()),
        (Effects::DIMMED, pen.is_faint()),
        (Effects::ITALIC, pen.is_italic()),
        (Effects::UNDERLINE, pen.is_underline()),
        (Effects::BLINK, pen.is_blink()),
        (Effects::INVERT, pen.is_inverse()),
        (Effects::STRIKETHROUGH, pen.is_strikethrough()),
    ];
    let effects =
        effects.into_iter().fold(Effects::new(), |all, (effect, is_on)| all.set(effect, is_on));
    Style::new()
        .fg_color(pen.foreground().map(colour))
        .bg_color(pen.background().map(colour))
        .effects(effects)
}
