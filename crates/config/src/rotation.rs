//! How the audit log is rotated.

use crate::{Document, file};
use anyhow::Result;
use egress_policy::Rotation;
use toml::Spanned;

pub(super) fn rotation(document: &Document, written: file::Audit) -> Result<Rotation> {
    let number = |written: Option<Spanned<i64>>, default, most| match written {
        None => Ok(default),
        Some(number) => (u32::try_from(*number.get_ref())
            .ok()
            .filter(|number| (1..=most).contains(number)))
        .ok_or_else(|| document.error(&number, format!("expected a number from 1 to {most}"))),
    };
    Ok(Rotation {
        max_mib: number(written.max_mib, Rotation::DEFAULT.max_mib, 1 << 20)?,
        keep: number(written.keep, Rotation::DEFAULT.keep, Rotation::MAX_KEPT)?,
    })
}
