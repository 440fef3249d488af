//! What a job plainly wanted and was not given.

use super::toolchains::Places;
use egress_init::Launch;
use egress_ipc::docker;
use egress_sys::Environment;
use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fs::File,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

const MAX_WORDS: usize = 1000;
const MAX_HINTS: usize = 8;
/// This much of a script is searched, too.
const SCRIPT_BYTES: u64 = 16 << 10;

/// Settings that start with one of these make no difference to what a tool builds or installs.
const INCIDENTAL: [&str; 8] =
    ["browser", "cache", "editor", "init", "last", "loglevel", "prefix", "viewer"];

#[derive(Default)]
pub struct Hints {
    /// The settings without which the job may succeed, and yet do something else than it would outside.
    pub always: BTreeSet<String>,
    pub on_failure: Vec<String>,
}

pub struct Withheld<'a> {
    pub places: Places<'a>,
    pub workspace: &'a Path,
    pub workers_environment: &'a Environment,
    /// Whether the job has the host's file at this real path, or could never be given it.
    pub is_settled: &'a dyn Fn(&Path) -> bool,
}

impl Withheld<'_> {
    /// Goes by the words of the command, and of the script that it names.
    pub fn hints(
        &self,
        Launch { program, arguments, .. }: &Launch,
        left_out: &BTreeMap<PathBuf, BTreeSet<String>>,
    ) -> Hints {
        let mut text: Vec<_> = [program]
            .into_iter()
            .chain(arguments)
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        text.extend(self.find(program.as_ref()).and_then(|path| script_at(&path)));
        let is_separator = |c: char| c.is_whitespace() || "\"'`;|&<>()=,!#{}".contains(c);
        let text = text.join(" ").replace("${", "$");
        let (mut hints, mut always) = (BTreeSet::new(), BTreeSet::new());
        for word in text.split(is_separator).filter(|word| !word.is_empty()).take(MAX_WORDS) {
            let name = word.rsplit('/').next().unwrap_or(word);
            let paths = self.path_named(word).into_iter().chain(self.places.withheld_from(name));
            hints.extend(paths.filter_map(|path| self.about_path(&path)));
            for (file, keys) in left_out.iter().filter(|(file, _)| is_read_by(file, name)) {
                // What matters of git's is said if the job commits.
                let matters = |key: &String| {
                    name != "git" && !INCIDENTAL.iter().any(|start| key.starts_with(start))
                };
                let list = keys
                    .iter()
                    .map(|key| key.escape_debug().to_string())
                    .collect::<Vec<_>>()
                    .join(", ");
                let hint = format!(
                    "the job's copy of {file:?} lacks {list}; to give it the file with all its secrets, pass `--ro {file:?}`"
                );
                if keys.iter().any(matters) {
                    always.insert(hint)
                } else {
                    hints.insert(hint)
                };
            }
            hints.extend(word.split('$').skip(1).filter_map(|rest| self.about_variable(rest)));
        }
        hints.extend(self.find(program.as_ref()).and_then(|path| self.about_path(&path)));
        Hints { always, on_failure: hints.into_iter().take(MAX_HINTS).collect() }
    }

    fn find(&self, program: &Path) -> Option<PathBuf> {
        let directories = env::split_paths(self.places.environment.get("PATH").unwrap_or_default());
        match program.components().count() {
            1 => directories
                .map(|directory| self.workspace.join(directory).join(program))
                .find(|path| path.is_file()),
            _ => Some(self.workspace.join(program)),
        }
    }

    fn path_named(&self, word: &str) -> Option<PathBuf> {
        match word.strip_prefix("~/").or(word.strip_prefix("$HOME/")) {
            Some(rest) => Some(self.places.home.join(rest)),
            None => Some(self.workspace.join(word)),
        }
    }

    fn about_path(&self, path: &Path) -> Option<String> {
        let real = path.canonicalize().ok().filter(|real| !(self.is_settled)(real))?;
        // Whoever can use the host's daemon is root on the host.
        if real == Path::new(docker::SOCKET) {
            return Some(
                "the job has no Docker daemon; to give it its own, pass `--docker`".into(),
            );
        }
        Some(format!(
            "the job was not given {real:?}; to show it, pass `--ro {real:?}`, or `--rw` to write it"
        ))
    }

    fn about_variable(&self, text: &str) -> Option<String> {
        let name = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next()?;
        let is_dropped =
            self.places.environment.is_set(name) && self.workers_environment.get(name).is_none();
        is_dropped
            .then(|| format!("the job was not given ${name}; to pass it on, add `--env {name}`"))
    }
}

fn script_at(path: &Path) -> Option<String> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.metadata()
        .ok()?
        .is_file()
        .then(|| file.take(SCRIPT_BYTES).read_to_end(&mut bytes))?
        .ok()?;
    bytes.starts_with(b"#!").then(|| String::from_utf8_lossy(&bytes).into())
}

/// A file of settings has its tool's name in its own, or in its directory's.
fn is_read_by(file: &Path, program: &str) -> bool {
    let names: &[&str] = match program {
        "npm" | "npx" => &["npm"],
        "pnpm" | "yarn" | "bun" => &["npm", program],
        "pip" | "pip3" => &["pip"],
        "mvn" | "mvnw" => &["m2"],
        "cargo" | "git" | "go" | "mise" | "uv" => &[program],
        _ => &[],
    };
    let has_name =
        |part: &str| names.iter().any(|name| part.trim_start_matches('.').starts_with(name));
    file.iter().rev().take(2).filter_map(|part| part.to_str()).any(has_name)
}
