//! A CA's private key, which is wiped in each form that it takes.

use anyhow::Result;
use base64::prelude::*;
use egress_sys::{SecretText, WipedBuffer};
use rcgen::{KeyPair, PublicKeyData, SignatureAlgorithm, SigningKey};
use serde::{Deserialize, Serialize};
use std::io::Write;
use zeroize::Zeroizing;

const PEM_COLUMNS: usize = 64;

/// Its DER in Base64, on one line. The parsers of PEM, and of escapes in JSON, leave copies behind.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CaKey(SecretText);

pub struct Signer(Zeroizing<KeyPair>);

impl CaKey {
    pub fn from_pem(pem: &str) -> Self {
        let is_boundary = |line: &&str| line.starts_with("-----");
        let lines = pem.lines().skip_while(|line| !is_boundary(line)).skip(1);
        let mut text = String::with_capacity(pem.len());
        text.extend(lines.take_while(|line| !is_boundary(line)).map(str::trim));
        Self(text.into())
    }

    pub fn to_pem(&self) -> Result<SecretText> {
        let mut pem = WipedBuffer::default();
        writeln!(pem, "-----BEGIN PRIVATE KEY-----")?;
        for line in self.0.expose().as_bytes().chunks(PEM_COLUMNS) {
            pem.write_all(line)?;
            writeln!(pem)?;
        }
        writeln!(pem, "-----END PRIVATE KEY-----")?;
        Ok(str::from_utf8(&pem)?.to_owned().into())
    }

    pub fn signer(&self) -> Result<Signer> {
        let der = Zeroizing::new(BASE64_STANDARD.decode(self.0.expose())?);
        Ok(KeyPair::try_from(&der[..])?.into())
    }
}

impl From<&Signer> for CaKey {
    fn from(signer: &Signer) -> Self {
        Self(BASE64_STANDARD.encode(signer.0.serialized_der()).into())
    }
}

impl From<KeyPair> for Signer {
    fn from(pair: KeyPair) -> Self {
        Self(pair.into())
    }
}

impl PublicKeyData for Signer {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl SigningKey for Signer {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.0.sign(message)
    }
}
