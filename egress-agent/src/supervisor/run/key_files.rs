//! Where people keep keys, which a worker must not read though its user could.

use crate::sys::Environment;
use std::path::{Path, PathBuf};

const IN_HOME: &[&str] = &[
    ".aws",
    ".azure",
    ".boto",
    ".cache/huggingface/stored_tokens",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude/.credentials.json",
    ".claude.json",
    ".codex/auth.json",
    ".docker/config.json",
    ".docker/contexts/tls",
    ".docker/key.pem",
    ".dockercfg",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".gradle/gradle.properties",
    ".kube",
    ".local/share/keyrings",
    ".m2/settings.xml",
    ".netrc",
    ".npmrc",
    ".oci",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".ssh",
    ".terraform.d/credentials.tfrc.json",
    ".terraformrc",
    ".vault-token",
    ".yarnrc.yml",
];

/// Beneath `~/.config` or `$XDG_CONFIG_HOME`.
const IN_CONFIG: &[&str] = &[
    "containers/auth.json",
    "doctl",
    "gcloud",
    "gh/hosts.yml",
    "git/credentials",
    "glab-cli",
    "hub",
    "op",
    "pnpm/rc",
    "pypoetry/auth.toml",
    "rclone",
];

/// The variables that move one of those, each with the path that follows it.
const MOVED_BY: &[(&str, &str)] = &[
    ("AWS_CONFIG_FILE", ""),
    ("AWS_SHARED_CREDENTIALS_FILE", ""),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", ""),
    ("AZURE_CONFIG_DIR", ""),
    ("CARGO_HOME", "credentials"),
    ("CARGO_HOME", "credentials.toml"),
    ("CLOUDSDK_CONFIG", ""),
    ("DOCKER_CERT_PATH", "key.pem"),
    ("DOCKER_CONFIG", "config.json"),
    ("DOCKER_CONFIG", "contexts/tls"),
    ("GH_CONFIG_DIR", "hosts.yml"),
    ("GNUPGHOME", ""),
    ("GOOGLE_APPLICATION_CREDENTIALS", ""),
    ("KUBECONFIG", ""),
    ("NETRC", ""),
    ("NPM_CONFIG_USERCONFIG", ""),
    ("npm_config_userconfig", ""),
];

/// Whether or not they exist. One that is a symlink is listed with where it leads.
pub fn all(homes: &[PathBuf], environment: &Environment) -> Vec<PathBuf> {
    let stated = |name: &str| {
        environment
            .get(name)
            .into_iter()
            .flat_map(std::env::split_paths)
            .filter(|path| path.is_absolute())
    };
    let beneath = |directory: PathBuf, names: &'static [&str]| {
        names.iter().map(move |name| directory.join(name))
    };
    let configs = homes.iter().map(|home| home.join(".config")).chain(stated("XDG_CONFIG_HOME"));
    let written = (homes.iter().flat_map(|home| beneath(home.clone(), IN_HOME)))
        .chain(configs.flat_map(|config| beneath(config, IN_CONFIG)))
        .chain(MOVED_BY.iter().flat_map(|(name, rest)| {
            stated(name).map(move |path| path.join(rest).components().collect())
        }));
    let itself = |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let mut paths: Vec<_> =
        written.flat_map(|path| [itself(&path), path.canonicalize().ok()]).flatten().collect();
    // A variable that names a whole home, or more, is no reason to hide it.
    paths.retain(|path| !homes.iter().any(|home| home.starts_with(path)));
    paths.sort();
    paths.dedup();
    paths
}
