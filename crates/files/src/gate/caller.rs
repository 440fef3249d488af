//! Finds what a path in a stopped call leads to, as the caller would.

use super::deputy::{self, Deputy};
use egress_kernel::{mount, notifications::PathArgument};
use egress_sys as sys;
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use rustix::{
    fs::{self, AtFlags, Mode, OFlags, ResolveFlags},
    io::{Errno, Result},
    thread::CapabilitySet,
};
use std::{
    ffi::{OsStr, OsString},
    io::IoSliceMut,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::{Path, PathBuf},
};

const PAGE_BYTES: usize = 4096;
/// The kernel's own limits.
const MAX_PATH_BYTES: usize = 4096;
const MAX_SYMLINKS: usize = 40;
const FILE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const DIRECTORY: OFlags = FILE.union(OFlags::DIRECTORY);

/// A thread that waits for its answer.
#[derive(Clone, Copy)]
pub struct Caller(pub u32);

/// A name in a directory, whether or not there is such a file.
pub struct Entry {
    pub caller: Caller,
    pub directory: OwnedFd,
    pub name: OsString,
    /// All of it, as the caller's mounts have it.
    pub path: PathBuf,
    /// If a link in `/proc` led to it: the file that the caller already has open.
    pub reopened: Option<OwnedFd>,
    /// A `/` followed the name, which the kernel then takes only for a directory's.
    has_slash: bool,
}

/// A path as the caller wrote it.
pub struct Named {
    directory: libc::c_int,
    pub text: PathBuf,
    /// Its directory stands for `/`, as `openat2` can ask.
    pub is_rooted: bool,
}

impl Entry {
    /// Its name, for a call that is made on the caller's behalf.
    pub fn as_written(&self) -> PathBuf {
        if self.has_slash { Path::new(&self.name).join("") } else { self.name.clone().into() }
    }

    /// A path by which this process gets to it.
    pub fn reachable(&self) -> PathBuf {
        sys::path_of(&self.directory).join(&self.name)
    }

    pub fn is_directory(&self) -> bool {
        self.reachable().symlink_metadata().is_ok_and(|found| found.is_dir())
    }

    pub fn is_mount_point(&self) -> bool {
        mount::is_mount_point(&self.directory, &self.name)
    }

    pub fn has_reopened(&self, file: impl AsFd) -> bool {
        self.reopened.as_ref().is_some_and(|own| identity(own).ok() == identity(file).ok())
    }
}

impl Named {
    pub fn ends_in_name(&self) -> bool {
        self.text.as_os_str().is_empty() || split(&self.text).is_some()
    }

    /// In some calls, an empty path stands for the descriptor's own file.
    pub fn or_descriptor(self) -> (Self, bool) {
        if self.text.as_os_str().is_empty() && self.directory >= 0 {
            (Self { text: format!("/proc/self/fd/{}", self.directory).into(), ..self }, true)
        } else {
            (self, false)
        }
    }
}

impl Caller {
    pub fn read(self, PathArgument { directory, address }: PathArgument) -> Result<Named> {
        Ok(Named { directory, text: self.read_text(address)?, is_rooted: false })
    }

    pub fn read_text(self, address: u64) -> Result<PathBuf> {
        let mut text = Vec::new();
        while text.len() < MAX_PATH_BYTES {
            // The next page may not be mapped.
            let base = (address as usize).wrapping_add(text.len());
            let mut buffer = [0; 256];
            let read =
                self.read_bytes(base, &mut buffer[..(PAGE_BYTES - base % PAGE_BYTES).min(256)])?;
            let end = memchr::memchr(0, read);
            text.extend(&read[..end.unwrap_or(read.len())]);
            if end.is_some() {
                return Ok(OsString::from_vec(text).into());
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    /// The fields of an `open_how`.
    pub fn read_numbers(self, address: u64) -> Result<[u64; 3]> {
        let mut fields = [[0; 8]; 3];
        self.read_bytes(address as usize, fields.as_flattened_mut())?;
        Ok(fields.map(u64::from_ne_bytes))
    }

    /// `None` for an address that is no path.
    pub fn read_socket_path(self, address: u64, length: u32) -> Result<Option<Named>> {
        let mut buffer = [0; size_of::<libc::sockaddr_un>()];
        let Some(wanted) = buffer.get_mut(..length as usize).filter(|wanted| !wanted.is_empty())
        else {
            return Ok(None);
        };
        let family = (libc::AF_UNIX as libc::sa_family_t).to_ne_bytes();
        let path = self.read_bytes(address as usize, wanted)?.strip_prefix(&family);
        let path = path
            .and_then(|path| path.split(|byte| *byte == 0).next())
            .filter(|path| !path.is_empty());
        Ok(path.map(|path| Named {
            directory: libc::AT_FDCWD,
            text: OsStr::from_bytes(path).into(),
            is_rooted: false,
        }))
    }

    pub fn read_bytes(self, base: usize, buffer: &mut [u8]) -> Result<&[u8]> {
        let remote = RemoteIoVec { base, len: buffer.len() };
        let read = process_vm_readv(
            Pid::from_raw(self.0 as i32),
            &mut [IoSliceMut::new(buffer)],
            &[remote],
        );
        if read == Ok(buffer.len()) { Ok(buffer) } else { Err(Errno::FAULT) }
    }

    /// `None` for a path such as `.` or `a/..`, which can neither make nor remove a name, and for one
    /// that leads to no file on a disk.
    /// `follows` says whether the call follows a symlink at the end. In [`Deputy::act`], pass that deputy.
    pub fn resolve(
        self,
        Named { directory, text, is_rooted }: &Named,
        follows: bool,
        deputy: Option<&Deputy>,
    ) -> Result<Option<Entry>> {
        if text.as_os_str().is_empty() {
            return Ok(None);
        }
        let start = match *directory {
            _ if text.is_absolute() && !is_rooted => self.open("root")?,
            libc::AT_FDCWD => self.open("cwd")?,
            number => self.open(&format!("fd/{number}")).map_err(missing_descriptor)?,
        };
        let root = is_rooted.then(|| rustix::io::fcntl_dupfd_cloexec(&start, 0)).transpose()?;
        let (mut walk, mut text) = (
            Walk { caller: self, at: start, root, links: 0, depth_in_proc: None, deputy },
            text.clone(),
        );
        let mut reopened = None;
        loop {
            let (parent, name) = split(&text).unzip();
            match walk.enter(parent.unwrap_or(&text)) {
                // Much of it looks different from the caller's namespaces.
                Err(_) if walk.is_in_proc() => return Ok(None),
                // It was opened outside the sandbox, as a standard stream is.
                Err(_) if reopened.is_some() => return Ok(None),
                entered => entered?,
            }
            let Some(name) = name else { return Ok(None) };
            let Some(target) = follows.then(|| walk.read_link(name).ok()).flatten() else {
                // One that is too deep to have a path is judged by its name.
                let path =
                    std::fs::read_link(sys::path_of(&walk.at)).unwrap_or_default().join(name);
                let has_slash = text.as_os_str().as_bytes().ends_with(b"/");
                let (name, directory) = (name.into(), walk.at);
                return Ok(Some(Entry {
                    caller: self,
                    path,
                    name,
                    directory,
                    reopened,
                    has_slash,
                }));
            };
            if walk.is_in_proc() {
                reopened = walk.jump(name, FILE).ok();
            }
            text = walk.follow(target)?;
        }
    }

    /// The very file that `named` leads to. Call it in [`Deputy::act`].
    pub fn locate(self, mut named: Named, follows: bool, deputy: &Deputy) -> Result<OwnedFd> {
        let is_directory =
            !named.ends_in_name() || named.text.as_os_str().as_bytes().ends_with(b"/");
        if is_directory {
            named.text.push("any");
        }
        let entry = self.resolve(&named, follows && !is_directory, Some(deputy))?;
        let Entry { directory, name, reopened, .. } = entry.ok_or(Errno::NOENT)?;
        let open = || fs::openat(&directory, &name, FILE | OFlags::NOFOLLOW, Mode::empty());
        match reopened {
            _ if is_directory => Ok(directory),
            Some(file) => Ok(file),
            None => deputy.insist(|| Ok(vec![fs::fstat(&directory)?]), open),
        }
    }

    /// What it has open under this number.
    pub fn descriptor(self, number: libc::c_int) -> Result<OwnedFd> {
        self.open_as(&format!("fd/{number}"), FILE).map_err(missing_descriptor)
    }

    pub fn namespace(self, kind: &str) -> std::io::Result<std::fs::File> {
        std::fs::File::open(format!("/proc/{}/ns/{kind}", self.0))
    }

    fn open(self, link: &str) -> Result<OwnedFd> {
        self.open_as(link, DIRECTORY)
    }

    fn open_as(self, link: &str, flags: OFlags) -> Result<OwnedFd> {
        let open = || fs::open(format!("/proc/{}/{link}", self.0), flags, Mode::empty());
        match open() {
            // Only root and the caller itself can look into one that has forbidden dumps.
            Err(Errno::ACCESS) => deputy::with_only(CapabilitySet::all(), open),
            opened => opened,
        }
    }
}

struct Walk<'a> {
    deputy: Option<&'a Deputy>,
    caller: Caller,
    at: OwnedFd,
    /// What stands for `/`, if not the caller's own root.
    root: Option<OwnedFd>,
    links: usize,
    /// How far it is beneath this process's own view of the caller's `/proc/self`.
    depth_in_proc: Option<usize>,
}

impl Walk<'_> {
    /// A `/` at the start has been dealt with.
    fn enter(&mut self, path: &Path) -> Result<()> {
        let path = path.strip_prefix("/").unwrap_or(path);
        if path.as_os_str().is_empty() {
            return Ok(());
        }
        let plainly = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
        match fs::openat2(&self.at, path, DIRECTORY, Mode::empty(), plainly) {
            Err(Errno::LOOP | Errno::XDEV | Errno::AGAIN | Errno::NOENT | Errno::ACCESS) => {
                path.iter().try_for_each(|part| self.step(part))
            }
            opened => opened.map(|opened| self.at = opened),
        }
    }

    fn step(&mut self, part: &OsStr) -> Result<()> {
        if part == ".."
            && (self.depth_in_proc == Some(0) || identity(&self.at)? == identity(self.root()?)?)
        {
            return Ok(());
        }
        // These two would stand for this process, and not for the caller.
        if (part == "self" || part == "thread-self") && self.is_in_proc() {
            (self.at, self.depth_in_proc) = (self.caller.open("")?, Some(0));
            return Ok(());
        }
        if let Ok(target) = self.read_link(part) {
            // Such a link leads to the very directory, even if a mount has covered its path since.
            if target.as_bytes().starts_with(b"/") && self.is_in_proc() {
                (self.at, self.depth_in_proc) = (self.jump(part, DIRECTORY)?, None);
                return Ok(());
            }
            let target = self.follow(target)?;
            return self.enter(&target);
        }
        self.at = self
            .search(|| fs::openat(&self.at, part, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()))?;
        self.depth_in_proc = self.depth_in_proc.map(|depth| match part.as_bytes() {
            b".." => depth - 1,
            b"." => depth,
            _ => depth + 1,
        });
        Ok(())
    }

    fn root(&self) -> Result<OwnedFd> {
        self.root.as_ref().map_or_else(
            || self.caller.open("root"),
            |root| rustix::io::fcntl_dupfd_cloexec(root, 0),
        )
    }

    fn read_link(&self, name: &OsStr) -> Result<std::ffi::CString> {
        self.search(|| fs::readlinkat(&self.at, name, Vec::new()))
    }

    /// Follows a link in `/proc`, which leads to a file that a process has open.
    fn jump(&self, name: &OsStr, flags: OFlags) -> Result<OwnedFd> {
        let link = self.search(|| fs::statat(&self.at, name, AtFlags::SYMLINK_NOFOLLOW))?;
        if self.depth_in_proc.is_none() && self.deputy.is_some_and(|one| !one.may_inspect(&link)) {
            return Err(Errno::ACCESS);
        }
        self.search(|| fs::openat(&self.at, name, flags, Mode::empty()))
    }

    /// Does `work`, which looks up one name in the current directory.
    fn search<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        match self.deputy {
            Some(deputy) => deputy.insist(|| Ok(vec![fs::fstat(&self.at)?]), work),
            None => work(),
        }
    }

    fn is_in_proc(&self) -> bool {
        fs::fstatfs(&self.at).is_ok_and(|found| found.f_type == fs::PROC_SUPER_MAGIC)
    }

    fn follow(&mut self, target: std::ffi::CString) -> Result<PathBuf> {
        self.links += 1;
        if self.links > MAX_SYMLINKS {
            return Err(Errno::LOOP);
        }
        let target = PathBuf::from(OsString::from_vec(target.into_bytes()));
        if target.is_absolute() {
            (self.at, self.depth_in_proc) = (self.root()?, None);
        }
        Ok(target)
    }
}

fn missing_descriptor(errno: Errno) -> Errno {
    if errno == Errno::NOENT { Errno::BADF } else { errno }
}

/// The device and the inode.
pub fn identity(file: impl AsFd) -> Result<(u64, u64)> {
    fs::fstat(file).map(|found| (found.st_dev, found.st_ino))
}

/// Unlike [`Path::file_name`], it does not take `a/.` for `a`.
fn split(path: &Path) -> Option<(&Path, &OsStr)> {
    let bytes = path.as_os_str().as_bytes();
    let bytes = &bytes[..bytes.iter().rposition(|byte| *byte != b'/')? + 1];
    let (parent, name) = bytes.split_at(memchr::memrchr(b'/', bytes).map_or(0, |slash| slash + 1));
    (!matches!(name, b"." | b".."))
        .then(|| (Path::new(OsStr::from_bytes(parent)), OsStr::from_bytes(name)))
}
