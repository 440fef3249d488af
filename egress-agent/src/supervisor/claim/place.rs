//! A path in a tree that a job could write, and what is there.

use crate::{kernel::mount, sys};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_with::{FromInto, base64::Base64, serde_as};
use std::{
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink},
    path::{Path, PathBuf},
};

/// A larger file counts as unchanged only if its inode has not been touched.
pub const MAX_BYTES: u64 = 4 << 20;

#[serde_as]
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Absent,
    Directory,
    File {
        #[serde_as(as = "Base64")]
        bytes: Vec<u8>,
        mode: u32,
    },
    Link(#[serde_as(as = "FromInto<OsString>")] PathBuf),
    Other {
        inode: u64,
        changed: (i64, i64),
    },
}

/// A name in a directory that is held open, and that no symlink led to.
pub struct Place {
    directory: File,
    pub path: PathBuf,
}

impl Place {
    pub(super) fn open(path: &Path) -> Option<Self> {
        let directory = File::from(mount::locate(path.parent()?).ok()?);
        let path = crate::sys::path_of(&directory).join(path.file_name()?);
        directory.metadata().ok()?.is_dir().then_some(Self { directory, path })
    }

    pub(super) fn read(&self) -> io::Result<Content> {
        Ok(match self.path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Content::Absent,
            Err(error) => return Err(error),
            Ok(found) if found.is_dir() => Content::Directory,
            Ok(found) if found.is_symlink() => Content::Link(fs::read_link(&self.path)?),
            Ok(found) if found.is_file() && found.len() <= MAX_BYTES => {
                let file = File::options()
                    .read(true)
                    .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                    .open(&self.path)?;
                let mut bytes = Vec::new();
                file.take(MAX_BYTES).read_to_end(&mut bytes)?;
                Content::File { bytes, mode: found.mode() & 0o777 }
            }
            Ok(found) => {
                Content::Other { inode: found.ino(), changed: (found.ctime(), found.ctime_nsec()) }
            }
        })
    }

    pub(super) fn replace(&self, now: &Content, wanted: &Content) -> Result<()> {
        if *now != Content::Absent {
            let usual = self.path.with_added_extension("disabled");
            let is_taken = usual.symlink_metadata().is_ok();
            fs::rename(
                &self.path,
                if is_taken {
                    self.path.with_added_extension(format!("{}.disabled", sys::random_hex::<4>()?))
                } else {
                    usual
                },
            )?;
        }
        let owner = self.directory.metadata()?;
        match wanted {
            Content::Absent | Content::Other { .. } => return Ok(()),
            Content::Directory => fs::create_dir(&self.path)?,
            Content::Link(target) => symlink(target, &self.path)?,
            Content::File { bytes, mode } => {
                let mut file =
                    File::options().write(true).create_new(true).mode(0o600).open(&self.path)?;
                file.write_all(bytes)?;
                fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
                return Ok(file.set_permissions(Permissions::from_mode(*mode))?);
            }
        }
        Ok(std::os::unix::fs::lchown(&self.path, Some(owner.uid()), Some(owner.gid()))?)
    }
}
