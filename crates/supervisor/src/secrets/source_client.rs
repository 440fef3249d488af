//! One credential's source: asks it for a value, and gives back what was only lent.

use super::{
    SourceContext, bitwarden, command,
    lease_file::{LeaseFile, Revocation},
    login::Renewer,
    remote, stored,
};
use anyhow::{Context, Result, anyhow};
use egress_config::{
    Access, Credential, GITHUB_API, GithubApp, Scheme, Service, SourceKind, Stored,
};
use egress_ipc::{
    Fetched, Secret, SigningKey,
    fetcher::{Action, Call, FetchError, Installation, ServiceAccount, Task},
};
use egress_policy::{HttpsUrl, Repository, SandboxName, names_a_key};
use egress_sys::{self as sys, SecretText};
use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

/// Of values that have not expired. Past it, the oldest is revoked.
const MAX_LOANS: usize = 16;

/// Whom a leased value is for.
#[derive(Clone, PartialEq)]
pub struct Job {
    pub sandbox: SandboxName,
    pub repository: Option<Repository>,
}

pub struct SourceClient {
    pub credential: Credential,
    pub job: Option<Job>,
    pub context: Arc<SourceContext>,
    loans: Vec<Loan>,
    /// When the last fetch ended, or this was made.
    asked: Instant,
    renewer: Renewer,
}

struct Loan {
    fetched: Fetched,
    _file: Option<LeaseFile>,
}

impl SourceClient {
    pub fn new(credential: Credential, job: Option<Job>, context: Arc<SourceContext>) -> Self {
        Self {
            credential,
            job,
            context,
            loans: Vec::new(),
            asked: Instant::now(),
            renewer: Renewer::default(),
        }
    }

    pub fn fetch(&mut self) -> Result<Fetched, FetchError> {
        let fetched = self.ask();
        self.asked = Instant::now();
        let fetched = fetched?;
        if let Some(sandbox) = self.job.as_ref().map(|job| job.sandbox.clone()) {
            self.add_loan(sandbox, &fetched).context("cannot note how to revoke it")?;
        }
        if self.is_for_aws() && fetched.value.aws.is_none() {
            return Err(anyhow!(
                "its source must give JSON with `AccessKeyId` and `SecretAccessKey`"
            )
            .into());
        }
        Ok(fetched)
    }

    /// Returns whether there was anything to revoke. A failure does not spare the rest.
    pub fn revoke(&mut self) -> Result<bool, FetchError> {
        let deadline = Instant::now() + remote::REVOKING_TIME;
        let loans = std::mem::take(&mut self.loans);
        let valid = loans.into_iter().filter(|loan| loan.fetched.value.is_valid(SystemTime::now));
        let outcomes: Vec<_> = valid.map(|loan| self.give_back_by(deadline, &loan)).collect();
        outcomes.into_iter().try_fold(false, |any, one| Ok(any | one?))
    }

    /// The secrets that its values are fetched with, and any others under its names. It fails if
    /// one that the source needs cannot be used.
    pub fn parents(&self) -> Result<Vec<Secret>> {
        let (source, environment) = (&self.credential.source, &self.context.environment);
        let one = |stored: &Stored| match &source.kind {
            SourceKind::Stored(_) => Ok(None),
            // Its own fetch says what is missing, or falls back.
            SourceKind::Bitwarden(_) => Ok(stored::secret(stored, environment).ok()),
            SourceKind::GithubApp(_) => stored::read(stored, environment, |pem| {
                SigningKey::parse(&pem).map(|_| stored::sample_of_key(&pem))
            }),
            SourceKind::Oauth2(grant) if grant.service_account.is_some() => {
                let account =
                    stored::read(stored, environment, |json| ServiceAccount::parse(&json))?;
                Ok(stored::sample_of_key(&account.private_key))
            }
            _ => stored::secret(stored, environment).map(Some),
        };
        let needed = source.stored().iter().map(one).collect::<Result<Vec<_>>>()?;
        let variables = self
            .credential
            .names()
            .chain(&source.pass_env)
            .filter(|name| names_a_key(name.as_str()));
        let others =
            variables.map(|name| stored::secret(&Stored::Env(name.clone()), environment).ok());
        Ok(needed.into_iter().chain(others).flatten().collect())
    }

    /// Whether a fetch that is cut short would lose something for good.
    pub fn must_finish(&self) -> bool {
        let kind = &self.credential.source.kind;
        self.job.is_some()
            || matches!(kind, SourceKind::Login(_))
            || matches!(kind, SourceKind::Oauth2(grant) if grant.refresh_token.is_some())
    }

    /// Even if this fails, the value is revoked in the end, unless egress is killed.
    fn add_loan(&mut self, sandbox: SandboxName, fetched: &Fetched) -> Result<()> {
        let (credential, expires) = (self.credential.name.clone(), fetched.value.expires);
        let file = self.revoking_task(fetched).and_then(|task| {
            let revocation = task.map(|task| Revocation { credential, sandbox, expires, task });
            revocation.map(|one| LeaseFile::create(&self.context.state_dir, &one)).transpose()
        });
        let (file, outcome) = match file {
            Ok(file) => (file, Ok(())),
            Err(error) => (None, Err(error)),
        };
        let is_service = matches!(self.credential.source.kind, SourceKind::Service(_));
        let is_renewed = |old: &Fetched| is_service && old.lease == fetched.lease;
        self.loans
            .retain(|old| old.fetched.value.is_valid(SystemTime::now) && !is_renewed(&old.fetched));
        self.loans.push(Loan { fetched: fetched.clone(), _file: file });
        // If that fails, it is tried again with the next value, and at the end.
        while self.loans.len() > MAX_LOANS
            && self.give_back_by(Instant::now(), &self.loans[0]).is_ok()
        {
            self.loans.remove(0);
        }
        outcome
    }

    fn give_back_by(&self, deadline: Instant, loan: &Loan) -> Result<bool, FetchError> {
        let Some(task) = self.revoking_task(&loan.fetched)? else { return Ok(false) };
        remote::revoke_by(deadline, &task, &self.context).map(|()| true)
    }

    /// `None` for a source that takes nothing back.
    fn revoking_task(&self, fetched: &Fetched) -> Result<Option<Task>> {
        Ok(match &self.credential.source.kind {
            SourceKind::Service(service) => {
                Some(self.call(service, Action::Revoke, fetched.lease.clone())?)
            }
            SourceKind::GithubApp(app) => {
                let token = fetched.value.secret.clone();
                Some(Task::RevokeGithubToken { api: api_of(app), token })
            }
            _ => None,
        })
    }

    fn is_for_aws(&self) -> bool {
        self.credential.usage.scheme == Scheme::Sigv4
    }

    fn ask(&mut self) -> Result<Fetched, FetchError> {
        let (credential, context) = (&self.credential, &*self.context);
        let is_for_aws = self.is_for_aws();
        let at_hand = |stored: &Stored| stored::value(stored, is_for_aws, &context.environment);
        match &credential.source.kind {
            SourceKind::Stored(stored) => {
                at_hand(stored).map_err(|error| FetchError::from(error).withdrawing(true))
            }
            SourceKind::Command(words) => {
                let text = command::output(&mut command::prepare(
                    words,
                    &credential.source.pass_env,
                    context,
                )?)?;
                let fetched = Fetched::parse(text.expose(), SystemTime::now());
                Ok(fetched.with_context(|| format!("cannot use what {} printed", words[0]))?)
            }
            SourceKind::Bitwarden(source) => {
                match bitwarden::fetch(source, credential, self.asked, context) {
                    // Only from the start. Once Bitwarden has given a value, the variable's is an older one.
                    Err(failure)
                        if source.allow_env_fallback
                            && !sys::lock(&context.from_bitwarden).contains(&credential.name) =>
                    {
                        let set = credential
                            .names()
                            .find(|name| context.environment.is_set(name.as_str()));
                        Ok(at_hand(&Stored::Env(set.ok_or(failure)?.clone()))?)
                    }
                    fetched => fetched.inspect(|_| {
                        _ = sys::lock(&context.from_bitwarden).insert(credential.name.clone())
                    }),
                }
            }
            SourceKind::Service(service) => {
                let lease = self.loans.last().and_then(|loan| loan.fetched.lease.clone());
                remote::fetch(self.call(service, Action::Issue, lease)?, context)
            }
            SourceKind::GithubApp(app) => {
                remote::fetch(Task::MintGithubToken(self.installation(app)?), context)
            }
            SourceKind::Oauth2(source) => remote::redeem(source, context),
            SourceKind::Login(login) => self.renewer.fetch(login, context),
        }
    }

    fn call(&self, service: &Service, action: Action, lease: Option<SecretText>) -> Result<Task> {
        let Job { sandbox, repository } =
            self.job.clone().context("it is fetched only for a sandbox")?;
        let token =
            service.token.as_ref().map(|token| stored::secret(token, &self.context.environment));
        let Credential { name: credential, hosts, .. } = self.credential.clone();
        let url = service.url.clone();
        Ok(Task::Service(Call {
            url,
            token: token.transpose()?,
            action,
            credential,
            hosts,
            sandbox,
            repository,
            lease,
        }))
    }

    fn installation(&self, app: &GithubApp) -> Result<Installation> {
        let repository = self.job.as_ref().and_then(|job| job.repository.clone());
        let least = if self.credential.write { Access::Write } else { Access::Read };
        // GitHub takes an empty list for all that the app may do.
        let permissions = app.permissions.clone().filter(|stated| !stated.is_empty());
        Ok(Installation {
            api: api_of(app),
            app: app.app_id.clone(),
            private_key: stored::read(&app.private_key, &self.context.environment, Ok)?,
            id: app.installation_id,
            repository: repository
                .context("a token is minted for one repository; pass --repo OWNER/NAME")?,
            permissions: permissions.unwrap_or([("contents".into(), least)].into()),
        })
    }
}

fn api_of(app: &GithubApp) -> HttpsUrl {
    app.api_url.clone().unwrap_or_else(|| GITHUB_API.parse().expect("it is a URL"))
}
