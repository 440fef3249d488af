//! Fetches Debian's packages of any architecture, and installs none of them.

use crate::{arch::Arch, shell, workspace};
use anyhow::{Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Unpacks the packages in the current directory into `$1`, with `/usr` merged.
pub const UNPACK_ALL: &str = r#"
for name in bin sbin lib; do mkdir -p "$1/usr/$name"; ln -s "usr/$name" "$1/$name"; done
for file in *.deb; do dpkg-deb --fsys-tarfile "$file" | tar -xp --keep-directory-symlink -C "$1"; done
"#;

/// An apt with a state of its own, in which nothing is installed. It uses the mirrors that the
/// machine has its own Debian from.
pub struct Apt {
    config: PathBuf,
}

impl Apt {
    pub fn updated(arch: Arch) -> Result<Self> {
        let sources = shell::output(Command::new("apt-get").args([
            "indextargets",
            "--format=deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(REPO_URI) $(RELEASE) main",
            "Origin: Debian",
            "Component: main",
            "Created-By: Packages",
        ]))?;
        ensure!(
            !sources.is_empty(),
            "apt knows no mirror of Debian; add one to its sources, and run `apt-get update`"
        );
        let state = workspace().join(format!("target/tools/apt-{arch}"));
        for directory in ["lists/partial", "parts"] {
            fs::create_dir_all(state.join(directory))?;
        }
        fs::write(state.join("sources.list"), sources + "\n")?;
        fs::write(state.join("status"), "")?;
        let (config, state) = (state.join("apt.conf"), state.display());
        // The machine's own hooks would work on the machine's own cache.
        let settings = format!(
            r#"#clear APT::Update; #clear APT::Architectures;
            APT {{ Architecture "{arch}"; Architectures {{ "{arch}"; }}; Sandbox::User "root"; }};
            Dir::Etc {{ SourceList "{state}/sources.list"; SourceParts "{state}/parts"; }};
            Dir::State {{ Lists "{state}/lists"; status "{state}/status"; }};
            Dir::Cache "{state}";
            "#
        );
        fs::write(&config, settings)?;
        let apt = Self { config };
        shell::run(apt.command("apt-get").args(["update", "-qq", "--error-on=any"]))?;
        Ok(apt)
    }

    /// `apt-get` or `apt-cache`.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--config-file").arg(&self.config);
        command
    }

    /// Downloads `packages` and all that they depend on into a new directory.
    pub fn download(&self, packages: &[&str]) -> Result<tempfile::TempDir> {
        let plan = shell::output(
            self.command("apt-get")
                .args(["install", "--simulate", "--no-install-recommends"])
                .args(packages),
        )?;
        let all = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let directory = tempfile::tempdir()?;
        shell::run(
            self.command("apt-get").args(["download", "-qq"]).args(all).current_dir(&directory),
        )?;
        Ok(directory)
    }

    /// Unpacks `packages` and all that they depend on into `root`.
    pub fn unpack(&self, packages: &[&str], root: &Path) -> Result<()> {
        let files = self.download(packages)?;
        shell::run(Command::new("sh").args(["-ec", UNPACK_ALL, "sh"]).arg(root).current_dir(&files))
    }
}
