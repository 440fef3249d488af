//! The headers that divide a stream into frames and messages.

use crate::{Coding, Content, Stop};

/// Only an `aws-chunked` line, with its signature, comes near it.
const MAX_HEADER_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// S3's chunks. They make up one message, and the trailers another.
    AwsChunks,
    /// AWS's event streams.
    AwsEvents,
    /// That of gRPC, gRPC-Web and Connect, with the coding of the messages that are marked compressed.
    Grpc(Option<Coding>),
    /// With no extension.
    WebSocket,
}

/// What a header says of the bytes that follow it.
pub struct Frame {
    pub length: u64,
    /// The header is searched as the start of the message, so a secret cannot pose as one.
    pub header_is_text: bool,
    /// A WebSocket control frame, which may come between the frames of a message.
    pub stands_apart: bool,
    /// No frame may follow it.
    pub closes: bool,
    pub ends_message: bool,
    /// It and all that follows are a message of their own.
    pub is_trailer: bool,
    pub content: Option<Content>,
    /// The payload is XORed with this.
    pub key: [u8; 4],
}

const WHOLE_MESSAGE: Frame = Frame {
    length: u64::MAX,
    header_is_text: false,
    stands_apart: false,
    closes: false,
    ends_message: true,
    is_trailer: false,
    content: None,
    key: [0; 4],
};

impl Framing {
    /// `None` until `header` is complete. It must be asked again with each further byte.
    pub(crate) fn parse(self, header: &[u8]) -> Result<Option<Frame>, Stop> {
        let plain = |length| Frame { length, header_is_text: true, ..WHOLE_MESSAGE };
        match (self, header) {
            _ if header.len() > MAX_HEADER_BYTES => Err(Stop::Framing),
            (Self::AwsChunks, [line @ .., b'\r', b'\n']) if !line.is_empty() => {
                aws_chunk(line).map(Some).ok_or(Stop::Framing)
            }
            (Self::AwsEvents, &[a, b, c, d]) => {
                Ok(Some(plain(u32::from_be_bytes([a, b, c, d]).saturating_sub(4).into())))
            }
            (Self::Grpc(coding), &[flags, a, b, c, d]) => {
                let length = u32::from_be_bytes([a, b, c, d]).into();
                Ok(Some(match flags {
                    0 | 2 | 0x80 => plain(length),
                    1 | 3 | 0x81 => {
                        let content = Some(Content::Coded(coding.ok_or(Stop::Corrupt)?));
                        Frame { length, content, ..WHOLE_MESSAGE }
                    }
                    // It is not what its type says, as an error page may not be.
                    _ => plain(u64::MAX),
                }))
            }
            (Self::WebSocket, [first, second, rest @ ..]) => websocket(*first, *second, rest),
            _ => Ok(None),
        }
    }
}

/// `line` may start with the line break that ends the chunk before.
fn aws_chunk(line: &[u8]) -> Option<Frame> {
    let size = line.trim_ascii_start().split(|byte| *byte == b';').next()?;
    Some(match u64::from_str_radix(str::from_utf8(size).ok()?, 16).ok()? {
        0 => Frame { is_trailer: true, content: Some(Content::Plain), ..WHOLE_MESSAGE },
        length => Frame { length, ends_message: false, ..WHOLE_MESSAGE },
    })
}

/// RFC 6455, section 5.2.
fn websocket(first: u8, second: u8, rest: &[u8]) -> Result<Option<Frame>, Stop> {
    let (is_final, is_control, short_length) =
        (first & 0x80 != 0, first & 0x08 != 0, second & 0x7f);
    let uses_extension = first & 0x70 != 0 || first & 0x07 > 2;
    if uses_extension || is_control && (!is_final || short_length > 125) {
        return Err(Stop::Framing);
    }
    let length_bytes = match short_length {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    if rest.len() < length_bytes + if second & 0x80 != 0 { 4 } else { 0 } {
        return Ok(None);
    }
    let (long_length, key) = rest.split_at(length_bytes);
    let length = match long_length {
        [] => short_length.into(),
        _ => long_length.iter().fold(0, |length, byte| length << 8 | u64::from(*byte)),
    };
    Ok(Some(Frame {
        length,
        stands_apart: is_control,
        closes: first & 0x0f == 0x08,
        ends_message: is_final && !is_control,
        key: key.try_into().unwrap_or_default(),
        ..WHOLE_MESSAGE
    }))
}
