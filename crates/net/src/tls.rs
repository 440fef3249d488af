//! TLS towards origins.

use crate::{BufferedTcp, Stream, UpstreamError, UpstreamErrorKind, listed::Verifier};
use anyhow::{Result, ensure};
use egress_policy::Host;
use rustls::{
    ClientConfig, RootCertStore, SignatureScheme,
    client::{ResolvesClientCert, WebPkiServerVerifier},
    crypto::{
        CryptoProvider, SupportedKxGroup,
        aws_lc_rs::{
            self,
            kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768},
        },
    },
    pki_types::{CertificateDer, ServerName, pem::PemObject},
    sign::CertifiedKey,
};
use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};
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

/// What a handshake has shown of its origin.
#[derive(Clone, Copy, Default)]
pub struct Handshake {
    /// It takes at least one round trip.
    pub time: Duration,
    /// In TLS 1.3, an origin that insists on one breaks off only after the handshake.
    pub asked_for_certificate: bool,
}

/// Has no certificate to show, and notes that it was asked.
#[derive(Debug)]
struct NoCertificate;

thread_local! {
    static WAS_ASKED: Cell<bool> = const { Cell::new(false) };
}

impl ResolvesClientCert for NoCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        WAS_ASKED.set(true);
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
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

impl Handshake {
    /// Names a missing client certificate, if that may be why a connection failed.
    pub fn explain(self, error: UpstreamError) -> UpstreamError {
        match error.kind {
            UpstreamErrorKind::Tls | UpstreamErrorKind::Terminated
                if self.asked_for_certificate =>
            {
                let cause = error.cause;
                UpstreamErrorKind::Tls.because(format_args!(
                    "it asked for a client certificate, and egress has none: {cause}"
                ))
            }
            _ => error,
        }
    }
}

impl TlsClient {
    /// `files` are in PEM.
    pub fn trusting(files: &[String]) -> Result<Self> {
        let (mut roots, mut listed) = (RootCertStore::empty(), Vec::new());
        for pem in files {
            roots.extend(parse_roots(pem)?.roots);
            listed.extend(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        }
        let provider = crypto(&[X25519MLKEM768, X25519, SECP256R1, SECP384R1]);
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?;
        let builder = if roots.is_empty() {
            builder.with_root_certificates(roots)
        } else {
            let chains =
                WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?;
            builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(Verifier { chains, listed }))
        };
        let config = builder.with_client_cert_resolver(Arc::new(NoCertificate));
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
        let (started, mut asked_for_certificate) = (Instant::now(), false);
        let mut connecting = pin!(connector.connect(name, socket));
        let connected = poll_fn(|cx| {
            let polled = connecting.as_mut().poll(cx);
            asked_for_certificate |= WAS_ASKED.take();
            polled
        });
        let connected = connected.await;
        let handshake = Handshake { time: started.elapsed(), asked_for_certificate };
        let tls = connected.map_err(|error| match UpstreamError::from(error) {
            // Old servers hang up on a hello that they do not understand.
            UpstreamError { kind: UpstreamErrorKind::Terminated, cause } => handshake.explain(
                UpstreamErrorKind::Tls.because(format_args!("it broke off the handshake: {cause}")),
            ),
            error => handshake.explain(error),
        })?;
        Ok(Stream::tls(tls).after(handshake))
    }
}
