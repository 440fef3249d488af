//! The host's own list of names.

use anyhow::{Context, Result};
use egress_policy::{Host, HostName, Openings};
use egress_sys as sys;
use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, Ipv4Addr},
};

pub const HOSTS: &str = "/etc/hosts";

pub struct HostsFile(String);

impl HostsFile {
    pub fn read() -> Result<Self> {
        let bytes =
            sys::if_found(fs::read(HOSTS)).with_context(|| format!("cannot read {HOSTS}"))?;
        Ok(Self(String::from_utf8_lossy(&bytes.unwrap_or_default()).into()))
    }

    /// Returns the IPv4 addresses of each name. Lists that block names with 0.0.0.0 are long, and are left out.
    pub fn addresses(&self) -> BTreeMap<HostName, Vec<Ipv4Addr>> {
        let mut addresses = BTreeMap::<_, Vec<_>>::new();
        for (ip, names) in self.0.lines().filter_map(entry) {
            if let IpAddr::V4(ip) = ip
                && !ip.is_unspecified()
            {
                for name in names
                    .filter_map(|name| name.parse::<HostName>().ok())
                    .filter(|name| !name.is_localhost())
                {
                    addresses.entry(name).or_default().push(ip);
                }
            }
        }
        addresses
    }

    /// Returns the file for a worker that has a network of its own, if that differs.
    ///
    /// Programs bind to their machine's name, so a name of the host's leads to the worker's own address,
    /// `inside`. A name that `openings` lets lead to the host is left to egress's DNS.
    pub fn for_worker(
        &self,
        host_name: &str,
        own: &[Ipv4Addr],
        inside: Ipv4Addr,
        openings: &Openings,
    ) -> Option<String> {
        let (mut text, mut has_host_name) = (String::new(), false);
        for line in self.0.split_inclusive('\n') {
            let entry = entry(line);
            has_host_name |= entry.clone().is_some_and(|(ip, mut names)| {
                ip.is_ipv4() && names.any(|name| name.eq_ignore_ascii_case(host_name))
            });
            let Some((ip, names)) =
                entry.filter(|(ip, _)| ip.is_loopback() || own.iter().any(|own| ip == own))
            else {
                text += line;
                continue;
            };
            let is_opened =
                |name: &&str| name.parse::<Host>().is_ok_and(|host| openings.lets(&host, ip, true));
            let kept = Vec::from_iter(names.clone().filter(|name| !is_opened(name)));
            if ip.is_loopback() && kept.len() == names.count() {
                text += line;
            } else if !kept.is_empty() {
                text += &format!(
                    "{} {}\n",
                    if ip.is_loopback() { ip } else { inside.into() },
                    kept.join(" ")
                );
            }
        }
        if !has_host_name && host_name.parse::<HostName>().is_ok() {
            text += &format!("\n{inside} {host_name}\n");
        }
        (text != self.0).then_some(text)
    }
}

/// Like the C library, this passes over a line that it cannot read.
fn entry(line: &str) -> Option<(IpAddr, std::str::SplitAsciiWhitespace<'_>)> {
    let mut words = line.split('#').next()?.split_ascii_whitespace();
    Some((words.next()?.parse().ok()?, words))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_file_differs_only_in_the_names_of_the_host() {
        let file = |text: &str| HostsFile(text.into());
        let openings = Openings {
            entries: vec!["app.example=127.0.0.1".parse().unwrap()],
            ..Openings::default()
        };
        let for_worker = |text| {
            file(text).for_worker("box", &[[10, 0, 0, 5].into()], [192, 0, 0, 8].into(), &openings)
        };
        assert_eq!(for_worker("127.0.1.1\tBox # mine\r\n10.0.0.6 db\nnonsense"), None);
        assert_eq!(for_worker("10.0.0.5 box.example box").unwrap(), "192.0.0.8 box.example box\n");
        assert_eq!(
            for_worker("127.0.0.1 localhost app.example\n").unwrap(),
            "127.0.0.1 localhost\n\n192.0.0.8 box\n"
        );
        let addresses =
            file("0.0.0.0 ads.example\n10.0.0.6 DB # db.example\n::1 six\n10.0.0.7 db").addresses();
        assert_eq!(format!("{addresses:?}"), r#"{HostName("db"): [10.0.0.6, 10.0.0.7]}"#);
    }
}
