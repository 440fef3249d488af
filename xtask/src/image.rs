//! Builds the container image, with no base image. Its libraries are this machine's, or for another
//! architecture those of the same Debian release.

use crate::{
    apt::Apt,
    arch::Arch,
    cargo::Profile,
    packages::{self, Need},
    shell,
};
use anyhow::{Context, Result};
use serde_json::json;
use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

pub const DEFAULT_TAG: &str = concat!("egress:", env!("CARGO_PKG_VERSION"));

/// Only these, since the machine's own bundle may have private roots too.
const PUBLIC_ROOTS: &str = "/usr/share/ca-certificates/mozilla";
const NEEDS: &[Need] = &[("strip", "binutils"), (PUBLIC_ROOTS, "ca-certificates")];
/// A node copies this directory out of the image, and runs the CNI plugin from it.
const CNI_BUNDLE: &str = "usr/share/egress/cni";

/// The files of an image that is being made.
pub struct Tree {
    scratch: tempfile::TempDir,
    arch: Arch,
    /// The root of the system that its libraries are taken from.
    system: PathBuf,
}

pub fn build(profile: Profile, arch: Arch, tag: &str) -> Result<PathBuf> {
    packages::install(NEEDS)?;
    let [egress, kube] = profile.build(arch, ["egress", "egress-kube"])?;
    let tree = Tree::new(arch)?;
    tree.add_program(&kube)?;
    let bundle = tree.directory(CNI_BUNDLE)?;
    for file in tree.add_program(&egress)? {
        let name = file.file_name().context("a file has no name")?;
        let is_loader = name.to_string_lossy().starts_with("ld-");
        fs::hard_link(&file, bundle.join(if is_loader { "ld.so".as_ref() } else { name }))?;
    }
    let mut roots =
        fs::read_dir(PUBLIC_ROOTS)?.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    roots.sort();
    let roots = roots.iter().map(fs::read_to_string).collect::<Result<Vec<_>, _>>()?;
    fs::write(tree.directory("etc/ssl/certs")?.join("ca-certificates.crt"), roots.join("\n"))?;
    fs::copy("LICENSE", tree.directory("usr/share/doc/egress")?.join("copyright"))?;

    let image = egress.with_file_name("dist").join("egress-image.tar");
    tree.pack(tag, &["egress"], &image)?;
    shell::say(&format!("built {}, which holds {tag}", image.display()));
    Ok(image)
}

impl Tree {
    pub fn new(arch: Arch) -> Result<Self> {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let mut tree = Self { scratch: tempfile::tempdir()?, arch, system: "/".into() };
        if !arch.is_native() {
            // The cross compiler's own copies get no security updates.
            tree.system = tree.scratch.path().join("system");
            Apt::updated(arch)?.unpack(&["libc6", "libgcc-s1"], &tree.system)?;
        }
        let etc = tree.directory("etc")?;
        fs::write(etc.join("passwd"), "root:x:0:0::/:/nonexistent\n")?;
        fs::write(etc.join("group"), "root:x:0:\n")?;
        shell::run(Command::new("chmod").arg("1777").arg(tree.directory("tmp")?))?;
        Ok(tree)
    }

    pub fn directory(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let directory = self.scratch.path().join("root").join(path);
        Ok(fs::create_dir_all(&directory).map(|()| directory)?)
    }

    /// Puts it in `/usr/bin`. Returns where that and each of its libraries are.
    pub fn add_program(&self, program: &Path) -> Result<Vec<PathBuf>> {
        let copy = self.directory("usr/bin")?.join(program.file_name().context("it has no name")?);
        shell::run(self.arch.strip().arg("-o").arg(&copy).arg(program))?;
        let libraries = self.ldd(program)?;
        let mut files = vec![copy];
        for library in
            libraries.split_whitespace().filter_map(|word| word.strip_prefix('/')).map(Path::new)
        {
            let (parent, name) =
                library.parent().zip(library.file_name()).context("ldd has named no file")?;
            fs::copy(
                self.system.join(library),
                files.push_mut(self.directory(parent)?.join(name)),
            )?;
        }
        Ok(files)
    }

    fn ldd(&self, program: &Path) -> Result<String> {
        if self.arch.is_native() {
            // It fails for a static program.
            return Ok(String::from_utf8(Command::new("ldd").arg(program).output()?.stdout)?);
        }
        let mut emulator = self.arch.emulator(&self.system)?;
        shell::output(emulator.args(["-E", "LD_TRACE_LOADED_OBJECTS=1"]).arg(program).env_clear())
    }

    /// Writes an archive of one layer, as `docker save` does.
    pub fn pack(self, tag: &str, command: &[&str], archive: &Path) -> Result<()> {
        let here = |program| {
            let mut command = Command::new(program);
            command.current_dir(self.scratch.path());
            command
        };
        let same_each_time =
            ["--owner=0", "--group=0", "--numeric-owner", "--sort=name", "--mtime=@0"];
        shell::run(here("tar").args(same_each_time).args(["-C", "root", "-cf", "layer.tar", "."]))?;
        let digest = format!("sha256:{:.64}", shell::output(here("sha256sum").arg("layer.tar"))?);
        let config = json!({
            "architecture": self.arch.to_string(),
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin"], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        });
        let has_version = tag.rsplit('/').next().is_some_and(|name| name.contains(':'));
        let tag = if has_version { tag.into() } else { format!("{tag}:latest") };
        let manifest =
            json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
        fs::write(self.scratch.path().join("config.json"), config.to_string())?;
        fs::write(self.scratch.path().join("manifest.json"), manifest.to_string())?;
        archive.parent().map(fs::create_dir_all).transpose()?;
        let files = ["manifest.json", "config.json", "layer.tar"];
        shell::run(
            here("tar")
                .args(same_each_time)
                .arg("-cf")
                .arg(std::path::absolute(archive)?)
                .args(files),
        )
    }
}
