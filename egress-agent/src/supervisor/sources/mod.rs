//! Fetches credentials on the host, and keeps them fresh.

pub mod bitwarden;
mod board;
pub mod command;
mod feed;
mod lease_file;
mod remote;
mod schedule;
pub mod stored;
mod tap;

pub use board::{Board, Event};
pub use feed::Feed;
pub use lease_file::revoke_left_behind;
pub use tap::{Job, Tap};

use crate::{config::VariableName, net::Route, sys::Environment};
use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, Mutex},
};

/// What sources need to know of the host.
#[derive(Default)]
pub struct Surroundings {
    pub environment: Environment,
    /// A command is the code of whoever owns this file, so it runs as that user.
    pub config_file: PathBuf,
    /// A directory that a worker can write. No command is looked for or started there.
    pub workspace: Option<PathBuf>,
    pub state_dir: PathBuf,
    /// With no resolvers where the host's own are used.
    pub route: Route,
    pub listings: bitwarden::Listings,
    /// The credentials that Bitwarden has given a value for, since this process started.
    pub from_bitwarden: Arc<Mutex<BTreeSet<VariableName>>>,
}
