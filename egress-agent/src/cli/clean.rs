//! `egress clean`.

use super::print;
use anyhow::{Context, Result};
use clap::Args;
use egress_files::store::{self, KeptHome};
use egress_supervisor::{run, state::Locations};
use egress_sys::{Size, warn as say};
use std::{
    env,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{PathBuf, absolute},
    process::Command,
};

const EXAMPLES: &str = "\
It acts on your own homes, or as root on everyone's. It also clears away what killed runs have left.

Examples:
  egress clean --list
  egress clean .
  egress clean";

/// List and remove the homes that `run --keep-home` has kept
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Clean {
    /// Only list them
    #[arg(long, visible_alias = "dry-run")]
    list: bool,
    /// Only the homes of these projects [default: all]
    #[arg(value_name = "PROJECT")]
    projects: Vec<PathBuf>,
}

impl Clean {
    pub fn execute(self, Locations { state_dir, .. }: &Locations) -> Result<()> {
        let real = |path: &PathBuf| path.canonicalize().or_else(|_| absolute(path));
        let projects = self.projects.iter().map(real).collect::<Result<Vec<_>, _>>()?;
        if !rustix::process::geteuid().is_root() {
            let mut sudo = Command::new("sudo");
            sudo.arg("--").arg(env::current_exe()?).arg("clean").arg("--state-dir").arg(state_dir);
            return Err(sudo.args(self.list.then_some("--list")).args(projects).exec())
                .context("this command needs root, and sudo cannot be started");
        }
        let caller = env::var("SUDO_UID")
            .ok()
            .and_then(|uid| uid.parse::<u32>().ok())
            .filter(|uid| *uid != 0);
        let mut homes = store::kept_homes(state_dir)?;
        homes.retain(|KeptHome { owner, .. }| {
            caller.is_none_or(|uid| uid == owner.uid)
                && (projects.is_empty() || projects.contains(&owner.project))
        });
        homes.sort_by(|a, b| a.owner.project.cmp(&b.owner.project));
        if homes.is_empty() {
            say("there is no kept home");
        }
        for home in homes {
            let described = describe(&home);
            print(match self.list {
                true => described,
                false if home.remove(state_dir)? => format!("removed {described}"),
                false => format!("kept {described}, since a run is using it"),
            })?;
        }
        if self.list || !state_dir.join(store::JOBS).exists() {
            Ok(())
        } else {
            run::recover(state_dir)
        }
    }
}

fn describe(KeptHome { owner, last_used, path }: &KeptHome) -> String {
    let files = walkdir::WalkDir::new(path).into_iter().flatten();
    let bytes =
        files.filter_map(|entry| entry.metadata().ok()).map(|found| found.blocks() * 512).sum();
    let user = nix::unistd::User::from_uid(owner.uid.into()).ok().flatten();
    let user = user.map_or(owner.uid.to_string(), |user| user.name);
    let day = jiff::Timestamp::try_from(*last_used).unwrap_or_default().strftime("%F").to_string();
    format!("{:?} ({user}, {}, last used {day})", owner.project, Size(bytes))
}
