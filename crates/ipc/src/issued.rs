//! A credential as one sandbox has it.

use crate::SecretId;
use aws_lc_rs::hmac;
use egress_config::{AWS_KEY_ID, AWS_SECRET, Credential, Scheme, Usage};
use egress_inspect::model::ModelTerms;
use egress_policy::VariableName;
use egress_sys as sys;
use serde::{Deserialize, Serialize};

const AWS_SECRET_DIGITS: usize = 40;

#[derive(Clone, Serialize, Deserialize)]
pub struct Issued {
    pub name: VariableName,
    pub placeholder: String,
    pub usage: Usage,
    pub model: Option<ModelTerms>,
    pub secret_id: SecretId,
    /// What the worker's environment gets.
    pub variables: Vec<(VariableName, String)>,
}

impl Issued {
    /// The same `salt` gives the same placeholder, and one placeholder tells nothing of another.
    pub fn placeholder(credential: &Credential, salt: &str) -> String {
        [&credential.prefix, &derive(salt, credential.name.as_str())[..credential.digits]].concat()
    }

    pub fn new(credential: &Credential, secret_id: SecretId, salt: &str) -> Self {
        let Credential { name, usage, model, .. } = credential.clone();
        let mut placeholder = Self::placeholder(credential, salt);
        let mut variables: Vec<_> = match usage.scheme {
            Scheme::Sigv4 => {
                placeholder.make_ascii_uppercase();
                let unused_secret = derive(salt, "signing")[..AWS_SECRET_DIGITS].to_owned();
                let pair = [(AWS_KEY_ID, placeholder.clone()), (AWS_SECRET, unused_secret)];
                pair.map(|(name, value)| (VariableName::known(name), value)).into()
            }
            _ if !usage.has_placeholder() => Vec::new(),
            _ => credential.names().map(|name| (name.clone(), placeholder.clone())).collect(),
        };
        variables
            .extend(credential.endpoints.iter().map(|(name, url)| (name.clone(), url.to_string())));
        Self { name, placeholder, usage, model, secret_id, variables }
    }
}

/// 64 hex digits that follow from `salt` and `name`, and tell nothing of the salt.
pub fn derive(salt: &str, name: &str) -> String {
    sys::hex(
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, salt.as_bytes()), name.as_bytes()).as_ref(),
    )
}
