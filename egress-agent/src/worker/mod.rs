//! Process 1 of a sandbox: builds the worker's view of the host, starts it, and reports on it.

mod command;
mod guard;
mod home;
mod init;
mod input;
mod rank;
pub mod relay;
mod tree;
mod view;

pub use init::main;

use crate::sys::{Channel, Environment, Ids};
use serde::{Deserialize, Serialize};
use std::{ffi::OsString, path::PathBuf};

/// Each is an empty file system of the sandbox's own, with this mode.
pub const PRIVATE_DIRECTORIES: [(&str, u32); 5] = [
    ("/run", 0o755),
    ("/var/run", 0o755),
    ("/tmp", 0o1777),
    ("/var/tmp", 0o1777),
    ("/dev/shm", 0o1777),
];

/// For a user who has no home that the sandbox shows.
pub const PRIVATE_HOME: &str = "/run/egress/home";

/// Comes with the network namespace, the socket to the client, and the three standard streams.
/// It holds no secret.
#[serde_with::serde_as]
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub launch: Launch,
    pub environment: Environment,
    pub user: Ids,
    pub rank: Rank,
    /// If `user` is the one who ran `egress`: all the groups that they have outside.
    pub callers_groups: Option<Vec<u32>>,
    /// Like every path here, with symlinks resolved.
    pub workspace: PathBuf,
    /// The user's home, if the worker is to have a copy of it that is thrown away.
    pub home: Option<PathBuf>,
    /// Files that the worker sees in place of the host's, with their contents.
    #[serde_as(as = "Vec<(_, serde_with::base64::Base64)>")]
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// The one of those that is copied to where Chromium looks for it.
    pub nss_database: PathBuf,
    /// Besides the workspace, and each before those beneath it.
    pub trees: Vec<Tree>,
    /// The user's own keys. In a home that is a copy they are absent, and elsewhere hidden.
    pub key_files: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    pub read_only: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Rank {
    User,
    /// Root of a user namespace that has no other ID.
    Root,
    /// Docker's. Its namespace has [`SUBORDINATE_IDS`] more, from this one of the host's on.
    Daemon {
        first_id: u32,
    },
}

pub const SUBORDINATE_IDS: u32 = 65536;

/// A file or directory of the host's that is shown as it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tree {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_writable: bool,
}

/// How the client would have started the command.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub umask: u32,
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
    /// With the status that a shell would give.
    NotStarted {
        code: u8,
        why: String,
    },
}
