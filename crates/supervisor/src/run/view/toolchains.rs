//! Finds the system's directories, the programs on the caller's PATH and what those need.

use egress_sys::{self as sys, Environment, trace};
use serde::Deserialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::OsStr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    toml::from_str(include_str!("toolchains.toml")).expect("the toolchains parse")
});

/// Their symlinks are many, and lead nowhere but to the system.
const SYSTEM_PROGRAMS: [&str; 4] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin"];

#[derive(Deserialize)]
struct Known {
    system: Vec<PathBuf>,
    beside_programs: Vec<String>,
    tools: Vec<String>,
    variables: BTreeMap<String, String>,
    withheld: BTreeMap<String, Vec<String>>,
}

/// Where a user keeps things.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    pub home: &'a Path,
    pub environment: &'a Environment,
}

/// Every path has its symlinks resolved.
#[derive(Default)]
pub struct Toolchains {
    pub system: Vec<PathBuf>,
    pub tools: Vec<PathBuf>,
    /// Directories outside the home that a variable names, and in which tools expect to write.
    pub empty: Vec<PathBuf>,
    /// The symlinks by which those are reached, each with its contents.
    pub links: BTreeMap<PathBuf, PathBuf>,
}

impl Places<'_> {
    /// `None` for a variable that is not set and has no default.
    pub fn expand(self, written: &str) -> Option<PathBuf> {
        let (first, rest) = written.split_once('/').unwrap_or((written, ""));
        let start = match first.strip_prefix('$') {
            Some(name) => self.stated(name).or_else(|| self.expand(KNOWN.variables.get(name)?))?,
            None if first == "~" => self.home.into(),
            None => return written.starts_with('/').then(|| written.into()),
        };
        Some(start.iter().chain(Path::new(rest)).collect())
    }

    /// What `program` looks for and is not given.
    pub fn withheld_from(self, program: &str) -> impl Iterator<Item = PathBuf> {
        KNOWN
            .withheld
            .get(program)
            .into_iter()
            .flatten()
            .filter_map(move |written| self.expand(written))
    }

    /// `GOPATH` may be a list.
    fn stated(self, name: &str) -> Option<PathBuf> {
        env::split_paths(self.environment.get(name)?).next().filter(|path| path.is_absolute())
    }
}

pub fn is_location_variable(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| KNOWN.variables.contains_key(name))
}

impl Toolchains {
    /// `trees` are given anyway. No symlink in those of them that are `writable` is followed,
    /// since an earlier job may have made it.
    pub fn find(places: Places, trees: &[PathBuf], writable: &[PathBuf]) -> Self {
        let mut search = Search { home: places.home, trees, writable, found: Self::default() };
        for path in &KNOWN.system {
            let real = search.follow(path);
            search.found.system.extend(real);
        }
        for path in KNOWN.variables.keys().filter_map(|name| places.stated(name)) {
            let real = search.follow(&path).or_else(|| {
                (!path.exists() && !is_within(&path, &search.found.system))
                    .then(|| sys::normalize(&path))
            });
            let is_tool =
                KNOWN.tools.iter().any(|tool| places.expand(tool).as_ref() == Some(&path));
            let real = real.filter(|real| {
                let is_given = is_within(real, trees) || is_tool && real.exists();
                !real.starts_with(places.home) && search.is_narrow(real) && !is_given
            });
            search.found.empty.extend(real);
        }
        KNOWN
            .tools
            .iter()
            .filter_map(|tool| places.expand(tool))
            .for_each(|tool| search.show(&tool, true));
        let search_path = places.environment.get("PATH").unwrap_or_default();
        for directory in
            env::split_paths(search_path).filter(|path| path.is_absolute()).collect::<BTreeSet<_>>()
        {
            search.show_programs(&directory);
            search.show_targets(&directory);
        }
        let mut found = search.found;
        for paths in [&mut found.system, &mut found.tools, &mut found.empty] {
            paths.sort();
            paths.dedup_by(|later, earlier| later.starts_with(earlier));
        }
        found
    }

    /// Has the symlinks on the way to `path` made in the sandbox too.
    pub fn link_to(&mut self, path: &Path) {
        self.links.extend(trace(path).into_iter().flat_map(|(_, links)| links));
    }

    pub fn show(&self, path: &Path) -> bool {
        is_within(path, &self.tools)
            || is_within(path, &self.system) && !is_within(path, &self.empty)
    }
}

struct Search<'a> {
    home: &'a Path,
    trees: &'a [PathBuf],
    writable: &'a [PathBuf],
    found: Toolchains,
}

impl Search<'_> {
    fn follow(&mut self, path: &Path) -> Option<PathBuf> {
        let (real, links) = path.exists().then(|| trace(path))??;
        if links.iter().any(|(link, _)| is_within(link, self.writable)) || real.to_str().is_none() {
            return None;
        }
        self.found.links.extend(links);
        Some(real)
    }

    /// A variable or the PATH may name a whole home, or more.
    fn is_narrow(&self, path: &Path) -> bool {
        let is_kernels =
            ["/dev", "/proc", "/sys", "/run/egress"].iter().any(|own| path.starts_with(own));
        let is_shared = [".cache", ".config", ".local", ".local/share"]
            .iter()
            .any(|name| path == self.home.join(name));
        path.iter().count() > 2
            && path.parent() != Some("/home".as_ref())
            && path != "/var/tmp"
            && !self.home.starts_with(path)
            && !is_kernels
            && !is_shared
            || path.iter().count() == 2 && !path.exists()
    }

    fn show(&mut self, path: &Path, is_tool: bool) {
        let Some(real) = self.follow(path).filter(|real| {
            self.is_narrow(real) && !is_within(real, self.trees) && !self.found.show(real)
        }) else {
            return;
        };
        if real.is_dir() && (is_tool || real.starts_with(self.home)) {
            self.found.tools.push(real)
        } else {
            self.found.system.push(real)
        }
    }

    /// The whole directory above may be a project with its keys, so only the usual parts are shown.
    fn show_programs(&mut self, directory: &Path) {
        self.show(directory, false);
        let is_prefix = |prefix: &&Path| {
            (directory.ends_with("bin") || directory.ends_with("sbin"))
                && self.is_narrow(prefix)
                && !self.found.show(prefix)
        };
        if let Some(prefix) = directory.parent().filter(is_prefix) {
            for name in &KNOWN.beside_programs {
                self.show(&prefix.join(name), false);
            }
        }
    }

    /// Shows the programs that the symlinks in `directory` lead to.
    fn show_targets(&mut self, directory: &Path) {
        let is_searched = |real: &PathBuf| {
            !SYSTEM_PROGRAMS.iter().any(|own| real == Path::new(own))
                && !is_within(real, self.writable)
                && self.found.show(real)
        };
        let Some(directory) = directory.canonicalize().ok().filter(is_searched) else { return };
        let entries = directory.read_dir().into_iter().flatten().flatten();
        for link in entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()))
            .map(|entry| entry.path())
        {
            let is_program = |real: &PathBuf| {
                real.metadata()
                    .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
            };
            let Some(program) =
                self.follow(&link).filter(|real| !self.found.show(real) && is_program(real))
            else {
                continue;
            };
            let packages = program.ancestors().filter(|part| part.ends_with("node_modules")).last();
            match (packages, program.parent().filter(|parent| parent.ends_with("bin"))) {
                (Some(packages), _) => self.show(packages, false),
                (None, Some(programs)) => self.show_programs(programs),
                (None, None) => self.show(&program, false),
            }
        }
    }
}

pub fn is_within(path: &Path, trees: &[PathBuf]) -> bool {
    trees.iter().any(|tree| path.starts_with(tree))
}
