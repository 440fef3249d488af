//! A credential: what the config says of it, and what its provider adds.

mod s3;

use crate::{
    SourceKind, Stored,
    gateway::{Gateways, Terms},
    model::{WrittenApis, WrittenEndpoints},
    source::Source,
};
use anyhow::{Context, Result, bail, ensure};
use egress_inspect::model::{Endpoints, ModelTerms};
use egress_policy::{
    CredentialScope, HeaderName, Host, HostPattern, HttpsUrl, List, NamePattern, Repository,
    RepositoryLimit, Rule, Template, VariableName, deserialize_from_text, near_miss, serde_as_text,
};
use egress_sys::Environment;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
    sync::LazyLock,
};

static PROVIDERS: LazyLock<BTreeMap<VariableName, Provider>> =
    LazyLock::new(|| toml::from_str(include_str!("providers.toml")).expect("the providers parse"));

pub const AWS_KEY_ID: &str = "AWS_ACCESS_KEY_ID";
pub const AWS_SECRET: &str = "AWS_SECRET_ACCESS_KEY";
pub const AWS_SESSION: &str = "AWS_SESSION_TOKEN";

const DEFAULT_PREFIX: &str = "egress-";
const DEFAULT_DIGITS: usize = 40;

#[derive(Clone, PartialEq)]
pub struct Credential {
    pub name: VariableName,
    pub aliases: Vec<VariableName>,
    pub hosts: Vec<Rule>,
    pub write: bool,
    /// It allows nothing, and is only added to requests that a rule allows.
    pub follows_rules: bool,
    /// Endpoints that would turn the key into another.
    pub refuse: Vec<Rule>,
    pub usage: Usage,
    /// What it buys at a model's provider. `None` if it goes to none.
    pub model: Option<ModelTerms>,
    /// A placeholder is the prefix and this many random digits.
    pub prefix: String,
    pub digits: usize,
    pub source: Source,
    /// The variables that name its server, which the worker needs too.
    pub endpoints: Vec<(VariableName, HttpsUrl)>,
    /// The provider's base URLs that are set, and that the key does not follow.
    pub(super) ignored_urls: Vec<VariableName>,
}

/// Where in a request the key goes.
#[serde_with::serde_as]
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub headers: Vec<HeaderName>,
    pub query: Vec<String>,
    pub add_headers: BTreeMap<HeaderName, Template>,
    pub scheme: Scheme,
    /// The key never goes to these. They take only the links that its hosts have given for uploads.
    #[serde_as(as = "Vec<serde_with::DisplayFromStr>")]
    pub upload_hosts: Vec<Host>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    #[default]
    Plain,
    /// `--repo` limits it, and git gets it without asking.
    Github,
    /// The request is signed anew.
    Sigv4,
}

/// One credential. What is left out comes from the provider of that name.
#[serde_with::skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with a `source`; the key itself goes elsewhere")]
pub struct Written {
    /// Further variables that hold the same placeholder.
    aliases: Option<Vec<VariableName>>,
    /// Where the key may go, each as `HOST[:PORT][/PATH]`. These become readable.
    hosts: Option<Vec<KeyHost>>,
    /// Make the hosts writable with this key.
    write: Option<bool>,
    /// With `write`, the hosts that take uploads by links from `hosts`. These become readable.
    upload_hosts: Option<Vec<UploadHost>>,
    /// The headers in which the placeholder is swapped.
    headers: Option<Vec<HeaderName>>,
    /// The query parameters in which the placeholder is swapped.
    query: Option<Vec<String>>,
    /// Headers that every request gets, with `{key}` where the key goes.
    #[serde(default)]
    add_headers: BTreeMap<HeaderName, Template>,
    scheme: Option<Scheme>,
    /// Rules for endpoints that would turn the key into another.
    #[serde(default)]
    refuse: Vec<Rule>,
    /// The start of the placeholder.
    prefix: Option<String>,
    source: Option<Source>,
    /// The model APIs that its hosts speak: openai, anthropic, gemini, azure, bedrock, mistral or xai.
    api: Option<WrittenApis>,
    /// What it reaches besides inference: "inference" for nothing, "all", or a list of rules.
    endpoints: Option<WrittenEndpoints>,
    /// The provider's open-ended tools that pass, such as web_search.
    provider_tools: Option<Vec<NamePattern>>,
    /// The models that it may use, in which `*` stands for any text. By default it is any.
    models: Option<Vec<NamePattern>>,
    /// The most tokens that each sandbox may use with it.
    max_tokens: Option<u64>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Provider {
    aliases: Vec<VariableName>,
    api: Option<WrittenApis>,
    hosts: Vec<Rule>,
    hosts_from: Option<VariableName>,
    upload_hosts: Vec<UploadHost>,
    base_urls: Vec<VariableName>,
    write: bool,
    headers: Option<Vec<HeaderName>>,
    query: Vec<String>,
    scheme: Scheme,
    refuse: Vec<Rule>,
    prefix: Option<String>,
    digits: Option<usize>,
}

#[derive(Clone, Serialize)]
pub(super) struct KeyHost(pub Rule);

#[derive(Clone)]
struct UploadHost(Host);

impl Credential {
    pub(super) fn new(
        name: VariableName,
        written: Written,
        environment: &Environment,
    ) -> Result<Self> {
        let provider = providers().find(|(_, names)| names.contains(&name));
        let known = provider.as_ref().map(|(own, _)| PROVIDERS[*own].clone()).unwrap_or_default();
        let usual_names = provider.map(|(_, names)| names).unwrap_or_default();
        let mut aliases = written.aliases.unwrap_or_else(|| usual_names.clone());
        aliases.retain(|alias| *alias != name);
        let endpoint = match known.hosts_from {
            Some(variable) if written.hosts.is_none() || environment.is_set(variable.as_str()) => {
                Some((variable.clone(), endpoint(&variable, environment)?))
            }
            _ => None,
        };
        let written_hosts: Option<Vec<_>> =
            written.hosts.map(|hosts| hosts.into_iter().map(|host| host.0).collect());
        let hosts = match (&written_hosts, &endpoint) {
            (Some(hosts), _) => hosts.clone(),
            (None, Some((_, url))) => {
                vec![Rule::for_target(url.host().clone(), url.port(), List::Read)]
            }
            (None, None) => known.hosts.clone(),
        };
        if hosts.is_empty() {
            let others = PROVIDERS.keys().filter(|known| **known != name).map(VariableName::as_str);
            let guess =
                near_miss(name.as_str(), others).map(|meant| format!(", or did you mean {meant}?"));
            bail!(
                "it has no hosts; add `hosts = [\"api.example.com\"]`{}",
                guess.unwrap_or_default()
            );
        }
        let source = written.source.unwrap_or_else(|| {
            let set =
                [&name].into_iter().chain(&aliases).find(|one| environment.is_set(one.as_str()));
            Source::env(set.unwrap_or(&name).clone())
        });
        let terms = Terms {
            providers_hosts: &known.hosts,
            written_hosts: written_hosts.as_deref(),
            is_key_from_environment: matches!(
                &source.kind, SourceKind::Stored(Stored::Env(own)) if usual_names.contains(own)
            ),
        };
        let gateways = Gateways::read(&known.base_urls, &terms, environment)?;
        let refuse = [known.refuse, gateways.minting(), written.refuse].concat();
        let mut hosts = if gateways.hosts.is_empty() { hosts } else { gateways.hosts };
        let is_for_github = matches!(source.kind, SourceKind::GithubApp(_))
            || hosts.iter().any(|rule| rule.host.is_at("github.com"));
        let scheme = match written.scheme.unwrap_or(known.scheme) {
            Scheme::Plain if is_for_github => Scheme::Github,
            scheme => scheme,
        };
        if scheme == Scheme::Sigv4 {
            for global in Vec::from_iter(hosts.iter().filter_map(s3::at_global_host)) {
                if !hosts.contains(&global) {
                    hosts.push(global);
                }
            }
        }
        let upload_hosts = upload_hosts(written.upload_hosts, &hosts)?;
        let has_other_place = !written.add_headers.is_empty()
            || written.query.as_ref().is_some_and(|query| !query.is_empty());
        let usual = || (!has_other_place).then_some(HeaderName(http::header::AUTHORIZATION));
        let usage = Usage {
            headers: written.headers.or(known.headers).unwrap_or_else(|| Vec::from_iter(usual())),
            query: written.query.unwrap_or(known.query),
            add_headers: written.add_headers,
            scheme,
            upload_hosts,
        };
        ensure!(
            usage.has_placeholder() || !usage.add_headers.is_empty(),
            "it has no headers; name one, or remove `headers` to use the default"
        );
        let prefix = written.prefix.or(known.prefix).unwrap_or(DEFAULT_PREFIX.into());
        ensure!(
            prefix.len() <= 64
                && prefix.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
            "a `prefix` is up to 64 letters, digits, `-`, `_` and `.`"
        );
        let limits_models = written.endpoints.is_some()
            || written.provider_tools.is_some()
            || written.models.is_some()
            || written.max_tokens.is_some();
        let bases: BTreeSet<_> =
            hosts.iter().map(Rule::stem).filter(|stem| !stem.is_empty()).collect();
        let model = ModelTerms {
            credential: name.clone(),
            apis: written.api.or(known.api).map(|apis| apis.0),
            endpoints: written.endpoints.map_or(Endpoints::Inference(Vec::new()), |own| own.0),
            provider_tools: written.provider_tools.unwrap_or_default(),
            models: written.models,
            max_tokens: written.max_tokens,
            bases: bases.into_iter().collect(),
        };
        let is_for_models = model.may_apply_to(&hosts);
        ensure!(
            is_for_models || !limits_models,
            "it has keys that are only for a model's API, and speaks none; add one like `api = \"openai\"`"
        );
        Ok(Self {
            model: (is_for_models || model.apis.is_some()).then_some(model),
            name,
            aliases,
            hosts,
            write: written.write.unwrap_or(known.write),
            follows_rules: false,
            refuse,
            usage,
            prefix,
            digits: known.digits.unwrap_or(DEFAULT_DIGITS),
            source,
            endpoints: endpoint.into_iter().chain(gateways.passed).collect(),
            ignored_urls: gateways.ignored,
        })
    }

    /// The built-in provider of this name, if it needs no more config than `environment` holds.
    pub fn of_provider(name: &VariableName, environment: &Environment) -> Option<Self> {
        Self::new(name.clone(), Written::default(), environment).ok()
    }

    /// The login of a package registry or a git remote, whose secret is in the variable `name`.
    pub fn for_registry(
        name: VariableName,
        host: Rule,
        header: HeaderName,
        template: Template,
        write: bool,
    ) -> Result<Self> {
        let written = Written {
            hosts: Some(vec![KeyHost(host)]),
            add_headers: [(header, template)].into(),
            ..Written::default()
        };
        let mut credential = Self {
            follows_rules: true,
            write,
            ..Self::new(name, written, &Environment::default())?
        };
        // A registry under github.com is not bound to `--repo`.
        credential.usage.scheme = Scheme::Plain;
        Ok(credential)
    }

    /// Whether it is minted for one repository, and so needs `--repo`.
    pub fn is_minted(&self) -> bool {
        matches!(self.source.kind, SourceKind::GithubApp(_))
    }

    /// What it allows in a job for `repository`.
    pub fn scope(&self, repository: Option<&Repository>) -> CredentialScope {
        let repository = repository.filter(|_| self.usage.scheme == Scheme::Github).cloned();
        let upload_hosts = self.usage.upload_hosts.iter().filter(|_| self.write);
        let upload_hosts: Vec<_> = upload_hosts.cloned().map(Rule::for_host).collect();
        let limit = repository
            .map(|repository| RepositoryLimit { repository, is_minted: self.is_minted() });
        CredentialScope {
            hosts: [self.hosts.clone(), upload_hosts].concat(),
            write: self.write,
            follows_rules: self.follows_rules,
            refuse: self.refuse.clone(),
            limit,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &VariableName> {
        [&self.name].into_iter().chain(&self.aliases)
    }

    /// The host's variables that it reads, or might: secrets, and also plain settings.
    pub fn variables(&self) -> Vec<VariableName> {
        let settings = self.endpoints.iter().map(|(name, _)| name).chain(&self.source.pass_env);
        settings.cloned().chain(self.secret_variables()).collect()
    }

    pub fn secret_variables(&self) -> Vec<VariableName> {
        let mut names: Vec<_> =
            self.source.stored().iter().filter_map(Stored::variable).cloned().collect();
        match &self.source.kind {
            SourceKind::Stored(Stored::Env(_)) if self.usage.scheme == Scheme::Sigv4 => {
                names.extend([AWS_SECRET, AWS_SESSION].map(VariableName::known))
            }
            SourceKind::Bitwarden(bitwarden) if bitwarden.allow_env_fallback => {
                names.extend(self.names().cloned())
            }
            _ => {}
        }
        names
    }
}

impl Written {
    pub(super) fn of(hosts: [&Host; 2], source: Source) -> Self {
        let hosts = hosts.map(|host| KeyHost(Rule::for_host(host.clone())));
        Self {
            hosts: Some(hosts.into()),
            write: Some(true),
            source: Some(source),
            ..Self::default()
        }
    }
}

impl From<&Credential> for Written {
    fn from(credential: &Credential) -> Self {
        let Credential { aliases, hosts, write, refuse, usage, prefix, source, model, .. } =
            credential.clone();
        let api = model.as_ref().and_then(|terms| terms.apis.clone()).map(WrittenApis);
        let model = model.filter(|terms| terms.may_apply_to(&hosts));
        Self {
            api,
            endpoints: model.as_ref().map(|terms| WrittenEndpoints(terms.endpoints.clone())),
            provider_tools: model.as_ref().map(|terms| terms.provider_tools.clone()),
            max_tokens: model.as_ref().and_then(|terms| terms.max_tokens),
            models: model.and_then(|terms| terms.models),
            aliases: Some(aliases),
            hosts: Some(hosts.into_iter().map(KeyHost).collect()),
            write: Some(write),
            upload_hosts: Some(usage.upload_hosts.into_iter().map(UploadHost).collect()),
            headers: Some(usage.headers),
            query: Some(usage.query),
            add_headers: usage.add_headers,
            scheme: Some(usage.scheme),
            refuse,
            prefix: Some(prefix),
            source: Some(source),
        }
    }
}

impl Usage {
    pub fn has_placeholder(&self) -> bool {
        !self.headers.is_empty() || !self.query.is_empty()
    }
}

/// Each built-in provider, with all of its names.
pub fn providers() -> impl Iterator<Item = (&'static VariableName, Vec<VariableName>)> {
    PROVIDERS
        .iter()
        .map(|(name, one)| (name, [name].into_iter().chain(&one.aliases).cloned().collect()))
}

/// For each built-in provider, its names and the variables that hold its base URL.
pub(super) fn base_urls() -> impl Iterator<Item = (Vec<VariableName>, &'static [VariableName])> {
    providers().map(|(name, names)| (names, &PROVIDERS[name].base_urls[..]))
}

/// By default they are those of any provider that the key goes to, unless it goes to them too.
fn upload_hosts(written: Option<Vec<UploadHost>>, hosts: &[Rule]) -> Result<Vec<Host>> {
    let takes_key = |pattern: &HostPattern| hosts.iter().any(|own| own.host.overlaps(pattern));
    let is_own = |UploadHost(host): &UploadHost| takes_key(&HostPattern::Exact(host.clone()));
    if let Some(both) = written.iter().flatten().find(|one| is_own(one)) {
        bail!("{both} is in both `hosts` and `upload_hosts`; its links work with `hosts` alone");
    }
    let usual = || {
        let used =
            PROVIDERS.values().filter(|one| one.hosts.iter().any(|rule| takes_key(&rule.host)));
        used.flat_map(|one| &one.upload_hosts).filter(|one| !is_own(one)).cloned().collect()
    };
    Ok(written.unwrap_or_else(usual).into_iter().map(|host| host.0).collect())
}

fn endpoint(variable: &VariableName, environment: &Environment) -> Result<HttpsUrl> {
    let text = environment.get(variable.as_str()).filter(|text| !text.is_empty());
    let text =
        text.with_context(|| format!("${variable} is not set; export it, or add `hosts`"))?;
    let url: HttpsUrl =
        text.to_string_lossy().parse().map_err(|error| anyhow::anyhow!("${variable}: {error}"))?;
    ensure!(!matches!(url.port(), 53 | 80), "${variable}: no key goes to that port; remove it");
    Ok(url)
}

impl FromStr for KeyHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let problem = match text.parse::<Rule>().map_err(|error| error.to_string())? {
            Rule { host: HostPattern::Any, .. } => {
                "`*` would send the key anywhere; name its hosts"
            }
            Rule { method: Some(_), .. } => "a credential's host takes no method; remove it",
            Rule { port: Some(80), .. } => {
                "a key goes only over HTTPS, and port 80 is for plain HTTP; remove the port"
            }
            rule => return Ok(Self(rule)),
        };
        Err(problem.into())
    }
}

impl FromStr for UploadHost {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse()
            .map(Self)
            .map_err(|error| format!("{error}; name one host, with no port or path"))
    }
}

impl fmt::Display for UploadHost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

deserialize_from_text!(KeyHost);
serde_as_text!(UploadHost);
