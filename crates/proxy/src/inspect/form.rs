//! A multipart form. Parsers differ on where its parts start, so the provider gets one that is
//! written anew from what was read.

use bytes::Bytes;
use egress_inspect::model::is_upload;
use egress_policy::{Reason, Refusal};
use egress_sys as sys;
use http::{HeaderMap, HeaderValue, header};
use multer::Multipart;
use std::convert::Infallible;

const MAX_PARTS: usize = 1_000;
/// Of all that is not a file.
const MAX_TEXT_BYTES: usize = 1 << 20;

pub struct Form(Vec<Part>);

struct Part {
    name: String,
    file_name: Option<String>,
    content_type: Option<String>,
    data: Bytes,
}

impl Form {
    pub async fn parse(headers: &HeaderMap, body: Bytes) -> Result<Self, Refusal> {
        Self::try_parse(headers, body).await.ok_or_else(|| {
            Reason::BadRequest.because(
                "egress cannot read this form. It must be valid multipart/form-data, with up to \
                 1,000 parts, plain names, and up to 1 MiB of UTF-8 in the parts that are not files.",
            )
        })
    }

    async fn try_parse(headers: &HeaderMap, body: Bytes) -> Option<Self> {
        let boundary = multer::parse_boundary(headers.get(header::CONTENT_TYPE)?.to_str().ok()?);
        let whole = futures_util::stream::iter([Ok::<_, Infallible>(body)]);
        let (mut multipart, mut parts) = (Multipart::new(whole, boundary.ok()?), Vec::new());
        let mut text_bytes = 0;
        while let Some(field) = multipart.next_field().await.ok()? {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.[]".contains(&byte);
            let needs_escape = |one: char| one.is_control() || matches!(one, '"' | '\\' | ';');
            let part = Part {
                name: field.name().filter(|name| name.bytes().all(is_plain))?.into(),
                file_name: field.file_name().map(|name| name.replace(needs_escape, "_")),
                content_type: field.content_type().map(|kind| kind.essence_str().into()),
                data: field.bytes().await.ok()?,
            };
            if !part.is_file() {
                text_bytes += part.name.len() + str::from_utf8(&part.data).ok()?.len();
            }
            parts.push(part);
            if parts.len() > MAX_PARTS || text_bytes > MAX_TEXT_BYTES {
                return None;
            }
        }
        Some(Self(parts))
    }

    /// Returns the name and the text of each part that is not a file.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        let texts = self.0.iter().filter(|part| !part.is_file());
        texts.filter_map(|part| Some((part.name.as_str(), str::from_utf8(&part.data).ok()?)))
    }

    /// Returns the body, and sets its type.
    pub fn write(self, headers: &mut HeaderMap) -> Result<Bytes, Refusal> {
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random)
            .map_err(|_| Reason::BadRequest.because("egress has no random bytes for this form."))?;
        let (boundary, mut body) = (sys::hex(&random), Vec::new());
        for Part { name, file_name, content_type, data } in self.0 {
            let file_name =
                file_name.map(|own| format!("; filename=\"{own}\"")).unwrap_or_default();
            let kind =
                content_type.map(|own| format!("Content-Type: {own}\r\n")).unwrap_or_default();
            let head = format!(
                "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"{file_name}\r\n{kind}\r\n"
            );
            for piece in [head.as_bytes(), &data, b"\r\n"] {
                body.extend_from_slice(piece);
            }
        }
        body.extend_from_slice(format!("--{boundary}--\r\n").as_bytes());
        let kind = HeaderValue::try_from(format!("multipart/form-data; boundary={boundary}"));
        headers.remove(header::CONTENT_TYPE);
        headers.extend(kind.map(|kind| (header::CONTENT_TYPE, kind)));
        Ok(body.into())
    }
}

impl Part {
    /// A server may take a part with an empty file name for text.
    fn is_file(&self) -> bool {
        self.file_name.as_ref().is_some_and(|name| !name.is_empty()) && is_upload(&self.name)
    }
}
