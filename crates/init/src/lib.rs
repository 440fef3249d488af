//! Process 1 of a sandbox: builds the worker's view of the host, starts it, and reports on it.

#![forbid(unsafe_code)]

mod command;
mod input;
mod process;
mod view;

pub use process::main;

use egress_kernel::UserMode;
use egress_sys::{Channel, Environment, Ids};
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

/// For a user who has no home that the sandbox shows.
pub const PRIVATE_HOME: &str = "/run/egress/home";

/// Comes with the network namespace, the namespace that has the mounts, the socket to the client,
/// the three standard streams, and the ways into any cgroups of v1. It holds no secret.
#[serde_with::serde_as]
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub launch: Launch,
    pub environment: Environment,
    pub user: Ids,
    pub user_mode: UserMode,
    /// Like every path here, with symlinks resolved.
    pub workspace: PathBuf,
    pub mounts: Vec<Mount>,
    /// Symlinks, each with its contents.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Read-only directories that have nothing but the mounts beneath them.
    pub ways: Vec<PathBuf>,
    /// Where `/tmp` and its like are kept.
    pub scratch: PathBuf,
    /// Files that the worker sees in place of the host's, with their contents.
    #[serde_as(as = "Vec<(_, serde_with::base64::Base64)>")]
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// A directory in the supervisor's own namespace, and where the worker sees it, read-only.
    pub shown: Option<(PathBuf, PathBuf)>,
    /// The files of a writable tree are stored under another ID than the worker's.
    pub writes_as_another: bool,
    pub shared_memory_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mount {
    /// In the namespace of `egress-files`.
    pub source: PathBuf,
    pub target: PathBuf,
    access: Access,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Access {
    AsItIs,
    ReadOnly,
    /// The job's own directory, in which the places for other mounts are made.
    Own,
}

impl Mount {
    pub fn new(source: PathBuf, target: &Path) -> Self {
        Self { source, target: target.into(), access: Access::AsItIs }
    }

    pub fn read_only(source: PathBuf, target: &Path) -> Self {
        Self { access: Access::ReadOnly, ..Self::new(source, target) }
    }

    pub fn own(source: PathBuf, target: &Path) -> Self {
        Self { access: Access::Own, ..Self::new(source, target) }
    }
}

/// How the client would have started the command.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub umask: u32,
    pub timeout: Option<Duration>,
    /// If there is a terminal: which standard streams are to be the worker's pty.
    pub terminal: Option<[bool; 3]>,
}

/// The supervisor's end. The answer comes with the seccomp listener, or is why there is no sandbox.
pub type SpecChannel = Channel<Spec, Result<(), String>>;

/// The client's end.
pub type ControlChannel = Channel<Control, Event>;

#[derive(Serialize, Deserialize)]
pub enum Control {
    /// Nothing of the worker's runs before this.
    Start {
        in_foreground: bool,
    },
    /// Gives the worker its terminal, and lets it go on.
    Foreground,
    /// The caller's terminal has gone, so the worker's goes too.
    HangUp,
    Signal {
        number: i32,
        to_group: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// Comes with the master side of the pty, if there is one.
    Ready,
    /// The worker used its terminal from the background.
    WantsTerminal,
    Stopped,
    Ended(Exit),
}

#[derive(Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(i32),
    TimedOut,
    /// With the status that a shell would give.
    NotStarted {
        code: u8,
        why: String,
    },
}
