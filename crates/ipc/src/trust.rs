//! Where a worker finds the CA, and the variables that lead its clients there.

use crate::Issued;
use std::collections::BTreeMap;

pub const DIRECTORY: &str = "/run/egress/trust";
/// The CA alone, and the host's roots with the CA.
pub const CA_FILE: &str = "/run/egress/trust/ca.crt";
pub const BUNDLE_FILE: &str = "/run/egress/trust/bundle.crt";
pub const JAVA_FILE: &str = "/run/egress/trust/java.jks";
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

/// All that egress itself sets for a sandbox, but for the [`JAVA_OPTIONS`].
pub fn variables(credentials: &[Issued]) -> BTreeMap<String, String> {
    let placeholders = credentials
        .iter()
        .flat_map(|credential| &credential.variables)
        .map(|(name, value)| (name.as_str(), value.as_str()));
    TRUST.into_iter().chain(placeholders).map(|(name, value)| (name.into(), value.into())).collect()
}
