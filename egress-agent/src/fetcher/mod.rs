//! The unprivileged process that asks a network source for a key. It lives for one errand, so the
//! secrets that it is given never enter the proxy, and root parses nothing from the network.

mod github;
mod https;
mod jwt;
mod oauth2;
mod service;

pub use github::{Installation, call as call_github};
pub use https::{Answer, Https};
pub use jwt::SigningKey;
pub use oauth2::{Client, Grant, ServiceAccount};
pub use service::{Action, Call};

use crate::{
    config::HttpsUrl,
    credentials::{Fetched, Secret},
    net::Route,
    sys::{self, Channel, Ids},
};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// For all the requests of one errand.
pub const ERRAND_TIME: Duration = Duration::from_secs(20);

/// The supervisor's end. A revocation is answered with `None`.
pub type ErrandChannel = Channel<Errand, Outcome>;
type Outcome = Result<Option<Fetched>, Failure>;

#[derive(Serialize, Deserialize)]
pub struct Errand {
    /// `None` if the caller is not root.
    pub user: Option<Ids>,
    pub route: Route,
    pub task: Task,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Service(Call),
    MintGithubToken(Installation),
    RevokeGithubToken { api: HttpsUrl, token: Secret },
    OAuth2(Grant),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    /// It holds no secret.
    pub message: String,
    /// The source has said that the last value is no longer to be used.
    pub withdraws: bool,
}

pub fn main() -> Result<()> {
    let supervisor = Channel::<Outcome, Errand>::from_stdin()?;
    let Some((errand, _)) = supervisor.receive()? else { return Ok(()) };
    supervisor.send(&run(errand), &[])
}

fn run(Errand { user, route, task }: Errand) -> Outcome {
    user.map(sys::leave_root).transpose()?;
    let work = async {
        let https = Https::new(route)?;
        match task {
            Task::Service(call) => call.make(&https).await,
            Task::MintGithubToken(installation) => installation.mint(&https).await.map(Some),
            Task::RevokeGithubToken { api, token } => {
                github::revoke(&https, &api, &token).await.map(|()| None)
            }
            Task::OAuth2(grant) => grant.redeem(&https).await.map(Some),
        }
    };
    let runtime = sys::runtime()?;
    let outcome = runtime.block_on(async { tokio::time::timeout(ERRAND_TIME, work).await });
    outcome.map_err(|_| anyhow::anyhow!("its server did not answer within {ERRAND_TIME:?}"))?
}

impl Failure {
    pub fn withdrawing(self, withdraws: bool) -> Self {
        Self { withdraws, ..self }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { message: format!("{:#}", error.into()), withdraws: false }
    }
}
