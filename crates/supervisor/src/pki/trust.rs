//! The files and variables that make a worker's clients trust the CA.

use super::{Roots, java, nss};
use anyhow::Result;
use egress_ipc::{Issued, ca::Ca, proxy::SandboxSetup};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use std::{collections::BTreeMap, net::SocketAddr};

pub const DIRECTORY: &str = "/run/egress/trust";
/// The CA alone, and the host's roots with the CA.
pub const CA_FILE: &str = "/run/egress/trust/ca.crt";
pub const BUNDLE_FILE: &str = "/run/egress/trust/bundle.crt";
const JAVA_FILE: &str = "/run/egress/trust/java.jks";
pub const NSS_FILE: &str = "/run/egress/trust/nssdb/cert9.db";

/// A variable that replaces a client's roots gets the bundle, and one that adds to them the CA.
const TRUST: [(&str, &str); 18] = [
    ("AWS_CA_BUNDLE", BUNDLE_FILE),
    ("BUNDLE_SSL_CA_CERT", BUNDLE_FILE),
    ("CARGO_HTTP_CAINFO", BUNDLE_FILE),
    ("CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", BUNDLE_FILE),
    ("COMPOSER_CAFILE", BUNDLE_FILE),
    ("CONDA_SSL_VERIFY", BUNDLE_FILE),
    ("CURL_CA_BUNDLE", BUNDLE_FILE),
    ("DENO_CERT", CA_FILE),
    ("GIT_SSL_CAINFO", BUNDLE_FILE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE_FILE),
    ("HEX_CACERTS_PATH", BUNDLE_FILE),
    ("HTTPLIB2_CA_CERTS", BUNDLE_FILE),
    ("NIX_SSL_CERT_FILE", BUNDLE_FILE),
    ("NODE_EXTRA_CA_CERTS", CA_FILE),
    ("NPM_CONFIG_CAFILE", BUNDLE_FILE),
    ("PIP_CERT", BUNDLE_FILE),
    ("REQUESTS_CA_BUNDLE", BUNDLE_FILE),
    ("SSL_CERT_FILE", BUNDLE_FILE),
];

/// Every JVM reads its options from this variable. Ours is added to those that are there.
pub const JAVA_OPTIONS: (&str, &str) =
    ("JAVA_TOOL_OPTIONS", "-Djavax.net.ssl.trustStore=/run/egress/trust/java.jks");

/// Whether a variable of the user's would keep a client from trusting the CA.
pub fn is_undone_by(name: &str, value: &str) -> bool {
    let is_for_java = [JAVA_OPTIONS.0, "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"].contains(&name);
    // npm reads its variables in either case.
    is_for_java && value.contains("-Djavax.net.ssl.trustStore")
        || name.eq_ignore_ascii_case("npm_config_cafile")
}

/// By their paths.
pub fn files(roots: &Roots, cas: &[&Ca]) -> Result<BTreeMap<&'static str, Vec<u8>>> {
    let ca = cas.iter().map(|ca| format!("{}\n", ca.certificate.trim())).collect::<String>();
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

/// All that egress itself sets for a sandbox, but for the [`JAVA_OPTIONS`].
pub fn variables(credentials: &[Issued]) -> BTreeMap<String, String> {
    let placeholders = credentials
        .iter()
        .flat_map(|credential| &credential.variables)
        .map(|(name, value)| (name.as_str(), value.as_str()));
    TRUST.into_iter().chain(placeholders).map(|(name, value)| (name.into(), value.into())).collect()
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
