use super::*;
use crate::{
    host::Authority,
    refusal::Reason::*,
    repository::RepositoryLimit,
    request::{Action, Class},
    rules::CredentialScope,
};
use http::Method;

fn policy() -> Policy {
    policy_in(Mode::Enforce)
}

fn policy_in(mode: Mode) -> Policy {
    let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    Policy::new(Rules {
        quiet: Vec::new(),
        mcp: Vec::new(),
        mode,
        read: rules(&[
            "docs.example",
            "*.cdn.example",
            "files.example/public/**",
            "alt.example:8443",
            "GET get.example",
        ]),
        write: rules(&["open.example", "POST ci.example/builds/**", "bad.cdn.example:8443"]),
        deny: rules(&["bad.cdn.example", "open.example/admin/**", "DELETE open.example"]),
        passthrough: rules(&["*.cdn.example:444", "pinned.example"]),
        tcp: rules(&["db.example:5432", "203.0.113.9:22"]),
        credentials: vec![
            CredentialScope {
                follows_rules: false,
                hosts: rules(&["api.example", "gateway.example:8443"]),
                write: true,
                refuse: rules(&["POST */keys"]),
                limit: None,
            },
            CredentialScope { hosts: rules(&["open.example/v1/**"]), ..Default::default() },
            CredentialScope {
                follows_rules: false,
                hosts: rules(&["hub.example", "api.hub.example"]),
                write: true,
                refuse: Vec::new(),
                limit: Some(RepositoryLimit {
                    repository: "Acme/app".parse().unwrap(),
                    is_minted: false,
                }),
            },
        ],
    })
}

fn decide(line: &str) -> Result<(Vec<usize>, Vec<usize>), Reason> {
    decide_in(Mode::Enforce, line).map(|permit| (permit.credentials, permit.needs_one_of))
}

fn decide_in(mode: Mode, line: &str) -> Result<Permit, Reason> {
    let (method, url) = line.split_once(' ').unwrap();
    let (scheme, rest) = url.split_once("://").unwrap();
    let (authority, path) = rest.split_at(rest.find('/').unwrap());
    let Authority { host, port } = authority.parse().unwrap();
    let (tls, disguised) = (scheme == "https", method == "?");
    let method = method.parse().unwrap_or(Method::POST);
    let action = Action { method: &method, class: Class::of(&method, false, disguised) };
    let port = port.unwrap_or(if tls { 443 } else { 80 });
    let verdict = policy_in(mode).decide(&Request { host: &host, port, tls, action, path });
    verdict.map_err(|refusal| refusal.reason)
}

#[test]
fn learning_lifts_only_the_lack_of_a_rule_and_lends_no_key_to_it() {
    for (line, expected) in [
        ("GET https://docs.example/", Ok(None)),
        ("GET https://new.example:8000/", Ok(Some(HostNotListed))),
        ("GET https://files.example/secret", Ok(Some(PathNotListed))),
        ("POST https://docs.example/", Ok(Some(WriteNotAllowed))),
        ("POST https://hub.example/other/app", Ok(Some(WriteNotAllowed))),
        ("GET https://bad.cdn.example/", Err(DeniedByRule)),
        ("GET https://open.example//admin", Err(AmbiguousPath)),
        ("POST https://api.example/keys", Err(TokenMinting)),
        ("POST http://api.example/", Err(CredentialRequired)),
    ] {
        let permit = decide_in(Mode::Learn, line);
        assert!(permit.iter().all(|permit| permit.credentials.is_empty()), "{line}");
        assert_eq!(permit.map(|permit| permit.would_deny), expected, "{line}");
    }
    assert_eq!(decide_in(Mode::Learn, "POST https://api.example/").unwrap().needs_one_of, [0]);
}

#[test]
fn requests_follow_the_lists() {
    for (line, expected) in [
        ("GET https://docs.example/", None),
        ("OPTIONS http://docs.example/", None),
        ("POST https://docs.example/", Some(WriteNotAllowed)),
        ("get https://docs.example/", Some(WriteNotAllowed)),
        ("? https://docs.example/", Some(WriteNotAllowed)),
        ("GET https://docs.example:8443/", Some(HostNotListed)),
        ("GET https://www.docs.example/", Some(HostNotListed)),
        ("GET https://alt.example:8443/", None),
        ("GET https://alt.example/", Some(HostNotListed)),
        ("GET https://a.b.cdn.example/", None),
        ("GET https://cdn.example/", Some(HostNotListed)),
        ("GET https://evilcdn.example/", Some(HostNotListed)),
        ("GET https://bad.cdn.example/", Some(DeniedByRule)),
        ("GET https://bad.cdn.example:8443/", Some(DeniedByRule)),
        ("HEAD https://get.example/", None),
        ("OPTIONS https://get.example/", Some(PathNotListed)),
        ("GET https://files.example/secret", Some(PathNotListed)),
        ("POST https://ci.example/builds/7", None),
        ("GET https://ci.example/builds/7", None),
        ("PUT https://ci.example/builds/7", Some(WriteNotAllowed)),
        ("? https://ci.example/builds/7", Some(WriteNotAllowed)),
        ("PUT https://open.example/a", None),
        ("GET https://open.example/ADMIN/a", Some(DeniedByRule)),
        ("delete https://open.example/a", Some(DeniedByRule)),
        ("? https://open.example/a", Some(DeniedByRule)),
    ] {
        assert_eq!(decide(line).err(), expected, "{line}");
    }
}

#[test]
fn a_path_that_origins_could_read_across_a_rule_is_refused() {
    for path in [
        "files.example/public/../secret",
        "files.example/public/%2e%2E/secret",
        "files.example/public/..%2fsecret",
        "files.example/public/%252e%252e/secret",
        "files.example/public/..;x/secret",
        "files.example/public/..%5csecret",
        "files.example/public//../secret",
        "files.example/secret/../public/a",
        "open.example//admin",
        "open.example/%61dmin",
        "open.example/admin;x/a",
        "open.example/a%2fb/%2e%2e/admin",
        "open.example/v1/../other",
    ] {
        assert_eq!(decide(&format!("GET https://{path}")), Err(AmbiguousPath), "{path}");
    }
    for path in
        ["files.example/public/@scope%2fname", "files.example/public/a/../b", "docs.example/../a"]
    {
        assert!(decide(&format!("GET https://{path}")).is_ok(), "{path}");
    }
}

#[test]
fn a_credential_applies_only_to_its_hosts_over_https() {
    assert_eq!(decide("GET https://api.example/"), Ok((vec![0], vec![])));
    assert_eq!(decide("POST https://api.example/"), Ok((vec![0], vec![0])));
    assert_eq!(decide("GET http://api.example/"), Ok((vec![], vec![])));
    assert_eq!(decide("GET http://api.example:443/"), Ok((vec![], vec![])));
    assert_eq!(decide("GET https://api.example:80/"), Ok((vec![], vec![])));
    assert_eq!(decide("POST http://api.example/"), Err(CredentialRequired));
    assert_eq!(decide("GET https://api.example:8443/"), Err(HostNotListed));
    assert_eq!(decide("POST https://gateway.example:8443/"), Ok((vec![0], vec![0])));
    assert_eq!(decide("POST http://gateway.example:8443/"), Err(CredentialRequired));
    assert_eq!(decide("GET https://gateway.example/"), Err(HostNotListed));
    assert_eq!(decide("POST https://open.example/v1/a"), Ok((vec![1], vec![])));
    assert_eq!(decide("POST https://open.example/v2/a"), Ok((vec![], vec![])));
}

#[test]
fn an_endpoint_that_mints_keys_is_refused_however_it_is_spelt() {
    for line in [
        "POST https://api.example/keys",
        "POST https://api.example/KEYS/",
        "? https://api.example/keys",
    ] {
        assert_eq!(decide(line), Err(TokenMinting), "{line}");
    }
    assert_eq!(decide("POST https://api.example/a/../%6beys"), Err(AmbiguousPath));
    assert!(decide("GET https://api.example/keys").is_ok());
    assert!(decide("POST https://open.example/keys").is_ok());
}

#[test]
fn a_token_that_is_kept_to_a_repository_goes_only_to_its_paths() {
    for path in [
        "hub.example/acme/App.git/info/refs",
        "hub.example/Acme/app",
        "api.hub.example/repos/acme/app/pulls",
    ] {
        assert_eq!(decide(&format!("GET https://{path}")), Ok((vec![2], vec![])), "{path}");
    }
    for path in [
        "hub.example/acme/app2",
        "hub.example/repos/acme/app",
        "api.hub.example/acme/app",
        "api.hub.example/graphql",
        "api.hub.example/repositories/7/pulls",
    ] {
        assert_eq!(decide(&format!("GET https://{path}")), Ok((vec![], vec![])), "{path}");
        assert_eq!(decide(&format!("POST https://{path}")), Err(WriteNotAllowed), "{path}");
    }
    assert_eq!(decide("GET https://api.hub.example/repos/acme/app/../other"), Err(AmbiguousPath));
}

#[test]
fn a_tunnel_is_for_its_own_host_and_port_and_allows_no_request() {
    for (kind, host, port, expected) in [
        (Tunnel::Tcp, "db.example", 5432, Ok(())),
        (Tunnel::Tcp, "db.example", 22, Err(HostNotListed)),
        (Tunnel::Tcp, "203.0.113.9", 22, Ok(())),
        (Tunnel::Tcp, "pinned.example", 443, Err(HostNotListed)),
        (Tunnel::Passthrough, "pinned.example", 443, Ok(())),
        (Tunnel::Passthrough, "bad.cdn.example", 444, Err(DeniedByRule)),
    ] {
        let verdict = policy().decide_tunnel(kind, &host.parse().unwrap(), port);
        assert_eq!(verdict.map(drop).map_err(|refusal| refusal.reason), expected, "{host}:{port}");
    }
    assert_eq!(decide("GET http://pinned.example/"), Err(HostNotListed));
}

#[test]
fn only_names_that_a_request_could_reach_are_listed() {
    let lists = |name: &str| policy().lists(&name.parse().unwrap());
    assert_eq!(lists("api.example"), Ok(()));
    assert_eq!(lists("open.example"), Ok(()));
    assert_eq!(lists("bad.cdn.example"), Err(DeniedByRule));
    assert_eq!(lists("data.docs.example"), Err(HostNotListed));
}
