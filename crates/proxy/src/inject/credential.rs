//! One credential of a sandbox: finds its placeholder in a request, and puts the key there.

use super::{
    presentation::{self, holds, holds_only, swap, swap_in_query},
    secret_cache::Slot,
    sigv4::{self, Claim},
};
use egress_config::{Scheme, Usage};
use egress_inspect::model::ModelTerms;
use egress_policy::{Host, Refusal, VariableName, names_a_key, query_pairs};
use http::{
    HeaderMap, HeaderName,
    header::{AUTHORIZATION, Entry},
    request::Parts,
};

pub struct Credential {
    pub name: VariableName,
    pub placeholder: String,
    /// What the worker signs with, if it is AWS's.
    pub aws_secret: Option<String>,
    pub usage: Usage,
    pub model: Option<ModelTerms>,
    pub slot: Slot,
}

impl Credential {
    pub fn uses(&self, header: &HeaderName) -> bool {
        self.usage.headers.iter().any(|own| own.0 == header)
    }

    pub fn uses_parameter(&self, name: &str) -> bool {
        self.usage.query.iter().any(|own| own == name)
    }

    /// Returns the headers that hold a key which is not this one.
    pub fn other_keys(&self, headers: &HeaderMap) -> HeaderMap {
        let others = headers.iter().filter(|(name, value)| {
            if self.uses(name) {
                !holds_only(value.as_bytes(), &self.placeholder)
            } else {
                names_a_key(name.as_str())
            }
        });
        others.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// Policy counts its upload hosts among its hosts, but the key never goes there.
    pub fn goes_to(&self, host: &Host) -> bool {
        !self.usage.upload_hosts.contains(host)
    }

    pub fn describe_use(&self) -> String {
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

    pub fn claim(&self, head: &Parts) -> Option<Claim> {
        Claim::find(head, &self.placeholder, self.aws_secret.as_ref()?)
    }

    pub fn drop_added_headers(&self, headers: &mut HeaderMap) {
        self.usage.add_headers.keys().for_each(|name| drop(headers.remove(&name.0)));
    }

    /// Left in, it would turn an anonymous read of a public repository into a 401.
    pub fn drop_placeholder(&self, headers: &mut HeaderMap) {
        for name in &self.usage.headers {
            if let Entry::Occupied(values) = headers.entry(&name.0)
                && values.iter().any(|value| holds(value.as_bytes(), &self.placeholder))
            {
                values.remove_entry_mult();
            }
        }
    }

    pub fn prepare(&self, head: &mut Parts) -> Result<(), Refusal> {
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

    pub fn is_called_for(&self, head: &Parts) -> bool {
        let in_header = |name: &egress_policy::HeaderName| {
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

    pub fn apply(&self, head: &mut Parts, secret: &str) {
        self.exchange(head, &self.placeholder, secret);
        for (name, template) in &self.usage.add_headers {
            let value = presentation::fill(template.as_str(), secret);
            head.headers.extend(value.map(|value| (name.0.clone(), value)));
        }
    }

    /// Puts `new` for `old` in the credential's own headers and parameters.
    pub fn exchange(&self, head: &mut Parts, old: &str, new: &str) {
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
