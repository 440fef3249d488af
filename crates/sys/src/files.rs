//! Reading and writing files.

use anyhow::{Context, Result, anyhow, bail, ensure};
use std::{
    fs::{File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};
use zeroize::Zeroizing;

/// Of a file that [`write_atomically`] has not yet put in its place.
pub const UNFINISHED_ENDING: &str = ".egress-unfinished";

/// The file system of the pipes that have no name.
const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

pub fn allow_many_files() -> io::Result<()> {
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    Ok(rustix::process::setrlimit(rustix::process::Resource::Nofile, files)?)
}

/// A text file that a person saved, without its byte order mark. Anything but a regular file is
/// refused, since reading a FIFO or a device may never end.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let file = open_at_once(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file; put the text in one");
    text_of(file, max_bytes)
}

/// The same, but it may also be a stream that the caller provides, such as `<(command)` or
/// `/dev/stdin`. A FIFO with a name is refused, since nothing may ever write to it.
pub fn read_text_or_stream(path: &Path, max_bytes: u64) -> Result<String> {
    let file = open_at_once(path)?;
    ensure!(
        !file.metadata()?.file_type().is_fifo()
            || rustix::fs::fstatfs(&file)?.f_type == PIPEFS_MAGIC,
        "it is a FIFO; put the text in a regular file"
    );
    rustix::io::ioctl_fionbio(&file, false)?;
    text_of(file, max_bytes)
}

/// A plain `open` of a FIFO waits for a writer.
fn open_at_once(path: &Path) -> Result<File> {
    match File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {
            bail!("it is not a regular file; put the text in one")
        }
        file => Ok(file?),
    }
}

fn text_of(file: File, max_bytes: u64) -> Result<String> {
    // With room for all of it, no copy of a key is left behind as the buffer grows.
    let room = file.metadata()?.len().min(max_bytes) as usize + 1;
    let mut bytes = Zeroizing::new(Vec::with_capacity(room));
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "it is larger than the limit of {} KiB",
        max_bytes >> 10
    );
    let text =
        str::from_utf8(&bytes).map_err(|_| anyhow!("it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).into())
}

/// Whole or not at all, with its final mode from the first byte, and never through a symlink.
pub fn write_atomically(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut file = tempfile::Builder::new()
        .suffix(UNFINISHED_ENDING)
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(directory)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(directory)?.sync_all()
}

/// For all to read, with the directories above it.
pub fn write_public(path: &Path, contents: &[u8]) -> Result<()> {
    (path.parent().map_or(Ok(()), std::fs::create_dir_all))
        .and_then(|()| write_atomically(path, contents, 0o644))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// It leads to the very file, for as long as that stays open.
pub fn path_of(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Turns a missing file into `None`.
pub fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
