//! The registries and scopes of npm, pnpm, Yarn and Bun.

use super::{Login, Proof, Reader};
use anyhow::{Result, anyhow};
use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64};
use egress_kernel::mount;
use serde_json::Value;
use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};
use yaml_rust2::{Yaml, YamlLoader};
use zeroize::Zeroizing;

/// Besides every key that ends in `registry` or `mirror`.
const LISTED_FOR_NPM: &str = "access audit-level before disturl hoist-pattern include init-author-name init-license init-version \
    install-strategy loglevel min-release-age minimum-release-age node-linker omit package-import-method prefix \
    public-hoist-pattern replace-registry-host resolution-mode save-prefix store-dir tag virtual-store-dir";
const LISTED_IN_YAML: [&str; 14] = [
    "compressionLevel",
    "defaultSemverRangePrefix",
    "nodeLinker",
    "npmAuditRegistry",
    "npmPublishRegistry",
    "npmRegistryServer",
    "unsafeHttpWhitelist",
    "hoistPattern",
    "minimumReleaseAge",
    "packageImportMethod",
    "publicHoistPattern",
    "registries",
    "registry",
    "storeDir",
];
const LISTED_FOR_BUN: [&str; 4] = ["linker", "registry", "scopes", "url"];
const MAX_YAML_DEPTH: usize = 8;

impl Reader<'_> {
    pub fn read_node(&mut self, workspace: &Path) {
        let own = self.places.home.join(".npmrc");
        let moved = self.moved(&["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"]);
        self.rewrite_from(moved.as_ref().unwrap_or(&own), &own, |reader, text| {
            Ok(reader.npmrc(text))
        });
        for path in ["$XDG_CONFIG_HOME/pnpm/rc", "$XDG_CONFIG_HOME/pnpm/auth.ini"] {
            self.rewrite(path, |reader, text| Ok(reader.npmrc(text)));
        }
        self.rewrite("~/.yarnrc", |reader, text| Ok(reader.yarnrc(text)));
        for path in ["~/.yarnrc.yml", "$XDG_CONFIG_HOME/pnpm/config.yaml"] {
            self.rewrite(path, Self::yaml);
        }
        for path in ["~/.bunfig.toml", "$XDG_CONFIG_HOME/.bunfig.toml"] {
            self.rewrite(path, |reader, text| {
                reader.toml(text, &LISTED_FOR_BUN, Self::log_in_for_bun)
            });
        }
        self.choose_pnpm_store(workspace);
    }

    pub fn npmrc(&mut self, text: &str) -> String {
        let lines =
            text.split(['\n', '\r']).map(str::trim).filter(|line| !line.starts_with([';', '#']));
        // A name alone switches its setting on.
        let is_name = |line: &str| {
            !line.is_empty() && line.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'-'))
        };
        let settings = lines
            .filter_map(|line| line.split_once('=').or(is_name(line).then_some((line, "true"))))
            .map(|(key, value)| (key.trim(), self.expand(unquoted(value))));
        let settings: Vec<_> = settings.collect();
        let latest: BTreeMap<_, _> =
            settings.iter().map(|(key, value)| (*key, value.as_str())).collect();
        for (key, value) in &latest {
            let (prefix, name) =
                key.strip_prefix("//").and_then(|_| key.rsplit_once(':')).unwrap_or(("", key));
            let user = || {
                latest
                    .get(&*format!("{prefix}:username"))
                    .or(latest.get("username"))
                    .copied()
                    .unwrap_or_default()
            };
            let proof = match name {
                "_authToken" => Login::bearer(value),
                "_auth" => pair(&decoded(value)),
                "_password" => Login::basic(user(), &decoded(value)),
                _ => continue,
            };
            match prefix {
                "" => self.log_in(latest.get("registry").unwrap_or(&""), proof),
                _ => self.log_in(&format!("https:{prefix}"), proof),
            }
        }
        let mut clean = String::new();
        for (key, value) in settings.iter().filter(|(key, _)| !key.starts_with("//")) {
            let name = key.trim_end_matches("[]");
            let is_listed = name.ends_with("registry")
                || name.ends_with("mirror")
                || LISTED_FOR_NPM.split_whitespace().any(|listed| listed == name);
            clean.extend(self.pass(key, value, is_listed).map(|value| format!("{key}={value}\n")));
        }
        clean
    }

    fn yarnrc(&mut self, text: &str) -> String {
        let settings = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.trim().split_once(' '));
        let settings = settings
            .map(|(key, value)| (unquoted(key), unquoted(value)))
            .filter(|(key, _)| *key != "lastUpdateCheck");
        settings
            .filter_map(|(key, value)| {
                Some(format!("{key:?} {:?}\n", self.pass(key, value, key.ends_with("registry"))?))
            })
            .collect()
    }

    /// JSON is YAML too.
    pub fn yaml(&mut self, text: &str) -> Result<String> {
        let documents = YamlLoader::load_from_str(text).map_err(|error| {
            anyhow!("line {} is not valid YAML; mend it", error.marker().line())
        })?;
        let document =
            documents.first().map_or(Value::Null, |first| self.as_json(first, MAX_YAML_DEPTH));
        let tables = |key: &str| document[key].as_object().cloned().unwrap_or_default();
        let usual = document["npmRegistryServer"].as_str().unwrap_or_default();
        let scopes = tables("npmScopes").into_iter().map(|(_, scope)| {
            (scope["npmRegistryServer"].as_str().unwrap_or(usual).to_owned(), scope)
        });
        let servers = tables("npmRegistries").into_iter().map(|(url, table)| {
            (if url.starts_with("//") { format!("https:{url}") } else { url }, table)
        });
        for (registry, table) in servers.chain(scopes).chain([(usual.into(), document.clone())]) {
            let identity = table["npmAuthIdent"]
                .as_str()
                .map(|text| if text.contains(':') { pair(text) } else { pair(&decoded(text)) });
            if let Some(proof) = table["npmAuthToken"].as_str().map(Login::bearer).or(identity) {
                self.log_in(&registry, proof);
            }
        }
        Ok(format!(
            "{:#}\n",
            self.filter("", document, &LISTED_IN_YAML, false)
                .unwrap_or(Value::Object(Default::default()))
        ))
    }

    fn as_json(&self, yaml: &Yaml, depth: usize) -> Value {
        match yaml {
            Yaml::Boolean(value) => (*value).into(),
            Yaml::Integer(value) => (*value).into(),
            Yaml::String(text) => self.expand(text).as_str().into(),
            Yaml::Array(items) if depth > 0 => {
                items.iter().map(|item| self.as_json(item, depth - 1)).collect()
            }
            Yaml::Hash(table) if depth > 0 => table
                .iter()
                .filter_map(|(key, value)| Some((key.as_str()?, self.as_json(value, depth - 1))))
                .collect(),
            _ => Value::Null,
        }
    }

    fn log_in_for_bun(&mut self, document: &mut Value) {
        let install = &document["install"];
        for table in install["scopes"]
            .as_object()
            .into_iter()
            .flat_map(|scopes| scopes.values())
            .chain([&install["registry"]])
        {
            let text = |key: &str| {
                let written = table[key].as_str().unwrap_or_default();
                Zeroizing::new(written.strip_prefix('$').map_or(written.into(), |name| {
                    self.variable(name.trim_matches(['{', '}'])).unwrap_or_default()
                }))
            };
            let (url, token) = (text("url"), text("token"));
            let proof = if token.is_empty() {
                Login::basic(&text("username"), &text("password"))
            } else {
                Login::bearer(&token)
            };
            self.log_in(&url, proof);
        }
    }

    /// pnpm notes its store in the project, and refuses a project whose store is another. It takes
    /// one that it can make hard links from, and in a sandbox it can from none. So it is told which
    /// it would take on the host.
    fn choose_pnpm_store(&mut self, workspace: &Path) {
        let stated = |text: &String| {
            let (_, rest) = text.split_once("store-dir=").or(text.split_once("\"storeDir\": \""))?;
            self.places.expand(rest.split(['\n', '"']).next()?)
        };
        if let Some(store) = self.found.files.values().find_map(stated) {
            return self.found.stores.push(store);
        }
        let Some((usual, config)) =
            self.places.expand("$PNPM_HOME/store").zip(self.places.expand("$XDG_CONFIG_HOME/pnpm"))
        else {
            return;
        };
        let mount = |path: &Path| {
            path.ancestors().find_map(|part| mount::id(std::fs::File::open(part).ok()?).ok())
        };
        let owner = |path: &Path| path.metadata().ok().map(|found| found.uid());
        let is_open = |path: &&Path| {
            owner(path) == owner(workspace)
                || path.metadata().is_ok_and(|found| found.mode() & 0o002 != 0)
        };
        let store: PathBuf = match workspace
            .ancestors()
            .skip(1)
            .take_while(|part| mount(part) == mount(workspace))
            .filter(is_open)
            .last()
        {
            _ if mount(&usual) == mount(workspace) => usual,
            Some(top) if workspace.join("package.json").exists() => {
                self.found.stores.push_mut(top.join(".pnpm-store")).clone()
            }
            _ => return,
        };
        let store = store.display().to_string();
        self.found
            .files
            .entry(config.join("rc"))
            .or_default()
            .push_str(&format!("store-dir={store}\n"));
        let settings = self.found.files.entry(config.join("config.yaml")).or_default();
        let mut table: serde_json::Map<_, _> = serde_json::from_str(settings).unwrap_or_default();
        table.insert("storeDir".into(), store.into());
        *settings = format!("{:#}\n", Value::Object(table));
    }
}

fn unquoted(value: &str) -> &str {
    let value = value.trim();
    let quoted = |quote| value.strip_prefix(quote)?.split(quote).next();
    quoted('"')
        .or(quoted('\''))
        .unwrap_or_else(|| value.split([';', '#']).next().unwrap_or(value).trim_end())
}

fn decoded(text: &str) -> Zeroizing<String> {
    Zeroizing::new(
        BASE64
            .decode(text)
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .unwrap_or_default(),
    )
}

fn pair(text: &str) -> Proof {
    let (user, password) = text.split_once(':').unwrap_or((text, ""));
    Login::basic(user, password)
}
