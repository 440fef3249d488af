//! A run's own trust directory, whose bundle gets the public roots only once the run needs them.
//!
//! Reading those takes an OpenSSL client some 25 ms at each start, and a job meets a certificate of
//! theirs only in a flow that is not read.

use super::trust::{BUNDLE_FILE, DIRECTORY};
use crate::state::RUN_DIR;
use anyhow::{Context, Result};
use egress_policy::{Mode, Rules, SandboxName};
use egress_sys as sys;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

/// It waits here until it takes the bundle's place.
const WHOLE_BUNDLE_FILE: &str = "/run/egress/trust/.whole-bundle.crt";

/// The job sees it as [`DIRECTORY`].
pub fn directory_of(run: &SandboxName) -> PathBuf {
    Path::new(RUN_DIR).join(format!("{run}.trust"))
}

/// Writes `files` there, but with `short_bundle` in the bundle's place. Call it before the run joins a node.
pub fn write(run: &SandboxName, files: &BTreeMap<&str, Vec<u8>>, short_bundle: &str) -> Result<()> {
    let files = files.iter().map(|(path, bytes)| match *path {
        BUNDLE_FILE => (WHOLE_BUNDLE_FILE, &bytes[..]),
        path => (path, &bytes[..]),
    });
    for (path, bytes) in files.chain([(BUNDLE_FILE, short_bundle.as_bytes())]) {
        let path = on_host(run, path);
        (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&path, bytes))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Call it before `rules` take effect. It does nothing for a sandbox that is no run.
pub fn follow(sandbox: &SandboxName, rules: &Rules) {
    // A client that is asked about has read the bundle by the time that it is approved.
    if rules.mode != Mode::Ask && rules.tunnels().next().is_none() {
        return;
    }
    let [whole, bundle] = [WHOLE_BUNDLE_FILE, BUNDLE_FILE].map(|path| on_host(sandbox, path));
    if let Err(error) = sys::if_found(fs::rename(whole, bundle)) {
        sys::warn(format_args!("cannot give {sandbox} the host's roots: {error}"));
    }
}

fn on_host(run: &SandboxName, path: &str) -> PathBuf {
    directory_of(run).join(path.trim_start_matches(DIRECTORY).trim_start_matches('/'))
}
