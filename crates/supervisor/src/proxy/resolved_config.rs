//! The config, with all that it refers to read and checked.

use crate::{
    pki::Roots,
    records::Recorder,
    secrets::{Job, RefreshHandle, SecretStore, SourceClient, SourceContext, stored},
    state::Decisions,
};
use anyhow::{Context, Error, Result, bail, ensure};
use egress_config::{
    self as config, Config, Credential, HOSTS, HostDns, HostsFile, Located, PolicyFlags,
};
use egress_ipc::{
    Issued, Route, Secret, UpstreamProxy,
    ca::Ca,
    derive,
    proxy::{NodeSetup, SandboxSetup},
};
use egress_policy::{HostName, Rules, SandboxName, VariableName};
use egress_scan::MIN_SECRET_BYTES;
use egress_sys::{self as sys, Environment};
use std::{
    collections::{BTreeMap, HashMap},
    fs,
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex, Weak},
};

const PROXY_TOKEN_DIGITS: usize = 40;

pub struct ResolvedConfig {
    pub config: Config,
    pub node: NodeSetup,
    search: Vec<HostName>,
    /// The inode and the time of the host's file of names, when it was last read.
    hosts_read: Option<(u64, i64, i64)>,
    /// What an operator should know of a config that works.
    pub notes: Vec<String>,
    pub secrets: Arc<SecretStore>,
    /// Each with its refresh task, unless every sandbox gets its own.
    credentials: Vec<(Credential, Option<RefreshHandle>)>,
    pub context: Arc<SourceContext>,
    /// By the flags that they were made for.
    in_use: Mutex<HashMap<String, SharedRules>>,
    _proxy_password: Option<RefreshHandle>,
}

/// With the ports that they name.
type SharedRules = (Weak<Rules>, Vec<u32>);

pub struct SandboxParams<'a> {
    pub id: u32,
    pub name: &'a SandboxName,
    pub flags: &'a PolicyFlags,
    /// Determines the placeholders and the proxy token.
    pub salt: &'a str,
    pub is_explicit: bool,
    /// Its `localhost` is its own, so no rule leads it to the host's.
    pub is_container: bool,
    pub ca: &'a Ca,
    /// `None` keeps those that it has.
    pub decisions: Option<Decisions>,
}

/// A sandbox as the proxy is told of it, and the values that are leased for as long as it lasts.
#[derive(Clone)]
pub struct ServedSandbox {
    pub setup: SandboxSetup,
    pub rules: Arc<Rules>,
    /// Those that the rules name.
    pub ports: Vec<u32>,
    pub notes: Vec<String>,
    pub decisions: Decisions,
    leases: Vec<Arc<Lease>>,
}

struct Lease {
    credential: Credential,
    job: Job,
    refresh: RefreshHandle,
}

impl ServedSandbox {
    /// Takes them from the counters, so that a budget outlasts the proxy and the agent.
    pub fn read_spent_tokens(&mut self, recorder: &Recorder) -> Result<()> {
        if self.setup.credentials.iter().any(|issued| issued.model.is_some()) {
            let name = &self.setup.name;
            let spent = recorder.with(|writer| writer.store.ledgers.tokens_by_credential(name));
            self.setup.spent =
                spent.with_context(|| format!("cannot read the counters of {name}"))?;
        }
        Ok(())
    }

    /// Waits for the first value of each lease that it did not have `before`.
    pub fn await_leases(&self, before: Option<&Self>, secrets: &SecretStore) -> Result<()> {
        let is_kept = |lease: &Arc<Lease>| {
            before.iter().flat_map(|old| &old.leases).any(|old| Arc::ptr_eq(old, lease))
        };
        self.leases.iter().filter(|lease| !is_kept(lease)).try_for_each(|lease| {
            let value = secrets.first_value(lease.refresh.id).map_err(Error::msg);
            value.map(drop).with_context(|| {
                format!("sandbox {}: credential {}", self.setup.name, lease.credential.name)
            })
        })
    }
}

impl ResolvedConfig {
    /// Fetches the credentials that `only` names, or all if it is empty.
    pub fn new(
        config: Config,
        only: &[VariableName],
        mut context: SourceContext,
        roots: &Roots,
        secrets: Arc<SecretStore>,
    ) -> Result<Self> {
        let proxy = upstream_proxy(&config, &context.environment)?;
        let login = proxy
            .iter()
            .flat_map(|proxy| &proxy.login)
            .find_map(|login| login.expose().split_once(':'));
        let password = login.and_then(|(_, password)| Secret::new(password).ok());
        let _proxy_password = password.map(|password| RefreshHandle::guarding(password, &secrets));
        context.from_bitwarden = secrets.from_bitwarden.clone();
        context.route =
            Route { resolvers: config.resolvers.clone(), roots: roots.files.clone(), proxy };
        let node = NodeSetup {
            ranges: config.ranges.clone(),
            route: context.route.clone(),
            limits: config.limits,
            hosts: BTreeMap::new(),
        };
        let context = Arc::new(context);
        let chosen = choose(&config.credentials, |credential| &credential.value, only)?;
        let clients: Vec<_> = chosen
            .iter()
            .map(|one| SourceClient::new(one.value.clone(), None, context.clone()))
            .collect();
        // All are started before any is waited for.
        let start = |(client, one): (SourceClient, &&Located<Credential>)| {
            let refresh = if one.value.source.is_leased() {
                client.parents().map(|_| None)
            } else {
                RefreshHandle::start(client, &secrets).map(Some)
            };
            Ok((one.value.clone(), refresh.with_context(|| one.describe())?))
        };
        let credentials: Vec<_> =
            clients.into_iter().zip(&chosen).map(start).collect::<Result<_>>()?;
        let unread = |(kind, rule)| {
            format!(
                "the {kind} rule \"{rule}\" is a write grant: that flow is relayed unread, so anything can leave by it, secrets too"
            )
        };
        let mut notes: Vec<_> = config.rules.tunnels().map(unread).collect();
        notes.extend_from_slice(&config.notes);
        for (one, refresh) in chosen
            .iter()
            .zip(&credentials)
            .filter_map(|(one, (_, refresh))| Some((one, refresh.as_ref()?)))
        {
            let value = secrets
                .first_value(refresh.id)
                .map_err(Error::msg)
                .with_context(|| one.describe())?;
            if value.secret.expose().len() < MIN_SECRET_BYTES {
                notes.push(format!(
                    "{}: the guards cannot look for a key of under {MIN_SECRET_BYTES} characters",
                    one.describe()
                ));
            }
        }
        let mut resolved = Self {
            config,
            node,
            search: Vec::new(),
            hosts_read: None,
            notes,
            secrets,
            credentials,
            context,
            in_use: Mutex::default(),
            _proxy_password,
        };
        resolved.follow_host_dns()?;
        Ok(resolved)
    }

    pub fn search(&self) -> &[HostName] {
        &self.search
    }

    /// Reads the host's resolvers, search domains and names. Returns whether that changed anything.
    pub fn follow_host_dns(&mut self) -> Result<bool> {
        let dns = HostDns::read()?;
        let (search, resolvers) = (dns.search.clone(), dns.unless(&self.config.resolvers));
        let mut has_changed = (&resolvers, &search) != (&self.node.route.resolvers, &self.search);
        (self.node.route.resolvers, self.search) = (resolvers, search);
        let stamp =
            fs::metadata(HOSTS).ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec()));
        if stamp != self.hosts_read {
            let hosts = HostsFile::read()?.addresses();
            has_changed |= hosts != self.node.hosts;
            (self.node.hosts, self.hosts_read) = (hosts, stamp);
        }
        Ok(has_changed)
    }

    /// Of the leases that it had `before`, it keeps those that are still on the same terms.
    pub fn sandbox(
        &self,
        wanted: SandboxParams,
        before: Option<&ServedSandbox>,
    ) -> Result<ServedSandbox> {
        let SandboxParams { id, name, flags, salt, is_explicit, is_container, ca, decisions } =
            wanted;
        let decisions = decisions.or_else(|| Some(before?.decisions.clone())).unwrap_or_default();
        self.check_explicit(is_explicit)?;
        // Its own are fetched for it alone, as leased ones are.
        let own = flags
            .own_credentials
            .as_ref()
            .map(|_| self.config.credentials_for(flags))
            .transpose()?;
        let own = own.map(|all| Vec::from_iter(all.iter().map(|one| (one.value.clone(), None))));
        let offered = own.as_ref().unwrap_or(&self.credentials);
        let chosen = choose(offered, |(credential, _)| credential, &flags.credentials)?;
        let (rules, ports) = self.rules(&decisions.added_to(flags))?;
        // No credential can have this name.
        let proxy_token =
            is_explicit.then(|| derive(salt, "explicit proxy")[..PROXY_TOKEN_DIGITS].into());
        let mut openings = self.config.openings_for(flags, &rules, &self.search);
        openings.host_ports.retain(|_| !is_container);
        let setup = SandboxSetup {
            id,
            name: name.clone(),
            ca: ca.clone(),
            credentials: Vec::new(),
            proxy_token,
            max_tokens: flags.max_tokens,
            spent: Default::default(),
            rejected: decisions.rejected.clone(),
            openings,
            container: flags.container.clone(),
        };
        let notes = self.config.notes.clone();
        let mut served =
            ServedSandbox { setup, rules, ports, notes, decisions, leases: Vec::new() };
        let job = Job { sandbox: name.clone(), repository: flags.repository.clone() };
        for (credential, refresh) in chosen {
            if flags.leaves_out(credential) {
                served.notes.push(format!(
                    "{} is left out: it is minted for one repository; pass --repo OWNER/NAME",
                    credential.name
                ));
                continue;
            }
            let refresh = match refresh {
                Some(refresh) => refresh.id,
                None => served.leases.push_mut(self.lease(credential, &job, before)?).refresh.id,
            };
            served.setup.credentials.push(Issued::new(credential, refresh, salt));
        }
        Ok(served)
    }

    /// Fails if [`Self::sandbox`] would for these flags. It changes nothing, and fetches nothing.
    pub fn check(&self, flags: &PolicyFlags, is_explicit: bool) -> Result<()> {
        self.check_explicit(is_explicit).and_then(|()| self.rules(flags)).map(drop)
    }

    fn check_explicit(&self, is_explicit: bool) -> Result<()> {
        ensure!(
            !is_explicit || self.config.listen.is_some(),
            "--explicit needs an address to listen on; set `listen` under [proxy] in the config, and run `egress reload`"
        );
        Ok(())
    }

    fn rules(&self, flags: &PolicyFlags) -> Result<(Arc<Rules>, Vec<u32>)> {
        let (key, mut in_use) = (serde_json::to_string(flags)?, sys::lock(&self.in_use));
        in_use.retain(|_, (rules, _)| rules.upgrade().is_some());
        if let Some((rules, ports)) = in_use.get(&key)
            && let Some(rules) = rules.upgrade()
        {
            return Ok((rules, ports.clone()));
        }
        let rules = Arc::new(rules_of(&self.config, flags)?.0);
        let ports = rules.named_ports();
        in_use.insert(key, (Arc::downgrade(&rules), ports.clone()));
        Ok((rules, ports))
    }

    fn lease(
        &self,
        credential: &Credential,
        job: &Job,
        before: Option<&ServedSandbox>,
    ) -> Result<Arc<Lease>> {
        let mut earlier = before.into_iter().flat_map(|served| &served.leases);
        if let Some(same) =
            earlier.find(|lease| lease.credential == *credential && lease.job == *job)
        {
            same.refresh.move_to(self.context.clone());
            return Ok(same.clone());
        }
        let client = SourceClient::new(credential.clone(), Some(job.clone()), self.context.clone());
        let refresh = RefreshHandle::start(client, &self.secrets)
            .with_context(|| format!("credential {}", credential.name))?;
        Ok(Lease { credential: credential.clone(), job: job.clone(), refresh }.into())
    }
}

/// The rules of a sandbox with these flags, and the credentials that they speak of. Nothing is fetched.
pub fn rules_of(config: &Config, flags: &PolicyFlags) -> Result<(Rules, Vec<Located<Credential>>)> {
    let offered = config.credentials_for(flags)?;
    let mut chosen = choose(&offered, |one| &one.value, &flags.credentials)?;
    let mut rules = config.rules_for(flags)?;
    config::check_tunnels(&rules, chosen.iter().map(|one| &one.value))?;
    chosen.retain(|one| !flags.leaves_out(&one.value));
    rules.credentials =
        chosen.iter().map(|one| one.value.scope(flags.repository.as_ref())).collect();
    Ok((rules, chosen.into_iter().cloned().collect()))
}

/// Those of `all` that `only` names, or all of them if it is empty.
fn choose<'a, T>(
    all: &'a [T],
    credential: fn(&T) -> &Credential,
    only: &[VariableName],
) -> Result<Vec<&'a T>> {
    let is_called =
        |one: &T, wanted: &VariableName| credential(one).names().any(|name| name == wanted);
    if let Some(unknown) = only.iter().find(|wanted| !all.iter().any(|one| is_called(one, wanted)))
    {
        bail!(
            "--credential: there is no credential {unknown}; add [credentials.{unknown}] to the config"
        );
    }
    Ok(all
        .iter()
        .filter(|one| only.is_empty() || only.iter().any(|wanted| is_called(one, wanted)))
        .collect())
}

fn upstream_proxy(config: &Config, environment: &Environment) -> Result<Option<UpstreamProxy>> {
    let read = |Located { value, place }: &Located<_>| {
        let login =
            stored::secret(value, environment).with_context(|| format!("{place}: proxy_login"))?;
        ensure!(login.expose().contains(':'), "{place}: proxy_login must hold USER:PASSWORD");
        Ok(login.expose().to_owned().into())
    };
    let login = config.proxy_login().map(read).transpose()?;
    Ok(config.upstream.as_ref().map(|proxy| UpstreamProxy {
        address: proxy.address.clone(),
        login,
        target: proxy.target,
    }))
}
