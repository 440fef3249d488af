//! `egress pending`, `egress approve` and `egress reject`.

use super::{client::Client, flags::Output, grants, print};
use crate::report::question;
use anyhow::Result;
use clap::Args;
use egress_api::{Answer, Approval, Lifetime, Operation, Question, Reply, SandboxFilter};
use egress_config::PolicyFile;
use egress_policy::SandboxName;
use egress_supervisor::state::Locations;
use egress_sys::warn as say;
use jiff::Timestamp;
use std::path::PathBuf;

/// List the requests that wait for an answer, in sandboxes that have --ask
#[derive(Args)]
#[command(
    after_help = "Without root or the group `egress`, it lists those of your own runs.\n\nExamples:\n  egress pending\n  egress pending --json"
)]
pub struct Pending {
    /// Only this sandbox's
    #[arg(long, value_name = "NAME")]
    sandbox: Option<SandboxName>,
    #[command(flatten)]
    output: Output,
}

/// Allow a request that waits, and grant its rule
#[derive(Args)]
#[command(
    after_help = "Examples:\n  egress approve 3fa9c2d1\n  egress approve 3fa9c2d1 --once\n  egress approve 3fa9c2d1 --save job.toml"
)]
pub struct Approve {
    /// Its ID, which `egress pending` shows
    id: String,
    /// Let only this request pass, and grant no rule
    #[arg(long, conflicts_with_all = ["lifetime", "save"])]
    once: bool,
    /// Take the rule back after this long, such as 10m [default: the rest of the job]
    #[arg(long = "for", value_name = "DURATION")]
    lifetime: Option<Lifetime>,
    /// Also add the rule to this policy file
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

/// Refuse a request that waits; the job is not asked about its like again
#[derive(Args)]
#[command(after_help = "Examples:\n  egress reject 3fa9c2d1")]
pub struct Reject {
    /// Its ID, which `egress pending` shows
    id: String,
}

impl Pending {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let questions = list(&Client::new(locations)?, &SandboxFilter { sandbox: self.sandbox })?;
        if self.output.json {
            return print(serde_json::to_string_pretty(&questions)?);
        }
        if questions.is_empty() {
            say("no request that you can see is waiting");
            return Ok(());
        }
        let describe = |one: &Question| {
            format!("{}\n  {}\n\n", one.id, question::lines(one, Timestamp::now()).join("\n  "))
        };
        print(
            String::from_iter(questions.iter().map(describe))
                + "Answer with `egress approve ID` or `egress reject ID`.",
        )
    }
}

impl Approve {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let file = self.save.as_deref().map(grants::open_for_saving).transpose()?;
        let approval = Approval { once: self.once, lifetime: self.lifetime };
        answer(&Client::direct(locations), self.id, Answer::Approve(approval), file.as_ref())
            .map(say)
    }
}

impl Reject {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        answer(&Client::direct(locations), self.id, Answer::Reject, None).map(say)
    }
}

/// Returns the oldest first.
pub fn list(client: &Client, filter: &SandboxFilter) -> Result<Vec<Question>> {
    client.call(Operation::Pending(filter.clone()), Reply::try_as_pending)
}

/// Returns a sentence on what it has done.
pub fn answer(
    client: &Client,
    id: String,
    answer: Answer,
    file: Option<&PolicyFile>,
) -> Result<String> {
    let asked = client.call(Operation::Answer(id, answer), Reply::try_as_answered)?;
    let (request, flag) = (question::request(&asked), question::flag(&asked));
    let done = match answer {
        Answer::Reject => format!("rejected {request}"),
        Answer::Approve(Approval { once: true, .. }) => format!("allowed {request} once"),
        Answer::Approve(Approval { lifetime: Some(lifetime), .. }) => {
            format!("granted {flag} for {lifetime}")
        }
        Answer::Approve(_) => format!("granted {flag} for the rest of the job"),
    };
    let saved = file.map(|file| grants::save(file, [(asked.list, &asked.rule)])).transpose()?;
    Ok(format!(
        "{}: {done}{}",
        asked.sandbox,
        saved.map(|saved| format!("; {saved}")).unwrap_or_default()
    ))
}

/// The keys that answer a question, wherever one is shown.
pub const KEYS: &str = "y allow for this job   t for 10 minutes   o once   n reject";

pub fn answer_of(key: char) -> Option<Answer> {
    let approve = |once, lifetime| Some(Answer::Approve(Approval { once, lifetime }));
    match key {
        'y' => approve(false, None),
        't' => approve(false, Some(Lifetime::TEN_MINUTES)),
        'o' => approve(true, None),
        'n' => Some(Answer::Reject),
        _ => None,
    }
}
