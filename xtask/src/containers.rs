//! The second pass over the Docker tests, with current releases in place of Debian 12's.

use crate::{
    lab::{self, EndToEnd},
    packages::{self, FROM_CONDA_FORGE, UNPACK_FROM_SUITE},
};
use anyhow::Result;
use std::path::Path;

pub fn test(name: Option<String>) -> Result<()> {
    let EndToEnd { egress, tests } = EndToEnd::build()?;
    let tools = lab::tools_beside(&egress)?;
    packages::install_listed(
        "tests/engine-packages.txt",
        &tools.join("engine"),
        UNPACK_FROM_SUITE,
    )?;
    packages::install_listed(
        "tests/conda-packages.txt",
        &tools.join("containers"),
        FROM_CONDA_FORGE,
    )?;
    let arguments = [
        "EGRESS_CURRENT_DOCKER=1".into(),
        tests.display().to_string(),
        "--include-ignored".into(),
        name.unwrap_or("docker::".into()),
    ];
    lab::in_lab(&egress, Path::new("env"), &arguments)
}
