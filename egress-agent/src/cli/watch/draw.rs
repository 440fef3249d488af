//! The layout of the live view.

use super::model::{LiveRow, Model, Rates};
use crate::{
    cli::pending,
    report::{self, Paint},
};
use egress_audit::Verdict;
use egress_sys::Size;
use jiff::Timestamp;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::Line,
    widgets::{Block, Cell, Paragraph, RenderDirection, Row, Sparkline, Table},
};

const HEADINGS: [&str; 11] = [
    "SANDBOX",
    "DESTINATION",
    "PROTO",
    "VERDICT",
    "REASON",
    "CONNS",
    "REQS",
    "OUT",
    "IN",
    "REQ/S",
    "BYTES/S",
];
/// The order in which columns give way on a narrow screen.
const LEAST_NEEDED: [usize; 6] = [5, 7, 9, 2, 10, 4];
const DESTINATION: usize = 1;
const MIN_DESTINATION_WIDTH: usize = 22;

pub fn draw(frame: &mut Frame, model: &mut Model, paint: Paint) {
    let share = |most: u16| {
        Constraint::Length(if frame.area().height < 16 {
            0
        } else {
            most.min(frame.area().height / 4)
        })
    };
    let asked = question_lines(model, frame.area().width.saturating_sub(2).max(1).into());
    let asked_height =
        Constraint::Length(if asked.is_empty() { 0 } else { asked.len() as u16 + 2 });
    let [question, graphs, table, denials] =
        Layout::vertical([asked_height, share(6), Constraint::Fill(1), share(9)])
            .areas(frame.area());
    let block =
        Block::bordered().title(format!(" Waiting for an answer: {} ", model.questions.len()));
    frame.render_widget(
        Paragraph::new(asked).block(block.border_style(style_of(Verdict::WouldDeny, paint))),
        question,
    );
    draw_graphs(frame, graphs, model, paint);
    draw_table(frame, table, model, paint);
    let lines = model
        .denials
        .iter()
        .map(|(verdict, text)| Line::styled(text.as_str(), style_of(*verdict, paint)));
    let block = Block::bordered().title(" Latest denials (UTC) ");
    frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()).block(block), denials);
}

/// They are wrapped, so that no part of the rule or of a warning is out of sight.
fn question_lines(model: &Model, width: usize) -> Vec<Line<'static>> {
    let lines = match model.questions.first() {
        Some(asked) => {
            [report::question::lines(asked, Timestamp::now()), vec![pending::KEYS.into()]].concat()
        }
        None => vec![report::Escaped(&model.said).to_string()],
    };
    let rows = lines.iter().flat_map(|line| line.as_bytes().chunks(width));
    rows.map(|row| String::from_utf8_lossy(row).into_owned().into()).collect()
}

fn draw_graphs(frame: &mut Frame, area: Rect, model: &Model, paint: Paint) {
    let now = model.history.front().copied().unwrap_or_default();
    type Graph = (String, fn(&Rates) -> u64, Color);
    let graphs: [Graph; 4] = [
        (format!(" Requests {}/s ", now.attempts), |rates| rates.attempts, Color::Green),
        (format!(" In {}/s ", Size(now.bytes_in)), |rates| rates.bytes_in, Color::Cyan),
        (format!(" Out {}/s ", Size(now.bytes_out)), |rates| rates.bytes_out, Color::Magenta),
        (format!(" Denials {}/s ", now.denials), |rates| rates.denials, Color::LightRed),
    ];
    for ((title, value, colour), area) in
        graphs.into_iter().zip(Layout::horizontal([Constraint::Fill(1); 4]).areas::<4>(area))
    {
        let (block, shown) =
            (Block::bordered().title(title), usize::from(area.width.saturating_sub(2)));
        let graph = Sparkline::default()
            .data(model.history.iter().take(shown).map(value))
            .direction(RenderDirection::RightToLeft);
        frame.render_widget(graph.style(coloured(colour, paint)), block.inner(area));
        frame.render_widget(block, area);
    }
}

fn draw_table(frame: &mut Frame, area: Rect, model: &mut Model, paint: Paint) {
    let room = usize::from(area.height.saturating_sub(3));
    model.first_shown = model.first_shown.min(model.rows.len().saturating_sub(room));
    let shown: Vec<_> = model
        .rows
        .iter()
        .skip(model.first_shown)
        .take(room)
        .map(|row| (cells(row), row.flow.verdict))
        .collect();
    let mut widths: [usize; 11] = std::array::from_fn(|column| {
        shown
            .iter()
            .map(|(cells, _)| cells[column].len())
            .chain([HEADINGS[column].len()])
            .max()
            .unwrap_or(0)
    });
    (widths[0], widths[DESTINATION]) =
        (widths[0].min(20), widths[DESTINATION].min(MIN_DESTINATION_WIDTH));
    for column in LEAST_NEEDED {
        if widths.iter().filter(|width| **width > 0).map(|width| width + 2).sum::<usize>()
            > area.width.into()
        {
            widths[column] = 0;
        }
    }
    let columns = || (0..HEADINGS.len()).filter(|column| widths[*column] > 0);
    let row = |cells: &[String], verdict: Option<Verdict>| {
        Row::new(columns().map(|column| {
            let text = Line::from(cells[column].clone());
            let text = if column < report::FIRST_NUMBER { text } else { text.right_aligned() };
            let style = verdict
                .filter(|_| column == report::VERDICT_COLUMN)
                .map(|verdict| style_of(verdict, paint));
            Cell::from(text).style(style.unwrap_or_default())
        }))
    };
    let constraints = columns().map(|column| match column {
        DESTINATION => Constraint::Fill(1),
        _ => Constraint::Length(widths[column] as u16),
    });
    let place = match shown.len() {
        0 => " No flows yet ".into(),
        count => format!(
            " Flows {}-{} of {} ",
            model.first_shown + 1,
            model.first_shown + count,
            model.rows.len()
        ),
    };
    let block = Block::bordered()
        .title(place)
        .title(Line::from(" arrows scroll, q quits ").right_aligned());
    let table =
        Table::new(shown.iter().map(|(cells, verdict)| row(cells, Some(*verdict))), constraints);
    let heading = row(&HEADINGS.map(String::from), None).bold();
    frame.render_widget(table.header(heading).column_spacing(2).block(block), area);
}

fn cells(LiveRow { sandbox, flow, counts, rates, .. }: &LiveRow) -> Vec<String> {
    let bytes = rates.bytes_in + rates.bytes_out;
    let rates = [(rates.attempts, rates.attempts.to_string()), (bytes, Size(bytes).to_string())];
    let rates = rates.map(|(rate, text)| if rate == 0 { String::new() } else { text });
    report::cells(&egress_audit::Row { sandbox, flow, counts: *counts })
        .into_iter()
        .chain(rates)
        .collect()
}

fn style_of(verdict: Verdict, paint: Paint) -> Style {
    let colour = match verdict {
        Verdict::Allow => Color::Green,
        Verdict::WouldDeny => Color::Yellow,
        Verdict::Deny => Color::LightRed,
    };
    coloured(colour, paint)
}

fn coloured(colour: Color, paint: Paint) -> Style {
    if paint.0 { Style::new().fg(colour) } else { Style::new() }
}
