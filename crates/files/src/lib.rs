//! `egress-files`, the process behind a run's files. It prepares what the job is given, keeps the
//! job from leaving anything that the host would run, and carries its git work over.
//!
//! It works in a mount namespace of its own, from which each process 1 takes its mounts.

#![forbid(unsafe_code)]

mod gate;
pub mod git;
mod home;
mod masks;
mod overlay;
mod process;
mod secrets;
mod stage;
pub mod store;
mod tree;
mod view;

pub use gate::Names;
pub use process::main;
pub use tree::Worker;

use self::git::Repository;
use egress_init::Mount;
use egress_kernel::notifications::RefusedSocket;
use egress_sys::{Channel, Ids};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

const OWN_UMASK: rustix::fs::Mode = rustix::fs::Mode::from_raw_mode(0o022);

/// The supervisor's end.
pub type FilesChannel = Channel<Order, Report>;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Comes with the client's socket, which stays open until all is cleared away.
    Prepare(Box<Setup>),
    /// Comes with the seccomp listener of a process 1 in this cgroup, which has mounts of `sources`.
    Serve { cgroup: PathBuf, sources: Vec<PathBuf> },
    /// Only finish what killed runs have left in this state directory.
    Recover(PathBuf),
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Prepared(Prepared),
    RefusedSocket(RefusedSocket),
    /// The last one. It follows when the supervisor has hung up and the job has no process left.
    Finished {
        notes: Vec<String>,
        /// To be said only if the job has failed.
        hints: Vec<String>,
        failure: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Prepared {
    pub mounts: Vec<Mount>,
    /// An empty directory on disk, which ends with the job.
    pub scratch: PathBuf,
    /// A tree's files are stored under another ID than the worker's.
    pub writes_as_another: bool,
}

/// Every path in it has its symlinks resolved.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub sandbox: String,
    pub state_dir: PathBuf,
    pub worker: Worker,
    pub umask: u32,
    pub workspace: PathBuf,
    /// The workspace, and what `--ro` and `--rw` name outside it.
    pub trees: Vec<Tree>,
    /// All that `--rw` names, in the workspace too.
    pub given: Vec<PathBuf>,
    /// The system's directories, and programs outside them.
    pub system: Vec<PathBuf>,
    pub home: Home,
    pub repositories: Vec<Repository>,
    /// Hooks and settings that git is configured to take from the trees.
    pub obeyed: Vec<PathBuf>,
    /// The settings of the repositories that the job works in directly. It gets them without their logins.
    pub git_configs: Vec<PathBuf>,
    /// To be said if the job makes a commit.
    pub on_commit: Vec<String>,
    /// Never to be read, whether or not they exist yet.
    pub hidden: Vec<PathBuf>,
    /// Never to be changed, though they are in a writable tree.
    pub read_only: Vec<PathBuf>,
}

/// A file or directory of the host's that the job sees as it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tree {
    pub path: PathBuf,
    pub is_writable: bool,
}

#[serde_with::serde_as]
#[derive(Serialize, Deserialize)]
pub struct Home {
    /// Where the job finds it. `None` if `$HOME` is in one of the trees.
    pub path: Option<PathBuf>,
    pub is_kept: bool,
    /// Who owns the host's home at that path, if that is not the worker.
    pub owner: Option<Ids>,
    /// Toolchains and caches. The job can change them, but only for itself.
    pub tools: Vec<PathBuf>,
    /// Directories outside the home in which tools expect to write.
    pub empty: Vec<PathBuf>,
    /// Files in the home or in one of those, with their contents.
    #[serde_as(as = "Vec<(_, serde_with::base64::Base64)>")]
    pub settings: Vec<(PathBuf, Vec<u8>)>,
}
