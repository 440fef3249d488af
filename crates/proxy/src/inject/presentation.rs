//! The ways in which a request presents a key.

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT as BASE64};
use bytes::Bytes;
use egress_policy::{Template, names_a_key};
use http::{HeaderValue, Uri};
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use zeroize::Zeroizing;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Of the name that a key has in a subprotocol.
const MAX_NAME_BYTES: usize = 128;

/// `value` with `new` where `old` first stands, inside Basic credentials too.
pub fn swap(value: &[u8], old: &str, new: &str) -> Option<HeaderValue> {
    let replace = |text: &[u8]| {
        let (before, after) = split_around(text, old)?;
        Some(Zeroizing::new([before, new.as_bytes(), after].concat()))
    };
    secret_value(match basic(value) {
        Some(pair) => as_basic(&replace(&pair)?),
        None => replace(value)?,
    })
}

/// The value that a [`Template`] stands for. `Basic USER:PASSWORD` is encoded.
pub fn fill(template: &str, key: &str) -> Option<HeaderValue> {
    let (before, after) = template.split_once(Template::KEY)?;
    let text = Zeroizing::new([before, key, after].concat().into_bytes());
    match text.strip_prefix(b"Basic ").filter(|_| template.contains(':')) {
        Some(pair) => secret_value(as_basic(pair)),
        None => secret_value(text),
    }
}

/// `uri` with `new` in each chosen parameter whose whole value is `old`. `None` if there is none.
pub fn swap_in_query(
    uri: &Uri,
    is_chosen: impl Fn(&str) -> bool,
    old: &str,
    new: &str,
) -> Option<Uri> {
    let is_old = |pair: &str| {
        form_urlencoded::parse(pair.as_bytes())
            .any(|(name, value)| is_chosen(&name) && value == old)
    };
    let pairs = uri.query().filter(|query| query.split('&').any(is_old))?.split('&');
    let swapped = pairs.map(|pair| match pair.split_once('=') {
        Some((name, _)) if is_old(pair) => format!("{name}={}", utf8_percent_encode(new, RESERVED)),
        _ => pair.to_owned(),
    });
    let swapped = Zeroizing::new(swapped.collect::<Vec<_>>());
    with_query(uri, &Zeroizing::new(swapped.join("&")))
}

pub fn without_parameters(uri: &Uri, is_chosen: impl Fn(&str) -> bool) -> Option<Uri> {
    let is_kept = |pair: &&str| {
        !is_chosen(&form_urlencoded::parse(pair.as_bytes()).next().unwrap_or_default().0)
    };
    let kept: Vec<_> = uri.query().unwrap_or_default().split('&').filter(is_kept).collect();
    with_query(uri, &kept.join("&"))
}

/// A browser's WebSocket can set no header, so clients offer their key as a subprotocol: after a
/// name and a dot, or as the one after that name. Returns the key of each, or else all of it, and
/// whether it has such a name.
pub fn subprotocols(value: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
    let is_name = |name: &[u8]| {
        name.eq_ignore_ascii_case(b"bearer") || names_a_key(&String::from_utf8_lossy(name))
    };
    let offers = value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii);
    offers.scan(false, move |follows_name, offer| {
        let is_key = *follows_name;
        *follows_name = !is_key && is_name(offer);
        let mut dots = memchr::memchr_iter(b'.', offer).take_while(|dot| *dot <= MAX_NAME_BYTES);
        Some(match dots.find(|dot| is_name(&offer[..*dot])) {
            Some(dot) if !is_key => (&offer[dot + 1..], true),
            _ => (offer, is_key),
        })
    })
}

fn with_query(uri: &Uri, query: &str) -> Option<Uri> {
    let target = [uri.path(), if query.is_empty() { "" } else { "?" }, query].concat();
    let (mut parts, target) = (uri.clone().into_parts(), Bytes::from_owner(Zeroizing::new(target)));
    parts.path_and_query = Some(http::uri::PathAndQuery::from_maybe_shared(target).ok()?);
    Uri::from_parts(parts).ok()
}

/// Whether `path` belongs to git's smart HTTP or to Git LFS.
pub fn is_for_git(path: &str) -> bool {
    let rest = path.splitn(4, '/').nth(3).unwrap_or_default();
    matches!(rest, "info/refs" | "git-upload-pack" | "git-receive-pack")
        || rest.starts_with("info/lfs/")
}

pub fn holds(value: &[u8], placeholder: &str) -> bool {
    split_around(basic(value).as_deref().map_or(value, Vec::as_slice), placeholder).is_some()
}

/// Whether `value` holds `placeholder` and has no room for a second key beside it.
pub fn holds_only(value: &[u8], placeholder: &str) -> bool {
    if let Some(pair) = basic(value) {
        return match split_around(&pair, placeholder) {
            Some((b"", b"" | b":" | b":x" | b":X" | b":x-oauth-basic" | b":api_token")) => true,
            Some(([user @ .., b':'], b"")) => is_plain_user(user),
            _ => false,
        };
    }
    let is_word = |word: &[u8]| {
        word.len() <= 16 && word.iter().all(|b| b.is_ascii_alphabetic() || *b == b'-')
    };
    match split_around(value, placeholder) {
        // `KEY`, `Bearer KEY` or `Token token="KEY"`.
        Some((before, b"" | b"\"")) => match before.strip_suffix(b"\"").unwrap_or(before) {
            [] => true,
            [scheme @ .., b' '] => is_word(scheme.trim_ascii_end()),
            [words @ .., b'='] => words.splitn(2, |byte| *byte == b' ').all(is_word),
            _ => false,
        },
        _ => false,
    }
}

/// Some APIs take their key as the user name and ignore the password. Keys are long and random, so
/// a short name, lower-case words such as `x-access-token`, or a mail address is none.
fn is_plain_user(user: &[u8]) -> bool {
    let is_words = user.len() < 32
        && user.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'-' | b'_' | b'.' | b'2'));
    !user.contains(&b':') && (user.len() < 16 || is_words || user.contains(&b'@'))
}

fn secret_value(text: Zeroizing<Vec<u8>>) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_maybe_shared(Bytes::from_owner(text)).ok()?;
    // Keeps it out of HPACK's table, whose sizes would tell on it.
    value.set_sensitive(true);
    Some(value)
}

fn as_basic(pair: &[u8]) -> Zeroizing<Vec<u8>> {
    Zeroizing::new([b"Basic ", Zeroizing::new(BASE64.encode(pair)).as_bytes()].concat())
}

fn basic(value: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    let (scheme, encoded) = value.split_at_checked("basic ".len())?;
    scheme
        .eq_ignore_ascii_case(b"basic ")
        .then(|| BASE64.decode(encoded.trim_ascii()).ok().map(Zeroizing::new))?
}

fn split_around<'a>(text: &'a [u8], placeholder: &str) -> Option<(&'a [u8], &'a [u8])> {
    let start = memmem::find(text, placeholder.as_bytes())?;
    Some((&text[..start], &text[start + placeholder.len()..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn basic(pair: &str) -> String {
        format!("Basic {}", BASE64.encode(pair))
    }

    #[test]
    fn the_placeholder_is_swapped_wherever_the_value_holds_it() {
        for (value, expected) in [
            ("PH".into(), Some("real".into())),
            ("Bearer PH".into(), Some("Bearer real".into())),
            (basic("git:PH").replace("Basic", "basic"), Some(basic("git:real"))),
            (basic("PH:").replace('=', ""), Some(basic("real:"))),
            (basic("git:other"), None),
            ("Bearer other".into(), None::<String>),
        ] {
            assert_eq!(
                swap(value.as_bytes(), "PH", "real"),
                expected.map(|text| text.parse().unwrap()),
                "{value}"
            );
        }
    }

    #[test]
    fn a_key_is_told_from_the_other_subprotocols() {
        let offers =
            b"realtime, openai-insecure-api-key.sk.1,openai-beta.realtime-v1, token, KEY, mqtt";
        let keys: Vec<_> = subprotocols(offers).filter(|one| one.1).map(|one| one.0).collect();
        assert_eq!(keys, [&b"sk.1"[..], b"KEY"]);
    }

    #[test]
    fn a_second_key_has_no_room_beside_the_placeholder() {
        let theirs = "sk-0123456789abcdef0123456789abcdef";
        let alone = ["PH", "Bearer PH", "Token token=\"PH\"", "key=PH"].map(String::from);
        for value in alone.into_iter().chain(["x-access-token:PH", "PH:", ":PH"].map(basic)) {
            assert!(holds_only(value.as_bytes(), "PH"), "{value}");
        }
        for value in [
            format!("Bearer {theirs}"),
            format!("Bearer {theirs} PH"),
            format!("{theirs} PH"),
            format!("Bearer PH, Bearer {theirs}"),
            "Bearer short PH".into(),
            "Bearer xPH".into(),
            basic(&format!("{theirs}:PH")),
            basic("PH:short"),
            basic("aB3dE5gH7jK9mN1pQ3sT:PH"),
            basic("user:short:PH"),
        ] {
            assert!(!holds_only(value.as_bytes(), "PH"), "{value}");
        }
    }
}
