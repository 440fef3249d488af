//! What a credential may be used for at a model's provider.

use super::{ApiName, Endpoint, api};
use egress_policy::{
    Action, Class, Host, HostPattern, NamePattern, Reason, Refusal, Rule, VariableName,
};
use http::request::Parts;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ModelTerms {
    pub credential: VariableName,
    /// `None` leaves it to each request's host.
    pub apis: Option<Vec<ApiName>>,
    pub endpoints: Endpoints,
    /// The open-ended tools that pass.
    pub provider_tools: Vec<NamePattern>,
    /// `None` for any.
    pub models: Option<Vec<NamePattern>>,
    pub max_tokens: Option<u64>,
    /// The paths beneath which gateways serve the API.
    pub bases: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Endpoints {
    /// Inference, and what these rules name.
    Inference(Vec<Rule>),
    All,
}

impl ModelTerms {
    /// Whether a request to one of `hosts` could be for an API that egress knows.
    pub fn may_apply_to(&self, hosts: &[Rule]) -> bool {
        hosts.iter().any(|rule| match (&self.apis, &rule.host) {
            (Some(apis), _) => !apis.is_empty(),
            (None, HostPattern::Exact(host)) => self.applies_to(host),
            (None, _) => true,
        })
    }

    pub fn applies_to(&self, host: &Host) -> bool {
        api::spoken(self.apis.as_deref(), host).next().is_some()
    }

    /// Returns the endpoint of inference that a request is for, or `None` if it may go to another.
    pub fn admit(
        &self,
        host: &Host,
        head: &Parts,
        class: Class,
        is_websocket: bool,
    ) -> Result<Option<Endpoint>, Refusal> {
        let path = head.uri.path();
        let method = if is_websocket { api::WEBSOCKET } else { head.method.as_str() };
        let apis = api::spoken(self.apis.as_deref(), host);
        let found = api::find(apis, &self.bases, method, path);
        if let Some(endpoint) = found.filter(|_| class != Class::MethodOverride) {
            return Ok(Some(endpoint));
        }
        let action = Action { method: &head.method, class };
        match &self.endpoints {
            // Another spelling of an endpoint must not get round its checks.
            _ if class == Class::MethodOverride || api::is_near(&self.bases, method, path) => {
                Err(Reason::AmbiguousPath.because(
                    "The provider could take this for an endpoint of inference. Send it with no \
                     method override, and with the path as the API's reference writes it.",
                ))
            }
            Endpoints::All => Ok(None),
            Endpoints::Inference(rules)
                if rules.iter().any(|one| one.names(host, action, path)) =>
            {
                Ok(None)
            }
            Endpoints::Inference(_) => Err(self.not_inference("This endpoint")),
        }
    }

    pub(super) fn not_inference(&self, what: &str) -> Refusal {
        let name = &self.credential;
        Reason::EndpointNotAllowed.because(format!(
            "{what} is not inference, which is all that {name} buys by default. To allow it, set \
             `endpoints` under [credentials.{name}] in the config, to a list of rules or to \"all\"."
        ))
    }
}
