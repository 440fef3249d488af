//! Takes the secrets out of a program's settings.

use super::{Setting, SettingsFile};
use egress_policy::{NamePattern, names_a_key};
use std::path::Path;

/// People keep keys in these tables under any name.
const SECRET_TABLES: [&str; 7] =
    ["env", "environment", "headers", "httpheaders", "queryparams", "secrets", "set"];
/// What stands for a secret that is only a part of a value.
const REMOVED: &str = "removed";
/// `unsigned`, in Base64.
const SIGNATURE: &str = "dW5zaWduZWQ";

struct Scrubber<'a> {
    file: &'a SettingsFile,
    project: &'a [&'a Path],
    left_out: Vec<String>,
}

/// What the keys that lead to a value have settled about it.
#[derive(Clone, Copy)]
struct Context {
    is_wanted: bool,
    is_secret: bool,
}

impl SettingsFile {
    /// Returns what the job gets of the host's settings, and the fields that held a secret. `project`
    /// are the directories that the job's project goes by.
    pub fn scrub(&self, hosts: &Setting, project: &[&Path]) -> (Setting, Vec<String>) {
        let mut scrubber = Scrubber { file: self, project, left_out: Vec::new() };
        let context = Context { is_wanted: self.only.is_none(), is_secret: false };
        let copied = scrubber.copy(hosts, "", context).unwrap_or_default();
        scrubber.left_out.dedup();
        (copied, scrubber.left_out)
    }
}

impl Scrubber<'_> {
    fn copy(&mut self, value: &Setting, field: &str, mut context: Context) -> Option<Setting> {
        let is_in = |patterns: &[NamePattern]| patterns.iter().any(|one| one.matches(field));
        context.is_wanted |= self.file.only.as_deref().is_some_and(is_in);
        match value {
            _ if is_in(&self.file.drop) => None,
            Setting::Table(table) => self.copy_table(table, field, context),
            _ if !context.is_wanted => None,
            Setting::Plain(_) => Some(value.clone()),
            Setting::Text(jwt) if is_in(&self.file.unsigned) => {
                let (claims, _) = jwt.rsplit_once('.')?;
                Some(Setting::Text(format!("{claims}.{SIGNATURE}")))
            }
            _ if is_in(&self.file.keep) => Some(value.clone()),
            Setting::Text(text) => self.copy_text(text, "", field, context),
            Setting::List(list) => {
                let (mut copied, mut before) = (Vec::new(), "");
                for one in list {
                    copied.extend(match one {
                        Setting::Text(text) => self.copy_text(
                            text,
                            std::mem::replace(&mut before, text),
                            field,
                            context,
                        ),
                        _ => self.copy(one, field, context),
                    });
                }
                Some(Setting::List(copied))
            }
        }
    }

    fn copy_table(
        &mut self,
        table: &[(String, Setting)],
        field: &str,
        context: Context,
    ) -> Option<Setting> {
        let lists_projects = self.file.projects.as_deref() == Some(field);
        let mut copied = Vec::new();
        for (key, value) in table {
            if lists_projects && !self.project.iter().any(|own| own.starts_with(key)) {
                continue;
            }
            let is_secret = context.is_secret
                || match value {
                    Setting::Table(_) => {
                        SECRET_TABLES.contains(&key.to_lowercase().replace('_', "").as_str())
                    }
                    _ => !lists_projects && names_a_key(key),
                };
            let field = if field.is_empty() { key.clone() } else { format!("{field}.{key}") };
            let value = self.copy(value, &field, Context { is_secret, ..context });
            copied.extend(value.map(|value| (key.clone(), value)));
        }
        (context.is_wanted || !copied.is_empty()).then_some(Setting::Table(copied))
    }

    /// `before` is the text before it in a list, which may be a flag.
    fn copy_text(
        &mut self,
        text: &str,
        before: &str,
        field: &str,
        context: Context,
    ) -> Option<Setting> {
        let copied = if context.is_secret {
            is_harmless(text).then(|| text.to_owned())
        } else {
            Some(without_secrets(text, before))
        };
        if copied.as_deref() != Some(text) {
            self.left_out.push(field.into());
        }
        copied.map(Setting::Text)
    }
}

/// Whether it is a switch, a small number, or only names a variable.
fn is_harmless(text: &str) -> bool {
    let value = text.strip_prefix("Bearer ").unwrap_or(text);
    let variable =
        value.strip_prefix("{env:").or(value.strip_prefix("${")).or(value.strip_prefix('$'));
    let is_name = |name: &str| {
        name.trim_end_matches('}').bytes().all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
    };
    matches!(value, "" | "true" | "false")
        || value.len() <= 7 && value.bytes().all(|byte| byte.is_ascii_digit())
        || variable.is_some_and(is_name)
}

/// For a command line, a URL or any other text.
fn without_secrets<'t>(text: &'t str, mut before: &'t str) -> String {
    let mut cleaned = String::new();
    for piece in text.split_inclusive(char::is_whitespace) {
        let word = piece.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\''));
        if word.is_empty() {
            cleaned += piece;
            continue;
        }
        let is_label = before.starts_with('-') && !before.contains('=') || before.ends_with(':');
        let is_scheme = |word: &str| matches!(word, "Bearer" | "Basic");
        let is_announced = is_scheme(before) || is_label && names_a_key(before);
        let clean = match word.split_once(['=', ':']) {
            _ if is_harmless(word) || is_scheme(word) => word.into(),
            _ if is_announced && !word.starts_with('-') => REMOVED.into(),
            Some((name, value))
                if names_a_key(name) && !is_harmless(value) && !is_scheme(value) =>
            {
                format!("{}{REMOVED}", &word[..=name.len()])
            }
            _ => without_random_parts(&without_login(word)),
        };
        cleaned += &piece.replacen(word, &clean, 1);
        before = if word.ends_with(":Bearer") { "Bearer" } else { word };
    }
    cleaned
}

/// A URL loses its user and password, and the parameters that name a key.
fn without_login(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.into() };
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    let host_end = place.find('/').unwrap_or(place.len());
    let place = &place[place[..host_end].rfind('@').map_or(0, |at| at + 1)..];
    let is_plain = |pair: &&str| {
        pair.split_once('=').is_none_or(|(name, value)| !names_a_key(name) || is_harmless(value))
    };
    match Vec::from_iter(query.split('&').filter(is_plain)).join("&").as_str() {
        "" => format!("{scheme}://{place}"),
        query => format!("{scheme}://{place}?{query}"),
    }
}

/// A key has a long run of letters and digits, or is a UUID. A model's name has only short ones.
fn without_random_parts(word: &str) -> String {
    let is_apart = |c: char| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '_');
    let is_random = |part: &str| {
        let is_mixed = |run: &str| run.len() >= 16 && run.contains(|c: char| c.is_ascii_digit());
        part.split(['-', '_']).any(is_mixed)
            || part.len() >= 32 && part.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
    };
    let clean = |piece: &str| match piece.trim_end_matches(is_apart) {
        part if is_random(part) => piece.replacen(part, REMOVED, 1),
        _ => piece.into(),
    };
    word.split_inclusive(is_apart).map(clean).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrubbed(file: &str, hosts: &str) -> (String, Vec<String>) {
        let file: SettingsFile = toml::from_str(&format!("path = 'a'\n{file}")).unwrap();
        let hosts = Setting::parse("a.jsonc".as_ref(), hosts).unwrap();
        let (copied, left_out) = file.scrub(&hosts, &["/home/a/app".as_ref()]);
        (serde_json::to_string(&copied).unwrap(), left_out)
    }

    #[test]
    fn a_secret_is_taken_out_wherever_people_put_one() {
        for hosts in [
            r#"{"apiKey": "hunter"}"#,
            r#"{"mcp": {"a": {"env": {"ANY": "hunter"}}}}"#,
            r#"{"a": {"http_headers": {"X-Any": "Bearer hunter"}}}"#,
            r#"{"args": ["--api-key", "hunter"]}"#,
            r#"{"args": ["--header", "Authorization: Bearer hunter"]}"#,
            r#"{"args": ["--header", "Authorization:Bearer hunter"]}"#,
            r#"{"args": ["-e", "DB_PASSWORD=hunter", "postgres://me:hunter@db/app"]}"#,
            r#"{"hooks": [{"command": "curl -H 'X-Api-Key: hunter' --token=hunter a"}]}"#,
            r#"{"url": "https://a.example/mcp?b=c&api_key=hunter"}"#,
            r#"{"url": "https://a.example/s/hunter2hunter2hunter2/mcp"}"#,
        ] {
            let (copied, left_out) = scrubbed("", hosts);
            assert!(!copied.contains("hunter") && left_out.len() == 1, "{copied} {left_out:?}");
        }
    }

    #[test]
    fn other_settings_pass_as_they_are_and_in_their_order() {
        let hosts = r#"{"z":"claude-sonnet-4-5-20250929","env":{"A":"1","B":"${TOKEN}","C":"Bearer {env:T}"},"deny":["Read(./.env)","Bash(git push:*)"],"url":"https://a.example/mcp?b=c","a":[1.5,null,true,{}]}"#;
        assert_eq!(scrubbed("", &format!("// Mine\n{hosts}")), (hosts.into(), Vec::new()));
    }

    #[test]
    fn only_the_named_fields_of_the_jobs_own_project_are_copied() {
        let file = "only = ['projects.*.trust', 'id', 'mcp']\nprojects = 'projects'\nunsigned = ['id']\ndrop = ['mcp.b']";
        let hosts = r#"{"count": 3, "id": "a.b.c", "mcp": {"a": 1, "b": 2}, "projects": {
            "/home/a": {"trust": true, "history": ["x"]}, "/home/a/ap": {"trust": true}}}"#;
        assert_eq!(
            scrubbed(file, hosts).0,
            r#"{"id":"a.b.dW5zaWduZWQ","mcp":{"a":1},"projects":{"/home/a":{"trust":true}}}"#
        );
    }
}
