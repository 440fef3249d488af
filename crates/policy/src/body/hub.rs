//! A question to Hugging Face's hub about some files of a repository or a bucket.

use super::is_name;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paths {
    paths: Vec<String>,
}

impl Paths {
    pub fn are_plain(self) -> bool {
        self.paths.iter().all(|path| is_name(path))
    }
}

pub fn is_form_of_paths(body: &[u8]) -> bool {
    // Some servers split a form at semicolons too.
    !body.contains(&b';')
        && form_urlencoded::parse(body)
            .all(|(name, value)| matches!(&*name, "expand" | "paths") && is_name(&value))
}
