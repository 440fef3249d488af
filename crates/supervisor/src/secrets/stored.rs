//! Secrets in the environment and in files.

use anyhow::{Context, Result, ensure};
use egress_config::{AWS_KEY_ID, AWS_SECRET, AWS_SESSION, Stored};
use egress_ipc::{AwsIdentity, Fetched, Secret, Value};
use egress_policy::VariableName;
use egress_sys::{self as sys, Environment, SecretText};
use std::time::SystemTime;

const MAX_BYTES: u64 = 64 << 10;

/// `parse` gets its text. An error says where that came from.
pub fn read<T>(
    stored: &Stored,
    environment: &Environment,
    parse: impl FnOnce(SecretText) -> Result<T>,
) -> Result<T> {
    match stored {
        Stored::Env(name) => {
            // Many keys would pass for a name, and one that was pasted here must not be printed.
            let is_a_name = !name.as_str().contains(|c: char| c.is_ascii_lowercase());
            let shown =
                if is_a_name { format!("${name}") } else { "the variable that `env` names".into() };
            let value = environment.get(name.as_str()).with_context(|| {
                format!(
                    "{shown} is not set; export it, and start egress without sudo, which drops it"
                )
            })?;
            parse(value.to_string_lossy().into_owned().into())
                .with_context(|| format!("cannot use {shown}"))
        }
        Stored::File(path) => (sys::read_text(path, MAX_BYTES).and_then(|text| parse(text.into())))
            .with_context(|| format!("cannot use {}", path.display())),
    }
}

pub fn secret(stored: &Stored, environment: &Environment) -> Result<Secret> {
    read(stored, environment, Secret::try_from)
}

pub fn value(stored: &Stored, is_for_aws: bool, environment: &Environment) -> Result<Fetched> {
    let variable = |name| secret(&Stored::Env(VariableName::known(name)), environment);
    match stored {
        Stored::File(path) => read(stored, environment, |text| {
            // `expires_in` counts from when the file was written.
            let fetched = Fetched::parse(text.expose(), path.metadata()?.modified()?)?;
            ensure!(fetched.value.is_valid(SystemTime::now), "it has expired; write a new one");
            Ok(fetched)
        }),
        Stored::Env(_) if is_for_aws => {
            let session_token =
                environment.is_set(AWS_SESSION).then(|| variable(AWS_SESSION)).transpose()?;
            let aws = Some(AwsIdentity { key_id: variable(AWS_KEY_ID)?, session_token });
            Ok(Fetched::lasting(Value { secret: variable(AWS_SECRET)?, aws, expires: None }))
        }
        Stored::Env(_) => Ok(Fetched::lasting(Value::lasting(secret(stored, environment)?))),
    }
}

/// One line from the end of a private key, which tells that the key is there and gives little of it
/// away. The last may be too short.
pub fn sample_of_key(pem: &SecretText) -> Option<Secret> {
    let mut lines = pem.expose().lines().filter(|line| line.len() >= 64 && !line.starts_with('-'));
    Secret::new(lines.next_back()?).ok()
}
