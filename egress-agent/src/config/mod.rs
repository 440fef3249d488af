//! The config file, policy files and policy flags, checked and merged.

mod credential;
mod document;
mod file;
mod interface;
mod job;
mod names;
mod provenance;
mod source;

pub use credential::{AWS_SECRET, AWS_SESSION, Credential, Scheme, Usage, providers};
pub use document::Document;
pub use interface::InterfacePattern;
pub use job::Publish;
pub use names::{HeaderName, HttpsUrl, ProjectId, SandboxName, Template, VariableName};
pub use source::{
    Access, AppId, Bitwarden, ClientAuth, GithubApp, OAuth2, Service, Source, SourceKind, Stored,
};

use crate::{
    audit::Rotation,
    net::ProxyTarget,
    policy::{
        Authority, DenyRanges, Entry, Limits, Mode, Presets, Repository, Rule, Rules, Tunnel,
    },
    sys::Environment,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeSet,
    net::SocketAddr,
    path::{Path, PathBuf},
};
use toml::Spanned;

pub const DEFAULT_PATH: &str = "/etc/egress/egress.toml";

/// The sizes of the kernel's tables, less room for the built-in entries and the host's addresses.
const MAX_DENY_CIDRS: usize = 50_000;
const MAX_PORTS: usize = 1_000;
/// Each may have a thread, and is searched for in every request.
const MAX_CREDENTIALS: usize = 1_000;
const MAX_RULES: usize = 200_000;
/// Each is checked against every deny rule.
const MAX_TUNNELS: usize = 1_000;

pub struct Config {
    pub ranges: DenyRanges,
    /// Empty for the host's own.
    pub resolvers: Vec<SocketAddr>,
    pub ca_files: Vec<Located<PathBuf>>,
    pub upstream: Option<Upstream>,
    /// The explicit proxy's address.
    pub listen: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    pub rotation: Rotation,
    pub limits: Limits,
    pub single_use: bool,
    /// Asks for the deletion of a single-use node.
    pub hook: Option<Located<Vec<String>>>,
    pub publish: Option<Publish>,
    pub credentials: Vec<Located<Credential>>,
    pub rules: Rules,
    pub presets: Presets,
    document: Document,
}

/// The site's own proxy.
pub struct Upstream {
    pub address: Authority,
    pub login: Option<Located<Stored>>,
    pub target: ProxyTarget,
}

/// A value with the `FILE:LINE:COLUMN` that set it, for errors that show only when it is used.
pub struct Located<T> {
    pub value: T,
    pub place: String,
}

impl Located<Credential> {
    pub fn describe(&self) -> String {
        format!("{}: credential {}", self.place, self.value.name)
    }
}

/// What the command line adds to the config for one sandbox.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyFlags {
    pub file: Option<Document>,
    pub read: Vec<Entry>,
    pub write: Vec<Entry>,
    pub tcp: Vec<Entry>,
    pub learn: bool,
    /// Only these of the node's credentials; all of them if empty.
    pub credentials: Vec<VariableName>,
    pub repository: Option<Repository>,
}

#[derive(Clone, Copy, PartialEq)]
enum List {
    Read,
    Tunnel(Tunnel),
    Other,
}

impl PolicyFlags {
    /// One that is minted for a repository cannot be had without one. Asked for by name, it is an error.
    pub fn leaves_out(&self, credential: &Credential) -> bool {
        credential.is_minted() && self.repository.is_none() && self.credentials.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.file.is_none()
            && self.read.is_empty()
            && self.write.is_empty()
            && self.tcp.is_empty()
            && !self.learn
            && self.credentials.is_empty()
            && self.repository.is_none()
    }
}

impl Config {
    /// What stands in for a file where there is none: the providers whose keys `environment` holds.
    pub fn discover(environment: &Environment) -> Result<Self> {
        let found = providers()
            .filter(|(_, names)| names.iter().any(|name| environment.is_set(name.as_str())))
            .filter_map(|(name, _)| Credential::of_provider(name, environment))
            .map(|value| Located { value, place: "the environment".into() });
        Ok(Self { credentials: found.collect(), ..Self::parse(&Document::default(), environment)? })
    }

    /// `environment` is asked which of a credential's names is set, and for a provider's endpoint.
    pub fn parse(document: &Document, environment: &Environment) -> Result<Self> {
        let file: file::Config = document.parse()?;
        let mut presets = Presets::built_in();
        for (name, entries) in file.presets {
            let rules = entries.into_iter().map(|entry| match entry.get_ref() {
                Entry::Rule(rule) => Ok(rule.clone()),
                Entry::Preset(_) => {
                    Err(document.error(&entry, "a preset holds rules, not presets"))
                }
            });
            (presets.define(name.get_ref().clone(), rules.collect::<Result<_>>()?))
                .map_err(|error| document.error(&name, error))?;
        }
        let network = file.network;
        if let Some(extra) = network.deny_cidrs.get(MAX_DENY_CIDRS) {
            return Err(
                document.error(extra, format!("at most {MAX_DENY_CIDRS} ranges fit; merge some"))
            );
        }
        if let Some(none) = file.dns.resolvers.as_ref().filter(|list| list.get_ref().is_empty()) {
            return Err(
                document.error(none, "name a resolver, or remove the key to use the host's")
            );
        }
        if let Some(extra) = file.credentials.keys().nth(MAX_CREDENTIALS) {
            return Err(document
                .error(extra, format!("at most {MAX_CREDENTIALS} credentials fit; remove some")));
        }
        let directory = document.path().parent().unwrap_or(Path::new("."));
        let mut credentials: Vec<Located<Credential>> = Vec::new();
        for (name, written) in file.credentials {
            let fail = |error| document.error(&name, format_args!("credential {name}: {error}"));
            let mut value =
                Credential::new(name.get_ref().clone(), written, environment).map_err(fail)?;
            let shares_a_name = |other: &&Located<Credential>| {
                other.value.names().any(|name| value.names().any(|own| own == name))
            };
            if let Some(other) = credentials.iter().find(shares_a_name) {
                return Err(fail(anyhow!(
                    "it and {} are names of one credential; remove one, or set `aliases = []` in both",
                    other.value.name
                )));
            }
            value.source.anchor(directory);
            credentials.push(Located { value, place: document.place(name.span().start) });
        }
        let ca_file = |path: Spanned<PathBuf>| Located {
            value: directory.join(path.get_ref()),
            place: document.place(path.span().start),
        };
        let login = file.upstream.proxy_login.map(|login| {
            let (place, mut value) = (document.place(login.span().start), login.into_inner());
            value.anchor(directory);
            Located { value, place }
        });
        if let (None, Some(login)) = (&file.upstream.proxy, &login) {
            bail!("{}: `proxy_login` needs `proxy`; add it, or remove this", login.place);
        }
        let is_everywhere = |listen: &&Spanned<file::Listen>| {
            listen.get_ref().0.ip().to_canonical().is_unspecified()
        };
        if let Some(listen) = file.proxy.listen.as_ref().filter(is_everywhere) {
            return Err(
                document.error(listen, "this would listen on every network; name one address")
            );
        }
        let metrics = file.metrics.listen.map(|address| address.0);
        let rules = Rules {
            mode: file.mode,
            ..expand_rules(document, &file.http, &network.tcp, &presets)?
        };
        check_tunnels(&rules, credentials.iter().map(|one| &one.value))
            .with_context(|| document.path().display().to_string())?;
        Ok(Self {
            upstream: (file.upstream.proxy).map(|url| Upstream {
                address: url.0,
                login,
                target: file.upstream.proxy_target,
            }),
            listen: file.proxy.listen.map(|address| address.into_inner().0),
            metrics,
            single_use: file.single_use,
            hook: file.teardown.hook(file.single_use, document, directory)?,
            publish: file
                .publish
                .map(|written| written.check(&credentials, document, directory))
                .transpose()?,
            rotation: rotation(document, file.audit)?,
            limits: file.limits,
            ranges: DenyRanges {
                built_in: network.builtin_deny_cidrs.unwrap_or(true),
                added: network.deny_cidrs.into_iter().map(Spanned::into_inner).collect(),
                private: network.private,
                metrics_port: metrics.map(|address| address.port()),
            },
            resolvers: file
                .dns
                .resolvers
                .into_iter()
                .flat_map(Spanned::into_inner)
                .map(|r| r.0)
                .collect(),
            ca_files: file.upstream.ca_files.into_iter().map(ca_file).collect(),
            credentials,
            rules,
            presets,
            document: document.clone(),
        })
    }

    /// Those for workers, and the one for publishing.
    pub fn all_credentials(&self) -> impl Iterator<Item = &Located<Credential>> {
        self.credentials.iter().chain(self.publish.iter().map(|publish| &publish.credential))
    }

    /// Every secret that it refers to.
    pub fn stored(&self) -> Vec<Stored> {
        let sources = self.all_credentials().flat_map(|one| one.value.source.stored());
        sources.chain(self.proxy_login().map(|login| login.value.clone())).collect()
    }

    pub fn proxy_login(&self) -> Option<&Located<Stored>> {
        self.upstream.as_ref()?.login.as_ref()
    }

    /// The host's variables that it reads, or might.
    pub fn variables(&self) -> BTreeSet<VariableName> {
        let login = self.proxy_login().and_then(|login| login.value.variable());
        self.all_credentials().flat_map(|one| one.value.variables()).chain(login.cloned()).collect()
    }

    /// One sandbox's rules, without those that its credentials bring.
    pub fn rules_for(&self, flags: &PolicyFlags) -> Result<Rules> {
        let mut rules = match &flags.file {
            None => self.rules.clone(),
            Some(document) => {
                let file: file::Policy = document.parse()?;
                let mut own = expand_rules(document, &file.http, &file.network.tcp, &self.presets)?;
                own.deny.extend_from_slice(&self.rules.deny);
                own
            }
        };
        rules.mode = if flags.learn { Mode::Learn } else { self.rules.mode };
        for (flag, entries, rules, list) in [
            ("--read", &flags.read, &mut rules.read, List::Read),
            ("--write", &flags.write, &mut rules.write, List::Other),
            ("--tcp", &flags.tcp, &mut rules.tcp, List::Tunnel(Tunnel::Tcp)),
        ] {
            let added = entries.iter().try_for_each(|entry| add(rules, entry, list, &self.presets));
            added.map_err(|error| anyhow!("{flag}: {error}"))?;
        }
        ensure!(
            rules.named_ports().len() <= MAX_PORTS,
            "the rules name over {MAX_PORTS} ports; name fewer"
        );
        Ok(rules)
    }
}

pub fn check_tunnels<'c>(
    rules: &Rules,
    credentials: impl Iterator<Item = &'c Credential> + Clone,
) -> Result<()> {
    rules
        .check_tunnels(credentials.map(|one| (one.name.as_str(), &one.hosts[..])))
        .map_err(anyhow::Error::msg)
}

fn expand_rules(
    document: &Document,
    http: &file::Http,
    tcp: &[Spanned<Entry>],
    presets: &Presets,
) -> Result<Rules> {
    let expand = |entries: &[Spanned<Entry>], list| {
        let mut rules = Vec::new();
        for entry in entries {
            add(&mut rules, entry.get_ref(), list, presets)
                .map_err(|e| document.error(entry, e))?;
        }
        anyhow::Ok(rules)
    };
    Ok(Rules {
        read: expand(&http.read, List::Read)?,
        write: expand(&http.write, List::Other)?,
        deny: expand(&http.deny, List::Other)?,
        passthrough: expand(&http.passthrough, List::Tunnel(Tunnel::Passthrough))?,
        tcp: expand(tcp, List::Tunnel(Tunnel::Tcp))?,
        ..Rules::default()
    })
}

fn rotation(document: &Document, written: file::Audit) -> Result<Rotation> {
    let number = |written: Option<Spanned<i64>>, default, most| match written {
        None => Ok(default),
        Some(number) => (u32::try_from(*number.get_ref())
            .ok()
            .filter(|number| (1..=most).contains(number)))
        .ok_or_else(|| document.error(&number, format!("expected a number from 1 to {most}"))),
    };
    Ok(Rotation {
        max_mib: number(written.max_mib, Rotation::DEFAULT.max_mib, 1 << 20)?,
        keep: number(written.keep, Rotation::DEFAULT.keep, Rotation::MAX_KEPT)?,
    })
}

fn add(rules: &mut Vec<Rule>, entry: &Entry, list: List, presets: &Presets) -> Result<(), String> {
    let added = presets.expand(entry)?;
    if let Some(rule) = added.iter().find(|rule| list == List::Read && !rule.can_be_read()) {
        return Err(format!("\"{rule}\" is a write; list it under `write`"));
    }
    let mut limit = MAX_RULES;
    if let List::Tunnel(kind) = list {
        if let Some((rule, objection)) =
            added.iter().find_map(|rule| Some((rule, kind.objection(rule)?)))
        {
            return Err(format!("\"{rule}\" is no {kind} rule: {objection}"));
        }
        limit = MAX_TUNNELS;
    }
    if rules.len() + added.len() > limit {
        return Err(format!("this list holds at most {limit} rules; use wildcards"));
    }
    rules.extend_from_slice(added);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn document(text: &str) -> Document {
        Document::new("/etc/egress/egress.toml".into(), text.into())
    }

    fn parse(text: &str) -> Result<Config> {
        Config::parse(&document(text), &Environment::default())
    }

    fn texts(rules: &[Rule]) -> Vec<String> {
        rules.iter().map(Rule::to_string).collect()
    }

    #[test]
    fn a_policy_file_replaces_what_is_allowed_and_adds_to_what_is_denied() {
        let node = "[http]\nread = ['a.example']\nwrite = ['w.example']\ndeny = ['x.example']\n\
                    [presets]\nmine = ['m.example']";
        let flags = PolicyFlags {
            file: Some(document("[http]\nread = ['@mine']\ndeny = ['y.example']")),
            read: vec!["flag.example".parse().unwrap()],
            ..Default::default()
        };
        let rules = parse(node).unwrap().rules_for(&flags).unwrap();
        assert_eq!(texts(&rules.read), ["m.example", "flag.example"]);
        assert!(rules.write.is_empty());
        assert_eq!(texts(&rules.deny), ["y.example", "x.example"]);
    }

    #[test]
    fn a_file_saved_on_windows_means_the_same() {
        let config = parse("\u{feff}[http]\r\nread = [\"A.Example.\"]\r\n").unwrap();
        assert_eq!(texts(&config.rules.read), ["a.example"]);
    }

    #[test]
    fn an_error_names_the_place_and_the_cause() {
        for (text, place, cause) in [
            ("[http]\nraed = []", "2:1", "unknown key `raed`; did you mean `read`?"),
            ("[http]\nallow = []", "2:1", "unknown key `allow`, expected one of `read`"),
            ("[HTTP]", "1:2", "did you mean `http`?"),
            ("[metrics]\nlistens = ''", "2:1", "did you mean `listen`?"),
            ("mode = 'lern'", "1:8", "unknown value `lern`; did you mean `learn`?"),
            ("[http]\nmode = 'learn'", "2:1", "above the first [table]"),
            ("[http]\ntcp = []", "2:1", "under [network]"),
            ("read = []", "1:1", "under [http]"),
            ("[http]\nread = ['@githb']", "2:9", "did you mean @github?"),
            ("[teardown]\nhook = ['halt']", "2:8", "`single_use = true`"),
            (
                "[credentials.GH_TOKEN]\n[publish]\nsource = { env = 'GH_TOKEN' }",
                "3:10",
                "a key of its own",
            ),
            ("[audit]\nkeep = 0", "2:8", "from 1 to 100"),
            ("[credentials.OPENAI_APIKEY]", "1:14", "did you mean OPENAI_API_KEY?"),
            ("[http]\nread = ['a.example',\n  'https://b.example']", "3:3", "leave out `https://`"),
            ("[http]\nread = ['é', '@nope']", "2:9", "xn--"),
            ("[http]\nread = ['@nope']", "2:9", "use @containers, @github, @huggingface"),
            ("[http]\nread = ['POST a.example']", "2:9", "under `write`"),
            ("[http]\nread = 'a.example'", "2:8", "expected a list"),
            ("[http]\nread = [“a.example”]", "2:9", "straight quotes"),
            ("```toml\n[http]\n```", "1:8", "remove the ``` lines"),
            ("[presets]\ngithub = []", "2:1", "built in"),
            ("[network]\ndeny_cidrs = ['10.0.0.0/33']", "2:15", "not an address range"),
            ("[dns]\nresolvers = ['dns.example']", "2:14", "an address"),
            ("[http]\npassthrough = ['a.example/v1']", "2:16", "no method or path"),
            ("[network]\ntcp = ['db.example']", "2:8", "needs a port"),
            ("[proxy]\nlisten = '0.0.0.0:9090'", "2:10", "every network"),
            ("[upstream]\nproxy = 'http://me:secret@a.example'", "2:9", "`proxy_login`"),
            ("[dns]\nresolvers = []", "2:13", "name a resolver"),
            ("[credentials.K]\nhosts = ['*']", "2:10", "anywhere"),
            ("[credentials.K]\nhosts = ['a.example:8443']", "2:10", "443"),
            ("[credentials.K]\nheaders = ['host']", "2:12", "cannot carry a key"),
            ("[credentials.K]\nsource = {}", "2:10", "give just one"),
            ("[credentials.K]\nsource = { command = 'op read' }", "2:22", "a list"),
            ("[credentials.K]\nsource = { command = [] }", "2:10", "a program and its arguments"),
            ("[credentials.K]\nsource.service.url = 'http://a.example'", "2:22", "https://"),
            ("[credentials.K]\nsource = { oauth2 = { client_id = 'a' } }", "2:10", "`token_url`"),
            ("[credentials.K]\nadd_headers.x-key = 'key'", "2:21", "`{key}`"),
            (
                "[credentials.GH_TOKEN]\n[credentials.GITHUB_TOKEN]",
                "2:14",
                "names of one credential",
            ),
            ("[credentials.AZURE_OPENAI_API_KEY]", "1:14", "$AZURE_OPENAI_ENDPOINT is not set"),
            ("[credentials.AWS_ACCESS_KEY_ID]", "1:14", "no hosts"),
        ] {
            let error = parse(text).err().unwrap().to_string();
            let expected = format!("/etc/egress/egress.toml:{place}: ");
            assert!(error.starts_with(&expected) && error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_tunnel_cannot_be_combined_with_what_needs_it_read() {
        for (text, problem) in [
            (
                "http.passthrough = ['*.openai.com']\n[credentials.OPENAI_API_KEY]",
                Some("credential OPENAI_API_KEY"),
            ),
            (
                "network.tcp = ['github.com:443']\n[credentials.GH_TOKEN]",
                Some("credential GH_TOKEN"),
            ),
            ("http = { passthrough = ['a.example'], deny = ['*/admin/**'] }", Some("deny rule")),
            (
                "network.tcp = ['github.com:22']\nhttp.deny = ['DELETE *']\n[credentials.GH_TOKEN]",
                None,
            ),
            (
                "http = { passthrough = ['*.a.example'], deny = ['b.a.example', 'a.example/admin'] }",
                None,
            ),
        ] {
            let error = parse(text).err().map(|error| format!("{error:#}"));
            assert!(
                error.as_ref().map(|error| problem.is_some_and(|part| error.contains(part)))
                    == problem.map(|_| true),
                "{text}: {error:?}"
            );
        }
    }

    #[test]
    fn a_key_pasted_into_the_config_stays_out_of_the_error() {
        for text in [
            "[credentials]\nK = 'sk-canary'",
            "[credentials.K]\nsource = 'sk-canary'",
            "[credentials.K]\nsource = { env = 'sk-canary' }",
            "[credentials.K]\nsource = { value = 'sk-canary' }",
            "[credentials.K]\nsource = sk-canary",
            "[credentials.K]\nadd_headers.authorization = 'Bearer sk-canary'",
            "[credentials.K]\nsource.oauth2.client_secret = 'sk-canary'",
            "[credentials.K]\nsource.bitwarden.access_token = 'sk-canary'",
            "[credentials.K]\nsource.github_app.private_key = 'sk-canary'",
            "[credentials.K]\nsource.service.url = 'https://user:canary@a.example'",
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(!error.contains("canary"), "{error}");
        }
    }
}
