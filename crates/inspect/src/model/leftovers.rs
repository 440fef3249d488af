//! What a provider would refuse in a request once some of its tools are gone.

use super::outline::{Field, Outline, Tool, ToolList};
use crate::json::Span;

/// So much of a `tool_choice` is searched for the names of those tools.
const MAX_CHOICE_BYTES: usize = 16 << 10;

/// Returns the lists that have become empty, and the choices of tools that are no longer there.
pub fn leftovers(body: &[u8], outline: &Outline, removed: &[(&Tool, &str)]) -> Vec<Span> {
    let elements = || removed.iter().filter_map(|(tool, _)| tool.element.as_ref());
    let emptied =
        elements().filter(|one| elements().filter(|other| other == one).count() == one.tools);
    let mut gone: Vec<_> = emptied.collect();
    gone.dedup();
    let is_emptied = |list: &&ToolList| {
        let own = gone.iter().filter(|element| element.list == list.whole.start);
        own.count() == list.elements
    };
    let lists: Vec<_> = outline.tool_lists.iter().filter(is_emptied).collect();
    let is_chosen = |choice: &[u8]| {
        let choice = &choice[..choice.len().min(MAX_CHOICE_BYTES)];
        let mut names = removed.iter().flat_map(|(tool, name)| [tool.kind.as_str(), name]);
        names.any(|name| memchr::memmem::find(choice, format!("\"{name}\"").as_bytes()).is_some())
    };
    let is_pointless = |field: &&Field| {
        let holds_tools =
            outline.tool_lists.iter().any(|list| field.whole.contains(&list.whole.start));
        field.needs_tools
            && (!lists.is_empty() || !holds_tools && is_chosen(&body[field.value.clone()]))
    };
    let fields = outline.fields.iter().filter(is_pointless).map(|field| field.whole.clone());
    let emptied = lists.iter().map(|list| list.whole.clone());
    fields.chain(emptied).chain(gone.iter().map(|element| element.span.clone())).collect()
}
