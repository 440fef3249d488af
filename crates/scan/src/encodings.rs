//! The strings that stand for one secret, before any escapes.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use zeroize::Zeroizing;

/// In lower case, since every search ignores case.
pub type Pattern = Zeroizing<Vec<u8>>;

pub fn patterns(secret: &[u8]) -> Vec<Pattern> {
    let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    let mut hex = Zeroizing::new(Vec::with_capacity(2 * secret.len()));
    hex.extend(secret.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
    let mut patterns = vec![Zeroizing::new(secret.to_vec()), hex];
    for offset in 0..3 {
        let shifted = Zeroizing::new([&[0; 2][..offset], secret].concat());
        // The characters at either end share their bits with the secret's neighbours.
        let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        for alphabet in [&STANDARD_NO_PAD, &URL_SAFE_NO_PAD] {
            let text = Zeroizing::new(alphabet.encode(&shifted));
            patterns.push(Zeroizing::new(text.as_bytes()[own.clone()].to_vec()));
        }
    }
    for pattern in &mut patterns {
        pattern.make_ascii_lowercase();
    }
    patterns.dedup();
    patterns
}
