//! The CA, and the certificates that it signs for each host.

use crate::{net, policy::Host, sys};
use anyhow::{Context, Result, ensure};
use lru::LruCache;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SerialNumber,
};
use rustls::{
    ConfigBuilder, ServerConfig,
    crypto::aws_lc_rs::{Ticketer, kx_group, sign::any_ecdsa_type},
    pki_types::PrivatePkcs8KeyDer,
    server::{ProducesTickets, WantsServerCert},
    sign::{CertifiedKey, SigningKey, SingleCertAndKey},
};
use serde::{Deserialize, Serialize};
use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// For clients whose clock is behind.
const BACKDATING: Duration = DAY;
const CA_LIFE: Duration = DAY.saturating_mul(3650);
const LEAF_LIFE: Duration = DAY.saturating_mul(7);
const LEAF_RENEWAL: Duration = DAY;
const MAX_LEAVES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Both in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct CaFiles {
    pub certificate: String,
    pub key: String,
}

pub struct Certificates {
    issuer: Issuer<'static, KeyPair>,
    /// One key serves every leaf, and ends with this process.
    leaf_key: KeyPair,
    signer: Arc<dyn SigningKey>,
    builder: ConfigBuilder<ServerConfig, WantsServerCert>,
    tickets: Arc<dyn ProducesTickets>,
    leaves: Mutex<LruCache<Host, (SystemTime, Arc<ServerConfig>)>>,
}

impl CaFiles {
    pub fn generate(now: SystemTime) -> Result<Self> {
        let key = new_key()?;
        // Two nodes' CAs in one trust store must not share a name.
        let mut params = params(&format!("egress CA {}", sys::random_hex::<4>()?), now, CA_LIFE)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Finds what would otherwise show only as a handshake failure in every client. Returns when it expires.
    pub fn check(&self) -> Result<jiff::Timestamp> {
        let key = KeyPair::from_pem(&self.key).context("its key is damaged")?;
        let pem = x509_parser::pem::parse_x509_pem(self.certificate.as_bytes()).ok();
        let certificate = pem.as_ref().and_then(|(_, pem)| pem.parse_x509().ok());
        let certificate = certificate.context("its certificate is damaged")?;
        ensure!(
            certificate.public_key().raw == key.subject_public_key_info(),
            "its key and certificate do not match"
        );
        let validity = certificate.validity();
        ensure!(
            validity.is_valid(),
            "it is valid only from {} to {}",
            validity.not_before,
            validity.not_after
        );
        Ok(jiff::Timestamp::from_second(validity.not_after.timestamp())?)
    }
}

impl Certificates {
    pub fn new(ca: &CaFiles) -> Result<Self> {
        let leaf_key = new_key()?;
        // This leg never leaves the machine. Offered a costlier group, rustls would insist on it,
        // which takes most clients a second round trip and doubles the CPU of a handshake.
        let provider = net::crypto(&[kx_group::X25519, kx_group::SECP256R1]);
        Ok(Self {
            issuer: Issuer::from_ca_cert_pem(&ca.certificate, KeyPair::from_pem(&ca.key)?)?,
            signer: any_ecdsa_type(&PrivatePkcs8KeyDer::from(leaf_key.serialize_der()).into())?,
            leaf_key,
            builder: (ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?)
            .with_no_client_auth(),
            tickets: Ticketer::new()?,
            leaves: Mutex::new(LruCache::sparse(MAX_LEAVES)),
        })
    }

    /// The lock is held while signing, which takes microseconds, so a host is minted only once.
    pub fn config_for(&self, host: &Host, now: SystemTime) -> Result<Arc<ServerConfig>> {
        let mut leaves = sys::lock(&self.leaves);
        // A clock that was set back renews it too.
        if let Some((minted, config)) = leaves.get(host)
            && now.duration_since(*minted).is_ok_and(|age| age < LEAF_RENEWAL)
        {
            return Ok(config.clone());
        }
        let leaf = CertifiedKey::new(vec![self.mint(host, now)?.into()], self.signer.clone());
        let mut config =
            self.builder.clone().with_cert_resolver(Arc::new(SingleCertAndKey::from(leaf)));
        config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Vec::from).into();
        config.ignore_client_order = true;
        config.ticketer = self.tickets.clone();
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 1;
        let config = Arc::new(config);
        leaves.put(host.clone(), (now, config.clone()));
        Ok(config)
    }

    fn mint(&self, host: &Host, now: SystemTime) -> Result<rcgen::Certificate> {
        // A common name holds 64 characters at most, and clients go by the alternative name.
        let name = Some(host.to_string()).filter(|name| name.len() <= 64);
        let mut params = params(name.as_deref().unwrap_or("egress"), now, LEAF_LIFE)?;
        params.subject_alt_names = vec![match host {
            Host::Name(name) => SanType::DnsName(name.as_str().try_into()?),
            Host::Ip(ip) => SanType::IpAddress(*ip),
        }];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(&self.leaf_key, &self.issuer)?)
    }
}

/// rcgen's own choice may be P-384, whose signatures cost several times as much.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn params(common_name: &str, now: SystemTime, life: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // rcgen would derive it from the key, and NSS refuses two certificates with one serial number.
    params.serial_number = Some(SerialNumber::from_slice(&sys::random::<16>()?));
    params.not_before = (now - BACKDATING).into();
    params.not_after = (now + life).into();
    Ok(params)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaf_is_kept_for_a_day_and_then_renewed() {
        let now = SystemTime::now();
        let certificates = Certificates::new(&CaFiles::generate(now).unwrap()).unwrap();
        let at = |time| certificates.config_for(&"a.example".parse().unwrap(), time).unwrap();
        assert_eq!(certificates.leaf_key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
        let first = at(now);
        assert!(Arc::ptr_eq(&first, &at(now + DAY / 2)));
        let renewed = at(now + DAY);
        assert!(!Arc::ptr_eq(&first, &renewed));
        assert!(!Arc::ptr_eq(&renewed, &at(now - DAY)));
    }

    #[test]
    fn a_ca_that_cannot_work_is_named() {
        let now = SystemTime::now();
        let (good, old) =
            (CaFiles::generate(now).unwrap(), CaFiles::generate(now - CA_LIFE - DAY).unwrap());
        good.check().unwrap();
        assert!(old.check().unwrap_err().to_string().contains("valid only"));
        let mixed = CaFiles { certificate: good.certificate, key: old.key };
        assert!(mixed.check().unwrap_err().to_string().contains("do not match"));
    }
}
