//! Follows a chunked body, and puts the lines between its chunks in their plain form.

use super::{
    Step,
    lines::{Field, line_break, lines},
};

const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Chunks {
    #[default]
    Size,
    Data(u64),
    AfterData,
    Trailers,
    Ended,
}

impl Chunks {
    pub fn step(&mut self, input: &[u8]) -> Step {
        if let Self::Data(length) = *self {
            *self = Self::AfterData;
            return Step::Pass(length);
        }
        let line = match memchr::memchr(b'\n', input) {
            _ if *self == Self::Ended => return Step::REST,
            Some(end) => &input[..=end],
            None if input.len() < MAX_LINE_BYTES => return Step::Wait,
            None => return Step::REST,
        };
        let digits = &line[..line.iter().take_while(|byte| byte.is_ascii_hexdigit()).count()];
        let (next, kept) = match (*self, line_break(line)) {
            (Self::Size, _) => match u64::from_str_radix(&String::from_utf8_lossy(digits), 16) {
                Ok(0) => (Self::Trailers, digits),
                Ok(length) => (Self::Data(length), digits),
                Err(_) => return Step::REST,
            },
            (Self::AfterData, Some(_)) => (Self::Size, digits),
            (Self::Trailers, Some(_)) => (Self::Ended, digits),
            (Self::Trailers, None) => return trailer(line),
            _ => return Step::REST,
        };
        *self = next;
        match &line[kept.len()..] {
            b"\r\n" => Step::Pass(line.len() as u64),
            _ => Step::Replace(line.len(), [kept, b"\r\n"].concat()),
        }
    }
}

fn trailer(line: &[u8]) -> Step {
    let mut plain = Vec::new();
    if let Some(field) = lines(line).next().and_then(Field::parse).and_then(Field::tidied) {
        field.write(&mut plain);
    }
    Step::Replace(line.len(), plain)
}
