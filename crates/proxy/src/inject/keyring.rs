//! One sandbox's credentials, at work on its requests.

use super::{SecretCache, Signing, credential::Credential, presentation::holds_only};
use egress_config::Scheme;
use egress_inspect::model::ModelTerms;
use egress_ipc::Issued;
use egress_policy::{
    CredentialId, Host, Permit, Reason, Refusal, VariableName, names_a_key, query_pairs,
};
use http::{header::COOKIE, request::Parts};
use std::sync::Arc;

/// In the order of [`egress_policy::Rules::credentials`].
pub struct Keyring {
    credentials: Vec<Credential>,
    pub secret_cache: Arc<SecretCache>,
}

#[derive(Default)]
pub struct Injected {
    /// The first credential that was used.
    pub credential: Option<CredentialId>,
    /// If the request is still to be signed.
    pub signing: Option<Box<Signing>>,
}

impl Keyring {
    pub fn new(credentials: Vec<Issued>, secret_cache: Arc<SecretCache>) -> Self {
        let with_slot = |Issued { name, placeholder, usage, model, secret_id, .. }| Credential {
            name,
            placeholder,
            usage,
            model,
            slot: secret_cache.slot(secret_id),
        };
        Self { credentials: credentials.into_iter().map(with_slot).collect(), secret_cache }
    }

    pub fn name(&self, id: CredentialId) -> &str {
        self.get(id).name.as_str()
    }

    pub fn model_terms(&self, name: &VariableName) -> Option<&ModelTerms> {
        self.credentials.iter().find(|credential| credential.name == *name)?.model.as_ref()
    }

    /// Returns the terms of the model's key that [`Self::inject`] would put in, if it would put in one.
    pub fn model_key(
        &self,
        permit: &Permit,
        host: &Host,
        head: &Parts,
    ) -> Result<Option<&ModelTerms>, Refusal> {
        let mut used =
            permit.credentials().iter().map(|id| self.get(*id)).filter_map(|credential| {
                let terms = credential.model.as_ref().filter(|terms| terms.applies_to(host))?;
                (credential.claim(head).is_some() || credential.is_called_for(head))
                    .then_some(terms)
            });
        match (used.next(), used.next()) {
            (Some(one), Some(other)) => Err(Reason::CredentialRequired.because(format!(
                "This request has both {} and {}, and the provider could go by either. Send one, \
                 or set `api = []` on the one that is not a model's key.",
                one.credential, other.credential
            ))),
            (terms, _) => Ok(terms),
        }
    }

    /// Puts the placeholder wherever the request has a real key in that key's own place.
    pub fn take_back(&self, permit: &Permit, head: &mut Parts) {
        for credential in permit.credentials().iter().map(|id| self.get(*id)) {
            credential.drop_added_headers(&mut head.headers);
            for secret in self.secret_cache.secrets_of(&credential.name) {
                credential.exchange(head, secret.expose(), &credential.placeholder);
            }
        }
    }

    /// Holds the request to the permit's config, and puts in the keys that it may have.
    pub async fn inject(&self, permit: &Permit, head: &mut Parts) -> Result<Injected, Refusal> {
        for id in permit.withheld() {
            self.get(*id).drop_placeholder(&mut head.headers);
        }
        permit.credentials().iter().try_for_each(|id| self.get(*id).prepare(head))?;
        if !permit.needs_one_of().is_empty() {
            self.require_placeholder(permit, head)?;
            // A session is a key too. SDKs send back a CDN's cookies, so they are dropped, not refused.
            if permit.credentials().iter().all(|id| !self.get(*id).uses(&COOKIE)) {
                head.headers.remove(COOKIE);
            }
        }
        let mut injected = Injected::default();
        for &id in permit.credentials() {
            let credential = self.get(id);
            let claim = credential.claim(head);
            if claim.is_none() && !credential.is_called_for(head) {
                continue;
            }
            let value = credential.slot.value().await.ok_or_else(|| {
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

    fn get(&self, id: CredentialId) -> &Credential {
        &self.credentials[id]
    }

    fn require_placeholder(&self, permit: &Permit, head: &Parts) -> Result<(), Refusal> {
        let wanted = || permit.needs_one_of().iter().map(|id| self.get(*id));
        let refuse = |problem: &str| {
            Err(Reason::CredentialRequired.because(format!(
                "This write {problem}. The host is writable only {}, and no other key. A `--write` \
                 rule for the host would allow any key.",
                self.get(permit.needs_one_of()[0]).describe_use(),
            )))
        };
        // AWS goes by the signature alone, and a request has room for just one.
        if wanted().any(|credential| credential.claim(head).is_some()) {
            return Ok(());
        }
        let mut is_ours = wanted().any(|credential| !credential.usage.add_headers.is_empty());
        let usable = || {
            permit.credentials().iter().filter(|id| self.get(**id).usage.scheme != Scheme::Sigv4)
        };
        for (name, value) in head.headers.iter().filter(|(_, value)| !value.is_empty()) {
            let mut owners = usable().filter(|id| self.get(**id).uses(name)).peekable();
            if owners.peek().is_none() && !names_a_key(name.as_str()) {
                continue;
            }
            match owners.find(|id| holds_only(value.as_bytes(), &self.get(**id).placeholder)) {
                Some(id) => is_ours |= permit.needs_one_of().contains(id),
                None => return refuse("carries another key in a header"),
            }
        }
        for (name, value) in query_pairs(&head.uri) {
            let mut owners = usable().filter(|id| self.get(**id).uses_parameter(&name)).peekable();
            if owners.peek().is_none() && !names_a_key(&name) {
                continue;
            }
            match owners.find(|id| value == self.get(**id).placeholder) {
                Some(id) => is_ours |= permit.needs_one_of().contains(id),
                None => return refuse("carries a key in its query"),
            }
        }
        if is_ours { Ok(()) } else { refuse("carries no key") }
    }
}
