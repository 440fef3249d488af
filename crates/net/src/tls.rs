//! TLS towards origins.

use crate::{BufferedTcp, Stream, UpstreamError, UpstreamErrorKind};
use anyhow::{Result, ensure};
use egress_policy::Host;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::{
        CryptoProvider, SupportedKxGroup,
        aws_lc_rs::{
            self,
            kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768},
        },
    },
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use std::sync::Arc;
use tokio_rustls::TlsConnector;

/// The HTTP versions to offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Alpn {
    Http1,
    Either,
}

#[derive(Clone)]
pub struct TlsClient {
    http1: TlsConnector,
    either: TlsConnector,
}

/// rustls's algorithms with these `groups`, and with AES-128 first, which takes the least CPU.
pub fn crypto(groups: &[&'static dyn SupportedKxGroup]) -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    provider.kx_groups = groups.into();
    // aws-lc uses the vector AES instructions only with AVX-512, and ring only with AVX2.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        provider.cipher_suites = rustls::crypto::ring::DEFAULT_CIPHER_SUITES.into();
    }
    provider
        .cipher_suites
        .sort_by_key(|suite| !suite.suite().as_str().is_some_and(|name| name.contains("AES_128")));
    Arc::new(provider)
}

/// The certificates in a PEM file.
pub fn parse_roots(pem: &str) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    roots.add_parsable_certificates(certificates);
    ensure!(
        !roots.is_empty(),
        "it holds no certificate; it must be PEM, with BEGIN CERTIFICATE lines"
    );
    Ok(roots)
}

impl TlsClient {
    /// `files` are in PEM.
    pub fn trusting(files: &[String]) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for pem in files {
            roots.extend(parse_roots(pem)?.roots);
        }
        let provider = crypto(&[X25519MLKEM768, X25519, SECP256R1, SECP384R1]);
        let config = (ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?)
        .with_root_certificates(roots)
        .with_no_client_auth();
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self { http1: offering(&["http/1.1"]), either: offering(&["h2", "http/1.1"]) })
    }

    /// Succeeds only if the origin proves to be `host`.
    pub async fn connect(
        &self,
        host: &Host,
        alpn: Alpn,
        socket: BufferedTcp,
    ) -> Result<Stream, UpstreamError> {
        let name = match host {
            Host::Ip(ip) => ServerName::from(*ip),
            Host::Name(name) => ServerName::try_from(name.to_string())
                .map_err(|error| UpstreamErrorKind::Tls.because(error))?,
        };
        let connector = if alpn == Alpn::Http1 { &self.http1 } else { &self.either };
        Ok(Stream::tls(connector.connect(name, socket).await?))
    }
}
