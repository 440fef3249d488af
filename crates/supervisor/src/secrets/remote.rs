//! Sends the fetcher on requests to the network sources.

use super::{SourceContext, schedule, stored};
use crate::state::directory::StateDir;
use anyhow::{Context, Result, anyhow};
use aws_lc_rs::digest;
use egress_config::{HostDns, OAuth2};
use egress_ipc::{
    Fetched, Route, Secret,
    fetcher::{
        Client, FETCH_TIME, FetchChannel, FetchError, FetchRequest, Grant, ServiceAccount, Task,
    },
};
use egress_sys::{self as sys, Helper};
use std::{
    os::fd::AsFd,
    time::{Duration, Instant},
};

/// For the fetcher to start, and to report that its own time is up.
const GRACE_TIME: Duration = Duration::from_secs(5);
/// A revocation that fails is tried again for this long. The end of a run waits for it.
pub const REVOKING_TIME: Duration = Duration::from_secs(5);

fn send(task: Task, context: &SourceContext) -> Result<Option<Fetched>, FetchError> {
    let request = FetchRequest {
        user: rustix::process::geteuid().is_root().then(crate::state::account::user).transpose()?,
        route: Route {
            resolvers: HostDns::read()?.unless(&context.route.resolvers),
            ..context.route.clone()
        },
        task,
    };
    let (channel, theirs) = FetchChannel::pair()?;
    let _fetcher = Helper::spawn("fetcher", theirs).context("cannot start the fetcher")?;
    channel.send(&request, &[])?;
    match sys::wait_readable([channel.as_fd()], Some(FETCH_TIME + GRACE_TIME))? {
        [true] => channel.expect("the fetcher")?.0,
        [false] => Err(anyhow!("the fetcher does not answer").into()),
    }
}

pub fn fetch(task: Task, context: &SourceContext) -> Result<Fetched, FetchError> {
    Ok(send(task, context)?.context("the fetcher brought no value")?)
}

/// Tries at least once, and again until `deadline`.
pub fn revoke_by(
    deadline: Instant,
    task: &Task,
    context: &SourceContext,
) -> Result<(), FetchError> {
    let mut failures = 0;
    loop {
        let outcome = send(task.clone(), context).map(drop);
        failures += 1;
        let wait = schedule::after_failure(failures);
        if outcome.is_ok() || Instant::now() + wait > deadline {
            return outcome;
        }
        std::thread::sleep(wait);
    }
}

pub fn redeem(source: &OAuth2, context: &SourceContext) -> Result<Fetched, FetchError> {
    let Some(first) = &source.refresh_token else {
        return fetch(Task::OAuth2(grant(source, None, context)?), context);
    };
    // A server may replace the token at each use, and take a second use of the old one for theft.
    // So its successor is stored, and the runs of one node take turns.
    let first = stored::secret(first, &context.environment)?;
    let name = sys::hex(&digest::digest(&digest::SHA256, first.expose().as_bytes()).as_ref()[..16]);
    let state = || StateDir::open(&context.state_dir);
    let turn = state()?.refresh_lock()?;
    turn.lock()?;
    let latest = state()?.refresh_token(&name)?.unwrap_or(first);
    let fetched = fetch(Task::OAuth2(grant(source, Some(latest.clone()), context)?), context)?;
    if let Some(next) = fetched.refresh_token.as_ref().filter(|next| **next != latest) {
        state()?.store_refresh_token(&name, next)?;
    }
    Ok(fetched)
}

fn grant(source: &OAuth2, refresh_token: Option<Secret>, context: &SourceContext) -> Result<Grant> {
    let OAuth2 { token_url, client_id, scopes, audience, subject, .. } = source.clone();
    let (token_url, query) = token_url.map(|whole| (whole.url, whole.query)).unzip();
    let (url, client) = match &source.service_account {
        Some(file) => {
            let account =
                stored::read(file, &context.environment, |json| ServiceAccount::parse(&json))?;
            (token_url.or(Some(account.token_uri.clone())), Client::Google { account, subject })
        }
        None => {
            let secret =
                source.client_secret.as_ref().map(|one| stored::secret(one, &context.environment));
            let (id, auth) = (client_id.unwrap_or_default(), source.client_auth);
            (token_url, Client::Registered { id, secret: secret.transpose()?, auth, refresh_token })
        }
    };
    let url = url.context("`oauth2` needs `token_url`")?;
    Ok(Grant { url, query: query.unwrap_or_default(), scopes, audience, client })
}
