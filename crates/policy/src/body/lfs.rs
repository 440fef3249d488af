//! A request to Git LFS's batch API.

use super::is_name;
use serde::Deserialize;

const MAX_TRANSFERS: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    operation: String,
    objects: Vec<Object>,
    transfers: Option<Vec<String>>,
    r#ref: Option<Reference>,
    hash_algo: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Object {
    oid: String,
    #[serde(rename = "size")]
    _size: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Reference {
    name: Option<String>,
}

impl Batch {
    pub fn only_downloads(self) -> bool {
        let is_hash = |Object { oid, .. }: &Object| {
            oid.len() == 64 && oid.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        let transfers = self.transfers.unwrap_or_default();
        let reference = self.r#ref.and_then(|reference| reference.name);
        self.operation == "download"
            && self.objects.iter().all(is_hash)
            && transfers.len() <= MAX_TRANSFERS
            && transfers.iter().chain(&reference).chain(&self.hash_algo).all(|text| is_name(text))
    }
}
