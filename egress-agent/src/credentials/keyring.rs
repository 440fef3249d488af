//! One sandbox's credentials, at work on its requests.

use super::{
    Issued, Vault,
    presentation::{self, holds, holds_only, names_a_key, query_pairs, swap, swap_in_query},
    sigv4::{self, Claim, Signing},
    vault::Slot,
};
use crate::{
    config::Scheme,
    policy::{CredentialId, Permit, Reason, Refusal},
};
use http::{
    HeaderMap, HeaderName,
    header::{AUTHORIZATION, COOKIE, Entry},
    request::Parts,
};
use std::sync::Arc;

/// In the order of [`crate::policy::Rules::credentials`].
pub struct Keyring {
    credentials: Vec<(Issued, Slot)>,
    pub vault: Arc<Vault>,
}

#[derive(Default)]
pub struct Injected {
    /// The first credential that was used.
    pub credential: Option<CredentialId>,
    /// If the request is still to be signed.
    pub signing: Option<Box<Signing>>,
}

impl Keyring {
    pub fn new(credentials: Vec<Issued>, vault: Arc<Vault>) -> Self {
        let with_slot = |issued: Issued| {
            let slot = vault.slot(issued.feed);
            (issued, slot)
        };
        Self { credentials: credentials.into_iter().map(with_slot).collect(), vault }
    }

    pub fn name(&self, id: CredentialId) -> &str {
        self.get(id).name.as_str()
    }

    /// Puts the placeholder wherever the request has a real key in that key's own place.
    pub fn take_back(&self, permit: &Permit, head: &mut Parts) {
        for credential in permit.credentials.iter().map(|id| self.get(*id)) {
            credential.drop_added_headers(&mut head.headers);
            for secret in self.vault.secrets_of(&credential.name) {
                credential.exchange(head, secret.expose(), &credential.placeholder);
            }
        }
    }

    /// Holds the request to the permit's terms, and puts in the keys that it may have.
    pub async fn inject(&self, permit: &Permit, head: &mut Parts) -> Result<Injected, Refusal> {
        permit.withheld.iter().for_each(|id| self.get(*id).drop_placeholder(&mut head.headers));
        permit.credentials.iter().try_for_each(|id| self.get(*id).prepare(head))?;
        if !permit.needs_one_of.is_empty() {
            self.require_placeholder(permit, head)?;
            // A session is a key too. SDKs send back a CDN's cookies, so they are dropped, not refused.
            if permit.credentials.iter().all(|id| !self.get(*id).uses(&COOKIE)) {
                head.headers.remove(COOKIE);
            }
        }
        let mut injected = Injected::default();
        for &id in &permit.credentials {
            let (credential, slot) = &self.credentials[id];
            let claim = credential.claim(head);
            if claim.is_none() && !credential.is_called_for(head) {
                continue;
            }
            let value = slot.value().await.ok_or_else(|| {
                Reason::CredentialUnavailable.because(format!(
                    "The source of {} gives no valid value. The host's `egress status`, or the \
                     output of `egress run`, has the cause.",
                    credential.name
                ))
            })?;
            match claim {
                Some(claim) => injected.signing = Some(Signing::new(claim, value).into()),
                None => credential.apply(head, value.secret.expose()),
            }
            injected.credential.get_or_insert(id);
        }
        Ok(injected)
    }

    fn get(&self, id: CredentialId) -> &Issued {
        &self.credentials[id].0
    }

    fn require_placeholder(&self, permit: &Permit, head: &Parts) -> Result<(), Refusal> {
        let wanted = || permit.needs_one_of.iter().map(|id| self.get(*id));
        let refuse = |problem: &str| {
            Err(Reason::CredentialRequired.because(format!(
                "This write {problem}. The host is writable only {}, and no other key. A `--write` \
                 rule for the host would allow any key.",
                self.get(permit.needs_one_of[0]).describe_use(),
            )))
        };
        // AWS goes by the signature alone, and a request has room for just one.
        if wanted().any(|credential| credential.claim(head).is_some()) {
            return Ok(());
        }
        let mut is_ours = wanted().any(|credential| !credential.usage.add_headers.is_empty());
        let usable =
            || permit.credentials.iter().filter(|id| self.get(**id).usage.scheme != Scheme::Sigv4);
        for (name, value) in head.headers.iter().filter(|(_, value)| !value.is_empty()) {
            let mut owners = usable().filter(|id| self.get(**id).uses(name)).peekable();
            if owners.peek().is_none() && !names_a_key(name.as_str()) {
                continue;
            }
            match owners.find(|id| holds_only(value.as_bytes(), &self.get(**id).placeholder)) {
                Some(id) => is_ours |= permit.needs_one_of.contains(id),
                None => return refuse("carries another key in a header"),
            }
        }
        for (name, value) in query_pairs(&head.uri) {
            let mut owners = usable().filter(|id| self.get(**id).uses_parameter(&name)).peekable();
            if owners.peek().is_none() && !names_a_key(&name) {
                continue;
            }
            match owners.find(|id| value == self.get(**id).placeholder) {
                Some(id) => is_ours |= permit.needs_one_of.contains(id),
                None => return refuse("carries a key in its query"),
            }
        }
        if is_ours { Ok(()) } else { refuse("carries no key") }
    }
}

impl Issued {
    fn uses(&self, header: &HeaderName) -> bool {
        self.usage.headers.iter().any(|own| own.0 == header)
    }

    fn uses_parameter(&self, name: &str) -> bool {
        self.usage.query.iter().any(|own| own == name)
    }

    fn describe_use(&self) -> String {
        let name = &self.name;
        match (self.usage.scheme, self.usage.headers.first(), self.usage.query.first()) {
            (Scheme::Sigv4, ..) => "with a signature made from $AWS_ACCESS_KEY_ID".into(),
            (_, Some(header), _) => format!("with the value of ${name} in the `{header}` header"),
            (_, None, Some(parameter)) => {
                format!("with the value of ${name} in the `{parameter}` parameter")
            }
            (_, None, None) => format!("with {name}, which egress adds itself"),
        }
    }

    fn claim(&self, head: &Parts) -> Option<Claim> {
        (self.usage.scheme == Scheme::Sigv4).then(|| Claim::find(head, &self.placeholder))?
    }

    fn drop_added_headers(&self, headers: &mut HeaderMap) {
        self.usage.add_headers.keys().for_each(|name| drop(headers.remove(&name.0)));
    }

    /// Left in, it would turn an anonymous read of a public repository into a 401.
    fn drop_placeholder(&self, headers: &mut HeaderMap) {
        for name in &self.usage.headers {
            if let Entry::Occupied(values) = headers.entry(&name.0)
                && values.iter().any(|value| holds(value.as_bytes(), &self.placeholder))
            {
                values.remove_entry_mult();
            }
        }
    }

    fn prepare(&self, head: &mut Parts) -> Result<(), Refusal> {
        if self.usage.scheme == Scheme::Sigv4 && self.claim(head).is_none() {
            sigv4::refuse_other_signatures(head, &self.placeholder)?;
        }
        self.drop_added_headers(&mut head.headers);
        // git reads no variable for a token, and GitHub takes one from it only as Basic.
        let is_ours = |value: &http::HeaderValue| holds(value.as_bytes(), &self.placeholder);
        if self.usage.scheme == Scheme::Github
            && self.uses(&AUTHORIZATION)
            && presentation::is_for_git(head.uri.path())
            && head.headers.get_all(AUTHORIZATION).iter().all(is_ours)
        {
            let basic = presentation::fill("Basic x-access-token:{key}", &self.placeholder);
            head.headers.remove(AUTHORIZATION);
            head.headers.extend(basic.map(|value| (AUTHORIZATION, value)));
        }
        Ok(())
    }

    fn is_called_for(&self, head: &Parts) -> bool {
        let in_header = |name: &crate::config::HeaderName| {
            head.headers
                .get_all(&name.0)
                .iter()
                .any(|value| holds(value.as_bytes(), &self.placeholder))
        };
        let in_query = || {
            query_pairs(&head.uri)
                .any(|(name, value)| self.uses_parameter(&name) && value == self.placeholder)
        };
        self.usage.scheme != Scheme::Sigv4
            && (!self.usage.add_headers.is_empty()
                || self.usage.headers.iter().any(in_header)
                || !self.usage.query.is_empty() && in_query())
    }

    fn apply(&self, head: &mut Parts, secret: &str) {
        self.exchange(head, &self.placeholder, secret);
        for (name, template) in &self.usage.add_headers {
            let value = presentation::fill(template.as_str(), secret);
            head.headers.extend(value.map(|value| (name.0.clone(), value)));
        }
    }

    /// Puts `new` for `old` in the credential's own headers and parameters.
    fn exchange(&self, head: &mut Parts, old: &str, new: &str) {
        for (_, value) in head.headers.iter_mut().filter(|(name, _)| self.uses(name)) {
            if let Some(swapped) = swap(value.as_bytes(), old, new) {
                *value = swapped;
            }
        }
        if !self.usage.query.is_empty()
            && let Some(uri) = swap_in_query(&head.uri, |name| self.uses_parameter(name), old, new)
        {
            head.uri = uri;
        }
    }
}
