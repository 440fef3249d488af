//! Reports of new names and of opened and written files on a whole file system, and the handles that they use.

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

const MAX_EVENT_BYTES: usize = 512;
const HANDLE_HEADER_BYTES: usize = 8;
/// The event's own fields, the header of its one record, and the file system's ID.
const HANDLE_OFFSET: usize = size_of::<libc::fanotify_event_metadata>() + 4 + 8;

/// Names a directory, wherever it is mounted or moved. The bytes are a whole `struct file_handle`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FileHandle(Vec<u8>);

/// Reads as readable when it has a [`Change`].
pub struct Changes {
    group: Fanotify,
    has_handles: bool,
}

pub struct Batch {
    pub changes: Vec<Change>,
    /// No more were waiting.
    pub is_last: bool,
}

pub struct Change {
    pub subject: Subject,
    pub thread: u32,
    pub is_new_name: bool,
    /// The kernel does not say whether it was opened for writing.
    pub is_opened: bool,
    pub is_written: bool,
    pub is_moved_directory: bool,
}

pub enum Subject {
    Name { directory: FileHandle, name: OsString },
    File(OwnedFd),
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
    /// It reports names, on the file systems that have handles.
    pub fn of_names() -> io::Result<Self> {
        Self::new(InitFlags::from_bits_retain(libc::FAN_REPORT_DFID_NAME))
    }

    /// It reports only files that are opened or written, but on every file system.
    pub fn of_files() -> io::Result<Self> {
        Self::new(InitFlags::empty())
    }

    fn new(reports: InitFlags) -> io::Result<Self> {
        let flags = InitFlags::FAN_CLOEXEC
            | InitFlags::FAN_NONBLOCK
            // A job could hide one change behind a flood of others.
            | InitFlags::FAN_UNLIMITED_QUEUE
            | InitFlags::FAN_REPORT_TID;
        let opening = EventFFlags::O_RDONLY | EventFFlags::O_NONBLOCK | EventFFlags::O_CLOEXEC;
        Ok(Self {
            group: Fanotify::init(flags | reports, opening)?,
            has_handles: !reports.is_empty(),
        })
    }

    pub fn watch_file_system(&self, directory: impl AsFd) -> io::Result<()> {
        let more = if self.has_handles {
            MaskFlags::FAN_CREATE | MaskFlags::FAN_MOVED_TO | MaskFlags::FAN_ONDIR
        } else {
            MaskFlags::FAN_MODIFY
        };
        let events = MaskFlags::FAN_OPEN | MaskFlags::FAN_CLOSE_WRITE | more;
        let flags = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_FILESYSTEM;
        Ok(self.group.mark(flags, events, directory, Some("."))?)
    }

    /// Spares the host the reports of what is opened in `directory`, while that is in the kernel's cache.
    pub fn ignore_opens(&self, directory: impl AsFd) -> io::Result<()> {
        let flags = libc::FAN_MARK_ADD | libc::FAN_MARK_IGNORE_SURV | libc::FAN_MARK_EVICTABLE;
        let events = MaskFlags::FAN_OPEN | MaskFlags::FAN_EVENT_ON_CHILD | MaskFlags::FAN_ONDIR;
        Ok(self.group.mark(MarkFlags::from_bits_retain(flags), events, directory, Some("."))?)
    }

    pub fn ignore_nothing(&self) -> io::Result<()> {
        let flush = MarkFlags::FAN_MARK_FLUSH;
        Ok(self.group.mark(flush, MaskFlags::empty(), rustix::fs::CWD, Some("/"))?)
    }

    pub fn read(&self) -> Batch {
        let mut buffer = [0; 32 << 10];
        // Each report of a file takes a descriptor.
        let room = if self.has_handles { buffer.len() } else { 4 << 10 };
        let (length, is_last) = match rustix::io::read(self, &mut buffer[..room]) {
            Ok(length) => (length, length + MAX_EVENT_BYTES < room),
            // Any other error is about the file of one report.
            Err(errno) => (0, errno == rustix::io::Errno::AGAIN),
        };
        let (mut rest, mut changes) = (&buffer[..length], Vec::new());
        while let Some(length) = rest.first_chunk().map(|length| u32::from_ne_bytes(*length))
            && let Some((event, later)) = rest.split_at_checked(length.max(1) as usize)
        {
            changes.extend(parse(event));
            rest = later;
        }
        Batch { changes, is_last }
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.group.as_fd()
    }
}

/// Whether any process has this regular file open or mapped for writing. It asks for a lease, which
/// the kernel then refuses. A network file system refuses for other reasons too, and cannot tell.
pub fn has_writer(file: impl AsFd) -> bool {
    const SET_SIGNAL: libc::c_int = 10;
    const REMOTE: [u32; 3] = [0x6969, 0xfe53_4d42, 0xff53_4d42];
    let is_local =
        rustix::fs::fstatfs(&file).is_ok_and(|found| !REMOTE.contains(&(found.f_type as u32)));
    // SAFETY: these commands take an integer.
    let control = |command, value: libc::c_int| unsafe {
        libc::fcntl(file.as_fd().as_raw_fd(), command, value)
    };
    // A writer who comes meanwhile causes a signal, and this one is ignored by default.
    control(SET_SIGNAL, libc::SIGURG);
    is_local
        && nix::errno::Errno::result(control(libc::F_SETLEASE, libc::F_RDLCK))
            == Err(nix::errno::Errno::EAGAIN)
}

fn parse(event: &[u8]) -> Option<Change> {
    use libc::fanotify_event_metadata as Fields;
    let mask = u64::from_ne_bytes(*event.get(std::mem::offset_of!(Fields, mask)..)?.first_chunk()?);
    let thread = event.get(std::mem::offset_of!(Fields, pid)..)?.first_chunk()?;
    let file = event.get(std::mem::offset_of!(Fields, fd)..)?.first_chunk()?;
    let subject = match i32::from_ne_bytes(*file) {
        // SAFETY: the kernel has opened it for this report, which is parsed once.
        file @ 0.. => Subject::File(unsafe { OwnedFd::from_raw_fd(file) }),
        _ => {
            let (directory, name) = FileHandle::split(event.get(HANDLE_OFFSET..)?)?;
            let name = CStr::from_bytes_until_nul(name).ok()?.to_bytes();
            Subject::Name { directory, name: OsStr::from_bytes(name).into() }
        }
    };
    Some(Change {
        subject,
        is_opened: mask & libc::FAN_OPEN != 0,
        is_written: mask & (libc::FAN_MODIFY | libc::FAN_CLOSE_WRITE) != 0,
        thread: u32::from_ne_bytes(*thread),
        is_new_name: mask & (libc::FAN_CREATE | libc::FAN_MOVED_TO) != 0,
        is_moved_directory: mask & libc::FAN_MOVED_TO != 0 && mask & libc::FAN_ONDIR != 0,
    })
}
