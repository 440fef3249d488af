//! Installs the packages that a task needs.

use crate::shell;
use anyhow::{Result, ensure};
use std::{fs, path::Path, process::Command};

/// A program or file that a task needs, and the package that holds it.
pub type Need = (&'static str, &'static str);

const UPDATE: &str =
    "apt-get update -qq || echo 'xtask: some package lists could not be updated' >&2";

/// A package's daemon would listen on the machine's real network, so `policy-rc.d` keeps it stopped.
const INSTALL: &str = r#"
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\nexit 101\n' > $policy && chmod 755 $policy
fi
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-remove --no-install-recommends "$@"
"#;

const NPM_INSTALL: &str =
    r#"npm install --silent --no-save --ignore-scripts --prefix "$2" $(cat "$1")"#;

/// Unpacks each `PACKAGE/SUITE` that `$1` lists in `$2`, from the mirror that the machine has its own
/// Debian from. apt gets a state of its own, so the machine's sources stay as they are. A suite
/// keeps only its latest version of a package, so that cannot be pinned.
pub const UNPACK_FROM_SUITE: &str = r#"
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
pub const FROM_CONDA_FORGE: &str = r#"
command -v micromamba >/dev/null || { echo 'xtask: install micromamba, which fetches these' >&2; exit 1; }
micromamba create --yes --quiet --prefix "$2" --relocate-prefix "/opt/tools/${2##*/}" \
    --override-channels --channel conda-forge --file "$1""#;

/// The packages that bring a daemon, and its service.
const DAEMONS: [(&str, &str); 8] = [
    ("docker-registry", "docker-registry"),
    ("docker.io", "docker"),
    ("haproxy", "haproxy"),
    ("nginx-light", "nginx"),
    ("openssh-server", "ssh"),
    ("postgresql", "postgresql"),
    ("prometheus", "prometheus"),
    ("squid-openssl", "squid"),
];

pub fn install(needs: &[Need]) -> Result<()> {
    let missing: Vec<_> =
        needs.iter().filter(|(file, _)| !is_present(file)).map(|need| need.1).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(
        Path::new("/usr/bin/apt-get").exists(),
        "install your distribution's equivalents of these Debian packages: {names}"
    );
    shell::say(&format!("installing {names}"));
    let script = [UPDATE, INSTALL].concat();
    shell::run(shell::as_root("sh", "install them").args(["-ec", &script, "sh"]).args(&missing))?;
    DAEMONS
        .iter()
        .filter(|(package, _)| missing.contains(package))
        .try_for_each(|(_, service)| disable_at_boot(service))
}

/// Unpacks `package` into `directory`, with those of its dependencies that the machine lacks.
pub fn unpack(package: &str, directory: &Path) -> Result<()> {
    const UNPACK: &str = r#"
        wanted=$(apt-get install --simulate --no-install-recommends "$1" | awk '$1 == "Inst" { print $2 }')
        apt-get download -qq ${wanted:?apt cannot install $1}
        for file in *.deb; do dpkg-deb --extract "$file" . && rm "$file"; done"#;
    let stamp = directory.join("unpacked");
    if stamp.exists() {
        return Ok(());
    }
    shell::say(&format!("unpacking {package} in {}, without installing it", directory.display()));
    shell::run(shell::as_root("sh", "update the package lists").args(["-c", UPDATE]))?;
    fs::create_dir_all(directory)?;
    shell::run(Command::new("sh").args(["-ec", UNPACK, "sh", package]).current_dir(directory))?;
    Ok(fs::write(stamp, "")?)
}

/// Installs under `tools` the clients that Debian lacks.
pub fn install_clients(tools: &Path) -> Result<()> {
    let python = r#"/usr/bin/python3 -m pip install -q --root-user-action=ignore --only-binary :all: -r "$1" --target "$2""#;
    install_listed("tests/requirements.txt", &tools.join("python"), python)?;

    install_listed("tests/node-packages.txt", &tools.join("node"), NPM_INSTALL)?;
    // Two versions of Yarn cannot share a directory.
    install_listed("tests/other-node-packages.txt", &tools.join("other-node"), NPM_INSTALL)
}

/// Two of them have a script that would put their program in place, and a link does the same.
pub fn install_agents(tools: &Path) -> Result<()> {
    let link = r#"cd "$2/node_modules/.bin"
        ln -sf ../@anthropic-ai/claude-code-linux-x64/claude ../opencode-linux-x64/bin/opencode ."#;
    install_listed(
        "tests/agent-packages.txt",
        &tools.join("agents"),
        &format!("{NPM_INSTALL}\n{link}"),
    )
}

/// Has `script` install what `list` names in `directory`, unless just that is there.
pub fn install_listed(list: &str, directory: &Path, script: &str) -> Result<()> {
    let (wanted, stamp) = (fs::read(list)?, directory.join("requirements.txt"));
    if fs::read(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    shell::say(&format!("installing {list} in {}", directory.display()));
    directory.exists().then(|| fs::remove_dir_all(directory)).transpose()?;
    // The lab's workers are other users.
    let script = format!("umask 022; {script}");
    shell::run(Command::new("sh").args(["-ec", &script, "sh", list]).arg(directory))?;
    Ok(fs::write(stamp, wanted)?)
}

/// Keeps daemons that were installed for the lab's sake from starting at the next boot.
fn disable_at_boot(service: &str) -> Result<()> {
    shell::run(
        shell::as_root("/usr/sbin/update-rc.d", &format!("keep {service} from starting at boot"))
            .args([service, "disable"]),
    )
}

/// The lab does not see the user's own PATH. Joining leaves an absolute path as it is.
pub fn is_present(file: &str) -> bool {
    ["/usr/bin", "/usr/sbin", "/bin", "/sbin"]
        .iter()
        .any(|directory| Path::new(directory).join(file).exists())
}
