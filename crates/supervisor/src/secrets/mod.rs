//! Fetches credentials on the host, and keeps them fresh.

pub mod bitwarden;
pub mod command;
mod lease_file;
mod login;
mod refresh;
mod remote;
mod schedule;
mod source_client;
mod store;
pub mod stored;

pub use lease_file::revoke_left_behind;
pub use refresh::RefreshHandle;
pub use source_client::{Job, SourceClient};
pub use store::{Event, SecretStore};

use self::bitwarden::Listings;
use crate::state::Locations;
use egress_ipc::Route;
use egress_policy::VariableName;
use egress_sys::Environment;
use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, Mutex},
};

/// What sources need to know of the host.
#[derive(Default)]
pub struct SourceContext {
    pub environment: Environment,
    /// A command is the code of whoever owns this file, so it runs as that user.
    pub config_file: PathBuf,
    /// A directory that a worker can write. No command is looked for or started there.
    pub workspace: Option<PathBuf>,
    pub state_dir: PathBuf,
    /// With no resolvers where the host's own are used.
    pub route: Route,
    pub listings: Listings,
    /// The credentials that Bitwarden has given a value for, since this process started.
    pub from_bitwarden: Arc<Mutex<BTreeSet<VariableName>>>,
}

impl SourceContext {
    pub fn new(locations: &Locations, environment: Environment) -> Self {
        let (config_file, state_dir) =
            (locations.config_path().into(), locations.state_dir.clone());
        Self { environment, config_file, state_dir, ..Self::default() }
    }
}
