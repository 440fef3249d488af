//! `egress publish`.

use super::{flags::Output, paint, print};
use crate::report::Escaped;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use egress_audit::Verdict;
use egress_ipc::publisher::{BranchName, Outcome, Proposal};
use egress_policy::{Repository, SandboxName};
use egress_supervisor::{commands::publish, state::Locations};
use std::{fmt::Write, path::PathBuf, process::ExitCode};

#[derive(Subcommand)]
pub enum Action {
    /// Refuse a change that touches CI; exits 0 for clean, 1 for refused and 125 if it cannot tell
    #[command(
        after_help = "Examples:\n  egress publish check --repo work --base \"$BASE_ID\" --head HEAD"
    )]
    Check(Change),
    /// Check every commit, scan it for secrets, push a new branch and open a pull request
    #[command(after_help = "\
It uses the [publish] credential, and never merges.

Examples:
  egress publish push --repo work --base \"$BASE_ID\" --head HEAD --to acme/app --title 'Fix the build'")]
    Push(Box<Push>),
}

#[derive(Args)]
pub struct Change {
    /// The job's clone. None of its hooks or config is used
    #[arg(long, value_name = "DIR")]
    repo: PathBuf,
    /// The commit that the job started from; give its full ID, since the job could move a name
    #[arg(long, value_name = "REV")]
    base: String,
    /// The commit that it ended with
    #[arg(long, value_name = "REV")]
    head: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Push {
    #[command(flatten)]
    change: Change,
    /// The job's one repository [default: `repo` under [publish], or that of --sandbox]
    #[arg(long, value_name = "OWNER/NAME")]
    to: Option<Repository>,
    /// Use the --repo that this sandbox was attached with
    #[arg(long, value_name = "NAME")]
    sandbox: Option<SandboxName>,
    /// The new branch [default: egress/ and the start of the head's ID]
    #[arg(long)]
    branch: Option<BranchName>,
    /// The branch that the pull request is for [default: the repository's own]
    #[arg(long, value_name = "BRANCH")]
    into: Option<BranchName>,
    /// Of the pull request [default: the head's subject]
    #[arg(long)]
    title: Option<String>,
    /// Of the pull request
    #[arg(long, default_value = "")]
    body: String,
    /// Open it as a draft
    #[arg(long)]
    draft: bool,
}

impl Action {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        let (outcome, Output { json }) = match self {
            Self::Check(Change { repo, base, head, output }) => {
                (publish::check(&repo, [base, head])?, output)
            }
            Self::Push(push) => {
                ensure!(
                    rustix::process::geteuid().is_root(),
                    "this command needs root; run it with sudo"
                );
                let Push {
                    change: Change { repo, base, head, output },
                    to,
                    sandbox,
                    branch,
                    into,
                    title,
                    body,
                    draft,
                } = *push;
                let proposal = Proposal { branch, into, title, body, is_draft: draft };
                (publish::push(locations, &repo, [base, head], to, sandbox, proposal)?, output)
            }
        };
        print(if json { serde_json::to_string_pretty(&outcome)? } else { as_text(&outcome) })?;
        Ok(if outcome.clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn as_text(
    Outcome { clean, base, head, refused, exposed_workflows, branch, pull_request }: &Outcome,
) -> String {
    let (word, verdict) =
        if *clean { ("clean", Verdict::Allow) } else { ("refused", Verdict::Deny) };
    let colour = paint(&std::io::stdout()).verdict(verdict);
    let mut text = format!("{colour}{word}{colour:#}: {base:.12}..{head:.12}\n");
    for one in refused {
        let commit =
            one.commit.as_ref().map(|commit| format!(" (commit {commit:.12})")).unwrap_or_default();
        let _ = writeln!(text, "  {}: {}{commit}", Escaped(&one.path), Escaped(&one.why));
    }
    for one in exposed_workflows {
        let (triggers, secrets) = (one.triggers.join(", "), one.secrets.join(", "));
        let _ = writeln!(
            text,
            "note: on {}, {} would run the changed code with {}",
            Escaped(&triggers),
            Escaped(&one.path),
            Escaped(&secrets)
        );
    }
    branch.iter().zip(pull_request).for_each(|(branch, url)| {
        _ = writeln!(text, "pushed {branch}, and opened {}", Escaped(url))
    });
    text
}
