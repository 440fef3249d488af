//! One sandbox's credentials, at work on its requests.

use super::{
    Link, Links, SecretCache, Signing,
    credential::Credential,
    presentation::{holds_only, subprotocols, swap, swap_in_query},
};
use egress_config::{AWS_SECRET, Scheme};
use egress_inspect::model::ModelTerms;
use egress_ipc::{Issued, Secret};
use egress_net::Target;
use egress_policy::{
    CredentialId, Host, Permit, Reason, Refusal, VariableName, names_a_key, query_pairs,
};
use http::{
    HeaderMap, HeaderValue, Uri,
    header::{AUTHORIZATION, COOKIE, SEC_WEBSOCKET_PROTOCOL},
    request::Parts,
};
use std::sync::Arc;

/// In the order of [`egress_policy::Rules::credentials`].
pub struct Keyring {
    credentials: Vec<Credential>,
    pub secret_cache: Arc<SecretCache>,
}

#[derive(Default)]
pub struct Injected {
    /// The first credential that was used, or whose upload link was.
    pub credential: Option<CredentialId>,
    /// If the request is still to be signed.
    pub signing: Option<Box<Signing>>,
}

impl Keyring {
    pub fn new(credentials: Vec<Issued>, secret_cache: Arc<SecretCache>) -> Self {
        let with_slot = |Issued { name, placeholder, usage, model, secret_id, variables }| {
            let secret = variables.into_iter().find(|(name, _)| name.as_str() == AWS_SECRET);
            let aws_secret =
                secret.filter(|_| usage.scheme == Scheme::Sigv4).map(|(_, value)| value);
            Credential {
                name,
                placeholder,
                aws_secret,
                usage,
                model,
                slot: secret_cache.slot(secret_id),
            }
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

    /// Returns a header's value with the placeholder for the key, if it has the key.
    pub fn with_placeholder(&self, id: CredentialId, value: &HeaderValue) -> Option<HeaderValue> {
        let credential = self.get(id);
        let secrets = self.secret_cache.secrets_of(&credential.name);
        let swap =
            |secret: &Secret| swap(value.as_bytes(), secret.expose(), &credential.placeholder);
        secrets.iter().filter(|_| credential.usage.add_headers.is_empty()).find_map(swap)
    }

    /// An origin may repeat the request's query in a link, which the response guard would spoil.
    pub fn take_back_from_link(&self, id: CredentialId, url: &mut HeaderValue) {
        let credential = self.get(id);
        let Ok(uri) = Uri::try_from(url.as_bytes()) else { return };
        let swap = |secret: &Secret| {
            let is_own = |name: &str| credential.uses_parameter(name);
            swap_in_query(&uri, is_own, secret.expose(), &credential.placeholder)?
                .to_string()
                .parse()
                .ok()
        };
        if let Some(swapped) = self.secret_cache.secrets_of(&credential.name).iter().find_map(swap)
        {
            *url = swapped;
        }
    }

    /// Lets `link` stand in for the credential, in a request that has the keys of `headers`.
    pub fn add_link(&self, id: CredentialId, link: &Link, headers: &HeaderMap, links: &Links) {
        let credential = self.get(id);
        links.add(&credential.placeholder, link, &credential.other_keys(headers));
    }

    /// Holds the request to the permit's config, and puts in the keys that it may have.
    pub async fn inject(
        &self,
        permit: &Permit,
        origin: &Target,
        links: &Links,
        head: &mut Parts,
    ) -> Result<Injected, Refusal> {
        for id in permit.withheld() {
            self.get(*id).drop_placeholder(&mut head.headers);
        }
        let usable = || self.going_to(permit.credentials(), &origin.host);
        usable().try_for_each(|id| self.get(id).prepare(head))?;
        let mut injected = Injected::default();
        if !permit.needs_one_of().is_empty() {
            if let Err(refusal) = self.require_placeholder(permit, &origin.host, head) {
                injected.credential =
                    Some(self.owner_of_link(permit, origin, links, head).ok_or(refusal)?);
            }
            // A session is a key too. SDKs send back a CDN's cookies, so they are dropped, not refused.
            if usable().all(|id| !self.get(id).uses(&COOKIE)) {
                head.headers.remove(COOKIE);
            }
        }
        for id in usable() {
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

    fn going_to(&self, ids: &[CredentialId], host: &Host) -> impl Iterator<Item = CredentialId> {
        ids.iter().copied().filter(move |id| self.get(*id).goes_to(host))
    }

    fn owner_of_link(
        &self,
        permit: &Permit,
        origin: &Target,
        links: &Links,
        head: &Parts,
    ) -> Option<CredentialId> {
        let link = Link { host: origin.host.clone(), port: origin.port, target: head.uri.clone() };
        permit.needs_one_of().iter().copied().find(|id| {
            let credential = self.get(*id);
            links.has(&credential.placeholder, &link, &credential.other_keys(&head.headers))
        })
    }

    fn require_placeholder(
        &self,
        permit: &Permit,
        host: &Host,
        head: &Parts,
    ) -> Result<(), Refusal> {
        let wanted = || self.going_to(permit.needs_one_of(), host).map(|id| self.get(id));
        let Some(first) = wanted().next().filter(|_| !resumes_upload(host, head)) else {
            return Err(Reason::CredentialRequired.because(format!(
                "This is no upload link that this sandbox was given in answer to {}, so it could lead \
                 to anyone's storage. Start the upload again. A `--write` rule for the host would \
                 allow any link.",
                self.get(permit.needs_one_of()[0]).name,
            )));
        };
        let refuse = |problem: &str| {
            Err(Reason::CredentialRequired.because(format!(
                "This write {problem}. The host is writable only {}, and no other key. A `--write` \
                 rule for the host would allow any key.",
                first.describe_use(),
            )))
        };
        // AWS goes by the signature alone, and a request has room for just one.
        if wanted().any(|credential| credential.claim(head).is_some()) {
            return Ok(());
        }
        let mut is_ours = wanted().any(|credential| !credential.usage.add_headers.is_empty());
        let usable = || {
            self.going_to(permit.credentials(), host)
                .filter(|id| self.get(*id).usage.scheme != Scheme::Sigv4)
        };
        for (name, value) in head.headers.iter().filter(|(_, value)| !value.is_empty()) {
            let owners = || usable().filter(|id| self.get(*id).uses(name));
            let mut is_allowed = |(text, is_key): (&[u8], bool)| {
                let owner = owners().find(|id| holds_only(text, &self.get(*id).placeholder));
                is_ours |= owner.is_some_and(|id| permit.needs_one_of().contains(&id));
                owner.is_some() || !is_key
            };
            let has_no_other = if name == SEC_WEBSOCKET_PROTOCOL {
                subprotocols(value.as_bytes()).all(is_allowed)
            } else {
                is_allowed((
                    value.as_bytes(),
                    owners().next().is_some() || names_a_key(name.as_str()),
                ))
            };
            if !has_no_other {
                return refuse("carries another key in a header");
            }
        }
        for (name, value) in query_pairs(&head.uri) {
            let mut owners = usable().filter(|id| self.get(*id).uses_parameter(&name)).peekable();
            if owners.peek().is_none() && !names_a_key(&name) {
                continue;
            }
            match owners.find(|id| value == self.get(*id).placeholder) {
                Some(id) => is_ours |= permit.needs_one_of().contains(&id),
                None => return refuse("carries a key in its query"),
            }
        }
        match is_ours {
            true => Ok(()),
            // Git LFS looks for its login only once it has been asked for one.
            false if first.uses(&AUTHORIZATION) && head.uri.path().contains("/info/lfs/") => {
                refuse("carries no key")
                    .map_err(|refusal| Refusal { reason: Reason::LoginRequired, ..refusal })
            }
            false => refuse("carries no key"),
        }
    }
}

/// Google then goes by the upload's ID alone, whichever key comes with it.
fn resumes_upload(host: &Host, head: &Parts) -> bool {
    matches!(host, Host::Name(name) if name.is_under("googleapis.com"))
        && query_pairs(&head.uri).any(|(name, _)| name.eq_ignore_ascii_case("upload_id"))
}
