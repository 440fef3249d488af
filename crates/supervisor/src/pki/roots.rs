//! The roots that origins are verified against: by the proxy, and in a tunnel by the worker itself.

use anyhow::{Context, Result, ensure};
use egress_config::{Config, SystemRoots};
use egress_sys::{self as sys, Environment};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use std::{
    cell::LazyCell,
    path::{Path, PathBuf},
};

const MAX_BYTES: u64 = 4 << 20;

/// Where an administrator adds roots to the system's bundle, on Debian, Fedora, Arch and SUSE.
const ADDED_ROOTS: [&str; 4] = [
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/ca-certificates/trust-source/anchors",
    "/etc/pki/trust/anchors",
];

#[derive(Clone, Default)]
pub struct Roots {
    /// Of the system's own bundle.
    pub system_path: Option<PathBuf>,
    /// In PEM.
    pub files: Vec<String>,
}

impl Roots {
    /// What the caller's own tools trust, and what the config adds.
    pub fn read(config: &Config, environment: &Environment) -> Result<Self> {
        let system = SystemRoots::read()?;
        let stated = environment
            .get("SSL_CERT_FILE")
            .map(Path::new)
            .filter(|path| path.exists() && Some(*path) != system.path.as_deref());
        let added = config.ca_files.iter().map(|file| (file.place.as_str(), file.value.as_path()));
        let read = |(place, path): (&str, &Path)| {
            (sys::read_text(path, MAX_BYTES)
                .and_then(|pem| check(&pem).map(|()| certificates_in(&pem))))
            .with_context(|| format!("{place}: cannot use {}", path.display()))
        };
        let own = system.path.iter().map(|_| Ok(system.pem.clone()));
        let files = own.chain(added.chain(stated.map(|path| ("$SSL_CERT_FILE", path))).map(read));
        Ok(Self { files: files.collect::<Result<_>>()?, system_path: system.path })
    }

    /// Returns those that did not come with the system, in PEM. A job's own server may have a certificate of theirs.
    pub fn private(&self) -> String {
        let (system, named) = self.files.split_at(self.system_path.iter().count());
        let trusted = LazyCell::new(|| Vec::from_iter(system.iter().flat_map(|pem| parse(pem))));
        let entries = ADDED_ROOTS.iter().flat_map(walkdir::WalkDir::new).flatten();
        let added = entries
            .filter_map(|entry| sys::read_text(entry.path(), MAX_BYTES).ok())
            .map(|pem| certificates_in(&pem))
            .filter(|pem| parse(pem).all(|one| trusted.contains(&one)));
        added.chain(named.iter().cloned()).collect()
    }
}

fn parse(pem: &str) -> impl Iterator<Item = CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()
}

/// Workers get these files, and one may hold a private key beside its certificates.
fn certificates_in(pem: &str) -> String {
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = pem.split_inclusive(END).filter(|block| block.ends_with(END));
    blocks
        .filter_map(|block| {
            Some(format!("{}\n", &block[block.rfind("-----BEGIN CERTIFICATE-----")?..]))
        })
        .collect()
}

fn check(pem: &str) -> Result<()> {
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    ensure!(
        certificates.iter().any(|der| x509_parser::parse_x509_certificate(der).is_ok()),
        "it holds no certificate; it must be PEM, with BEGIN CERTIFICATE lines"
    );
    Ok(())
}
