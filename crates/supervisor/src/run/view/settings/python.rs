//! The indexes of pip and uv.

use super::{Login, Reader};
use serde_json::Value;

const LISTED_FOR_PIP: [&str; 8] = [
    "extra-index-url",
    "find-links",
    "index",
    "index-url",
    "no-binary",
    "only-binary",
    "progress-bar",
    "trusted-host",
];
const LISTED_FOR_UV: [&str; 17] = [
    "allow-insecure-host",
    "exclude-newer",
    "extra-index-url",
    "find-links",
    "format",
    "index-strategy",
    "index-url",
    "link-mode",
    "name",
    "prerelease",
    "publish-url",
    "python-downloads",
    "python-install-mirror",
    "python-preference",
    "required-version",
    "resolution",
    "url",
];

impl Reader<'_> {
    pub fn read_python(&mut self) {
        for path in ["~/.pip/pip.conf", "$XDG_CONFIG_HOME/pip/pip.conf"] {
            self.rewrite(path, |reader, text| Ok(reader.pip(text)));
        }
        if let Some((source, target)) = self
            .moved(&["PIP_CONFIG_FILE"])
            .zip(self.places.expand("$XDG_CONFIG_HOME/pip/pip.conf"))
        {
            self.rewrite_from(&source, &target, |reader, text| Ok(reader.pip(text)));
        }
        if let Some(usual) = self.places.expand("$XDG_CONFIG_HOME/uv/uv.toml") {
            let source = self.moved(&["UV_CONFIG_FILE"]).unwrap_or(usual.clone());
            self.rewrite_from(&source, &usual, |reader, text| {
                reader.toml(text, &LISTED_FOR_UV, Self::log_in_for_uv)
            });
        }
    }

    /// An indented line goes on with the value above it.
    pub fn pip(&mut self, text: &str) -> String {
        let (mut entries, mut depth) = (Vec::<String>::new(), usize::MAX);
        for line in text
            .lines()
            .filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with(['#', ';']))
        {
            let indent = line.len() - line.trim_start().len();
            match entries.last_mut() {
                Some(last) if indent > depth => last.extend(["\n    ", line.trim()]),
                _ => {
                    depth = if line.trim_start().starts_with('[') { usize::MAX } else { indent };
                    entries.push(line.trim().into());
                }
            }
        }
        let clean = |entry: &String| match entry.split_once(['=', ':']) {
            _ if entry.starts_with('[') => Some(format!("{entry}\n")),
            Some((key, value)) => {
                let key = key.trim().to_lowercase().replace('_', "-");
                Some(format!(
                    "{key} = {}\n",
                    self.pass(
                        &key,
                        value.trim_start_matches(' '),
                        LISTED_FOR_PIP.contains(&&*key)
                    )?
                ))
            }
            None => None,
        };
        entries.iter().filter_map(clean).collect()
    }

    fn log_in_for_uv(&mut self, document: &mut Value) {
        for index in document["index"].as_array().into_iter().flatten() {
            let Some((name, url)) = index["name"].as_str().zip(index["url"].as_str()) else {
                continue;
            };
            let name = name.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            let [user, password] = ["USERNAME", "PASSWORD"]
                .map(|part| self.variable(&format!("UV_INDEX_{name}_{part}")).unwrap_or_default());
            self.log_in(url, Login::basic(&user, &password));
        }
    }
}
