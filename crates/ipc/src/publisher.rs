//! What the supervisor asks of the publisher, and what that answers.

use crate::{Route, Secret};
use anyhow::Result;
use egress_policy::{HttpsUrl, Repository, serde_as_text};
use egress_sys::{Channel, Ids};
use serde::{Deserialize, Serialize};
use std::{fmt, path::PathBuf, str::FromStr};

/// The supervisor's end.
pub type PublisherChannel = Channel<PublishRequest, Result<Outcome, String>>;

/// The supervisor's end. Its answer comes with the file, if the repository has it.
pub type LargeFileChannel = Channel<(), LargeFileId>;

/// Comes with the input and output of `git cat-file --batch`, and the other end of a [`LargeFileChannel`].
#[derive(Serialize, Deserialize)]
pub struct PublishRequest {
    pub user: Option<Ids>,
    /// The base and the head.
    pub revisions: [String; 2],
    /// Without one, it only checks.
    pub destination: Option<Destination>,
}

#[derive(Serialize, Deserialize)]
pub struct Destination {
    pub route: Route,
    pub api: HttpsUrl,
    pub git: HttpsUrl,
    pub repository: Repository,
    pub token: Secret,
    /// What must not be in anything that is sent.
    pub secrets: Vec<Secret>,
    pub proposal: Proposal,
}

#[derive(Serialize, Deserialize)]
pub struct Proposal {
    pub branch: Option<BranchName>,
    pub into: Option<BranchName>,
    pub title: Option<String>,
    pub body: String,
    pub is_draft: bool,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub clean: bool,
    pub base: String,
    pub head: String,
    pub refused: Vec<Offence>,
    pub exposed_workflows: Vec<Exposure>,
    pub branch: Option<BranchName>,
    pub pull_request: Option<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub struct Offence {
    pub path: String,
    pub why: String,
    /// Where each commit is checked.
    pub commit: Option<String>,
}

/// A workflow of the base that would run the changed code with secrets.
#[derive(Serialize, Deserialize)]
pub struct Exposure {
    pub path: String,
    pub triggers: Vec<String>,
    pub secrets: Vec<String>,
}

/// One that needs no escaping in a ref, a URL or a terminal.
#[derive(Clone)]
pub struct BranchName(String);

impl FromStr for BranchName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
                && !(part.contains("..") || part.ends_with('.') || part.ends_with(".lock"))
        };
        let is_valid = text.len() <= 200
            && text.split('/').all(is_part)
            && !text.starts_with("refs/")
            && text != "HEAD";
        is_valid
            .then(|| Self(text.into()))
            .ok_or("expected a branch's name, of letters, digits, `-`, `_`, `.` and `/`")
    }
}

impl fmt::Display for BranchName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(BranchName);

/// The SHA-256 by which Git LFS knows a file.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LargeFileId(String);

impl LargeFileId {
    /// Where a git directory keeps that file.
    pub fn path(&self) -> PathBuf {
        ["lfs/objects", &self.0[..2], &self.0[2..4], &self.0].iter().collect()
    }
}

impl FromStr for LargeFileId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid =
            text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        is_valid.then(|| Self(text.into())).ok_or("expected 64 hex digits")
    }
}

impl fmt::Display for LargeFileId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(LargeFileId);
