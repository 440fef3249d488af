//! The world's certificate authority, which the node's system roots include.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CertifiedKey, DnType, IsCa, KeyPair,
};

pub struct Pki(CertifiedIssuer<'static, KeyPair>);

impl Pki {
    #[expect(clippy::new_without_default, reason = "each one is a different authority")]
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "The lab's world");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, new_key()).unwrap())
    }

    pub fn root_pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, name: &str) -> CertifiedKey<KeyPair> {
        self.issue_for_all(&[name])
    }

    pub fn issue_for_all(&self, names: &[&str]) -> CertifiedKey<KeyPair> {
        let signing_key = new_key();
        let cert =
            CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string())))
                .unwrap()
                .signed_by(&signing_key, &self.0)
                .unwrap();
        CertifiedKey { cert, signing_key }
    }
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}
