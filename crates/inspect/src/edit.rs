//! Changes parts of a JSON text, and leaves every other byte as it was.

use crate::json::Span;

pub enum Edit {
    Replace(Span, Vec<u8>),
    /// Takes out an element of an array, or a key with its value.
    Remove(Span),
}

/// An edit within another is dropped.
pub fn apply(text: &[u8], mut edits: Vec<Edit>) -> Vec<u8> {
    edits.sort_by_key(|edit| (edit.span().start, std::cmp::Reverse(edit.span().end)));
    let (mut out, mut copied) = (Vec::with_capacity(text.len()), 0);
    for edit in &edits {
        let Some(before) = text.get(copied..edit.span().start) else { continue };
        out.extend_from_slice(before);
        copied = edit.span().end;
        match edit {
            Edit::Replace(_, new) => out.extend_from_slice(new),
            // One of the commas beside it goes too.
            Edit::Remove(_) => match (out.trim_ascii_end(), text[copied..].trim_ascii_start()) {
                ([kept @ .., b','], _) => out.truncate(kept.len()),
                (_, [b',', rest @ ..]) => copied = text.len() - rest.len(),
                _ => {}
            },
        }
    }
    out.extend_from_slice(&text[copied..]);
    out
}

impl Edit {
    pub fn span(&self) -> &Span {
        let (Self::Replace(span, _) | Self::Remove(span)) = self;
        span
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_choice_of_elements_can_be_removed() {
        let text = b"[ 0 ,1,\n2 , 3]";
        let places = [2, 5, 8, 12];
        for choice in 0..16 {
            let is_removed = |index: &usize| choice >> index & 1 == 1;
            let edits = (0..4).filter(is_removed).map(|n| Edit::Remove(places[n]..places[n] + 1));
            let left: Vec<usize> = serde_json::from_slice(&apply(text, edits.collect())).unwrap();
            assert_eq!(left, Vec::from_iter((0..4).filter(|index| !is_removed(index))));
        }
    }
}
