//! `--env-file`.

use crate::cli::flags::refuse_planted_link;
use anyhow::{Context, Result};
use egress_config::{self as config, Credential, Document};
use egress_policy::VariableName;
use egress_supervisor::run::Variable;
use egress_sys::Environment;
use std::path::Path;

/// Returns the file's variables. A provider's key goes to `callers` instead, with its base URL, so
/// that the job gets a placeholder for it.
pub fn read(path: &Path, callers: &mut Environment) -> Result<Vec<Variable>> {
    refuse_planted_link(path).context("--env-file")?;
    let (document, mut all) = (Document::read(path).context("--env-file")?, Environment::default());
    for (number, line) in (1..).zip(document.text().lines().map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            let (name, value) = parse(line).with_context(|| {
                format!("{}:{number}: expected NAME=VALUE, all on one line", path.display())
            })?;
            all.0.retain(|(earlier, _)| earlier != name);
            all.0.push((name.into(), value.into()));
        }
    }
    let providers = config::providers()
        .filter(|(_, names)| names.iter().any(|name| all.is_set(name.as_str())))
        .filter_map(|(name, _)| Credential::of_provider(name, &all));
    let managed: Vec<_> = providers
        .flat_map(|one| [one.names().cloned().collect(), one.variables()].concat())
        .collect();
    let (keys, plain): (Vec<_>, Vec<_>) =
        all.0.drain(..).partition(|(name, _)| managed.iter().any(|own| name == own.as_str()));
    *callers = config::with_stored(&Environment(keys), callers);
    let variable = |(name, value)| Variable::set(name, value).written_in(path.display());
    Ok(plain.into_iter().map(variable).collect())
}

/// Nothing is expanded, so a file that a job has written cannot ask for the caller's variables.
fn parse(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let (name, trimmed) = (name.trim(), value.trim());
    name.parse::<VariableName>().ok().filter(|_| !value.contains('\0'))?;
    let Some(quote) = trimmed.chars().next().filter(|first| matches!(first, '"' | '\'')) else {
        return Some((name, value.split(" #").next()?.trim()));
    };
    let (quoted, rest) = trimmed[1..].split_once(quote)?;
    (rest.is_empty() || rest.trim_start().starts_with('#')).then_some((name, quoted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_loses_its_quotes_and_comment_and_is_not_expanded() {
        for (line, value) in [
            ("A=b=c#d", Some("b=c#d")),
            ("export A = $HOME # why", Some("$HOME")),
            ("A='b \" # c' # why", Some("b \" # c")),
            ("A=", Some("")),
            ("A", None),
            ("A B=c", None),
            ("A=\"open", None),
            ("A=\"b\\\"c\"", None),
        ] {
            assert_eq!(parse(line), value.map(|value| ("A", value)), "{line}");
        }
    }
}
