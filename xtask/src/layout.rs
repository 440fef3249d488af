//! Checks that the crates and their folders keep to the boundaries in `docs/architecture.md`.

use crate::{cargo, shell};
use anyhow::{Result, ensure};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};
use syn::visit::{self, Visit};

const HTTP_TLS_AND_DNS: &str =
    "h2 hickory-proto hickory-resolver httparse hyper rustls tokio-rustls";
const ROOTS: &str = "egress-files egress-init egress-kernel egress-supervisor";
const NETWORK_READERS: &str = "egress-helpers egress-net egress-proxy";

/// Each crate, and what must not be linked into it, directly or not.
const FORBIDDEN: &[(&str, &[&str])] = &[
    ("egress-policy", &["egress-sys libc nix rustix tokio"]),
    ("egress-inspect", &["egress-sys nix rustix tokio"]),
    ("egress-sys", &["egress-policy"]),
    ("egress-config", &["tokio", HTTP_TLS_AND_DNS]),
    ("egress-audit", &["egress-config"]),
    ("egress-api", &["tokio", HTTP_TLS_AND_DNS]),
    ("egress-ipc", &["aya", HTTP_TLS_AND_DNS]),
    ("egress-net", &[ROOTS]),
    ("egress-proxy", &[ROOTS, "egress-helpers"]),
    ("egress-kube", &[ROOTS, NETWORK_READERS]),
    ("egress-helpers", &[ROOTS, "aya"]),
    ("egress-kernel", &["egress-policy", NETWORK_READERS, HTTP_TLS_AND_DNS]),
    ("egress-supervisor", &[NETWORK_READERS, HTTP_TLS_AND_DNS]),
];
const MAY_BE_UNSAFE: [&str; 2] = ["crates/kernel/src", "crates/sys/src"];

/// For each module at the top of a crate, the others that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

pub fn check() -> Result<()> {
    let mut faults = Vec::new();
    for (package, lists) in FORBIDDEN {
        let linked = cargo::dependencies_of(package)?;
        for name in
            lists.iter().flat_map(|list| list.split(' ')).filter(|name| linked.contains(*name))
        {
            faults.push(format!(
                "{package} depends on {name}; see how with `cargo tree -p {package} -i {name}`"
            ));
        }
    }
    let mut sources = vec![PathBuf::from("egress-agent/src")];
    for entry in fs::read_dir("crates")? {
        sources.push(entry?.path().join("src"));
    }
    for source in sources {
        faults.extend(check_source(&source)?);
    }
    ensure!(faults.is_empty(), "the layout is broken:\n  {}", faults.join("\n  "));
    shell::say("the crates and folders keep to their boundaries");
    Ok(())
}

fn check_source(source: &Path) -> Result<Vec<String>> {
    let root = fs::read_to_string(source.join("lib.rs"))
        .or_else(|_| fs::read_to_string(source.join("main.rs")))?;
    let (shown, mut faults) = (source.display(), Vec::new());
    if !root.contains("#![forbid(unsafe_code)]") && !MAY_BE_UNSAFE.map(Path::new).contains(&source)
    {
        faults.push(format!("{shown} must have #![forbid(unsafe_code)]"));
    }
    // A name that the root exports again stands for the module that it comes from.
    let exported: BTreeMap<_, _> = paths_in(&root)?
        .into_iter()
        .filter_map(|path| {
            let first = path.iter().find(|part| *part != "self")?;
            Some((path.last()?.clone(), first.clone())).filter(|_| {
                source.join(first).is_dir() || source.join(first).with_extension("rs").exists()
            })
        })
        .collect();
    let mut imports = Imports::new();
    for file in walkdir::WalkDir::new(source) {
        let file = file?.into_path();
        let inner = file.strip_prefix(source)?.with_extension("");
        let mut parts: Vec<_> =
            inner.iter().map(|part| part.to_string_lossy().into_owned()).collect();
        parts.pop_if(|last| last == "mod");
        let is_test = parts.iter().any(|part| part == "tests" || part == "fuzzing");
        if is_test || file.extension().is_none_or(|ending| ending != "rs") {
            continue;
        }
        for path in paths_in(&fs::read_to_string(&file)?)? {
            if let Some(name) = top_name(&path, parts.len()) {
                imports
                    .entry(parts[0].clone())
                    .or_default()
                    .insert(exported.get(name).unwrap_or(name).clone());
            }
        }
    }
    let folders: Vec<_> = imports.keys().filter(|name| source.join(name).is_dir()).collect();
    for (one, other) in circles(&imports, &folders) {
        faults.push(format!("in {shown}, the folders {one} and {other} import each other"));
    }
    Ok(faults)
}

/// Returns what `path` names at the top of its crate, as seen from a module `depth` levels down.
fn top_name(path: &[String], depth: usize) -> Option<&String> {
    match path.first()?.as_str() {
        "crate" => path.get(1),
        _ if path.iter().take_while(|part| *part == "super").count() == depth => path.get(depth),
        _ => None,
    }
}

/// Returns the pairs of `folders` of which each leads to the other, by whatever way.
fn circles<'f>(imports: &Imports, folders: &[&'f String]) -> Vec<(&'f String, &'f String)> {
    let leads_to = |from: &String, to: &String| {
        let (mut seen, mut waiting) = (BTreeSet::new(), vec![from]);
        while let Some(next) = waiting.pop() {
            waiting
                .extend(imports.get(next).into_iter().flatten().filter(|name| seen.insert(*name)));
        }
        seen.contains(to)
    };
    let pairs = folders.iter().flat_map(|one| folders.iter().map(move |other| (*one, *other)));
    pairs
        .filter(|(one, other)| one < other && leads_to(one, other) && leads_to(other, one))
        .collect()
}

/// Returns each path that a file imports or writes out, leaving out its tests.
fn paths_in(text: &str) -> Result<Vec<Vec<String>>> {
    let mut paths = Paths::default();
    paths.visit_file(&syn::parse_file(text)?);
    Ok(paths.found)
}

#[derive(Default)]
struct Paths {
    found: Vec<Vec<String>>,
    prefix: Vec<String>,
}

impl<'ast> Visit<'ast> for Paths {
    fn visit_item_mod(&mut self, module: &'ast syn::ItemMod) {
        if module.ident != "tests" {
            visit::visit_item_mod(self, module);
        }
    }

    fn visit_use_path(&mut self, path: &'ast syn::UsePath) {
        self.prefix.push(path.ident.to_string());
        self.visit_use_tree(&path.tree);
        self.prefix.pop();
    }

    fn visit_use_name(&mut self, name: &'ast syn::UseName) {
        self.found.push([&self.prefix[..], &[name.ident.to_string()]].concat());
    }

    fn visit_use_rename(&mut self, name: &'ast syn::UseRename) {
        self.found.push([&self.prefix[..], &[name.ident.to_string()]].concat());
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.found.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_circle_is_found_through_a_file_and_a_reexport_and_so_is_a_missing_ban_on_unsafe() {
        let source = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = source.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("lib.rs", "#![forbid(unsafe_code)] pub use low::Thing;");
        write("high/mod.rs", "use crate::{Thing};");
        write("low/deep.rs", "fn f() { super::super::between::g() }");
        write("between.rs", "mod tests { use crate::high; }");
        assert!(check_source(source.path()).unwrap().is_empty());
        write("between.rs", "use crate::high::{self as other, H};");
        write("lib.rs", "pub use low::Thing;");
        let faults = check_source(source.path()).unwrap();
        assert!(faults[0].ends_with("must have #![forbid(unsafe_code)]"), "{faults:?}");
        assert!(faults[1].ends_with("the folders high and low import each other"), "{faults:?}");
    }
}
