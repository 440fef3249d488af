//! The manual names only what exists, and its tables are whole.

use std::{
    fs,
    path::{Path, PathBuf},
};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn files_in(directory: &str, extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(root().join(directory)).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

#[test]
fn each_promise_of_the_threat_model_names_a_test() {
    let sources = [files_in("tests/tests/e2e", "rs"), files_in("tests/tests/e2e/agent", "rs")];
    let sources: String = sources.concat().iter().map(read).collect();
    // A cluster's test is a series of steps, which its main file lists.
    let steps = read("tests/tests/cluster/main.rs");
    let exists = |test: &str| {
        sources.contains(&format!("#[test]\nfn {test}("))
            || [',', '\n'].iter().any(|end| steps.contains(&format!("::{test}{end}")))
    };
    let model = read("docs/threat-model.md");
    let promises: Vec<_> = model.lines().filter(|line| line.starts_with("| ")).skip(2).collect();
    assert!(promises.len() > 10);
    for promise in promises {
        let mut tests =
            promise.rsplit(" | ").next().unwrap().split('`').skip(1).step_by(2).peekable();
        assert!(tests.peek().is_some(), "{promise}");
        tests.for_each(|test| assert!(exists(test), "{test}"));
    }
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    for page in [files_in("", "md"), files_in("docs", "md")].concat() {
        let text = read(&page);
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_meant = |line: &str| {
                let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
                        == anchor
            };
            let leads =
                target.exists() && (anchor.is_empty() || read(target).lines().any(is_meant));
            assert!(leads, "{link} in {}", page.display());
        }
    }
}

/// A bar in a cell, even in code, must be escaped, or the rest of its row is not shown.
#[test]
fn each_row_of_a_table_has_as_many_cells_as_its_header() {
    let bars = |row: &str| row.replace("\\|", "").matches('|').count();
    for page in [files_in("", "md"), files_in("docs", "md")].concat() {
        let text = read(&page);
        let prose = text.split("```").step_by(2);
        for block in prose.flat_map(|prose| prose.split("\n\n")) {
            let rows: Vec<_> = block.lines().skip_while(|line| !line.starts_with('|')).collect();
            let Some(header) = rows.first() else { continue };
            let has_delimiter = rows.get(1).is_some_and(|row| row.starts_with("| ---"));
            assert!(has_delimiter, "a table has no header in {}: {header}", page.display());
            for row in &rows {
                let is_whole = row.ends_with('|') && bars(row) == bars(header);
                assert!(is_whole, "a row does not fit its header in {}: {row}", page.display());
            }
        }
    }
}
