//! The files of a git directory, changed under git's own locks.

use anyhow::{Context, Result, ensure};
use egress_sys as sys;
use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

#[derive(Clone)]
pub struct GitDir(pub PathBuf);

/// Keeps git from changing one file, until it is dropped.
pub struct Lock {
    file: File,
    path: PathBuf,
    target: PathBuf,
    is_committed: bool,
}

/// Another process holds a lock, or has changed the file since it was read.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is being changed by another program")]
pub struct Busy(pub PathBuf);

impl GitDir {
    pub fn at(&self, name: impl AsRef<Path>) -> Self {
        Self(self.0.join(name))
    }

    /// `None` if there is no such file.
    pub fn read(&self, name: impl AsRef<Path>, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let name = name.as_ref();
        read_file(&self.0.join(name), max_bytes).with_context(|| format!("cannot read {name:?}"))
    }

    /// Whether a symlink is on the way to `name`. Those are never followed.
    pub fn is_linked(&self, name: &Path) -> bool {
        name.ancestors().any(|part| part.iter().next().is_some() && self.0.join(part).is_symlink())
    }

    pub fn lock(&self, name: impl AsRef<Path>) -> Result<Lock> {
        let target = self.0.join(&name);
        let path = target.with_added_extension("lock");
        target.parent().map(fs::create_dir_all).transpose()?;
        match File::create_new(&path) {
            Ok(file) => Ok(Lock { file, path, target, is_committed: false }),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Err(Busy(name.as_ref().into()).into())
            }
            Err(error) => Err(error).with_context(|| format!("cannot write {:?}", name.as_ref())),
        }
    }

    /// Replaces or removes a file that still holds `expected`.
    pub fn replace(&self, name: &Path, expected: Option<&[u8]>, new: Option<&[u8]>) -> Result<()> {
        if expected == new {
            return Ok(());
        }
        let lock = self.lock(name)?;
        ensure!(self.read(name, u64::MAX >> 1)?.as_deref() == expected, Busy(name.into()));
        match new {
            Some(bytes) => lock.commit(bytes),
            None => self.remove(name, lock),
        }
    }

    /// The directories that this leaves empty go too, since git takes some of them for a state.
    pub fn remove(&self, name: &Path, lock: Lock) -> Result<()> {
        if lock.target.is_file() {
            fs::remove_file(&lock.target)?;
        }
        drop(lock);
        let is_needed = |parent: &Path| parent.starts_with("refs") && parent.iter().count() <= 2;
        for parent in name.ancestors().skip(1).filter(|parent| parent.iter().next().is_some()) {
            if is_needed(parent) || fs::remove_dir(self.0.join(parent)).is_err() {
                break;
            }
        }
        Ok(())
    }

    pub fn append(&self, name: &Path, bytes: &[u8]) -> io::Result<()> {
        let path = self.0.join(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        File::options().append(true).create(true).open(path)?.write_all(bytes)
    }

    /// The files at and beneath `name`, but for locks.
    pub fn files<N: AsRef<Path>>(
        &self,
        name: N,
    ) -> impl Iterator<Item = (PathBuf, walkdir::DirEntry)> + use<'_, N> {
        let entries = walkdir::WalkDir::new(self.0.join(name)).follow_root_links(false);
        entries.into_iter().flatten().filter_map(|entry| {
            let name = entry.path().strip_prefix(&self.0).ok()?.to_owned();
            let is_lock = name.extension().is_some_and(|ending| ending == "lock");
            (entry.file_type().is_file() && !is_lock).then_some((name, entry))
        })
    }
}

impl Lock {
    pub fn commit(self, bytes: &[u8]) -> Result<()> {
        self.commit_as_of(bytes, SystemTime::now())
    }

    pub fn commit_as_of(mut self, bytes: &[u8], modified: SystemTime) -> Result<()> {
        self.file.write_all(bytes)?;
        self.file.set_modified(modified)?;
        // A branch's directory stays behind when the last branch in it goes.
        let _ = fs::remove_dir(&self.target);
        fs::rename(&self.path, &self.target)?;
        self.is_committed = true;
        Ok(())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A job may have put anything there, so this neither waits for a pipe nor follows a symlink.
pub fn read_file(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let file = match File::options().read(true).custom_flags(flags).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => None,
        opened => sys::if_found(opened)?,
    };
    let Some(file) = file.filter(|file| file.metadata().is_ok_and(|found| found.is_file())) else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    if file.metadata()?.len() > max_bytes
        || file.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes
    {
        return Err(io::Error::other(format!("it is over {} KiB", max_bytes >> 10)));
    }
    Ok(Some(bytes))
}
