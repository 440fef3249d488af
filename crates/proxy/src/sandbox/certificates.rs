//! The certificates that one sandbox is shown.

use anyhow::Result;
use egress_ipc::{
    Signer,
    ca::{self, Ca, CaId, DAY},
};
use egress_net::{self as net, RateLimit};
use egress_policy::{Amount, Host};
use egress_sys as sys;
use lru::LruCache;
use rcgen::{ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType};
use rustls::{
    ConfigBuilder, ServerConfig,
    crypto::aws_lc_rs::{Ticketer, kx_group, sign::any_ecdsa_type},
    pki_types::PrivatePkcs8KeyDer,
    server::{ProducesTickets, WantsServerCert},
    sign::{CertifiedKey, SigningKey, SingleCertAndKey},
};
use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

/// For clients whose clock is behind.
const BACKDATING: Duration = DAY;
const LEAF_LIFE: Duration = DAY.saturating_mul(7);
const LEAF_RENEWAL: Duration = DAY;
const MAX_LEAVES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Certificates {
    /// The CA's own certificate, in PEM.
    pub ca: String,
    made_for: (CaId, Amount),
    minting: RateLimit,
    issuer: Issuer<'static, Signer>,
    /// One key serves every leaf, and ends with the sandbox.
    leaf_key: KeyPair,
    signer: Arc<dyn SigningKey>,
    builder: ConfigBuilder<ServerConfig, WantsServerCert>,
    tickets: Arc<dyn ProducesTickets>,
    leaves: Mutex<LruCache<Host, (SystemTime, Arc<ServerConfig>)>>,
}

impl Certificates {
    pub fn new(ca: &Ca, rate: Amount) -> Result<Self> {
        let leaf_key = ca::new_key()?;
        // This leg never leaves the machine. Offered a costlier group, rustls would insist on it,
        // which takes most clients a second round trip and doubles the CPU of a handshake.
        let provider = net::crypto(&[kx_group::X25519, kx_group::SECP256R1]);
        Ok(Self {
            ca: ca.certificate.clone(),
            made_for: (ca.id.clone(), rate),
            minting: RateLimit::per_second(rate),
            issuer: Issuer::from_ca_cert_pem(&ca.certificate, ca.key.signer()?)?,
            signer: any_ecdsa_type(&PrivatePkcs8KeyDer::from(leaf_key.serialize_der()).into())?,
            leaf_key,
            builder: (ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?)
            .with_no_client_auth(),
            tickets: Ticketer::new()?,
            leaves: Mutex::new(LruCache::sparse(MAX_LEAVES)),
        })
    }

    pub fn is_for(&self, ca: &Ca, rate: Amount) -> bool {
        self.made_for == (ca.id.clone(), rate)
    }

    /// `None` if too many have been minted of late. The lock is held while signing, which takes
    /// microseconds, so a host is minted only once.
    pub fn config_for(&self, host: &Host, now: SystemTime) -> Result<Option<Arc<ServerConfig>>> {
        let mut leaves = sys::lock(&self.leaves);
        // A clock that was set back renews it too.
        if let Some((minted, config)) = leaves.get(host)
            && now.duration_since(*minted).is_ok_and(|age| age < LEAF_RENEWAL)
        {
            return Ok(Some(config.clone()));
        }
        if !self.minting.admits() {
            return Ok(None);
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
        Ok(Some(config))
    }

    fn mint(&self, host: &Host, now: SystemTime) -> Result<rcgen::Certificate> {
        // A common name holds 64 characters at most, and clients go by the alternative name.
        let name = Some(host.to_string()).filter(|name| name.len() <= 64);
        let mut params =
            ca::params(name.as_deref().unwrap_or("egress"), now - BACKDATING..now + LEAF_LIFE)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaf_is_kept_for_a_day_and_then_renewed() {
        let now = SystemTime::now();
        let certificates =
            Certificates::new(&Ca::generate(now).unwrap(), serde_json::from_str("1").unwrap())
                .unwrap();
        let at =
            |time| certificates.config_for(&"a.example".parse().unwrap(), time).unwrap().unwrap();
        assert_eq!(certificates.leaf_key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
        let first = at(now);
        assert!(Arc::ptr_eq(&first, &at(now + DAY / 2)));
        let renewed = at(now + DAY);
        assert!(!Arc::ptr_eq(&first, &renewed));
        assert!(!Arc::ptr_eq(&renewed, &at(now - DAY)));
    }
}
