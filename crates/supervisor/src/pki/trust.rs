//! The files and variables that make a worker's clients trust the CA.

use super::{Roots, java, nss};
use anyhow::Result;
use egress_ipc::proxy::SandboxSetup;
pub use egress_ipc::trust::*;
use egress_sys as sys;
use rustls_pki_types::{CertificateDer, pem::PemObject};
use std::{collections::BTreeMap, net::SocketAddr, path::Path};

/// Whether a variable of the user's would keep a client from trusting the CA.
pub fn is_undone_by(name: &str, value: &str) -> bool {
    let is_for_java = [JAVA_OPTIONS.0, "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"].contains(&name);
    // npm reads its variables in either case.
    is_for_java && value.contains("-Djavax.net.ssl.trustStore")
        || name.eq_ignore_ascii_case("npm_config_cafile")
}

/// By their paths. `cas` are certificates in PEM.
pub fn files(roots: &Roots, cas: &[&str]) -> Result<BTreeMap<&'static str, Vec<u8>>> {
    let ca = cas.iter().map(|ca| format!("{}\n", ca.trim())).collect::<String>();
    let own: Vec<_> = CertificateDer::pem_slice_iter(ca.as_bytes()).collect::<Result<_, _>>()?;
    let bundle =
        roots.files.iter().map(String::as_str).chain([&*ca]).collect::<Vec<_>>().join("\n");
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten().collect();
    Ok(BTreeMap::from([
        (JAVA_FILE, java::trust_store(&certificates)),
        (NSS_FILE, nss::database(&own)?),
        (CA_FILE, ca.into()),
        (BUNDLE_FILE, bundle.into()),
    ]))
}

/// For a sandbox that comes to the explicit proxy at `address`. Clients differ in the case that they read.
pub fn proxy_variables(setup: &SandboxSetup, address: SocketAddr) -> BTreeMap<String, String> {
    let Some(token) = &setup.proxy_token else { return BTreeMap::new() };
    let url = format!("http://{}:{token}@{address}", setup.name);
    let all =
        [("HTTPS_PROXY", &*url), ("HTTP_PROXY", &url), ("NO_PROXY", "localhost,127.0.0.1,::1")];
    let both_cases = all.into_iter().flat_map(|(name, value)| {
        [name.into(), name.to_lowercase()].map(|name| (name, value.into()))
    });
    both_cases.chain([("NODE_USE_ENV_PROXY".into(), "1".into())]).collect()
}

/// Writes those files where workers read them.
pub fn publish(roots: &Roots, cas: &[&str]) -> Result<()> {
    files(roots, cas)?
        .iter()
        .try_for_each(|(path, bytes)| sys::write_public(Path::new(path), bytes))
}
