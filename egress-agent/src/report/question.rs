//! A request that waits for an answer, as people read it.

use super::{Escaped, counted};
use egress_api::Question;
use jiff::Timestamp;

/// A long path must not push the rule and its warnings off the screen.
const MAX_PATH_CHARS: usize = 160;

/// Returns what it is, as in `GET example.com/index.html`.
pub fn request(question: &Question) -> String {
    let Question { host, port, method, path, .. } = question;
    let path = Escaped(path.as_deref().unwrap_or_default()).to_string();
    let more = if path.len() > MAX_PATH_CHARS { "..." } else { "" };
    let port = if *port == 443 && method.is_some() { String::new() } else { format!(":{port}") };
    format!(
        "{:.32} {}{port}{path:.MAX_PATH_CHARS$}{more}",
        Escaped(method.as_deref().unwrap_or("tcp")),
        Escaped(host)
    )
}

/// Returns the flag that an approval stands for.
pub fn flag(Question { list, rule, .. }: &Question) -> String {
    let rule = rule.to_string();
    if rule.contains(' ') { format!("--{list} '{rule}'") } else { format!("--{list} {rule}") }
}

/// Returns its lines, each in printable ASCII.
pub fn lines(question: &Question, now: Timestamp) -> Vec<String> {
    let mut from = match (&question.process, question.pid, question.source) {
        (Some(process), Some(pid), _) => format!("{}[{pid}]", Escaped(process)),
        (.., Some(source)) => source.to_string(),
        _ => "an unknown process".into(),
    };
    from.extend(question.container.iter().map(|id| format!(" in container {}", Escaped(id))));
    let left = question.until.duration_since(now).as_secs().max(0);
    let mut lines = vec![
        format!("request  {}", request(question)),
        format!("from     {from}, in {}", question.sandbox),
        format!("rule     {}", flag(question)),
    ];
    lines.extend(question.warnings.iter().map(|warning| format!("WARNING  {}", Escaped(warning))));
    lines.push(format!(
        "waiting  {}, for {left} s more",
        counted(question.waiting as u64, "request")
    ));
    lines
}
