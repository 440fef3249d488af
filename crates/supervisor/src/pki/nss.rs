//! The database in which NSS, and so Chromium, looks for the user's own roots. It is SQLite, with
//! a row for each PKCS #11 object and a column for each attribute, named after its number.

use anyhow::Result;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rusqlite::{Connection, MAIN_DB, params_from_iter};
use rustls_pki_types::CertificateDer;
use std::ops::RangeInclusive;

/// NSS's own attributes and values count from these.
const NSS: u32 = 0xce53_4350;
const TRUST: u32 = NSS + 0x2000;

/// NSS fails on a column that is missing, where a null would do.
const COLUMNS: [RangeInclusive<u32>; 12] = [
    0..=3,
    0x10..=0x12,
    0x80..=0x90,
    0x100..=0x111,
    0x120..=0x134,
    0x160..=0x181,
    0x200..=0x210,
    0x400..=0x406,
    0x62c..=0x635,
    NSS + 1..=NSS + 0x28,
    TRUST + 1..=TRUST + 0x10,
    TRUST + 100..=TRUST + 101,
];

const CLASS: u32 = 0;
const IS_STORED: u32 = 1;
const IS_PRIVATE: u32 = 2;
const LABEL: u32 = 3;
const VALUE: u32 = 0x11;
const CERTIFICATE_TYPE: u32 = 0x80;
const ISSUER: u32 = 0x81;
const SERIAL_NUMBER: u32 = 0x82;
const SUBJECT: u32 = 0x101;
const ID: u32 = 0x102;
const SERVER_AUTH: u32 = TRUST + 8;
const OTHER_USES: [u32; 3] = [TRUST + 9, TRUST + 10, TRUST + 11];
const STEP_UP_APPROVED: u32 = TRUST + 16;
const SHA1_HASH: u32 = TRUST + 100;

const CERTIFICATE_CLASS: [u8; 4] = 1u32.to_be_bytes();
const TRUST_CLASS: [u8; 4] = (NSS + 3).to_be_bytes();
const X509: [u8; 4] = [0; 4];
const TRUSTED_ISSUER: [u8; 4] = (NSS + 2).to_be_bytes();
const MUST_VERIFY: [u8; 4] = (NSS + 3).to_be_bytes();

pub fn database(cas: &[CertificateDer]) -> Result<Vec<u8>> {
    let mut database = Connection::open_in_memory()?;
    let columns = names(COLUMNS.into_iter().flatten());
    database.execute(
        &format!("CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT{columns})"),
        [],
    )?;
    cas.iter().enumerate().try_for_each(|(index, ca)| insert(&database, index, ca))?;
    Ok(database.serialize(MAIN_DB)?.to_vec())
}

fn names(numbers: impl Iterator<Item = u32>) -> String {
    numbers.map(|number| format!(", a{number:x}")).collect()
}

fn insert(database: &Connection, index: usize, ca: &[u8]) -> Result<()> {
    const DER_INTEGER: u8 = 2;
    let certificate = x509_parser::parse_x509_certificate(ca)?.1;
    let serial = certificate.raw_serial();
    let serial = [&[DER_INTEGER, serial.len() as u8], serial].concat();
    let (name, hash) = (certificate.subject().as_raw(), digest(&SHA1_FOR_LEGACY_USE_ONLY, ca));
    let label = format!("egress {}", index + 1);
    let shared: [(u32, &[u8]); 5] = [
        (IS_STORED, &[1]),
        (IS_PRIVATE, &[0]),
        (LABEL, label.as_bytes()),
        (ISSUER, name),
        (SERIAL_NUMBER, &serial),
    ];
    let itself: Vec<(u32, &[u8])> = vec![
        (CLASS, &CERTIFICATE_CLASS),
        (CERTIFICATE_TYPE, &X509),
        (VALUE, ca),
        (SUBJECT, name),
        (ID, hash.as_ref()),
    ];
    let mut trust: Vec<(u32, &[u8])> = vec![
        (CLASS, &TRUST_CLASS),
        (SERVER_AUTH, &TRUSTED_ISSUER),
        (STEP_UP_APPROVED, &[0]),
        (SHA1_HASH, hash.as_ref()),
    ];
    trust.extend(OTHER_USES.map(|usage| (usage, &MUST_VERIFY[..])));

    for (id, own) in (2 * index + 1..).zip([itself, trust]) {
        let (numbers, values): (Vec<_>, Vec<_>) = shared.into_iter().chain(own).unzip();
        let (columns, places) = (names(numbers.into_iter()), ", ?".repeat(values.len()));
        database.execute(
            &format!("INSERT INTO nssPublic (id{columns}) VALUES ({id}{places})"),
            params_from_iter(values),
        )?;
    }
    Ok(())
}
