//! A subscription's login, which egress shares with the user's own program.
//!
//! The file is the only truth. egress follows what the program writes there, and renews the token only
//! once the program has let its own time for that pass.

use super::{SourceContext, remote};
use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::*;
use egress_config::profile::{LoginFile, Renewal, Setting};
use egress_ipc::{
    Fetched, Secret, Value,
    fetcher::{FetchError, LoginGrant, Task},
};
use egress_sys as sys;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};
use zeroize::Zeroizing;

/// The programs renew a token five minutes before its end, and some take no lock to do so.
const RENEWAL_MARGIN: Duration = Duration::from_secs(120);
/// A program takes a lock that is this old for one whose holder has died. No renewal lasts as long.
const STALE_LOCK_AGE: Duration = Duration::from_secs(60);
const LOCK_WAIT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// Some programs write the file in place, so it is empty for a moment.
const READ_ATTEMPTS: usize = 5;
const MAX_BYTES: u64 = 1 << 20;

/// What egress remembers of its own renewals.
#[derive(Default)]
pub struct Renewer {
    /// The last token that it got, and when half of its life is over.
    latest: Option<(Secret, SystemTime)>,
    /// An answer that could not be written yet, and the refresh token that it replaces.
    unsaved: Option<(Fetched, Secret)>,
}

/// The file's directory, held open so that no path is looked up again.
struct Directory<'l> {
    login: &'l LoginFile,
    handle: File,
    /// The program's locks that egress holds.
    locks: Vec<PathBuf>,
}

impl Renewer {
    pub fn fetch(
        &mut self,
        login: &LoginFile,
        context: &SourceContext,
    ) -> Result<Fetched, FetchError> {
        let gone = |error: anyhow::Error| {
            let is_gone = error.is::<LoggedOut>();
            FetchError::from(with_advice(error, login)).withdrawing(is_gone)
        };
        let mut directory = Directory::open(login).map_err(gone)?;
        let mut current = directory.tokens().map_err(gone)?;
        if self.unsaved.is_none() && !self.is_due(&current) {
            return Ok(current);
        }
        let renewed = self.renew(&mut directory, context);
        current = directory.tokens().map_err(gone)?;
        match renewed {
            // Whoever asks next tries again, and until then this one still serves.
            Err(_) if self.latest.is_none() && current.value.is_valid(SystemTime::now) => {
                Ok(Fetched { refresh_in: Some(RENEWAL_MARGIN / 8), ..current })
            }
            Err(error) => Err(with_advice(error, login).into()),
            Ok(()) => Ok(current),
        }
    }

    fn is_due(&self, current: &Fetched) -> bool {
        let now = SystemTime::now();
        let is_fresh = |(own, half_life): &(Secret, SystemTime)| {
            *own == current.value.secret && now < *half_life
        };
        current.value.expires.is_some_and(|expires| expires <= now + RENEWAL_MARGIN)
            && !self.latest.as_ref().is_some_and(is_fresh)
    }

    fn renew(&mut self, directory: &mut Directory, context: &SourceContext) -> Result<()> {
        directory.lock()?;
        // Whoever had the lock may have done it.
        let current = directory.tokens()?;
        if self.unsaved.is_none() && self.is_due(&current) {
            let Renewal { token_url, client_id, client_secret, json, .. } =
                directory.login.renewal.clone();
            let used = current
                .refresh_token
                .context("its token has run out, and it has no refresh token")?;
            // A server may replace the refresh token, so it is used only if its successor can be kept.
            directory.check_writable()?;
            let grant = LoginGrant {
                url: token_url,
                client_id,
                client_secret,
                is_json: json,
                refresh_token: used.clone(),
            };
            let answer = remote::fetch(Task::RenewLogin(grant), context)
                .map_err(|error| anyhow!(error.message))?;
            let (now, token) = (SystemTime::now(), &answer.value.secret);
            let life = answer
                .value
                .expires
                .or(jwt_expiry(token))
                .and_then(|end| end.duration_since(now).ok());
            self.latest = Some((token.clone(), now + life.unwrap_or(RENEWAL_MARGIN) / 2));
            self.unsaved = Some((answer, used));
        }
        if let Some((answer, used)) = &self.unsaved {
            directory.save(answer, used).context("cannot write the renewed login")?;
        }
        self.unsaved = None;
        Ok(())
    }
}

/// The file is gone, or has no token any more.
#[derive(Debug)]
struct LoggedOut;

impl std::fmt::Display for LoggedOut {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("the user has logged out")
    }
}

impl<'l> Directory<'l> {
    fn open(login: &'l LoginFile) -> Result<Self> {
        let path = login.path.parent().context("it is not a file")?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open =
            || rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
        let opened = sys::if_found(sys::as_user(login.owner, open).map_err(io::Error::from));
        let opened = opened.with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { login, handle: opened.context(LoggedOut)?.into(), locks: Vec::new() })
    }

    fn file(&self) -> PathBuf {
        sys::path_of(&self.handle).join(self.login.path.file_name().unwrap_or_default())
    }

    fn read(&self) -> Result<Setting> {
        let read = || {
            let bytes = sys::as_user(self.login.owner, || {
                egress_files::git::read_file(&self.file(), MAX_BYTES)
            })?;
            let bytes = Zeroizing::new(bytes.context(LoggedOut)?);
            Setting::parse(&self.login.path, &String::from_utf8_lossy(&bytes))
        };
        for _ in 1..READ_ATTEMPTS {
            match read() {
                Ok(settings) => return Ok(settings),
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        }
        read()
    }

    fn tokens(&self) -> Result<Fetched> {
        let (settings, LoginFile { field, renewal, .. }) = (self.read()?, self.login);
        let secret = Secret::new(settings.text(field).context(LoggedOut)?)?;
        let expires = match renewal.expires_at.as_ref().and_then(|field| settings.get(field)) {
            Some(Setting::Plain(time)) => time.as_f64().and_then(|time| since_1970(time / 1000.0)),
            _ => jwt_expiry(&secret),
        };
        let refresh_token = settings.text(&renewal.refresh_token).map(Secret::new).transpose()?;
        Ok(Fetched { refresh_token, ..Fetched::lasting(Value { secret, aws: None, expires }) })
    }

    /// Every field that is not the answer's stays as it is.
    fn save(&self, answer: &Fetched, used: &Secret) -> Result<()> {
        let (mut settings, LoginFile { path, field, renewal, owner, .. }) =
            (self.read()?, self.login);
        // The user has logged in anew meanwhile.
        if settings.text(&renewal.refresh_token) != Some(used.expose()) {
            return Ok(());
        }
        let text = |secret: &Secret| Setting::Text(secret.expose().into());
        let expires = answer.value.expires.or(jwt_expiry(&answer.value.secret));
        let expires = expires.map(jiff::Timestamp::try_from).transpose()?;
        let expires = expires.map_or(serde_json::Value::Null, |time| time.as_millisecond().into());
        for (field, value) in [
            (Some(field), Some(text(&answer.value.secret))),
            (Some(&renewal.refresh_token), answer.refresh_token.as_ref().map(text)),
            (renewal.id_token.as_ref(), answer.id_token.as_ref().map(text)),
            (renewal.expires_at.as_ref(), Some(Setting::Plain(expires))),
            (renewal.renewed_at.as_ref(), Some(Setting::Text(jiff::Timestamp::now().to_string()))),
        ] {
            if let Some((field, value)) = field.zip(value) {
                settings.set(field, value);
            }
        }
        let text = Zeroizing::new(settings.to_text(path)?);
        Ok(sys::as_user(*owner, || sys::write_atomically(&self.file(), text.as_bytes(), 0o600))?)
    }

    fn check_writable(&self) -> Result<()> {
        let made =
            sys::as_user(self.login.owner, || tempfile::tempfile_in(sys::path_of(&self.handle)));
        made.map(drop).context("its directory cannot be written, so it is not renewed")
    }

    /// Runs of egress take turns by the directory itself, since not every program has locks.
    fn lock(&mut self) -> Result<()> {
        let deadline = Instant::now() + LOCK_WAIT;
        let wait_for = |what: &Path, take: &dyn Fn() -> io::Result<bool>| {
            while !take().with_context(|| format!("cannot lock {}", what.display()))? {
                if Instant::now() > deadline {
                    bail!(
                        "another program holds its lock, {}; try again in a minute",
                        what.display()
                    );
                }
                std::thread::sleep(RETRY_INTERVAL);
            }
            Ok(())
        };
        let directory = self.login.path.parent().unwrap_or(&self.login.path);
        wait_for(directory, &|| Ok(self.handle.try_lock().is_ok()))?;
        let own_name = directory.file_name().unwrap_or_default().to_string_lossy();
        for name in &self.login.renewal.locks {
            let name = name.replace("{directory}", &own_name);
            let path = sys::path_of(&self.handle).join(&name);
            wait_for(&directory.join(name), &|| {
                sys::as_user(self.login.owner, || make_lock(&path))
            })?;
            self.locks.push(path);
        }
        Ok(())
    }
}

impl Drop for Directory<'_> {
    fn drop(&mut self) {
        for lock in self.locks.iter().rev() {
            // One that stays goes stale.
            let _ = sys::as_user(self.login.owner, || fs::remove_dir(lock));
        }
    }
}

/// Returns false if another has it.
fn make_lock(path: &Path) -> io::Result<bool> {
    let age = path.symlink_metadata().and_then(|found| found.modified()).map(|time| time.elapsed());
    if matches!(age, Ok(Ok(age)) if age > STALE_LOCK_AGE) {
        sys::if_found(fs::remove_dir(path))?;
    }
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    }
}

fn jwt_expiry(token: &Secret) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.expose().split('.').nth(1)?).ok()?;
    since_1970(serde_json::from_slice::<serde_json::Value>(&claims).ok()?["exp"].as_f64()?)
}

fn since_1970(seconds: f64) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}

fn with_advice(error: anyhow::Error, login: &LoginFile) -> anyhow::Error {
    match &login.how_to_log_in {
        Some(how) => anyhow!("{error:#}; to log in again, {how}"),
        None => error,
    }
}
