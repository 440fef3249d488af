//! A subscription's login as a source of keys.

use egress_policy::HttpsUrl;
use egress_sys::Ids;
use serde::Deserialize;
use std::path::PathBuf;

/// How the program renews an access token, and where in the token's file it keeps the rest.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Renewal {
    pub token_url: HttpsUrl,
    pub client_id: String,
    pub client_secret: Option<String>,
    /// The request is JSON, and not a form.
    #[serde(default)]
    pub json: bool,
    pub refresh_token: String,
    pub id_token: Option<String>,
    /// It holds milliseconds since 1970. Without it, the access token must be a JWT.
    pub expires_at: Option<String>,
    /// It holds a time in RFC 3339.
    pub renewed_at: Option<String>,
    /// The directories that the program makes as locks. `{directory}` is the name of the file's own.
    #[serde(default)]
    pub locks: Vec<String>,
}

/// A user's login, which the program shares with egress.
#[derive(Clone, PartialEq)]
pub struct LoginFile {
    /// It has no symlink.
    pub path: PathBuf,
    pub owner: Ids,
    /// That of the access token.
    pub field: String,
    pub renewal: Renewal,
    pub how_to_log_in: Option<String>,
}
