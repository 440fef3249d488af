//! The code blocks of one page of the manual.

use std::{fs, path::Path};

/// A test must take every block of commands, so one that is added to the page fails it until it is run.
pub struct Page {
    name: &'static str,
    /// The language and the text of each block that has not been taken.
    blocks: Vec<(String, String)>,
}

/// Returns a file of the repository.
pub fn read(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)).unwrap()
}

impl Page {
    pub fn open(name: &'static str) -> Self {
        let text = read(name);
        let blocks =
            text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
        Self {
            name,
            blocks: blocks.map(|(language, text)| (language.into(), text.into())).collect(),
        }
    }

    /// Takes the first block that has `text`.
    #[track_caller]
    pub fn block(&mut self, text: &str) -> String {
        let found = self.blocks.iter().position(|(_, block)| block.contains(text));
        let found = found.unwrap_or_else(|| panic!("no block of {} has {text:?}", self.name));
        self.blocks.remove(found).1
    }

    /// Takes it as a script that ends at its first failure.
    #[track_caller]
    pub fn script(&mut self, text: &str) -> String {
        format!("set -e\n{}", self.block(text))
    }

    /// Takes a session at a terminal, and returns its commands and the output that it shows.
    #[track_caller]
    pub fn session(&mut self, text: &str) -> (Vec<String>, String) {
        let (mut commands, mut shown) = (Vec::new(), String::new());
        for line in self.block(text).split_inclusive('\n') {
            match line.strip_prefix("$ ") {
                Some(command) => commands.push(command.trim().into()),
                None => shown += line,
            }
        }
        (commands, shown)
    }

    /// Takes blocks that cannot be run here. The caller says what covers them.
    #[track_caller]
    pub fn skip(&mut self, texts: &[&str]) {
        for text in texts {
            self.block(text);
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.blocks.retain(|(language, _)| ["sh", "console"].contains(&&**language));
        assert!(
            self.blocks.is_empty() || std::thread::panicking(),
            "no test runs these commands of {}: {:?}",
            self.name,
            self.blocks
        );
    }
}
