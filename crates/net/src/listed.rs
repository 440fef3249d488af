//! Verifies an origin's certificate. One that the operator has listed itself needs no chain.
//!
//! `openssl req -x509` makes a certificate that calls itself a CA and has its name only in its
//! subject. curl takes that from a server once it is trusted, and the Web PKI's rules do not.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use std::sync::Arc;
use x509_parser::prelude::{FromDer, X509Certificate};

#[derive(Debug)]
pub struct Verifier {
    pub chains: Arc<WebPkiServerVerifier>,
    pub listed: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(own, intermediates, name, ocsp, now) {
            Err(_) if self.listed.contains(own) => verify_listed(own, name, now),
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// It must still be in date, for a server, and for this name.
fn verify_listed(
    der: &CertificateDer,
    name: &ServerName,
    now: UnixTime,
) -> Result<ServerCertVerified, Error> {
    let (_, own) = X509Certificate::from_der(der).or(Err(CertificateError::BadEncoding))?;
    let (now, validity) = (now.as_secs().cast_signed(), own.validity());
    if now < validity.not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now > validity.not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    }
    let usage = own.extended_key_usage().or(Err(CertificateError::BadEncoding))?;
    if usage.is_some_and(|usage| !usage.value.server_auth && !usage.value.any) {
        return Err(CertificateError::InvalidPurpose.into());
    }
    if let Ok(None) = own.subject_alternative_name() {
        let common = own.subject().iter_common_name().last().and_then(|one| one.as_str().ok());
        if !common.is_some_and(|common| covers(common, name)) {
            return Err(CertificateError::NotValidForName.into());
        }
    } else {
        verify_server_name(&ParsedCertificate::try_from(der)?, name)?;
    }
    Ok(ServerCertVerified::assertion())
}

fn covers(common_name: &str, name: &ServerName) -> bool {
    let text = name.to_str();
    match (common_name.strip_prefix("*."), text.split_once('.'), name) {
        (Some(parent), Some((_, own)), ServerName::DnsName(_)) => {
            parent.contains('.') && parent.eq_ignore_ascii_case(own)
        }
        _ => common_name.eq_ignore_ascii_case(&text),
    }
}
