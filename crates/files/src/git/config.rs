//! Git's settings, and which of them cannot make git run anything.

use anyhow::{Result, anyhow};
use gix_config::file::Metadata;
use std::collections::BTreeMap;

pub const MAX_BYTES: u64 = 1 << 20;

/// `*` is any subsection, or at the end any name.
const HARMLESS: &str = "advice.* apply.whitespace branch.autosetupmerge branch.autosetuprebase branch.sort \
    branch.*.description branch.*.gh-merge-base branch.*.merge branch.*.pushremote branch.*.rebase branch.*.remote \
    branch.*.vscode-merge-base checkout.defaultremote color.* column.* commit.cleanup commit.verbose core.abbrev \
    core.autocrlf core.bare core.commentchar core.eol core.filemode core.ignorecase core.logallrefupdates core.longpaths \
    core.precomposeunicode core.quotepath core.repositoryformatversion core.safecrlf core.sharedrepository \
    core.sparsecheckout core.sparsecheckoutcone core.symlinks core.whitespace diff.algorithm diff.colormoved \
    diff.mnemonicprefix diff.noprefix diff.renames extensions.objectformat extensions.partialclone extensions.refstorage \
    extensions.relativeworktrees extensions.submodulepathconfig extensions.worktreeconfig fetch.prune fetch.prunetags \
    gc.auto index.sparse init.defaultbranch lfs.*.access lfs.*.locksverify lfs.repositoryformatversion log.date \
    maintenance.auto merge.conflictstyle merge.ff pull.ff pull.rebase push.autosetupremote push.default push.followtags \
    rebase.autosquash rebase.autostash rebase.updaterefs receive.denycurrentbranch receive.denynonfastforwards \
    remote.pushdefault remote.*.fetch remote.*.gh-resolved remote.*.mirror remote.*.partialclonefilter remote.*.promisor \
    remote.*.prune remote.*.push remote.*.pushurl remote.*.tagopt remote.*.url rerere.autoupdate rerere.enabled \
    status.* submodule.*.active submodule.*.branch submodule.*.url submodule.active submodule.recurse tag.sort \
    user.email user.name user.useconfigonly";

/// Each key has its section and its name in lower case. A key without `=` has the value `true`.
pub type Settings = BTreeMap<String, Vec<String>>;

/// The keys to change, each with its new values. No values remove the key.
pub type Changes = Settings;

/// Includes are not followed.
pub fn parse(text: &[u8]) -> Result<Settings> {
    Ok(settings_of(&read(text)?))
}

pub fn settings_of(file: &gix_config::File) -> Settings {
    let mut settings = Settings::new();
    for section in file.sections() {
        let header = section.header();
        let mut prefix = header.name().to_string().to_lowercase();
        prefix.extend(header.subsection_name().map(|subsection| format!(".{subsection}")));
        let names: std::collections::BTreeSet<_> =
            section.value_names().map(|name| name.to_lowercase()).collect();
        for name in names {
            let values = match section.value_implicit(&name) {
                Some(None) => vec!["true".into()],
                _ => section.values(&name).iter().map(ToString::to_string).collect::<Vec<_>>(),
            };
            settings.entry(format!("{prefix}.{name}")).or_default().extend(values);
        }
    }
    settings
}

/// The value that counts.
pub fn last<'s>(settings: &'s Settings, key: &str) -> Option<&'s str> {
    settings.get(key)?.last().map(String::as_str)
}

pub fn changes(before: &Settings, after: &Settings) -> Changes {
    let changed =
        before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key));
    changed.map(|key| (key.clone(), after.get(key).cloned().unwrap_or_default())).collect()
}

pub fn is_harmless(key: &str, values: &[String]) -> bool {
    let matches = |pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => key.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => key == pattern,
    };
    let is_remote = ["url", "remote", "pushdefault"].iter().any(|ending| key.ends_with(ending));
    // Such a remote is a program, or an option of ssh's.
    let is_program = |value: &String| {
        let helper = value.split_once("::").is_some_and(|(start, _)| !start.contains('['));
        is_remote && (helper || value.starts_with('-'))
    };
    // With this value, a push checks out what it brings.
    let checks_out = |value: &String| key.starts_with("receive.") && value.len() > "refuse".len();
    let is_one_line = |text: &str| !text.contains(char::is_control);
    HARMLESS.split_whitespace().any(matches)
        && is_one_line(key)
        && values.iter().all(|value| is_one_line(value) && !is_program(value) && !checks_out(value))
}

/// `text` with these changes, and its comments and all else as they were.
pub fn apply(text: &[u8], changes: &Changes) -> Result<Vec<u8>> {
    let mut file = read(text)?;
    for (key, values) in changes {
        let Some((section, rest)) = key.split_once('.') else { continue };
        let (subsection, name) = rest.rsplit_once('.').map_or((None, rest), |(a, b)| (Some(a), b));
        let is_keys = |one: &gix_config::file::SectionRef| {
            one.header().subsection_name().map(ToString::to_string).as_deref() == subsection
        };
        let sections = file.sections_and_ids_by_name(section).into_iter().flatten();
        let ids: Vec<_> = sections.filter(|(one, _)| is_keys(one)).map(|(_, id)| id).collect();
        for id in ids {
            let Some(mut one) = file.section_mut_by_id(id) else { continue };
            while one.remove(name).is_some() {}
            if one.num_values() == 0 && values.is_empty() {
                file.remove_section_by_id(id);
            }
        }
        for value in values {
            let subsection = subsection.map(|text| text.as_bytes().into());
            let mut one = file.section_mut_or_create_new(section, subsection).map_err(plain)?;
            one.push(name, Some(value.as_bytes().into())).map_err(plain)?;
        }
    }
    Ok(file.to_bstring().into())
}

fn read(text: &[u8]) -> Result<gix_config::File> {
    gix_config::File::from_bytes_no_includes(text, Metadata::api(), Default::default())
        .map_err(plain)
}

fn plain(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("{error}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_runs_nothing_is_harmless() {
        let is_harmless = |key, value: &str| is_harmless(key, &[value.into()]);
        assert!(is_harmless("remote.origin.url", "https://[2001:db8::1]/a.git"));
        assert!(is_harmless("branch.a.b.merge", "refs/heads/a.b"));
        for (key, value) in [
            ("core.fsmonitor", "x"),
            ("alias.st", "!x"),
            ("include.path", "x"),
            ("remote.origin.uploadpack", "x"),
            ("remote.origin.url", "ext::sh -c x"),
            ("branch.main.remote", "-oProxyCommand=x"),
            ("receive.denycurrentbranch", "updateInstead"),
            ("user.name", "a\n[core]\nfsmonitor = x"),
        ] {
            assert!(!is_harmless(key, value), "{key}");
        }
    }

    #[test]
    fn changes_keep_comments_and_read_back_as_they_were_meant() {
        let text = b"# mine\n[core]\n\tbare\n[Remote \"old\"]\n\tURL = x\n[user]\n\tname = a";
        let after = parse(
            br#"[core]
            bare = true
            [user]
            name = "A \"quoted\" ; name\\"
            [remote "a\"]b"]
            fetch = one
            fetch = two"#,
        )
        .unwrap();
        let changed = apply(text, &changes(&parse(text).unwrap(), &after)).unwrap();
        assert_eq!(parse(&changed).unwrap(), after);
        assert!(changed.starts_with(b"# mine\n[core]\n\tbare\n[user]"));
    }
}
