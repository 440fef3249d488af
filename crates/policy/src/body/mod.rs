//! Reads that use POST. A request counts as one only if its head claims so and its whole body bears
//! that out, so that this is no way to send anything anywhere. No I/O.

mod git;
mod graphql;
mod hub;
mod lfs;
mod npm;

use self::{
    graphql::Request,
    hub::Paths,
    lfs::Batch,
    npm::{Tree, Versions},
};
use crate::{Host, media_type};
use http::{Method, request::Parts};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadOnlyPost {
    GitFetch,
    GithubQuery,
    HubBucketPaths,
    HubPaths,
    LfsDownload,
    NpmAdvisories,
    NpmAudit,
}

impl ReadOnlyPost {
    pub fn from_head(host: &Host, head: &Parts) -> Option<Self> {
        let is_typed = |claimed: &Self| media_type(&head.headers) == claimed.media_type();
        Self::at(host, head).filter(|claimed| *claimed == Self::GithubQuery || is_typed(claimed))
    }

    /// The one that goes to this place.
    pub fn at(host: &Host, head: &Parts) -> Option<Self> {
        let path = head.uri.path();
        if head.method != Method::POST || head.uri.query().is_some() {
            return None;
        }
        let is = |wanted| matches!(host, Host::Name(name) if name.as_str() == wanted);
        if (is("huggingface.co") || is("hf.co")) && path.starts_with("/api/") {
            return Self::at_hub(path);
        }
        let ends = |ending| path.ends_with(ending) && has_one_reading(path);
        Some(match path {
            "/graphql" if is("api.github.com") => Self::GithubQuery,
            _ if ends("/git-upload-pack") => Self::GitFetch,
            _ if ends("/objects/batch") => Self::LfsDownload,
            _ if ends("/-/npm/v1/security/advisories/bulk") => Self::NpmAdvisories,
            _ if ends("/-/npm/v1/security/audits/quick") || ends("/-/npm/v1/security/audits") => {
                Self::NpmAudit
            }
            _ => return None,
        })
    }

    fn at_hub(path: &str) -> Option<Self> {
        // A revision such as `refs/pr/1` is one segment.
        if !has_one_reading(&path.replace("%2F", "/")) {
            return None;
        }
        let is_plain = |names: [&str; 2]| names.iter().all(|name| !name.contains('%'));
        match path.split('/').skip(2).collect::<Vec<_>>()[..] {
            ["buckets", owner, name, "paths-info"] if is_plain([owner, name]) => {
                Some(Self::HubBucketPaths)
            }
            ["datasets" | "models" | "spaces", owner, name, "paths-info", _]
                if is_plain([owner, name]) =>
            {
                Some(Self::HubPaths)
            }
            _ => None,
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::GitFetch => "application/x-git-upload-pack-request",
            Self::LfsDownload => "application/vnd.git-lfs+json",
            Self::HubPaths => "application/x-www-form-urlencoded",
            Self::GithubQuery | Self::HubBucketPaths | Self::NpmAdvisories | Self::NpmAudit => {
                "application/json"
            }
        }
    }

    /// Both as it is sent and unpacked.
    pub fn max_bytes(self) -> usize {
        match self {
            // What git's own server accepts.
            Self::GitFetch => 10 << 20,
            Self::NpmAdvisories | Self::NpmAudit => 4 << 20,
            Self::GithubQuery | Self::HubBucketPaths | Self::HubPaths | Self::LfsDownload => {
                1 << 20
            }
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::GitFetch => "a git fetch",
            Self::GithubQuery => "a GraphQL query with no mutation",
            Self::HubBucketPaths | Self::HubPaths => "a question about files on Hugging Face",
            Self::LfsDownload => "a Git LFS download",
            Self::NpmAdvisories | Self::NpmAudit => "an npm audit",
        }
    }

    pub fn matches_body(self, body: &[u8]) -> bool {
        match self {
            Self::GitFetch => git::is_fetch(body),
            Self::GithubQuery => object(body).is_some_and(Request::only_reads),
            Self::HubBucketPaths => object(body).is_some_and(Paths::are_plain),
            Self::HubPaths => hub::is_form_of_paths(body),
            Self::LfsDownload => object(body).is_some_and(Batch::only_downloads),
            Self::NpmAdvisories => object(body).is_some_and(Versions::are_plain),
            Self::NpmAudit => object(body).is_some_and(|tree: Tree| tree.is_plain()),
        }
    }
}

/// Otherwise an origin might stop reading before the ending that makes the claim.
fn has_one_reading(path: &str) -> bool {
    path.split('/').skip(1).all(|segment| {
        let decoded: Vec<u8> = percent_decode_str(segment).collect();
        !matches!(&decoded[..], b"" | b"." | b"..")
            && decoded.iter().all(|byte| !byte.is_ascii_control() && !b"/\\;?#%".contains(byte))
    })
}

/// Serde refuses a field that is given twice, which origins would read in different ways.
fn object<T: DeserializeOwned>(body: &[u8]) -> Option<T> {
    body.trim_ascii_start().starts_with(b"{").then(|| serde_json::from_slice(body).ok())?
}

/// One short line, as the name of a branch or a package is.
fn is_name(text: &str) -> bool {
    text.len() <= 512 && !text.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::{ReadOnlyPost::*, *};

    #[test]
    fn a_claim_needs_its_path_and_type_and_nothing_odd() {
        let git = "application/x-git-upload-pack-request";
        let form = "application/x-www-form-urlencoded";
        for (url, kind, expected) in [
            ("hf.co/api/datasets/a/b/paths-info/refs%2Fpr%2F1", form, Some(HubPaths)),
            ("hf.co/api/buckets/a/b/paths-info", "application/json", Some(HubBucketPaths)),
            ("hf.co/api/models/a/b/paths-info/..%2Fcommit%2Fmain", form, None),
            ("hf.co/api/models/a%2Fb/commit/paths-info/main", form, None),
            ("hf.co/api/models/a/paths-info/discussions", form, None),
            ("a.example/api/models/a/b/paths-info/main", form, None),
            ("a.example/My%20Team/.dotfiles.git/git-upload-pack", git, Some(GitFetch)),
            (
                "a.example/r/info/lfs/objects/batch",
                "application/vnd.git-lfs+json; charset=utf-8",
                Some(LfsDownload),
            ),
            (
                "a.example/npm/-/npm/v1/security/advisories/bulk",
                "application/json",
                Some(NpmAdvisories),
            ),
            ("api.github.com/graphql", "text/plain", Some(GithubQuery)),
            ("a.example/graphql", "application/json", None),
            ("api.github.com/graphql?query=mutation", "application/json", None),
            ("a.example/r/git-receive-pack", git, None),
            ("a.example/r/git-upload-pack", "application/json", None),
            ("a.example/r/git-upload-pack?service=git-receive-pack", git, None),
            ("a.example/delete;/git-upload-pack", git, None),
            ("a.example/delete%3F/git-upload-pack", git, None),
            ("a.example/delete%00/git-upload-pack", git, None),
            ("a.example/delete//git-upload-pack", git, None),
        ] {
            let request =
                http::Request::post(format!("https://{url}")).header("content-type", kind);
            let head = request.body(()).unwrap().into_parts().0;
            assert_eq!(
                ReadOnlyPost::from_head(&head.uri.host().unwrap().parse().unwrap(), &head),
                expected,
                "{url}"
            );
        }
    }

    #[test]
    fn a_body_must_be_all_that_it_claims_and_nothing_else() {
        let id = "a".repeat(40);
        let lines = |lines: &[&str]| {
            lines.iter().map(|line| format!("{:04x}{line}\n", line.len() + 5)).collect::<String>()
        };
        let want = lines(&[&format!("want {id} side-band-64k agent=git/2.39")]);
        let lfs = |operation: &str, more: &str| {
            format!(
                r#"{{"operation":"{operation}","objects":[{{"oid":"{}","size":1}}]{more}}}"#,
                "b".repeat(64)
            )
        };
        let query =
            |text: &str| serde_json::json!({"query": text, "variables": {"a": 1}}).to_string();
        for (read_only_post, body, expected) in [
            (GitFetch, "0000".into(), true),
            (GitFetch, format!("{want}0000{}", lines(&[&format!("have {id}"), "done"])), true),
            (GitFetch, format!("{}0001{}0000", lines(&["command=ls-refs"]), lines(&["peel", "ref-prefix refs/heads/é"])), true),
            (GitFetch, String::new(), false),
            (GitFetch, format!("{want}0000PACK"), false),
            (GitFetch, lines(&[&format!("{id} {id} refs/heads/main")]), false),
            (GitFetch, lines(&["want my secrets"]), false),
            (GitFetch, lines(&["command=push"]), false),
            (GitFetch, lines(&[&*format!("ref-prefix {}", "x".repeat(500)); 200]), false),
            (GitFetch, "ffff".into(), false),
            (GitFetch, "0003".into(), false),
            (LfsDownload, lfs("download", r#","transfers":["basic"],"ref":{"name":"refs/heads/main"},"hash_algo":"sha256""#), true),
            (LfsDownload, lfs("upload", ""), false),
            (LfsDownload, lfs("download", r#","operation":"upload""#), false),
            (LfsDownload, lfs("download", r#","Operation":"upload""#), false),
            (HubPaths, "paths=a%2Fb&paths=c&expand=true".into(), true),
            (HubPaths, "paths=a&content=b".into(), false),
            (HubPaths, "paths=a;content=b".into(), false),
            (HubBucketPaths, r#"{"paths":["a"]}"#.into(), true),
            (HubBucketPaths, r#"{"paths":["a"],"content":"b"}"#.into(), false),
            (NpmAdvisories, r#"{"@a/b":["1.0.0-rc.1+x"]}"#.into(), true),
            (NpmAdvisories, r#"{"a":["my private notes"]}"#.into(), false),
            (NpmAdvisories, r#"{"_attachments":{"a":"b"}}"#.into(), false),
            (NpmAudit, r#"{"name":"p","requires":{"a":"^1"},"dependencies":{"a":{"version":"1.0.0","dev":true}},"install":[],"metadata":{}}"#.into(), true),
            (NpmAudit, r#"{"dependencies":{"a":{"data":"x"}}}"#.into(), false),
            (GithubQuery, query("query Q { viewer { ...F mutation } } fragment F on User { a(b: \"mutation {\") }"), true),
            (GithubQuery, query("# mutation\n{ viewer { login } }"), true),
            (GithubQuery, query("query A { a } mutation B { b }"), false),
            (GithubQuery, query("{ a } #\rmutation { b }"), false),
            (GithubQuery, query(r#"{ a(b: ["""a""""""x"]) } mutation B { b } #"""]) }"#), false),
            (GithubQuery, query("subscription { a }"), false),
            (GithubQuery, query("type A { b: Int }"), false),
            (GithubQuery, query("{ a"), false),
            (GithubQuery, query(&"{a".repeat(100_000)), false),
            (GithubQuery, query(&format!("{{ a(b: {}) }}", "[".repeat(100_000))), false),
            (GithubQuery, r#"{"query":"{ a }","query":"mutation { b }"}"#.into(), false),
            (GithubQuery, r#"["{ a }"]"#.into(), false),
        ] {
            assert_eq!(read_only_post.matches_body(body.as_bytes()), expected, "{body:.200}");
        }
    }
}
