//! Signs the tokens by which an app proves who it is (RFC 7519, with RS256).

use anyhow::{Context, Result};
use aws_lc_rs::{
    rand::SystemRandom,
    signature::{RSA_PKCS1_SHA256, RsaKeyPair},
};
use base64::prelude::*;
use egress_sys::SecretText;
use rustls_pki_types::{PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use std::time::Duration;

/// For a server whose clock is behind.
const BACKDATING: i64 = 60;

pub struct SigningKey(RsaKeyPair);

impl SigningKey {
    pub fn parse(pem: &SecretText) -> Result<Self> {
        let key = match PrivateKeyDer::from_pem_slice(pem.expose().as_bytes()) {
            Ok(PrivateKeyDer::Pkcs1(der)) => RsaKeyPair::from_der(der.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(der)) => RsaKeyPair::from_pkcs8(der.secret_pkcs8_der()).ok(),
            _ => None,
        };
        key.map(Self).context("it is no RSA private key in PEM; use the file as it was downloaded")
    }

    /// Adds `iat` and `exp` to `claims`.
    pub fn sign(&self, key_id: Option<&str>, mut claims: Value, life: Duration) -> Result<String> {
        let issued = jiff::Timestamp::now().as_second() - BACKDATING;
        (claims["iat"], claims["exp"]) = (issued.into(), (issued + life.as_secs() as i64).into());
        let mut header = json!({"alg": "RS256", "typ": "JWT"});
        if let Some(id) = key_id {
            header["kid"] = id.into();
        }
        let text =
            [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.0.public_modulus_len()];
        self.0.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), text.as_bytes(), &mut signature)?;
        Ok(format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
    }
}
