//! Host names, rules and paths.

use egress_policy::{Action, Authority, Class, Host, Policy, Request, Rule, Rules};
use http::Method;

/// One host has one spelling, and that is inert.
pub fn host(text: &[u8]) {
    let Ok(parsed) = String::from_utf8_lossy(text).parse::<Authority>() else { return };
    let written = parsed.to_string();
    assert_eq!(written.parse(), Ok(parsed.clone()));
    assert_eq!(written.to_uppercase().parse(), Ok(parsed.clone()));
    assert!(written.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte)));
    if let Host::Name(name) = parsed.host {
        assert!(name.as_str().len() <= 253 && name.as_str().parse::<std::net::IpAddr>().is_err());
    }
}

/// It means the same after its way to the proxy, which is as text.
pub fn rule(text: &[u8]) {
    match String::from_utf8_lossy(text).parse::<Rule>() {
        Ok(rule) => assert_eq!(rule.to_string().parse(), Ok(rule)),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
}

/// The first line is a request's path, and the others are patterns; one that starts with `!` denies.
pub fn path(lines: &[u8]) {
    let lines = String::from_utf8_lossy(lines);
    let mut lines = lines.lines();
    let (path, host) =
        (format!("/{}", lines.next().unwrap_or_default()), "a.example".parse().unwrap());
    let (deny, read): (Vec<_>, Vec<_>) = lines.take(8).partition(|line| line.starts_with('!'));
    let allows = |read: &[&str], deny: &[&str]| {
        let [read, deny] = [read, deny].map(|patterns| {
            let rule = |pattern: &&str| {
                format!("a.example/{}", pattern.trim_start_matches('!')).parse().ok()
            };
            patterns.iter().filter_map(rule).collect()
        });
        let action = Action { method: &Method::GET, class: Class::of(&Method::GET, false, false) };
        let request = Request { host: &host, port: 443, tls: true, action, path: &path };
        Policy::new(Rules { read, deny, ..Rules::default() }).decide(&request).is_ok()
    };
    let is_allowed = allows(&read, &deny);
    // Rules take no account of their order, or of each other.
    let backwards = |list: &[_]| Vec::from_iter(list.iter().copied().rev());
    assert_eq!(is_allowed, allows(&backwards(&read), &backwards(&deny)));
    let passes_each_denial = deny.iter().all(|one| allows(&["**"], &[one]));
    assert_eq!(is_allowed, allows(&read, &[]) && passes_each_denial);
    assert!(!read.iter().any(|one| allows(&[one], &[])) || allows(&read, &[]));
}
