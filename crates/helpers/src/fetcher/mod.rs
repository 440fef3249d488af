//! The unprivileged process that asks a network source for a key. It lives for one request, so the
//! secrets that it is given never enter the proxy, and root parses nothing from the network.

mod github;
mod https;
mod login;
mod oauth2;
mod service;

pub use github::call;
pub use https::{Answer, Https};

use anyhow::Result;
use egress_ipc::fetcher::{FETCH_TIME, FetchRequest, Outcome, Task};
use egress_sys::{
    self as sys, Channel,
    jail::{self, Jail},
};

pub fn main() -> Result<()> {
    let supervisor = Channel::<Outcome, FetchRequest>::from_stdin()?;
    let Some((request, _)) = supervisor.receive()? else { return Ok(()) };
    supervisor.send(&run(request), &[])
}

fn run(FetchRequest { user, route, task }: FetchRequest) -> Outcome {
    user.map(sys::leave_root).transpose()?;
    jail::enter(Jail::Client)?;
    let work = async {
        let https = Https::new(route)?;
        match task {
            Task::Service(call) => service::make(call, &https).await,
            Task::MintGithubToken(installation) => {
                github::mint(&installation, &https).await.map(Some)
            }
            Task::RevokeGithubToken { api, token } => {
                github::revoke(&https, &api, &token).await.map(|()| None)
            }
            Task::RenewLogin(grant) => login::renew(&grant, &https).await.map(Some),
            Task::OAuth2(grant) => oauth2::redeem(&grant, &https).await.map(Some),
        }
    };
    let runtime = sys::runtime()?;
    let outcome = runtime.block_on(async { tokio::time::timeout(FETCH_TIME, work).await });
    outcome.map_err(|_| anyhow::anyhow!("its server did not answer within {FETCH_TIME:?}"))?
}
