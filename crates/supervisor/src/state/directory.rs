//! The state directory, which several runs may share at once.

use super::RUN_DIR;
use anyhow::{Context, Result, bail, ensure};
use egress_audit::{
    JOURNAL_PREFIX, Journals, LEDGERS_NAME, LOG_NAME, ROTATION_NAME, SANDBOX_ENDING, Store,
};
use egress_files::store;
use egress_ipc::Secret;
use egress_policy::{Rotation, VariableName};
use egress_sys::{self as sys, Environment};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};
use zeroize::Zeroizing;

pub const DEFAULT_PATH: &str = "/var/lib/egress";

const FORMAT: &str = "1";
pub const CA_CERTIFICATE: &str = "ca.crt";
pub const CA_KEY: &str = "ca.key";
/// A certificate, a blank line and a key.
pub const OLD_CA: &str = "old-ca.pem";
pub const MESSAGES: &str = "agent.log";
pub const OLDER_MESSAGES: &str = "agent.log.1";
const KEYS: &str = "keys.json";
const UNCOVERED: &str = "uncovered.json";
const PLACEHOLDER_KEY: &str = "placeholders.key";
const REFRESH_LOCK: &str = "oauth2.lock";
const REFRESH_ENDING: &str = ".refresh-token";
const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

/// Of the second copy of a sandbox's file.
pub const SPARE_ENDING: &str = ".sandbox-copy";
/// The ending of the file with a sandbox's grants and rejections.
pub const DECISIONS_ENDING: &str = ".grants";
/// The ending of the file that lists what a sandbox holds.
pub const SEAL_ENDING: &str = ".seal";
/// The ending of the file that says how to revoke a leased key.
pub const LEASE_ENDING: &str = ".lease";
/// The ending of the file that says which trees a run's containers can write.
pub const CLEANUP_ENDING: &str = ".cleanup";
/// The ending of the directory that a run's Docker daemon has.
pub const DOCKER_DATA: &str = ".docker";
/// It names the one job that a single-use node has taken.
pub const USED: &str = "used";

/// Locked against other runs for as long as it lives.
pub struct StateDir {
    directory: File,
    shown: PathBuf,
}

impl StateDir {
    pub fn open(path: &Path) -> Result<Self> {
        let state = Self::open_checked(path)
            .with_context(|| format!("cannot use the state directory {}", path.display()))?;
        recover_records(path);
        Ok(state)
    }

    pub fn shown(&self) -> &Path {
        &self.shown
    }

    pub fn audit_store(&self, rotation: Rotation) -> Result<Store> {
        let open = || {
            self.open_file(LOG_NAME, File::options().append(true).create(true), PRIVATE)?;
            Journals::new(&self.path(""), RUN_DIR.as_ref())?.open_store(rotation)
        };
        open().with_context(|| format!("cannot open {}", self.shown.join(LOG_NAME).display()))
    }

    /// Opens a file of the agent's messages, to read and to append to.
    pub fn message_file(&self, name: &str) -> Result<File> {
        Ok(self.open_file(name, File::options().read(true).append(true).create(true), PRIVATE)?)
    }

    /// The keys that `setup` found in its environment.
    pub fn environment(&self) -> Result<Environment> {
        let stored: BTreeMap<String, String> = match self.read_private(KEYS)?.map(Zeroizing::new) {
            // The parser's own message could quote a key.
            Some(text) => serde_json::from_str(&text).ok().with_context(|| {
                format!(
                    "{} is damaged; remove it and run `egress setup`",
                    self.shown.join(KEYS).display()
                )
            })?,
            None => BTreeMap::new(),
        };
        Ok(Environment(
            stored.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        ))
    }

    pub fn store_environment(&self, environment: &Environment) -> Result<()> {
        let text = environment
            .0
            .iter()
            .map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy()));
        let text = Zeroizing::new(serde_json::to_string_pretty(&text.collect::<BTreeMap<_, _>>())?);
        self.write_private(KEYS, &text)
    }

    /// The secrets that `setup` saw in its environment and could not cover. Only `status` needs them.
    pub fn uncovered(&self) -> BTreeSet<VariableName> {
        let text = self.read_private(UNCOVERED).ok().flatten();
        text.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }

    pub fn store_uncovered(&self, names: &BTreeSet<VariableName>) -> Result<()> {
        if names.is_empty() {
            self.remove(UNCOVERED)
        } else {
            self.write_private(UNCOVERED, &serde_json::to_string(names)?)
        }
    }

    /// A file to lock while an OAuth refresh token is in use.
    pub fn refresh_lock(&self) -> Result<File> {
        let file = self.open_file(REFRESH_LOCK, File::options().append(true).create(true), PRIVATE);
        file.with_context(|| format!("cannot open {}", self.shown.join(REFRESH_LOCK).display()))
    }

    /// The latest in the line of OAuth refresh tokens that `name` stands for.
    pub fn refresh_token(&self, name: &str) -> Result<Option<Secret>> {
        let name = format!("{name}{REFRESH_ENDING}");
        let token = self.read_private(&name)?.map(|text| Secret::new(&Zeroizing::new(text)));
        token
            .transpose()
            .with_context(|| format!("{} is damaged; remove it", self.shown.join(name).display()))
    }

    pub fn store_refresh_token(&self, name: &str, token: &Secret) -> Result<()> {
        self.write_private(&format!("{name}{REFRESH_ENDING}"), token.expose())
    }

    /// Returns the secret that the placeholders of kept homes follow from.
    pub fn placeholder_key(&self) -> Result<String> {
        if let Some(key) = self.read_private(PLACEHOLDER_KEY)? {
            return Ok(key);
        }
        let key = sys::random_hex::<16>()?;
        self.write_private(PLACEHOLDER_KEY, &key).map(|()| key)
    }

    pub fn read_public(&self, name: &str) -> Result<Option<String>> {
        self.read(name, PUBLIC)
    }

    pub fn write_public(&self, name: &str, text: &str) -> Result<()> {
        self.write(name, text, PUBLIC)
    }

    pub fn read_private(&self, name: &str) -> Result<Option<String>> {
        self.read(name, PRIVATE)
    }

    pub fn write_private(&self, name: &str, text: &str) -> Result<()> {
        self.write(name, text, PRIVATE)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let removed = sys::if_found(fs::remove_file(self.path(name)))?;
        Ok(removed.map_or(Ok(()), |()| self.directory.sync_all())?)
    }

    /// Without that ending.
    pub fn names_ending_in(&self, ending: &str) -> Result<Vec<String>> {
        let names = fs::read_dir(self.path(""))?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<io::Result<Vec<_>>>()?;
        Ok(names
            .iter()
            .filter_map(|name| name.to_str()?.strip_suffix(ending))
            .map(String::from)
            .collect())
    }

    fn open_checked(path: &Path) -> Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let state = Self { directory: File::open(path)?, shown: path.into() };
        state.directory.lock()?;
        // Whoever was writing one held this lock, and so has been killed. It may hold keys.
        for name in state.names_ending_in(sys::UNFINISHED_ENDING)? {
            state.remove(&format!("{name}{}", sys::UNFINISHED_ENDING))?;
        }
        if fs::read_dir(state.path(""))?.next().is_none() {
            fchown(&state.directory, Some(0), Some(0))?;
        }
        // One with other files in it serves another purpose too, so its mode is not ours to change.
        if state.directory.metadata()?.uid() == 0
            && state.names_ending_in("")?.iter().all(|name| is_ours(name))
        {
            state.directory.set_permissions(Permissions::from_mode(0o700))?;
        }
        let found = state.directory.metadata()?;
        ensure!(
            found.uid() == 0 && found.mode() & 0o022 == 0,
            "others than root can write it; name a new directory, or give this one to root with mode 700"
        );
        match state.read("format", PUBLIC)? {
            None => state.write("format", &format!("{FORMAT}\n"), PRIVATE)?,
            Some(format) if format.trim() == FORMAT => {}
            Some(format) => bail!(
                "it has format {:?}, and this egress knows {FORMAT}; upgrade egress",
                format.trim()
            ),
        }
        Ok(state)
    }

    /// Through the open directory, which cannot be swapped for another after it was checked.
    fn path(&self, name: &str) -> PathBuf {
        sys::path_of(&self.directory).join(name)
    }

    /// `mode` is the most that an existing file may allow.
    fn open_file(&self, name: &str, options: &mut OpenOptions, mode: u32) -> io::Result<File> {
        let file = match options
            .mode(mode)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(self.path(name))
        {
            Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {
                return Err(io::Error::other("it is a symlink; put the file itself there"));
            }
            file => file?,
        };
        let found = file.metadata()?;
        if !found.is_file() || found.uid() != 0 || found.mode() & 0o077 & !mode != 0 {
            return Err(io::Error::other(format!(
                "it must be a file of root's; run `chown root` and `chmod {mode:o}` on it"
            )));
        }
        Ok(file)
    }

    fn read(&self, name: &str, mode: u32) -> Result<Option<String>> {
        sys::if_found(
            self.open_file(name, File::options().read(true), mode).and_then(io::read_to_string),
        )
        .with_context(|| format!("cannot read {}", self.shown.join(name).display()))
    }

    fn write(&self, name: &str, text: &str, mode: u32) -> Result<()> {
        sys::write_atomically(&self.path(name), text.as_bytes(), mode)
            .with_context(|| format!("cannot write {}", self.shown.join(name).display()))
    }
}

fn is_ours(name: &str) -> bool {
    [CA_CERTIFICATE, CA_KEY, OLD_CA, "format", USED, LEDGERS_NAME, KEYS, UNCOVERED, REFRESH_LOCK]
        .contains(&name)
        || [ROTATION_NAME, store::JOBS, store::HOMES].contains(&name)
        || [LOG_NAME, MESSAGES, JOURNAL_PREFIX].iter().any(|start| name.starts_with(start))
        || [
            SANDBOX_ENDING,
            SPARE_ENDING,
            DECISIONS_ENDING,
            SEAL_ENDING,
            CLEANUP_ENDING,
            DOCKER_DATA,
            REFRESH_ENDING,
            LEASE_ENDING,
        ]
        .iter()
        .any(|ending| name.ends_with(ending))
}

/// Logs what is left in the journals of supervisors that were killed, or that ended on a full disk.
pub fn recover_records(state_dir: &Path) {
    // Whoever goes on to read the directory says what is wrong with it.
    if let Ok(journals) = Journals::new(state_dir, RUN_DIR.as_ref())
        && let Err(error) = journals.recover()
    {
        sys::warn(format_args!(
            "cannot add what an earlier egress left to the audit log in {}: {error:#}",
            state_dir.display()
        ));
    }
}
