//! The files and variables that make a worker's clients trust the CA.

use crate::{credentials::Issued, net::SystemRoots};
use std::collections::BTreeMap;

/// The CA alone, and the system's roots with the CA.
pub const CA_FILE: &str = "/run/egress/trust/ca.crt";
pub const BUNDLE_FILE: &str = "/run/egress/trust/bundle.crt";

/// A variable that replaces a client's roots gets the bundle, and one that adds to them the CA.
const TRUST: [(&str, &str); 11] = [
    ("AWS_CA_BUNDLE", BUNDLE_FILE),
    ("CARGO_HTTP_CAINFO", BUNDLE_FILE),
    ("CURL_CA_BUNDLE", BUNDLE_FILE),
    ("DENO_CERT", CA_FILE),
    ("GIT_SSL_CAINFO", BUNDLE_FILE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE_FILE),
    ("NIX_SSL_CERT_FILE", BUNDLE_FILE),
    ("NODE_EXTRA_CA_CERTS", CA_FILE),
    ("PIP_CERT", BUNDLE_FILE),
    ("REQUESTS_CA_BUNDLE", BUNDLE_FILE),
    ("SSL_CERT_FILE", BUNDLE_FILE),
];

pub fn bundle(system: &SystemRoots, ca: &str) -> String {
    format!("{}\n{ca}", system.pem)
}

/// All that egress itself sets for a sandbox.
pub fn variables(credentials: &[Issued]) -> BTreeMap<String, String> {
    let placeholders = credentials
        .iter()
        .flat_map(|credential| &credential.variables)
        .map(|(name, value)| (name.as_str(), value.as_str()));
    TRUST.into_iter().chain(placeholders).map(|(name, value)| (name.into(), value.into())).collect()
}
