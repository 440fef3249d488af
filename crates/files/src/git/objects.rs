//! Brings a job's objects to the host as a fetch would: only what is needed, each named anew
//! from its contents, and checked to be complete.
//!
//! git does the work, in a bare directory that has none of the repository's settings or hooks.

use super::{
    directory::GitDir,
    ids::{Hash, ObjectId},
};
use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use egress_sys as sys;
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit};
use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, Read, Seek, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, symlink},
    },
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

/// A job could have made a pack that takes any time or memory to read.
const MAX_TIME: Duration = Duration::from_secs(600);
const MAX_MEMORY: u64 = 4 << 30;
const MAX_HOLE_BYTES: u64 = 1 << 30;
/// Fewer objects than this are stored loose, as git's own `fetch.unpackLimit` has it.
const UNPACK_LIMIT: u32 = 100;
const MAX_OTHER_COMMITS: usize = 100_000;

/// The objects that a git command has.
#[derive(Clone, Copy, PartialEq)]
enum Stores {
    Hosts,
    Jobs,
    Both,
}

pub struct Transfer<'a> {
    pub job: &'a GitDir,
    pub host: &'a GitDir,
    /// The stores that the host's repository borrows from.
    pub borrowed: &'a [PathBuf],
    /// An empty directory or one from an earlier transfer, which the job cannot reach.
    pub scratch: &'a Path,
    pub hash: Hash,
    /// In a partial clone, objects may be missing.
    pub is_partial: bool,
}

/// What is to be brought, with all that it needs.
#[derive(Default)]
pub struct Wanted {
    /// The host must end up with each of these.
    pub required: BTreeSet<ObjectId>,
    /// These are brought if the job has them.
    pub optional: BTreeSet<ObjectId>,
    /// The host has all that these need.
    pub complete: BTreeSet<ObjectId>,
    /// The commits whose parents are left out.
    pub shallow: Vec<u8>,
}

impl Transfer<'_> {
    pub fn bring(&self, Wanted { required, optional, complete, shallow }: &Wanted) -> Result<()> {
        if required.is_subset(complete) && optional.is_subset(complete) {
            return Ok(());
        }
        self.prepare(shallow)?;
        let asked = optional.iter().chain(complete).map(|id| format!("{id}\n"));
        let found = self.git(
            &["cat-file", "--batch-check=%(objectname)"],
            self.input(asked)?,
            Stores::Both,
        )?;
        let found = io::read_to_string(found)?;
        let found = found.lines().filter_map(|line| ObjectId::from_hex(line.as_bytes()));
        let revisions: String = found
            .chain(required.iter().copied())
            .map(|id| if complete.contains(&id) { format!("^{id}\n") } else { format!("{id}\n") })
            .collect();
        let missing = if self.is_partial { "--missing=allow-any" } else { "--missing=error" };
        let packing =
            ["pack-objects", "--revs", "--stdout", "--quiet", "--delta-base-offset", missing];
        let mut pack = self.git(&packing, self.input([&revisions])?, Stores::Both)?;
        let mut header = [0; 12];
        pack.read_exact(&mut header).and_then(|()| pack.rewind())?;
        let [.., a, b, c, d] = header;
        let storing: &[&str] = match u32::from_be_bytes([a, b, c, d]) {
            _ if self.is_partial => &["index-pack", "--stdin", "--promisor"],
            ..UNPACK_LIMIT => &["unpack-objects", "-q"],
            _ => &["index-pack", "--stdin"],
        };
        self.git(storing, pack, Stores::Hosts)?;
        let checking = ["rev-list", "--objects", "--quiet", missing, "--stdin"];
        self.git(&checking, self.input([&revisions])?, Stores::Hosts).map(drop)
    }

    /// Brings the job's commits that nothing refers to, such as a dropped stash, which `git fsck` can find.
    pub fn bring_other_commits(&self, Wanted { complete, shallow, .. }: &Wanted) -> Result<()> {
        if !self.jobs_entries().any(|entry| entry.depth() == 2 && entry.file_name() != "alternates")
        {
            return Ok(());
        }
        self.prepare(shallow)?;
        let listing = [
            "cat-file",
            "--batch-all-objects",
            "--unordered",
            "--batch-check=%(objecttype) %(objectname)",
        ];
        let lines =
            io::BufReader::new(self.git(&listing, self.input([""])?, Stores::Jobs)?).lines();
        let commits = lines
            .map_while(Result::ok)
            .filter_map(|line| Some(format!("{}\n", line.strip_prefix("commit ")?)));
        let asking = ["cat-file", "--batch-check=%(objecttype)"];
        let answers =
            self.git(&asking, self.input(commits.take(MAX_OTHER_COMMITS))?, Stores::Hosts)?;
        // Git names only those that the host lacks.
        let optional: BTreeSet<_> =
            ObjectId::all_in(io::read_to_string(answers)?.as_bytes()).collect();
        self.bring(&Wanted {
            optional,
            complete: complete.clone(),
            shallow: shallow.clone(),
            ..Wanted::default()
        })
    }

    pub fn host_has(&self, id: ObjectId) -> bool {
        let ask =
            || self.git(&["cat-file", "-e", &id.to_string()], self.input([""])?, Stores::Hosts);
        self.prepare(&[]).and_then(|()| ask()).is_ok()
    }

    /// Git LFS names each of its objects by its SHA-256.
    pub fn bring_large_files(&self) -> Result<()> {
        for (name, entry) in self.job.files("lfs/objects") {
            let id = entry.file_name().to_string_lossy();
            let (Some(first), Some(second)) = (id.get(..2), id.get(2..4)) else { continue };
            let directory = self.host.0.join("lfs/objects").join(first).join(second);
            if ObjectId::from_hex(id.as_bytes()).is_none() || directory.join(&*id).exists() {
                continue;
            }
            // A file of any size can be all holes, and Git LFS makes none.
            if entry
                .metadata()
                .is_ok_and(|found| found.len() > found.blocks() * 512 + MAX_HOLE_BYTES)
            {
                continue;
            }
            fs::create_dir_all(&directory)?;
            let mut source =
                File::options().read(true).custom_flags(libc::O_NONBLOCK).open(entry.path())?;
            let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o666);
            let mut copy =
                tempfile::Builder::new().permissions(permissions).tempfile_in(&directory)?;
            let (mut sum, mut buffer) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 20]);
            while let length @ 1.. = source.read(&mut buffer)? {
                sum.update(&buffer[..length]);
                copy.write_all(&buffer[..length])?;
            }
            if sys::hex(sum.finish().as_ref()) == id {
                copy.persist(directory.join(&*id))
                    .with_context(|| format!("cannot store {name:?}"))?;
            }
        }
        Ok(())
    }

    fn prepare(&self, shallow: &[u8]) -> Result<()> {
        // Git would wait for it to be written.
        ensure!(
            self.jobs_entries().all(|entry| !entry.file_type().is_fifo()),
            "the job's objects have a FIFO among them"
        );
        let (bare, incoming) = (self.scratch.join("bare"), self.scratch.join("incoming"));
        if !bare.join("HEAD").exists() {
            let _ = fs::remove_dir_all(&incoming);
            fs::create_dir_all(bare.join("refs")).and(fs::create_dir(&incoming))?;
            // All of the job's store but `info`, where it could name any other to borrow from.
            for part in (0..=u8::MAX).map(|byte| sys::hex(&[byte])).chain(["pack".into()]) {
                symlink(self.job.0.join("objects").join(&part), incoming.join(part))?;
            }
            let format = if self.hash == Hash::Sha256 { "sha256" } else { "sha1" };
            let config = format!(
                "[core]\nrepositoryformatversion = 1\nbare = true\nfsync = objects\nfsyncMethod = batch\n[extensions]\nobjectformat = {format}\n"
            );
            fs::write(bare.join("config"), config)?;
            fs::write(bare.join("HEAD"), "ref: refs/heads/none\n")?;
        }
        let shallow: String = ObjectId::all_in(shallow).map(|id| format!("{id}\n")).collect();
        Ok(fs::write(bare.join("shallow"), shallow)?)
    }

    fn jobs_entries(&self) -> impl Iterator<Item = walkdir::DirEntry> {
        walkdir::WalkDir::new(self.job.0.join("objects")).max_depth(2).into_iter().flatten()
    }

    fn input(&self, lines: impl IntoIterator<Item: AsRef<str>>) -> io::Result<File> {
        let mut file = io::BufWriter::new(tempfile::tempfile_in(self.scratch)?);
        lines.into_iter().try_for_each(|line| file.write_all(line.as_ref().as_bytes()))?;
        let mut file = file.into_inner()?;
        file.rewind().map(|()| file)
    }

    /// Returns its output.
    fn git(&self, arguments: &[&str], input: File, stores: Stores) -> Result<File> {
        let (mut output, mut errors) =
            (tempfile::tempfile_in(self.scratch)?, tempfile::tempfile_in(self.scratch)?);
        let (hosts, jobs) = (self.host.0.join("objects"), self.scratch.join("incoming"));
        let (own, others) = match stores {
            Stores::Hosts => (hosts, self.borrowed.into()),
            Stores::Jobs => (jobs, Vec::new()),
            Stores::Both => (hosts, [self.borrowed, &[jobs]].concat()),
        };
        let mut git = Command::new("git");
        git.args(arguments).current_dir(self.scratch).env_clear();
        git.env("PATH", sys::DEFAULT_SEARCH_PATH)
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_DIR", "bare")
            .env("GIT_OBJECT_DIRECTORY", own)
            .env("GIT_ALTERNATE_OBJECT_DIRECTORIES", std::env::join_paths(others)?);
        git.stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        let mut child = git.spawn().context("cannot run git")?;
        let (pid, memory) = (Pid::from_child(&child), Some(MAX_MEMORY));
        // This fails if it has ended already.
        let _ = process::prlimit(
            Some(pid),
            Resource::Data,
            Rlimit { current: memory, maximum: memory },
        );
        let ended = process::pidfd_open(pid, PidfdFlags::empty())?;
        if sys::wait_readable([ended.as_fd()], Some(MAX_TIME))? == [false] {
            child.kill().and_then(|()| child.wait())?;
            bail!("git {} took over {} seconds", arguments[0], MAX_TIME.as_secs());
        }
        let (status, mut said) = (child.wait()?, Vec::new());
        errors.rewind().and_then(|()| errors.take(1024).read_to_end(&mut said))?;
        ensure!(
            status.success(),
            "git {}: {}",
            arguments[0],
            String::from_utf8_lossy(&said).trim()
        );
        output.rewind()?;
        Ok(output)
    }
}
