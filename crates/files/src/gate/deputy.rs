//! Makes a call on a job's behalf, with no more rights than its caller has.
//!
//! The kernel would read the call's paths a second time, and the job could change them in between.
//! So the gate itself carries out each call that makes, moves or removes a name, on the very names that it judged.

use super::{
    Gate,
    caller::{Caller, Entry, Named},
};
use crate::OWN_UMASK;
use egress_kernel::{
    notifications::{Answer, FileArgument},
    seccomp,
};
use egress_sys::{self as sys, Ids};
use lru::LruCache;

use rustix::{
    fs::{Mode, Stat},
    io::{Errno, Result},
    process::{self, Gid, Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit},
    thread::{self, CapabilitySet},
};
use std::{
    fs::{self, File},
    io::{self, Read},
    num::NonZeroUsize,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

/// Each takes a descriptor.
const REMEMBERED_DOMAINS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// What the root of a user namespace may do to the files whose owners are mapped in it.
const OWNERS_POWERS: CapabilitySet = CapabilitySet::DAC_OVERRIDE.union(CapabilitySet::FOWNER);
/// A name on a file system that may be in memory is charged to egress, and not to the job.
const MAX_CHARGED_BYTES: u64 = 1 << 30;
const NAME_BYTES: u64 = 1024;
const RAMFS: u32 = 0x8584_58f6;

/// The rights of one caller.
pub struct Deputy {
    pub caller: Caller,
    pub ids: Ids,
    groups: Vec<Gid>,
    umask: Mode,
    /// Those of [`OWNERS_POWERS`] that it has in its own user namespace.
    powers: CapabilitySet,
    is_administrator: bool,
    /// The Landlock rules of a sandbox within the job.
    rulesets: Vec<Arc<OwnedFd>>,
}

/// A path in a call.
#[derive(Clone, Copy)]
pub struct Wanted<'n> {
    pub named: &'n Named,
    /// The call follows a symlink at its end.
    pub follows: bool,
    /// The error for a path such as `.` or `/`.
    pub nameless: Errno,
}

/// The Landlock sandboxes that a job has made, whose rules bind its deputy too.
///
/// The kernel does not tell which one a process is in. So each has its own value of the limit on file
/// locks, which Linux ignores, which children inherit, and which no process can raise again.
pub struct Domains {
    by_limit: LruCache<u64, Domain>,
    /// A process whose limit is at least this is in none.
    top: u64,
    last: u64,
}

struct Domain {
    rulesets: Vec<Arc<OwnedFd>>,
    /// The process that made it, and its descriptor of the last ruleset.
    origin: (i32, i32),
    thread: u32,
}

/// A thread's `status` in `/proc`. Parsing all of it would take longer than the call that it is read for.
struct Status(String);

impl Deputy {
    pub fn new(caller: Caller, domains: &mut Domains) -> io::Result<Self> {
        let status = Status::of(caller)?;
        let groups = status.field("Groups").flat_map(str::parse).map(Gid::from_raw).collect();
        let capabilities =
            u64::from_str_radix(status.field("CapEff").next().unwrap_or_default(), 16);
        let capabilities = CapabilitySet::from_bits_retain(capabilities.unwrap_or(0));
        Ok(Self {
            caller,
            ids: status.ids(Status::FOR_FILES)?,
            groups,
            umask: Mode::from_raw_mode(status.number("Umask", 0, 8)?),
            powers: capabilities & OWNERS_POWERS,
            is_administrator: capabilities.contains(CapabilitySet::SYS_ADMIN),
            rulesets: domains.of(caller)?.map_or(Vec::new(), |domain| domain.rulesets.clone()),
        })
    }

    /// Does `work` with the caller's file permissions. Only the power to look into its `/proc` stays.
    pub fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.groups.is_empty() {
            thread::set_thread_groups(&self.groups)?;
        }
        let outcome = sys::as_user(self.ids, || with_only(CapabilitySet::SYS_PTRACE, work));
        if !self.groups.is_empty() {
            thread::set_thread_groups(&[])?;
        }
        outcome
    }

    /// Call it in [`Self::act`]. If `work` is refused, it is tried again with the powers that the
    /// caller has over all of `files`.
    pub fn insist<T>(
        &self,
        files: impl Fn() -> Result<Vec<Stat>>,
        work: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let is_mapped =
            |file: &Stat| self.maps("uid_map", file.st_uid) && self.maps("gid_map", file.st_gid);
        match work() {
            Err(Errno::ACCESS | Errno::PERM)
                if !self.powers.is_empty()
                    && with_only(OWNERS_POWERS, &files)?.iter().all(is_mapped) =>
            {
                with_only(self.powers | CapabilitySet::SYS_PTRACE, work)
            }
            outcome => outcome,
        }
    }

    /// Whether the caller may follow this link of a process in `/proc`, as far as its owner tells.
    pub fn may_inspect(&self, link: &Stat) -> bool {
        link.st_uid == self.ids.uid || !self.powers.is_empty() && self.maps("uid_map", link.st_uid)
    }

    /// In its own user namespace. Landlock lets no process mount.
    pub fn may_mount(&self) -> bool {
        self.is_administrator && self.rulesets.is_empty()
    }

    /// The names that a call is about.
    pub fn find<const N: usize>(&self, names: [Wanted; N]) -> io::Result<[Entry; N]> {
        let find = |Wanted { named, follows, nameless }: Wanted| {
            let entry = self.caller.resolve(named, follows, Some(self))?;
            entry.ok_or(if named.ends_in_name() { Errno::NOENT } else { nameless })
        };
        let entries = self.act(|| names.into_iter().map(find).collect::<Result<Vec<_>>>())?;
        Ok(entries.try_into().map_err(|_| Errno::INVAL)?)
    }

    /// The file that a call is about, as far as the caller can get to it.
    pub fn locate(&self, file: FileArgument) -> Result<OwnedFd> {
        match file {
            FileArgument::Descriptor(number) => self.caller.descriptor(number),
            FileArgument::Path { path, follows } => {
                let named = self.caller.read(path)?;
                self.act(|| self.caller.locate(named, follows, self))
            }
        }
    }

    /// The host's ID for one of the caller's user namespace.
    pub fn on_host(&self, table: &str, id: u32) -> Option<u32> {
        self.ranges(table).into_iter().find_map(|[inside, outside, count]| {
            outside.checked_add(id.checked_sub(inside).filter(|offset| *offset < count)?)
        })
    }

    fn maps(&self, table: &str, id: u32) -> bool {
        let has_it =
            |[_, outside, count]: [u32; 3]| id.checked_sub(outside).is_some_and(|at| at < count);
        self.ranges(table).into_iter().any(has_it)
    }

    /// The lines of its `uid_map` or `gid_map`, as the host reads them.
    fn ranges(&self, table: &str) -> Vec<[u32; 3]> {
        let text = fs::read_to_string(format!("/proc/{}/{table}", self.caller.0));
        let numbers: Vec<_> =
            text.unwrap_or_default().split_whitespace().flat_map(str::parse).collect();
        numbers.as_chunks().0.into()
    }
}

impl Domains {
    pub fn new() -> Self {
        let top = process::getrlimit(Resource::Locks).maximum.unwrap_or(u64::MAX).min(1 << 62);
        Self { by_limit: LruCache::new(REMEMBERED_DOMAINS), top, last: top }
    }

    /// The caller is about to bind itself by the rules at this descriptor.
    pub fn enter(&mut self, caller: Caller, ruleset: i32) -> io::Result<Answer> {
        let status = Status::of(caller)?;
        let origin = (status.number("Tgid", 0, 10)? as i32, ruleset);
        let outer = self.of(caller)?;
        // Some runtimes have each of their threads make the same call.
        let is_repeat = outer.is_some_and(|last| last.origin == origin && last.thread != caller.0);
        if ruleset < 0 || is_repeat {
            return Ok(Answer::Continue);
        }
        let mut rulesets = outer.map_or(Vec::new(), |outer| outer.rulesets.clone());
        let pid = Pid::from_raw(origin.0).ok_or(Errno::SRCH)?;
        let handle = process::pidfd_open(pid, PidfdFlags::empty())?;
        rulesets.push(process::pidfd_getfd(handle, ruleset, PidfdGetfdFlags::empty())?.into());
        // What the kernel is going to refuse must not bind the deputy.
        within(&rulesets, || Ok(())).1?;
        self.last = self.last.checked_sub(1).ok_or(Errno::NOMEM)?;
        let limit = Some(self.last);
        let mark = || {
            // Root may lack the capability for this, which the caller's own user does not need.
            sys::become_user(status.ids(Status::REAL)?)?;
            Ok(process::prlimit(
                Some(pid),
                Resource::Locks,
                Rlimit { current: limit, maximum: limit },
            )?)
        };
        sys::on_own_thread(mark).map_err(|_| Errno::PERM)?;
        self.by_limit.put(self.last, Domain { rulesets, origin, thread: caller.0 });
        Ok(Answer::Continue)
    }

    fn of(&mut self, caller: Caller) -> io::Result<Option<&Domain>> {
        if self.by_limit.is_empty() {
            return Ok(None);
        }
        let limits = fs::read_to_string(format!("/proc/{}/limits", caller.0))?;
        let row = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
        let hard = row.and_then(|row| row.split_whitespace().nth(1)).ok_or(Errno::IO)?;
        match hard.parse().ok().filter(|limit| *limit < self.top) {
            Some(limit) => Ok(Some(self.by_limit.get(&limit).ok_or(Errno::ACCESS)?)),
            None => Ok(None),
        }
    }
}

impl Status {
    /// The places of these among a thread's four IDs.
    const REAL: usize = 0;
    const FOR_FILES: usize = 3;

    fn of(caller: Caller) -> io::Result<Self> {
        let (mut file, mut bytes) =
            (File::open(format!("/proc/{}/status", caller.0))?, vec![0; 4096]);
        // The kernel gives all that there is room for, so one read is nearly always enough.
        match file.read(&mut bytes)? {
            length if length < bytes.len() => bytes.truncate(length),
            _ => _ = file.read_to_end(&mut bytes)?,
        }
        // A thread's name can be any bytes, but its line breaks are escaped.
        Ok(Self(String::from_utf8_lossy(&bytes).into()))
    }

    fn field(&self, name: &str) -> impl Iterator<Item = &str> {
        let line = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.unwrap_or_default().split_ascii_whitespace()
    }

    fn number(&self, name: &str, place: usize, radix: u32) -> Result<u32> {
        self.field(name)
            .nth(place)
            .and_then(|word| u32::from_str_radix(word, radix).ok())
            .ok_or(Errno::SRCH)
    }

    fn ids(&self, place: usize) -> Result<Ids> {
        Ok(Ids { uid: self.number("Uid", place, 10)?, gid: self.number("Gid", place, 10)? })
    }
}

impl Gate {
    /// Carries out `call`, which changes these names. It takes `bytes` beyond those of a name.
    pub(super) fn perform(
        &mut self,
        deputy: &Deputy,
        entries: &[&Entry],
        bytes: Option<usize>,
        call: impl Fn() -> Result<()> + Sync,
    ) -> io::Result<Answer> {
        let target = entries.last().ok_or(Errno::INVAL)?;
        let directory = target.directory.as_fd();
        let kind = rustix::fs::fstatfs(directory)?.f_type as u32;
        let is_overlay = kind == libc::OVERLAYFS_SUPER_MAGIC as u32;
        let may_be_in_memory = is_overlay
            || [libc::TMPFS_MAGIC as u32, libc::CGROUP2_SUPER_MAGIC as u32, RAMFS].contains(&kind);
        let files = || {
            let flags = rustix::fs::AtFlags::SYMLINK_NOFOLLOW;
            let named =
                entries.iter().flat_map(|one| rustix::fs::statat(&one.directory, &one.name, flags));
            entries
                .iter()
                .map(|one| rustix::fs::fstat(&one.directory))
                .chain(named.map(Ok))
                .collect()
        };
        let work = || {
            let umask = (deputy.umask != OWN_UMASK).then(|| process::umask(deputy.umask));
            let outcome = deputy.act(|| deputy.insist(files, &call));
            umask.map(process::umask);
            outcome
        };
        let charge = bytes.filter(|_| may_be_in_memory && !self.is_on_a_tree(directory));
        let charged = self.afford(charge.map_or(0, |bytes| NAME_BYTES + 4 * bytes as u64))?;
        self.secrets.expect(directory, &target.name);
        let outcome = if is_overlay || !deputy.rulesets.is_empty() {
            // An overlay of the job's may store its changes in a tree, so the watch must know the thread.
            let (thread, outcome) = within(&deputy.rulesets, work);
            self.jobs_threads.insert(thread);
            outcome
        } else {
            work()
        };
        if outcome == Err(Errno::ROFS) {
            self.note_read_only(&target.path);
        }
        outcome?;
        self.charged = charged;
        Ok(Answer::Done)
    }

    /// What egress is charged for once it has made something of this size in memory for the job.
    pub(super) fn afford(&mut self, bytes: u64) -> io::Result<u64> {
        if self.charged + bytes > MAX_CHARGED_BYTES {
            self.note("the job has made too many directories and links in memory or on an overlay; have it make them in the workspace or in /tmp".into());
            return Err(Errno::NOSPC.into());
        }
        Ok(self.charged + bytes)
    }

    /// The host has chosen the size of such a file system.
    fn is_on_a_tree(&self, directory: BorrowedFd) -> bool {
        let device = |file: BorrowedFd| rustix::fs::fstat(file).ok().map(|found| found.st_dev);
        self.trees.iter().any(|tree| device(tree.raw.as_fd()) == device(directory))
    }
}

/// Does `work` with just these of root's capabilities.
pub fn with_only<T>(effective: CapabilitySet, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = thread::capabilities(None)?;
    let effective = effective & before.permitted;
    thread::set_capabilities(None, thread::CapabilitySets { effective, ..before })?;
    let outcome = work();
    thread::set_capabilities(None, before).and(outcome)
}

/// Does `work` on a new thread that these rules bind. Also returns that thread's ID.
fn within(
    rulesets: &[Arc<OwnedFd>],
    work: impl FnOnce() -> Result<()> + Send,
) -> (u32, Result<()>) {
    let bound = || {
        let outcome = rulesets.iter().try_for_each(seccomp::obey_landlock).and_then(|()| work());
        (thread::gettid().as_raw_pid() as u32, outcome)
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, bound).ok()?.join().ok()
    })
    .unwrap_or((0, Err(Errno::NOMEM)))
}
