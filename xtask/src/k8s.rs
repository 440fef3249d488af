//! Runs the tests that start a Kubernetes cluster in the lab.

use crate::{
    arch::Arch,
    cargo::{Built, Profile},
    image::{self, Tree},
    lab,
    packages::{self, FROM_CONDA_FORGE, Need, UNPACK_FROM_SUITE},
    shell,
};
use anyhow::Result;
use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

const NEEDS: &[Need] = &[("jq", "jq"), ("runc", "runc")];

pub fn test(arguments: &[String]) -> Result<()> {
    prepare(Profile::Debug)?;
    let built = Built::everything()?;
    lab::in_lab(&built.program("egress")?, &built.test("cluster")?, arguments)
}

/// Puts the cluster's programs, the images and the chart where the lab's hosts see them.
pub fn prepare(profile: Profile) -> Result<()> {
    lab::prepare()?;
    packages::install(NEEDS)?;
    let (image, egress) =
        (image::build(profile, Arch::NATIVE, "lab.test/egress:1")?, profile.build_egress()?);
    let tools = lab::tools_beside(&egress)?;
    packages::install_listed(
        "tests/kubernetes-conda-packages.txt",
        &tools.join("kubernetes"),
        FROM_CONDA_FORGE,
    )?;
    packages::install_listed(
        "tests/kubernetes-packages.txt",
        &tools.join("cluster"),
        UNPACK_FROM_SUITE,
    )?;

    let staged = tools.join("staged");
    staged.exists().then(|| fs::remove_dir_all(&staged)).transpose()?;
    pack_tools(&staged.join("tools.tar"))?;
    shell::run(Command::new("cp").arg("-r").arg(image).args(["deploy", "examples"]).arg(staged))
}

/// The image of the tests' own pods.
fn pack_tools(archive: &Path) -> Result<()> {
    let (tree, busybox) = (Tree::new(Arch::NATIVE)?, Path::new("/bin/busybox"));
    tree.add_program(Path::new("/usr/bin/curl"))?;
    tree.add_program(busybox)?;
    for tool in shell::output(Command::new(busybox).arg("--list"))?
        .lines()
        .filter(|tool| *tool != "busybox")
    {
        symlink("busybox", tree.directory("usr/bin")?.join(tool))?;
    }
    tree.pack("lab.test/tools:1", &["sleep", "86400"], archive)
}
