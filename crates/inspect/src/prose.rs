//! Finds the end of a JSON string that holds nothing but text and the commonest escapes.
//!
//! A parser stops at each escape, and a conversation that quotes code has one in every 30 bytes. This
//! checks many bytes at once. It only ever accepts: any other string is left to the parser.

use wide::u8x32;

const BLOCK: usize = 32;

/// Returns the length, with both quotes, of the string that `json` starts with.
pub fn length(json: &[u8]) -> Option<usize> {
    let mut at = 1;
    while *json.get(at)? != b'"' {
        at += next_stop(&json[at..])?;
        at += match json[at..] {
            [b'\\', b'\\', ..] => 2,
            [b'\\' | ..b' ', ..] => return None,
            _ => 1,
        };
    }
    Some(at + 1)
}

/// Finds the first control byte, rarer escape, or last byte of the string.
fn next_stop(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        let block = text[at..].first_chunk::<{ BLOCK + 1 }>()?;
        let (byte, next) =
            (u8x32::from_array(*block.first_chunk()?), u8x32::from_array(*block.last_chunk()?));
        let is = |bytes: u8x32, value| bytes.simd_eq(u8x32::splat(value));
        let is_control = is(byte & u8x32::splat(!0x1f), 0);
        let is_other_escape = is(byte, b'\\') & !(is(next, b'n') | is(next, b't') | is(next, b'r'));
        // A quote is a stop unless it is escaped, and a backslash unless it escapes a quote.
        match (is_control | (is_other_escape ^ is(next, b'"'))).to_bitmask() {
            0 => at += BLOCK,
            stops => return Some(at + stops.trailing_zeros() as usize),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use jiter::Jiter;

    #[test]
    fn it_accepts_only_what_the_parser_does_and_ends_where_that_ends() {
        const BYTES: &[u8; 7] = b"\\\"nua\n\xc3";
        let mut accepted = 0;
        for (number, lead) in (0..7usize.pow(5)).flat_map(|n| [0, 28, 30, 31].map(|l| (n, l))) {
            let middle = [0, 1, 2, 3, 4].map(|place| BYTES[number / 7usize.pow(place) % 7]);
            let json = [b"\"", &[b'a'; 31][..lead], &middle, b"\"", &[b' '; 40]].concat();
            let mut parser = Jiter::new(&json);
            let parsed = parser.next_skip().ok().map(|()| parser.current_index());
            let found = length(&json);
            assert!(found == parsed || found.is_none() && middle.contains(&b'u'), "{json:?}");
            accepted += usize::from(found.is_some());
        }
        assert!(accepted > 10_000);
    }
}
