//! The Docker filters of attached sandboxes.

use crate::{
    docker::filter::{self, DockerFilter},
    enforce::Targets,
    pki::trust::{self, JAVA_OPTIONS},
    records::Recorder,
    state::{RUN_DIR, account},
};
use anyhow::{Context, Result};
use egress_ipc::docker::{Scope, Setup, Shared};
use egress_policy::SandboxName;
use egress_sys::Ids;
use std::{
    collections::BTreeMap,
    fs,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

#[derive(Default)]
pub struct Filters(BTreeMap<SandboxName, DockerFilter>);

pub fn socket_of(sandbox: &SandboxName) -> PathBuf {
    Path::new(RUN_DIR).join(format!("{sandbox}.docker"))
}

/// `None` if it has no filter, or if its daemon has yet to make its socket.
pub fn setup_for(
    sandbox: &SandboxName,
    targets: &Targets,
    mut variables: BTreeMap<String, String>,
) -> Result<Option<Setup>> {
    let Some((daemon, socket)) =
        targets.docker_socket.as_ref().and_then(|path| Some((path.clone(), path.metadata().ok()?)))
    else {
        return Ok(None);
    };
    // It gets just what it takes to open that socket.
    let uid = if socket.uid() == 0 { account::user()?.uid } else { socket.uid() };
    variables.insert(JAVA_OPTIONS.0.into(), JAVA_OPTIONS.1.into());
    let shared = Shared {
        sandbox: sandbox.clone(),
        cgroups: targets.cgroups.iter().cloned().collect(),
        bridges: (!targets.docker_networks.is_empty())
            .then(|| targets.all_interfaces().cloned().collect()),
        variables,
        trust: trust::DIRECTORY.into(),
    };
    Ok(Some(Setup { user: Ids { uid, gid: socket.gid() }, daemon, scope: Scope::Shared(shared) }))
}

impl Filters {
    /// Starts those that are missing, have died or have changed.
    pub fn set(&mut self, wanted: BTreeMap<SandboxName, Setup>, recorder: &Recorder) -> Result<()> {
        self.keep_only(&wanted, recorder);
        for (name, setup) in wanted {
            if let std::collections::btree_map::Entry::Vacant(place) = self.0.entry(name) {
                let listener = filter::listen(&socket_of(place.key()))?;
                let filter = DockerFilter::start(setup, &listener, None);
                let filter = filter.with_context(|| format!("sandbox {}", place.key()))?;
                place.insert(filter);
            }
        }
        Ok(())
    }

    pub fn keep_only(&mut self, wanted: &BTreeMap<SandboxName, Setup>, recorder: &Recorder) {
        for (name, filter) in
            self.0.extract_if(.., |name, filter| wanted.get(name) != Some(&filter.setup))
        {
            filter.stop(&name, recorder);
            // One that stays only refuses connections.
            let _ = fs::remove_file(socket_of(&name));
        }
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.values().map(AsFd::as_fd)
    }

    /// `ready` goes with [`Self::descriptors`].
    pub fn handle_events(&mut self, ready: &[bool], recorder: &Recorder) {
        let mut ready = ready.iter();
        self.0.retain(|name, filter| {
            ready.next() != Some(&true) || filter.handle_events(name, recorder)
        });
    }
}
