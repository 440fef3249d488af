//! The second pass over the Docker tests, with current releases in place of Debian 12's.

use crate::{
    lab::{self, EndToEnd},
    packages,
};
use anyhow::Result;
use std::path::Path;

/// Unpacks each `PACKAGE/SUITE` that `$1` lists in `$2`, from the mirror that the machine has its own
/// Debian from. apt gets a state of its own, so the machine's sources stay as they are. A suite
/// keeps only its latest version of a package, so that cannot be pinned.
const UNPACK_FROM_SUITE: &str = r#"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Created-By: Packages' | head -1)
: "${mirror:?apt knows no mirror of Debian; add one to its sources, and run apt-get update}"
packages=$(cat "$1") state=$(mktemp -d)
trap 'rm -r "$state"' EXIT
mkdir -p "$2" "$state/lists/partial" "$state/parts"
cd "$state"; touch status
for suite in $(echo "$packages" | cut -d/ -f2 | sort -u); do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
done > sources.list
apt() {
    apt-get -qq -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts="$state/parts" \
        -o Dir::State::Lists="$state/lists" -o Dir::State::status="$state/status" -o Dir::Cache="$state" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
apt update --error-on=any
apt download $packages
for file in *.deb; do dpkg-deb --extract "$file" "$2"; done"#;

/// Their programs hold absolute paths, which must be those that the lab shows them at.
const FROM_CONDA_FORGE: &str = r#"
command -v micromamba >/dev/null || { echo 'xtask: install micromamba, which fetches these' >&2; exit 1; }
micromamba create --yes --quiet --prefix "$2" --relocate-prefix /opt/tools/containers \
    --override-channels --channel conda-forge --file "$1""#;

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
