//! What must hold of this module's parsers, for the fuzz targets.

use super::{config, ids::Hash, index::Index};

/// An index or a config from a job. What egress writes of it for the host reads back the same.
pub fn git_directory(bytes: &[u8]) {
    if let Ok(index) = Index::parse(bytes, Hash::Sha1) {
        assert!(
            Index::parse(&index.to_bytes(Hash::Sha1), Hash::Sha1).is_ok_and(|again| again == index)
        );
    }
    let mut settings = config::parse(bytes).unwrap_or_default();
    settings.retain(|key, values| !values.is_empty() && config::is_harmless(key, values));
    if let Ok(text) = config::apply(b"", &settings) {
        assert_eq!(config::parse(&text).unwrap(), settings);
    }
}
