//! A request's body, read whole so that it can be inspected.

use crate::{context::RequestContext, leak, upstream::RequestBody};
use bytes::Bytes;
use egress_policy::{Reason, Refusal, media_type};
use egress_scan::{Coding, Content, Reservation, Unpacked, Unpacker};
use http::{HeaderMap, HeaderValue, header};

/// Of a body or a message, before and after it is unpacked.
pub const MAX_BYTES: usize = 64 << 20;

pub struct WholeBody {
    pub text: Bytes,
    /// Whether the receiver can make nothing else than `text` of the bytes that came.
    is_unambiguous: bool,
    _memory: Reservation,
}

impl WholeBody {
    pub async fn read(
        body: &mut RequestBody,
        headers: &HeaderMap,
        context: &RequestContext,
    ) -> Result<Self, Refusal> {
        let format = leak::format(headers, Content::Plain).ok_or_else(|| {
            Reason::UnreadableBody
                .because("Its Content-Encoding is unknown. Use gzip, zstd or none.")
        })?;
        let packed = body.read_whole(MAX_BYTES).await?.ok_or_else(too_large)?;
        // A trailer could say what the headers may not.
        body.drop_trailers();
        let Content::Coded(coding) = format.content else {
            let memory = context.memory_budget().reserve();
            return Ok(Self { text: packed, is_unambiguous: true, _memory: memory });
        };
        let mut unpacker = Unpacker::new(coding, packed, MAX_BYTES, context.memory_budget());
        let (text, memory) = loop {
            match unpacker.take_turn().map_err(leak::refusal)? {
                Unpacked::Whole(text, memory) => break (text, memory),
                Unpacked::Partly(rest) => unpacker = rest,
                Unpacked::TooLong => return Err(too_large()),
            }
            tokio::task::yield_now().await;
        };
        // These start with bytes that no JSON does, so a receiver that ignores the coding reads nothing.
        let is_unambiguous = matches!(coding, Coding::Gzip | Coding::Zstd);
        Ok(Self { text: text.into(), is_unambiguous, _memory: memory })
    }

    /// Sees to it that the receiver gets the JSON that was inspected, and takes it for JSON.
    pub fn send_as_json(
        self,
        edited: Option<Vec<u8>>,
        body: &mut RequestBody,
        headers: &mut HeaderMap,
    ) -> Result<(), Refusal> {
        // As a form, or in another character set, the same bytes could say something else.
        let is_utf8 = |value: &HeaderValue| {
            let mut parameters = value.as_bytes().split(|byte| *byte == b';').skip(1);
            parameters.all(|one| one.trim_ascii().eq_ignore_ascii_case(b"charset=utf-8"))
        };
        if media_type(headers) != "application/json"
            || !headers.get(header::CONTENT_TYPE).is_some_and(is_utf8)
        {
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        match edited {
            None if self.is_unambiguous => Ok(()),
            None => body.replace(self.text, headers),
            Some(edited) => {
                drop(self);
                body.replace(edited.into(), headers)
            }
        }
    }
}

pub fn too_large() -> Refusal {
    Reason::BadRequest.because(format!(
        "egress reads such a body whole, and this one is over {} MiB. Send less at once.",
        MAX_BYTES >> 20
    ))
}
