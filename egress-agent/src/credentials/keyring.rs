//! One sandbox's credentials, at work on its requests.

use super::{
    Credential,
    presentation::{holds_only, names_a_key, swap},
};
use crate::policy::{CredentialId, Permit, Reason, Refusal};
use http::{HeaderMap, HeaderName, HeaderValue, header::COOKIE};

/// In the order of [`crate::policy::Rules::credentials`].
pub struct Keyring(Vec<Credential>);

impl Keyring {
    pub fn new(credentials: Vec<Credential>) -> Self {
        Self(credentials)
    }

    pub fn name(&self, id: CredentialId) -> &str {
        self.0[id].name.as_str()
    }

    /// Holds the request to the permit's terms, and swaps the placeholders that it may.
    /// Returns the first credential that was used.
    pub fn inject(
        &self,
        permit: &Permit,
        headers: &mut HeaderMap,
        query_names: impl Iterator<Item: AsRef<str>>,
    ) -> Result<Option<CredentialId>, Refusal> {
        if !permit.needs_one_of.is_empty() {
            self.require_placeholder(permit, headers, query_names)?;
            // A session is a key too. SDKs send back a CDN's cookies, so they are dropped, not refused.
            if permit.credentials.iter().all(|id| !self.0[*id].uses(&COOKIE)) {
                headers.remove(COOKIE);
            }
        }
        let mut used = None;
        for &id in &permit.credentials {
            let credential = &self.0[id];
            for (_, value) in headers.iter_mut().filter(|(name, _)| credential.uses(name)) {
                let swapped =
                    swap(value.as_bytes(), &credential.placeholder, credential.secret.expose());
                let swapped =
                    swapped.map(|text| HeaderValue::from_maybe_shared(bytes::Bytes::from(text)));
                if let Some(Ok(swapped)) = swapped {
                    *value = swapped;
                    // Keeps it out of HPACK's table, whose sizes would tell on it.
                    value.set_sensitive(true);
                    used.get_or_insert(id);
                }
            }
        }
        Ok(used)
    }

    fn require_placeholder(
        &self,
        permit: &Permit,
        headers: &HeaderMap,
        mut query_names: impl Iterator<Item: AsRef<str>>,
    ) -> Result<(), Refusal> {
        let refuse = |problem: &str| {
            let wanted = &self.0[permit.needs_one_of[0]];
            Err(Reason::CredentialRequired.because(format!(
                "This write {problem}. The host is writable only with the value of ${} in the `{}` \
                 header, and no other key. A `--write` rule for the host would allow any key.",
                wanted.name, wanted.headers[0],
            )))
        };
        let mut carries_placeholder = false;
        for (name, value) in headers.iter().filter(|(_, value)| !value.is_empty()) {
            let mut owners =
                permit.credentials.iter().filter(|id| self.0[**id].uses(name)).peekable();
            if owners.peek().is_none() && !names_a_key(name.as_str()) {
                continue;
            }
            match owners.find(|id| holds_only(value.as_bytes(), &self.0[**id].placeholder)) {
                Some(id) => carries_placeholder |= permit.needs_one_of.contains(id),
                None => return refuse("carries another key in a header"),
            }
        }
        if query_names.any(|name| names_a_key(name.as_ref())) {
            return refuse("carries a key in its query");
        }
        if carries_placeholder { Ok(()) } else { refuse("carries no key") }
    }
}

impl Credential {
    fn uses(&self, header: &HeaderName) -> bool {
        self.headers.iter().any(|own| own.0 == header)
    }
}
