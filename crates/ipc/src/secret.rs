//! Secrets in memory. They are wiped when dropped, and print as nothing.

use anyhow::{Result, ensure};
use egress_sys::SecretText;
use serde::{Deserialize, Serialize};
use std::time::SystemTime;

const MAX_BYTES: usize = 16 << 10;

/// Printable ASCII, so it is safe in a header.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "SecretText")]
pub struct Secret(SecretText);

/// What a source gives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    pub secret: Secret,
    pub aws: Option<AwsIdentity>,
    pub expires: Option<SystemTime>,
}

/// What goes with an AWS secret key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AwsIdentity {
    pub key_id: Secret,
    pub session_token: Option<Secret>,
}

impl Secret {
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(!text.is_empty(), "it is empty; put the key there");
        ensure!(text.len() <= MAX_BYTES, "it is over {MAX_BYTES} bytes; put only the key there");
        ensure!(
            text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' '),
            "it has several lines or characters that no header can carry; put only the key there"
        );
        Ok(Self(text.to_owned().into()))
    }

    pub fn expose(&self) -> &str {
        self.0.expose()
    }
}

impl Value {
    pub fn lasting(secret: Secret) -> Self {
        Self { secret, aws: None, expires: None }
    }

    pub fn is_valid(&self, now: impl FnOnce() -> SystemTime) -> bool {
        self.expires.is_none_or(|expires| now() < expires)
    }

    /// An AWS key's ID is no secret: it stands in every presigned URL.
    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let session_token = self.aws.iter().flat_map(|aws| &aws.session_token);
        [&self.secret].into_iter().chain(session_token)
    }
}

impl TryFrom<SecretText> for Secret {
    type Error = anyhow::Error;

    fn try_from(text: SecretText) -> Result<Self> {
        Self::new(text.expose())
    }
}
