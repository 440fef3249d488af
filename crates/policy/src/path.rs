//! Path patterns, and the ways in which origins read one path.

use percent_encoding::percent_decode;
use std::{borrow::Cow, fmt, str::FromStr};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern(Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Segment {
    One,
    Any,
    Literal { written: String, decoded: Vec<u8> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    #[error("a path cannot end with `/`; add `**` for everything beneath it, or remove the `/`")]
    TrailingSlash,
    #[error("a path cannot hold `//`, `.` or `..`")]
    NotNormal,
    #[error("`*` and `**` stand for whole segments of a path, so they go between slashes")]
    PartialWildcard,
    #[error("rules do not look at the query or fragment; remove it")]
    Query,
    #[error("a path cannot hold {0:?}; percent-encode it")]
    Character(char),
}

/// One way to split a request's path into segments.
#[derive(Debug, PartialEq, Eq)]
pub struct Reading<'a>(Vec<Cow<'a, [u8]>>);

/// Some origins ignore letter case, so what forbids must too, and what permits must not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Case {
    Exact,
    Ignore,
}

impl PathPattern {
    pub fn matches_everything(&self) -> bool {
        self.0.iter().all(|segment| *segment == Segment::Any)
    }

    /// The plain segments that it starts with, as a path in lower case.
    pub fn stem(&self) -> String {
        let plain = self.0.iter().map_while(|segment| match segment {
            Segment::Literal { written, .. } if !written.contains('%') => Some(["/", written]),
            _ => None,
        });
        plain.flatten().collect::<String>().to_ascii_lowercase()
    }

    pub fn matches(&self, reading: &Reading, case: Case) -> bool {
        // One trailing slash names the same resource.
        let path = match reading.0.split_last() {
            Some((last, rest)) if last.is_empty() => rest,
            _ => &reading.0,
        };
        // Backtracking only ever returns to the latest `**`, so the cost is pattern × path at worst.
        let (mut at, mut next, mut retry) = (0, 0, None);
        while let Some(segment) = path.get(at) {
            match self.0.get(next) {
                Some(Segment::Any) => (next, retry) = (next + 1, Some((next + 1, at))),
                Some(expected) if expected.matches(segment, case) => {
                    (at, next) = (at + 1, next + 1)
                }
                _ => {
                    let Some((after_any, tried)) = retry else { return false };
                    (at, next, retry) = (tried + 1, after_any, Some((after_any, tried + 1)));
                }
            }
        }
        self.0[next..].iter().all(|segment| *segment == Segment::Any)
    }
}

impl Segment {
    fn matches(&self, segment: &[u8], case: Case) -> bool {
        let same = |literal: &[u8]| match case {
            Case::Exact => literal == segment,
            Case::Ignore => literal.eq_ignore_ascii_case(segment),
        };
        match self {
            Self::Literal { written, decoded } => same(written.as_bytes()) || same(decoded),
            Self::One | Self::Any => !segment.is_empty(),
        }
    }
}

impl<'a> Reading<'a> {
    pub fn raw(path: &'a str) -> Self {
        Self(path.as_bytes().split(|byte| *byte == b'/').skip(1).map(Cow::Borrowed).collect())
    }

    /// What origins may make of `path`. Each server applies its own mix of these steps, and a mix
    /// can reach a place that neither all of them nor none does, so every mix that can differ is here.
    pub fn normalised(path: &str) -> impl Iterator<Item = Reading<'static>> {
        let once: Vec<u8> = percent_decode(path.as_bytes()).collect();
        let twice: Vec<u8> = percent_decode(&once).collect();
        let choices = |byte| [false, true].into_iter().take(1 + usize::from(twice.contains(&byte)));
        let steps: Vec<_> =
            choices(b';').flat_map(|cut| choices(b'\\').map(move |back| (cut, back))).collect();
        let mut texts = vec![(path.as_bytes().to_vec(), false)];
        if once != path.as_bytes() {
            texts.push((path.as_bytes().to_vec(), true));
            if twice != once {
                texts.push((twice, false));
            }
            texts.push((once, false));
        }
        texts.into_iter().flat_map(move |(text, decode_segments)| {
            steps.clone().into_iter().flat_map(move |(cut_parameters, backslashes)| {
                let split = split(&text, decode_segments, cut_parameters, backslashes);
                let merged: Vec<_> = split.iter().filter(|s| !s.is_empty()).cloned().collect();
                [without_dots(&split), without_dots(&merged), split, merged].map(Reading)
            })
        })
    }
}

type Segments = Vec<Cow<'static, [u8]>>;

fn split(path: &[u8], decode: bool, cut_parameters: bool, backslashes: bool) -> Segments {
    let segments = path.split(|byte| *byte == b'/' || backslashes && *byte == b'\\').skip(1);
    segments
        .map(|segment| {
            let end = segment.iter().position(|byte| cut_parameters && *byte == b';');
            let segment = &segment[..end.unwrap_or(segment.len())];
            Cow::Owned(if decode { percent_decode(segment).collect() } else { segment.to_vec() })
        })
        .collect()
}

fn without_dots(segments: &Segments) -> Segments {
    let mut kept = Vec::new();
    for segment in segments {
        match &**segment {
            b"." => {}
            b".." => drop(kept.pop()),
            _ => kept.push(segment.clone()),
        }
    }
    kept
}

/// Whether any origin could read `path` otherwise than as written.
pub fn needs_normalising(path: &str) -> bool {
    path.contains(['%', ';', '\\']) || path.contains("//") || path.contains("/.")
}

impl FromStr for PathPattern {
    type Err = PathError;

    /// `text` is what follows the first slash.
    fn from_str(text: &str) -> Result<Self, PathError> {
        match text.chars().find(|c| !c.is_ascii_graphic() || matches!(c, '?' | '#' | '\\')) {
            Some('?' | '#') => return Err(PathError::Query),
            Some(c) => return Err(PathError::Character(c)),
            None if text.is_empty() || text.ends_with('/') => return Err(PathError::TrailingSlash),
            None => {}
        }
        let segment = |written: &str| match written {
            "*" => Ok(Segment::One),
            "**" => Ok(Segment::Any),
            "" | "." | ".." => Err(PathError::NotNormal),
            _ if written.contains('*') => Err(PathError::PartialWildcard),
            _ => {
                let decoded = percent_decode(written.as_bytes()).collect();
                Ok(Segment::Literal { written: written.into(), decoded })
            }
        };
        text.split('/').map(segment).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|segment| match segment {
            Segment::One => f.write_str("/*"),
            Segment::Any => f.write_str("/**"),
            Segment::Literal { written, .. } => write!(f, "/{written}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_star_is_one_segment_and_two_are_any_number() {
        for (pattern, path, expected) in [
            ("v1/*", "/v1/a", true),
            ("v1/*", "/v1/a/", true),
            ("v1/*", "/v1/", false),
            ("v1/*", "/v1/a/b", false),
            ("v1/**", "/v1", true),
            ("v1/**", "/v1/a/b", true),
            ("v1/**", "/v10", false),
            ("v1/**", "/V1/a", false),
            ("**", "/", true),
            ("**/a/b", "/a/a/a/b", true),
            ("**/a/**/c", "/x/a/y/c/z", false),
            ("a%20b", "/a%20b", true),
        ] {
            let matched =
                pattern.parse::<PathPattern>().unwrap().matches(&Reading::raw(path), Case::Exact);
            assert_eq!(matched, expected, "{pattern} on {path}");
        }
    }
}
