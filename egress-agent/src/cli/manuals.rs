//! `egress completions` and `egress man`.

use super::{Cli, EXAMPLES, PublicCommand, flags::NodeOptions, print};
use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Subcommand};
use std::path::PathBuf;

/// Print the completions for a shell
#[derive(Args)]
#[command(after_help = "\
Examples:
  egress completions bash > /etc/bash_completion.d/egress
  egress completions fish > ~/.config/fish/completions/egress.fish")]
pub struct Completions {
    shell: clap_complete::Shell,
}

/// Write a man page for each command
#[derive(Args)]
#[command(after_help = "Examples:\n  egress man /usr/local/share/man/man1")]
pub struct Man {
    /// Where they go [default: print the main page]
    directory: Option<PathBuf>,
}

/// The command line without the roles in which egress starts itself.
pub fn public() -> clap::Command {
    let whole = Cli::command();
    let own = clap::Command::new("egress")
        .version(env!("CARGO_PKG_VERSION"))
        .disable_help_subcommand(true);
    PublicCommand::augment_subcommands(NodeOptions::augment_args(own))
        .about(whole.get_about().cloned().unwrap_or_default())
        .long_about(None)
        .after_help(EXAMPLES)
}

impl Completions {
    pub fn execute(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut public(), "egress", &mut script);
        print(String::from_utf8(script)?)
    }
}

impl Man {
    pub fn execute(self) -> Result<()> {
        let Some(directory) = self.directory else {
            let mut page = Vec::new();
            clap_mangen::Man::new(public()).render(&mut page)?;
            return print(String::from_utf8(page)?);
        };
        std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(public(), &directory))
            .with_context(|| format!("cannot write to {}", directory.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_and_each_of_them_parses() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let (_, examples) =
                help.split_once("Examples:\n").unwrap_or_else(|| panic!("{command}"));
            for example in examples.lines().filter_map(|line| Some(line.split_once("egress ")?.1)) {
                let line = example.split(['>', '|', ')']).next().unwrap();
                let quoted = line.split('\'').enumerate();
                let words = quoted.flat_map(|(n, part)| {
                    if n % 2 == 1 { vec![part] } else { part.split_whitespace().collect() }
                });
                public().try_get_matches_from(["egress"].into_iter().chain(words)).expect(example);
            }
            command.get_subcommands().for_each(check);
        }
        check(&public());
    }
}
