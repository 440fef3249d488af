//! Cargo's registries, mirrors and build options.

use super::{Login, Reader, parse_toml};
use serde_json::{Value, json};

const LISTED: [&str; 14] = [
    "alias",
    "build",
    "cargo-new",
    "default",
    "index",
    "patch",
    "profile",
    "protocol",
    "resolver",
    "source",
    "target",
    "term",
    "unstable",
    "future-incompat-report",
];

/// Cargo asks for a token before it sends anything to a registry that needs one.
const STAND_IN: &str = "added-by-egress";

impl Reader<'_> {
    pub fn read_cargo(&mut self) {
        let Some(home) = self.places.expand("$CARGO_HOME") else { return };
        // Cargo prefers the older names.
        let [config, credentials] = ["config", "credentials"].map(|name| {
            Some(home.join(name))
                .filter(|path| path.is_file())
                .unwrap_or(home.join(format!("{name}.toml")))
        });
        let [settings, tokens] = [&config, &credentials].map(|path| {
            self.text_of(path).and_then(|text| parse_toml(&text).ok()).unwrap_or_default()
        });
        let stated =
            self.found.variables.iter().filter_map(|(name, _)| {
                name.strip_prefix("CARGO_REGISTRIES_")?.strip_suffix("_INDEX")
            });
        let written =
            settings["registries"].as_object().into_iter().flat_map(|all| all.keys().cloned());
        let mut stand_ins = serde_json::Map::new();
        for name in written
            .chain(stated.map(|name| name.to_lowercase().replace('_', "-")))
            .collect::<Vec<_>>()
        {
            let find = |key: &str| {
                let written = [&tokens, &settings]
                    .into_iter()
                    .find_map(|file: &Value| file["registries"][&name][key].as_str());
                self.variable(
                    &format!("CARGO_REGISTRIES_{name}_{key}").to_uppercase().replace('-', "_"),
                )
                .or(written.map(Into::into))
            };
            let Some((index, token)) = find("index").zip(find("token")) else { continue };
            // The token is the header's whole value.
            let proof =
                token.split_once(' ').map_or(Login::scheme("{key}", &token), |(scheme, rest)| {
                    Login::scheme(&format!("{scheme} {{key}}"), rest)
                });
            self.log_in(&index, proof);
            stand_ins.insert(name, json!({"token": STAND_IN}));
        }
        self.rewrite_from(&config, &config, |reader, text| reader.toml(text, &LISTED, |_, _| {}));
        if let Some(text) = toml::to_string(&json!({"registries": stand_ins}))
            .ok()
            .filter(|_| !stand_ins.is_empty())
        {
            self.found.files.insert(home.join("credentials.toml"), text);
            self.found
                .variables
                .push(("CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS".into(), "cargo:token".into()));
        }
    }
}
