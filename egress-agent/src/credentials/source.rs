//! Reads a key from where the config says it is.

use crate::{
    config::Source,
    sys::{self, Environment},
};
use anyhow::{Context, Result, ensure};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

const MAX_BYTES: u64 = 16 << 10;

/// Printable ASCII, so it is safe in a header.
#[derive(Clone, Debug, Deserialize)]
pub struct Secret(SecretString);

impl Secret {
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(!text.is_empty(), "it is empty; put the key there");
        ensure!(
            text.len() as u64 <= MAX_BYTES,
            "it is over {MAX_BYTES} bytes; put only the key there"
        );
        ensure!(
            text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' '),
            "it has several lines or characters that no header can carry; put only the key there"
        );
        Ok(Self(text.into()))
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

/// For the way from the supervisor to the proxy.
impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

pub fn read(source: &Source, environment: &Environment) -> Result<Secret> {
    match source {
        Source::Env(name) => {
            // Many keys would pass for a name, and one that was pasted here must not be printed.
            let is_a_name = !name.as_str().contains(|c: char| c.is_ascii_lowercase());
            let shown =
                if is_a_name { format!("${name}") } else { "the variable that `env` names".into() };
            let value = environment.get(name.as_str()).with_context(|| {
                format!(
                    "{shown} is not set; export it, and start egress without sudo, which drops it"
                )
            })?;
            Secret::new(&value.to_string_lossy()).with_context(|| format!("cannot use {shown}"))
        }
        Source::File(path) => (sys::read_text(path, MAX_BYTES).map(SecretString::from))
            .and_then(|text| Secret::new(text.expose_secret()))
            .with_context(|| format!("cannot use {}", path.display())),
    }
}
