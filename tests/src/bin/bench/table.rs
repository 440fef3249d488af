//! A table of results. It is printed row by row, and has its one place in `docs/benchmarks.md`.

use crate::{
    Options,
    chart::{self, Ratio},
};
use std::{fmt::Display, fs, ops::Range, path::PathBuf};

const PAGE: &str = "benchmarks.md";
const END: &str = "<!-- end -->";

/// With `--write`, it goes to its place when it is dropped.
pub struct Table {
    name: String,
    text: String,
    is_written: bool,
}

impl Options {
    /// It fails if the page has no place for the table, or several, even if nothing is to be written.
    pub fn table(&self, name: &str, titles: &[&str]) -> Table {
        place_of(name, &fs::read_to_string(in_docs(PAGE)).unwrap());
        // A table that `--only` has picked some rows of would lose the others.
        let is_whole = self.only.as_ref().is_none_or(|only| crate::is_part(only));
        let mut table =
            Table { name: name.into(), text: String::new(), is_written: self.write && is_whole };
        println!();
        table.row(titles.join(" | ")).row(vec!["---"; titles.len()].join(" | "));
        table
    }
}

impl Table {
    /// `cells` have ` | ` between them.
    pub fn row(&mut self, cells: impl Display) -> &mut Self {
        let line = format!("| {cells} |\n");
        print!("{line}");
        self.text += &line;
        self
    }

    pub fn chart(&self, title: &str, whole: &str, ratios: &[Ratio]) {
        if self.is_written {
            let file = in_docs(&format!("benchmarks-{}.svg", self.name));
            fs::write(file, chart::draw(title, whole, ratios)).unwrap();
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        if self.is_written && !std::thread::panicking() {
            let mut page = fs::read_to_string(in_docs(PAGE)).unwrap();
            page.replace_range(place_of(&self.name, &page), &format!("\n\n{}\n", self.text));
            fs::write(in_docs(PAGE), page).unwrap();
        }
    }
}

fn in_docs(file: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../docs", file].iter().collect()
}

/// What lies between the table's markers.
fn place_of(name: &str, page: &str) -> Range<usize> {
    let marker = format!("<!-- table: {name} -->");
    assert_eq!(page.matches(&marker).count(), 1, "docs/{PAGE} must have `{marker}` once");
    let start = page.find(&marker).unwrap() + marker.len();
    let next = start + page[start..].find("<!--").unwrap_or_default();
    assert!(page[next..].starts_with(END), "in docs/{PAGE}, `{END}` must follow `{marker}`");
    start..next
}
