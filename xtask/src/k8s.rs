//! Runs the tests or the benchmark that need a Kubernetes cluster, which they start in the lab.

use crate::{
    cargo::{Built, Profile},
    image::{self, Tree},
    lab,
    packages::{self, FROM_CONDA_FORGE, Need, UNPACK_FROM_SUITE},
    shell,
};
use anyhow::Result;
use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

const NEEDS: &[Need] = &[("jq", "jq"), ("runc", "runc")];

pub fn run(is_benchmark: bool, arguments: &[String]) -> Result<()> {
    lab::prepare()?;
    packages::install(NEEDS)?;
    let profile = Profile::debug_if(!is_benchmark || arguments.iter().any(|one| one == "--quick"));
    let (image, egress) = (image::build(profile, "lab.test/egress:1")?, profile.build_egress()?);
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
    shell::run(Command::new("cp").arg("-r").arg(image).args(["deploy", "examples"]).arg(staged))?;
    let built = Built::everything()?;
    let program = if is_benchmark { built.program("cluster-bench") } else { built.test("cluster") };
    lab::in_lab(&egress, &program?, arguments)
}

/// The image of the tests' own pods.
fn pack_tools(archive: &Path) -> Result<()> {
    let (tree, busybox) = (Tree::new()?, Path::new("/bin/busybox"));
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
