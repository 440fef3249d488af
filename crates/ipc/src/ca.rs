//! A CA of the node's.

use crate::{Signer, ca_key::CaKey};
use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use egress_sys as sys;
use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose,
    PublicKeyData, SerialNumber,
};
use serde::{Deserialize, Serialize};
use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

pub const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const LIFE: Duration = DAY.saturating_mul(3650);
/// 2020. A CA that was made while the clock was ahead must still hold once that is put right.
const LATEST_START: Duration = Duration::from_secs(1_577_836_800);
/// Workers have this long to take up the next one.
const RENEWAL_TIME: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ca {
    /// In PEM.
    pub certificate: String,
    pub key: CaKey,
    pub id: CaId,
    /// In seconds since 1970.
    validity: Range<i64>,
}

/// From a hash of its public key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CaId(String);

impl Ca {
    pub fn generate(now: SystemTime) -> Result<Self> {
        let key = Signer::from(new_key()?);
        let start = (now - DAY).min(SystemTime::UNIX_EPOCH + LATEST_START);
        // Two CAs in one trust store must not share a name.
        let mut params =
            params(&format!("egress CA {}", sys::random_hex::<4>()?), start..now + LIFE)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Self::check(params.self_signed(&key)?.pem(), CaKey::from(&key))
    }

    /// Both are in PEM.
    pub fn parse(certificate: String, key: &str) -> Result<Self> {
        Self::check(certificate, CaKey::from_pem(key))
    }

    /// Finds what would otherwise show only as a handshake failure in every client.
    fn check(certificate: String, key: CaKey) -> Result<Self> {
        // The cause could quote the key.
        let pair = key.signer().ok().context("its key is damaged")?;
        let pem = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok();
        let parsed = pem.as_ref().and_then(|(_, pem)| pem.parse_x509().ok());
        let parsed = parsed.context("its certificate is damaged")?;
        let (public, dates) = (parsed.public_key().raw, parsed.validity());
        ensure!(public == pair.subject_public_key_info(), "its key and certificate do not match");
        let id = CaId(sys::hex(&digest(&SHA256, public).as_ref()[..16]));
        let validity = dates.not_before.timestamp()..dates.not_after.timestamp();
        Ok(Self { certificate, key, id, validity })
    }

    pub fn start(&self) -> Timestamp {
        Timestamp::from_second(self.validity.start).unwrap_or(Timestamp::MIN)
    }

    pub fn expiry(&self) -> Timestamp {
        Timestamp::from_second(self.validity.end).unwrap_or(Timestamp::MAX)
    }

    pub fn is_due_for_renewal(&self, now: Timestamp) -> bool {
        self.expiry().duration_since(now) < RENEWAL_TIME
    }
}

/// rcgen's own choice may be P-384, whose signatures cost several times as much.
pub fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

pub fn params(common_name: &str, validity: Range<SystemTime>) -> Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // rcgen would derive it from the key, and NSS refuses two certificates with one serial number.
    params.serial_number = Some(SerialNumber::from_slice(&sys::random::<16>()?));
    (params.not_before, params.not_after) = (validity.start.into(), validity.end.into());
    Ok(params)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_with_anothers_key_is_refused() {
        let [one, other] = [(); 2].map(|()| Ca::generate(SystemTime::now()).unwrap());
        let mixed = Ca::check(one.certificate, other.key);
        assert!(mixed.is_err_and(|error| error.to_string().contains("do not match")));
    }

    #[test]
    fn it_is_renewed_in_its_last_month_and_holds_if_the_clock_was_ahead() {
        let made = |at| Ca::generate(at).unwrap();
        let (now, stamp) = (SystemTime::now(), Timestamp::now());
        assert!(!made(now - LIFE + 31 * DAY).is_due_for_renewal(stamp));
        assert!(made(now - LIFE + 29 * DAY).is_due_for_renewal(stamp));
        assert!(made(now + 2 * LIFE).start() < stamp);
    }
}
