//! What the live view shows, worked out from one sample after another.

use crate::{
    cli::flows::Sample,
    report::{self, Escaped},
};
use egress_api::Question;
use egress_audit::{Counts, Flow, LogLine, Verdict};
use egress_policy::SandboxName;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

/// More than a wide terminal shows.
const MAX_HISTORY: usize = 300;
const MAX_DENIALS: usize = 50;
/// A key that comes sooner than this was not meant for the question.
const READING_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Model {
    /// The most recently active first.
    pub rows: Vec<LiveRow>,
    /// The newest first.
    pub history: VecDeque<Rates>,
    pub denials: VecDeque<(Verdict, String)>,
    pub first_shown: usize,
    /// The first is shown, and is the one that a key answers.
    pub questions: Vec<Question>,
    /// When the first was put on the screen.
    asked_at: Option<Instant>,
    /// What has come of the last answer.
    pub said: String,
    samples: u64,
}

pub struct LiveRow {
    pub sandbox: SandboxName,
    pub flow: Flow,
    pub counts: Counts,
    pub rates: Rates,
    last_active: u64,
}

/// Each is for one second.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    /// Requests, or connections where there are none.
    pub attempts: u64,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub denials: u64,
}

impl Model {
    /// `elapsed` is the time since the last sample, if there was one.
    pub fn update(&mut self, sample: &Sample, elapsed: Option<Duration>) {
        self.samples += 1;
        let before: BTreeMap<_, _> = self
            .rows
            .drain(..)
            .map(|row| ((row.sandbox, row.flow), (row.counts, row.last_active)))
            .collect();
        let rate = |count: u64| {
            elapsed.map_or(0, |elapsed| (count as f64 / elapsed.as_secs_f64()).round() as u64)
        };
        let mut total = Rates::default();
        for egress_audit::Row { sandbox, flow, counts } in sample.rows() {
            let key = (sandbox.clone(), Flow { list: None, inference: None, ..flow.clone() });
            let (earlier, last_active) = before.get(&key).copied().unwrap_or_default();
            let new = counts - earlier;
            let denials = if flow.verdict == Verdict::Deny { rate(new.attempts()) } else { 0 };
            let rates = Rates {
                attempts: rate(new.attempts()),
                bytes_out: rate(new.bytes_out),
                bytes_in: rate(new.bytes_in),
                denials,
            };
            total.attempts += rates.attempts;
            total.bytes_out += rates.bytes_out;
            total.bytes_in += rates.bytes_in;
            total.denials += rates.denials;
            let last_active = if new == Counts::default() { last_active } else { self.samples };
            self.rows.push(LiveRow { sandbox: key.0, flow: key.1, counts, rates, last_active });
        }
        // Rows that were active in the last few samples keep their order, so that they can be read.
        let recently = self.samples.saturating_sub(10);
        self.rows.sort_by_key(|row| Reverse(row.last_active.min(recently.max(2))));
        self.history.push_front(total);
        self.history.truncate(MAX_HISTORY);
    }

    /// A job can make questions come and go. So the one that is shown stays first, and leaves a gap when it goes.
    pub fn set_questions(&mut self, mut questions: Vec<Question>, now: Instant) {
        match self
            .questions
            .first()
            .map(|shown| questions.iter().position(|one| one.id == shown.id))
        {
            Some(Some(place)) => questions.swap(0, place),
            Some(None) => questions.clear(),
            None => self.asked_at = Some(now),
        }
        self.questions = questions;
    }

    /// Returns the question that a key answers. The next one is shown with the next sample.
    pub fn take_question(&mut self, now: Instant) -> Option<Question> {
        self.asked_at.filter(|shown| now.duration_since(*shown) >= READING_TIME)?;
        self.questions.drain(..).next()
    }

    pub fn add_denial(&mut self, record: &LogLine) {
        let time = record.time.get(11..19).unwrap_or_default();
        let mut text = format!("{}  {}  ", Escaped(time), Escaped(&record.sandbox));
        report::details(record, &mut text);
        self.denials.push_front((record.verdict, text));
        self.denials.truncate(MAX_DENIALS);
    }
}
