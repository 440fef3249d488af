//! A TOML file's text, and errors that point into it.

use crate::spanned::Spanned;
use anyhow::{Context, Error, Result, anyhow};
use egress_policy::near_miss;
use egress_sys as sys;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

pub(super) const MAX_BYTES: u64 = 4 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Document {
    path: PathBuf,
    text: String,
}

impl Document {
    pub fn new(path: PathBuf, text: String) -> Self {
        Self { path, text }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = sys::read_text_or_stream(path, MAX_BYTES)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self::new(path.into(), text))
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            let hint = match self.text.get(at..).and_then(|rest| rest.chars().next()) {
                Some('“' | '”' | '‘' | '’' | '„') => "; use straight quotes",
                Some(c) if c.is_whitespace() && !c.is_ascii() => {
                    "; this is not a plain space, so retype it"
                }
                _ if self.text.lines().any(|line| line.starts_with("```")) => {
                    "; remove the ``` lines around the text"
                }
                _ => "",
            };
            anyhow!("{}: {}{hint}", self.place(at), in_plain_words(error.message()))
        })
    }

    pub(super) fn error<T>(&self, at: &Spanned<T>, message: impl Display) -> Error {
        anyhow!("{}: {message}", self.place(at.span().start))
    }

    /// `FILE:LINE:COLUMN` of a byte offset.
    pub(super) fn place(&self, offset: usize) -> String {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        format!("{}:{line}:{column}", self.path.display())
    }
}

/// Serde speaks of Rust's types, and quotes a misplaced string, which may be a pasted key.
fn in_plain_words(message: &str) -> String {
    let message = match message
        .strip_prefix("invalid type: string ")
        .and_then(|m| m.rsplit_once("\", expected"))
    {
        Some((_, expected)) => format!("found text, expected{expected}"),
        None => message.to_owned(),
    };
    let message =
        message.replace("unknown field", "unknown key").replace("unknown variant", "unknown value");
    let message = with_guess(&message).unwrap_or(message);
    message
        .replace("a sequence", "a list in [brackets]")
        .replace("expected i64", "expected a whole number")
        .replace("expected u64", "expected a whole number")
        .replace(char::is_control, " ")
}

/// Puts what was most likely meant in place of the list of all that is expected.
fn with_guess(message: &str) -> Option<String> {
    let (unknown, expected) =
        message.split_once(", expected").filter(|_| message.starts_with("unknown "))?;
    let (written, expected) = (unknown.split('`').nth(1)?, expected.split('`').skip(1).step_by(2));
    let home = match written {
        "read" | "write" | "deny" | "quiet" | "passthrough" => Some("under [http]"),
        "tcp" => Some("under [network]"),
        "private" => Some("under [network] in the config, or in `--private`"),
        "mode" | "single_use" => Some("in the config, above the first [table]"),
        _ => None,
    };
    let guess = near_miss(written, expected).map(|meant| format!("did you mean `{meant}`?"));
    let home = home.filter(|_| unknown.starts_with("unknown key") && !message.contains("`hosts`"));
    Some(format!("{unknown}; {}", home.map(|home| format!("it belongs {home}")).or(guess)?))
}
