//! A trust store in Java's JKS format. Unlike PKCS #12 it can be read with no password, and every
//! JDK opens it as its default type.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls_pki_types::CertificateDer;

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// That of every JDK's own store, for the programs that give one.
const PASSWORD: &str = "changeit";
const CHECKSUM_SALT: &[u8] = b"Mighty Aphrodite";

pub fn trust_store(certificates: &[CertificateDer]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (index, der) in certificates.iter().enumerate() {
        let (alias, created, length) =
            (text(&format!("root-{index}")), [0; 8], (der.len() as u32).to_be_bytes());
        store.extend(
            [
                &TRUSTED_CERTIFICATE.to_be_bytes()[..],
                &alias,
                &created,
                &text("X.509"),
                &length,
                der,
            ]
            .concat(),
        );
    }
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, CHECKSUM_SALT, &store].concat());
    [&store, checksum.as_ref()].concat()
}
