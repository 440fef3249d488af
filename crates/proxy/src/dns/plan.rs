//! What to do about one question.

use egress_policy::{HostName, Reason, verify_targets};
use hickory_proto::rr::RecordType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// Ask the approved resolvers.
    Resolve,
    /// Give an address that leads to the proxy, which will explain the refusal.
    Synthesise(Reason),
    /// The same, for a name that the proxy itself answers to, or will ask a person about.
    Own,
    /// With an address, or with none.
    Loopback(bool),
    Empty(Option<Reason>),
    NoSuchName(Reason),
}

/// `listed` is whether a resolver may hear of the name.
pub fn plan(
    name: &HostName,
    kind: RecordType,
    listed: Result<(), Reason>,
    search: &[HostName],
) -> Plan {
    use RecordType::*;
    if name.is_localhost() {
        return Plan::Loopback(kind == A);
    }
    // Under `--read '*'`, reverse look-ups would name every machine of the inner network.
    if name.is_under("in-addr.arpa") || name.is_under("ip6.arpa") {
        return Plan::NoSuchName(Reason::ProtocolNotAllowed);
    }
    match (listed, kind) {
        (Err(leak @ Reason::CredentialLeak), A) => Plan::Synthesise(leak),
        (Err(leak @ Reason::CredentialLeak), _) => Plan::Empty(Some(leak)),
        // An address here would end the client's search before it came to the name that was meant.
        (Err(_), _) if is_searched(name, search) => Plan::NoSuchName(Reason::SearchDomain),
        // These would lead clients to IPv6, QUIC and encrypted ClientHellos.
        (_, AAAA | HTTPS | SVCB) => Plan::Empty(listed.err()),
        (Err(reason), A) => Plan::Synthesise(reason),
        (Err(reason), _) => Plan::Empty(Some(reason)),
        (Ok(()), ANY | AXFR | IXFR | OPT | TSIG | ZERO | Unknown(_)) => {
            Plan::Empty(Some(Reason::ProtocolNotAllowed))
        }
        (Ok(()), A) if name.is_under(verify_targets::DOMAIN) => Plan::Own,
        (Ok(()), _) if name.is_under(verify_targets::DOMAIN) => Plan::Empty(None),
        (Ok(()), _) => Plan::Resolve,
    }
}

impl Plan {
    /// The connection that follows is asked about, so the look-up of an unlisted name is no denial.
    pub fn while_asking(self, kind: RecordType) -> Self {
        use RecordType::*;
        match (self, kind) {
            (Self::Synthesise(Reason::HostNotListed), _) => Self::Own,
            (Self::Empty(Some(Reason::HostNotListed)), AAAA | HTTPS | SVCB) => Self::Empty(None),
            _ => self,
        }
    }
}

pub fn is_searched(name: &HostName, search: &[HostName]) -> bool {
    search.iter().any(|domain| name.is_under(domain.as_str()))
}

#[cfg(test)]
mod tests {
    use super::{Plan::*, RecordType::*, *};
    use egress_policy::{Policy, Rules};

    #[test]
    fn only_a_listed_name_is_resolved() {
        let read =
            ["a.example", "listed.corp.example", "*.arpa"].map(|rule| rule.parse().unwrap()).into();
        let policy = Policy::new(Rules { read, ..Rules::default() });
        for (name, kind, expected) in [
            ("a.example", A, Resolve),
            ("a.example", TXT, Resolve),
            ("a.example", AAAA, Empty(None)),
            ("a.example", HTTPS, Empty(None)),
            ("a.example", AXFR, Empty(Some(Reason::ProtocolNotAllowed))),
            ("b.example", A, Synthesise(Reason::HostNotListed)),
            ("b.example", TXT, Empty(Some(Reason::HostNotListed))),
            ("listed.corp.example", A, Resolve),
            ("a.example.corp.example", A, NoSuchName(Reason::SearchDomain)),
            ("a.example.corp.example", AAAA, NoSuchName(Reason::SearchDomain)),
            ("app.localhost", A, Loopback(true)),
            ("1.0.0.10.in-addr.arpa", PTR, NoSuchName(Reason::ProtocolNotAllowed)),
        ] {
            let name = name.parse().unwrap();
            let search = ["corp.example".parse().unwrap()];
            assert_eq!(plan(&name, kind, policy.lists(&name), &search), expected, "{name} {kind}");
        }
    }
}
