//! `egress flows --watch`: the terminal, the keys and the clock.

mod draw;
mod model;

use self::model::Model;
use super::{client::Client, flows::Sample, paint, pending};
use anyhow::{Result, ensure};
use egress_api::{RecordQuery, SandboxFilter};
use nix::sys::{
    signal::{SIGINT, SIGTERM, SigSet},
    signalfd::{SfdFlags, SignalFd},
};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
};
use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

pub const INTERVAL: Duration = Duration::from_secs(1);
/// How far back in the log the first denials are looked for.
const BACKLOG_BYTES: u64 = 8 << 20;
const PAGE: isize = 10;

pub fn show(client: &Client, filter: &SandboxFilter) -> Result<()> {
    ensure!(io::stdout().is_terminal(), "--watch needs a terminal; for a stream, add --json");
    let sandbox = filter.sandbox.clone();
    let mut records = client.records(RecordQuery {
        sandbox,
        denied: true,
        tail_bytes: Some(BACKLOG_BYTES),
        ..RecordQuery::default()
    })?;
    // Dying of these would leave the terminal raw.
    let ending = SigSet::from_iter([SIGINT, SIGTERM]);
    ending.thread_block()?;
    let signals = SignalFd::with_flags(&ending, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let mut attend = |terminal: &mut DefaultTerminal| {
        let (mut model, mut sampled, paint) =
            (Model::default(), None::<Instant>, paint(&io::stdout()));
        while signals.read_signal()?.is_none() {
            let elapsed = sampled.map(|sampled| sampled.elapsed());
            if elapsed.is_none_or(|elapsed| elapsed >= INTERVAL) {
                sampled = Some(Instant::now());
                model.update(&Sample::read(client, filter)?, elapsed);
                // It fails for a sandbox that has ended, and that has no questions.
                model.set_questions(
                    pending::list(client, filter).unwrap_or_default(),
                    Instant::now(),
                );
                records.read_quietly(|record, _| {
                    model.add_denial(record);
                    Ok(())
                })?;
            }
            terminal.draw(|frame| draw::draw(frame, &mut model, paint))?;
            let wait = INTERVAL
                .saturating_sub(sampled.map(|sampled| sampled.elapsed()).unwrap_or_default());
            if event::poll(wait)?
                && let Event::Key(key) = event::read()?
            {
                let answer = key
                    .code
                    .as_char()
                    .filter(|_| key.modifiers.is_empty())
                    .and_then(pending::answer_of);
                if let Some(answer) = answer
                    && let Some(asked) = model.take_question(Instant::now())
                {
                    model.said = pending::answer(client, asked.id, answer, None)
                        .unwrap_or_else(|error| format!("{error:#}"));
                }
                let Some(rows) = scrolling(key) else { break };
                model.first_shown = model.first_shown.saturating_add_signed(rows);
            }
        }
        Ok(())
    };
    let outcome =
        ratatui::try_init().map_err(Into::into).and_then(|mut terminal| attend(&mut terminal));
    ratatui::restore();
    outcome
}

/// `None` to leave.
fn scrolling(key: KeyEvent) -> Option<isize> {
    Some(match key.code {
        KeyCode::Char('c' | 'd') if key.modifiers == KeyModifiers::CONTROL => return None,
        KeyCode::Char('q') | KeyCode::Esc => return None,
        KeyCode::Down | KeyCode::Char('j') => 1,
        KeyCode::Up | KeyCode::Char('k') => -1,
        KeyCode::PageDown | KeyCode::Char(' ') => PAGE,
        KeyCode::PageUp => -PAGE,
        KeyCode::Home | KeyCode::Char('g') => isize::MIN,
        KeyCode::End | KeyCode::Char('G') => isize::MAX,
        _ => 0,
    })
}
