//! Reports of new names and written files on a whole file system, and the handles that they use.

#![expect(unsafe_code, reason = "nix has neither file handles nor the reports that carry them")]

use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use std::{
    ffi::{CStr, OsStr, OsString},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
};

const HANDLE_HEADER_BYTES: usize = 8;
/// The event's own fields, the header of its one record, and the file system's ID.
const HANDLE_OFFSET: usize = size_of::<libc::fanotify_event_metadata>() + 4 + 8;

/// Names a directory, wherever it is mounted or moved. The bytes are a whole `struct file_handle`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FileHandle(Vec<u8>);

/// Reads as readable when it has a [`Change`].
pub struct Changes(Fanotify);

pub struct Change {
    pub directory: FileHandle,
    pub name: OsString,
    pub thread: u32,
    pub is_new_name: bool,
    pub is_moved_directory: bool,
}

impl FileHandle {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let capacity = libc::MAX_HANDLE_SZ as usize;
        let mut bytes = vec![0; HANDLE_HEADER_BYTES + capacity];
        bytes[..4].copy_from_slice(&(capacity as u32).to_ne_bytes());
        let mut mount: libc::c_int = 0;
        // SAFETY: the kernel writes one integer, and no more than the header says there is room for.
        nix::errno::Errno::result(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                file.as_fd().as_raw_fd(),
                c"".as_ptr(),
                bytes.as_mut_ptr(),
                &raw mut mount,
                libc::AT_EMPTY_PATH,
            )
        })?;
        Self::split(&bytes).map(|(handle, _)| handle).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Finds it in the mount that `mount` is open in.
    pub fn open(&self, mount: impl AsFd) -> io::Result<OwnedFd> {
        let (mount, flags) = (mount.as_fd().as_raw_fd(), libc::O_PATH | libc::O_CLOEXEC);
        // SAFETY: the kernel reads as many bytes as the header states, which `split` has checked.
        // What it returns is a new descriptor.
        unsafe {
            let opened = libc::syscall(libc::SYS_open_by_handle_at, mount, self.0.as_ptr(), flags);
            Ok(OwnedFd::from_raw_fd(nix::errno::Errno::result(opened)? as libc::c_int))
        }
    }

    fn split(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let length = u32::from_ne_bytes(*bytes.first_chunk()?) as usize;
        let (handle, rest) = bytes.split_at_checked(HANDLE_HEADER_BYTES + length)?;
        Some((Self(handle.into()), rest))
    }
}

impl Changes {
    pub fn new() -> io::Result<Self> {
        let flags = InitFlags::FAN_CLOEXEC
            | InitFlags::FAN_NONBLOCK
            // A job could hide one change behind a flood of others.
            | InitFlags::FAN_UNLIMITED_QUEUE
            | InitFlags::FAN_REPORT_TID
            | InitFlags::from_bits_retain(libc::FAN_REPORT_DFID_NAME);
        Ok(Self(Fanotify::init(flags, EventFFlags::O_RDONLY)?))
    }

    /// Overlays, Btrfs subvolumes and some others cannot be watched.
    pub fn watch_file_system(&self, directory: impl AsFd) -> io::Result<()> {
        let events = MaskFlags::FAN_CREATE
            | MaskFlags::FAN_MOVED_TO
            | MaskFlags::FAN_CLOSE_WRITE
            | MaskFlags::FAN_ONDIR;
        let flags = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_FILESYSTEM;
        Ok(self.0.mark(flags, events, directory, Some("."))?)
    }

    /// Some of those that are waiting, or none if there are no more.
    pub fn read(&self) -> Vec<Change> {
        let mut buffer = [0; 32 << 10];
        let length = rustix::io::read(self, &mut buffer).unwrap_or(0);
        let (mut rest, mut changes) = (&buffer[..length], Vec::new());
        while let Some(length) = rest.first_chunk().map(|length| u32::from_ne_bytes(*length))
            && let Some((event, later)) = rest.split_at_checked(length.max(1) as usize)
        {
            changes.extend(parse(event));
            rest = later;
        }
        changes
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn parse(event: &[u8]) -> Option<Change> {
    use libc::fanotify_event_metadata as Fields;
    let mask = u64::from_ne_bytes(*event.get(std::mem::offset_of!(Fields, mask)..)?.first_chunk()?);
    let thread = event.get(std::mem::offset_of!(Fields, pid)..)?.first_chunk()?;
    let (directory, name) = FileHandle::split(event.get(HANDLE_OFFSET..)?)?;
    Some(Change {
        directory,
        name: OsStr::from_bytes(CStr::from_bytes_until_nul(name).ok()?.to_bytes()).into(),
        thread: u32::from_ne_bytes(*thread),
        is_new_name: mask & (libc::FAN_CREATE | libc::FAN_MOVED_TO) != 0,
        is_moved_directory: mask & libc::FAN_MOVED_TO != 0 && mask & libc::FAN_ONDIR != 0,
    })
}
