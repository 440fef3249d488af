//! Rules that allow the Model Context Protocol at a URL, and calls of some of its tools.

use crate::{HostPattern, NamePattern, Rule, serde_as_text};
use serde::{Deserialize, Serialize};
use std::{cmp::Ordering, fmt, str::FromStr};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct McpRule {
    pub server: McpServer,
    pub tools: Vec<NamePattern>,
}

/// `HOST[:PORT][/PATH]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct McpServer(pub Rule);

impl FromStr for McpServer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Rule>().map_err(|error| error.to_string())? {
            Rule { host: HostPattern::Any, .. } => {
                Err("`*` would let a call carry data to anyone; name the server".into())
            }
            Rule { method: Some(_), .. } => Err("an MCP server takes no method; remove it".into()),
            rule => Ok(Self(rule)),
        }
    }
}

impl fmt::Display for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Ord for McpServer {
    fn cmp(&self, other: &Self) -> Ordering {
        self.to_string().cmp(&other.to_string())
    }
}

impl PartialOrd for McpServer {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

serde_as_text!(McpServer);
