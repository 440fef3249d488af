//! One pass over a request's JSON, which notes all that the checks need and keeps none of the rest.

use super::{
    fields::{FIELDS, KeyId, Role, Roles, UNKNOWN},
    tools,
};
use crate::json::{Key, Malformed, Reader, Result, Span, fold};
use egress_policy::List;
use jiter::Peek;

const MAX_URLS: usize = 10_000;
const MAX_URL_BYTES: usize = 16 << 10;
const MAX_MODELS: usize = 100;
const MAX_TOOLS: usize = 20_000;
const MAX_HOSTED_TOOLS: usize = 200;
/// What a number of answers counts as if it cannot be read. No provider allows more.
const MAX_COPIES: u64 = 128;
const MAX_NAME_BYTES: usize = 256;
const MAX_TOP_FIELDS: usize = 1_000;

#[derive(Default)]
pub struct Outline {
    pub urls: Vec<Url>,
    /// Each once. The one at the top comes first.
    pub models: Vec<String>,
    /// Those that are not plainly the caller's own.
    pub tools: Vec<Tool>,
    pub tool_lists: Vec<ToolList>,
    pub fields: Vec<Field>,
    pub copies: u64,
    pub has_attachment: bool,
    pub is_background: bool,
}

pub struct Url {
    pub text: String,
    /// Whether the provider reads it or writes to it.
    pub list: List,
    pub position: usize,
}

pub struct Tool {
    /// As it was written, or folded if a key says it.
    pub kind: String,
    pub value: Span,
    /// What to take out to be rid of it. `None` if the request makes no sense without it.
    pub whole: Option<Span>,
    /// The element of a list that it is, or that it is a key of.
    pub element: Option<Element>,
}

#[derive(Clone, PartialEq)]
pub struct Element {
    pub span: Span,
    /// Where the key of its list starts.
    pub list: usize,
    /// How many tools it holds.
    pub tools: usize,
}

/// The list of tools that a request has at its top.
pub struct ToolList {
    pub whole: Span,
    pub elements: usize,
}

/// A field at the top of the request.
pub struct Field {
    /// It is folded.
    pub key: String,
    pub whole: Span,
    pub value: Span,
    pub needs_tools: bool,
}

struct Walker {
    outline: Outline,
    /// The keys that lead to where it is, and which of them comes first after a root.
    keys: Vec<KeyId>,
    root: usize,
    is_in_data: bool,
    tools_seen: usize,
}

impl Outline {
    pub fn of(body: &[u8]) -> Result<Self> {
        let outline = Self { copies: 1, ..Self::default() };
        let mut walker =
            Walker { outline, keys: Vec::new(), root: 0, is_in_data: false, tools_seen: 0 };
        Reader::strictly(body, |reader| match reader.peek()? {
            Peek::Object => walker.top(reader),
            _ => Err(Malformed::Shape("it is not an object")),
        })?;
        Ok(walker.outline)
    }

    /// Returns the field at the top with this key, which need not be folded.
    pub fn field(&self, key: &str) -> Option<&Field> {
        let key = fold(key);
        self.fields.iter().find(|field| field.key == key)
    }
}

impl Field {
    /// Whether `body` has its key in just these letters.
    pub fn is_spelt(&self, key: &str, body: &[u8]) -> bool {
        let rest = body[self.whole.start + 1..].strip_prefix(key.as_bytes());
        rest.is_some_and(|rest| rest.starts_with(b"\""))
    }
}

impl Walker {
    fn top(&mut self, reader: &mut Reader) -> Result {
        reader.members(|reader, key| {
            let (id, roles) = self.look_up(key);
            let value = reader.span(|reader| self.member(reader, key, id, roles))?;
            if self.outline.fields.len() == MAX_TOP_FIELDS {
                return Err(Malformed::Shape("it has over 1,000 fields at its top"));
            }
            self.outline.fields.push(Field {
                key: key.as_str().into(),
                whole: key.start..value.end,
                value,
                needs_tools: roles.has(Role::NeedsTools),
            });
            Ok(())
        })
    }

    #[inline(always)]
    fn look_up(&self, key: &Key) -> (KeyId, Roles) {
        let id = FIELDS.id_of(key);
        let roles = FIELDS.roles(&self.keys[self.root..], id, self.is_in_data);
        let name = key.bytes().strip_suffix(b"s").unwrap_or(key.bytes());
        let is_url = name.ends_with(b"url") || name.ends_with(b"uri");
        let roles = match roles {
            _ if self.is_in_data && roles == Roles::default() => roles.with(Role::Opaque),
            _ if is_url && !roles.has(Role::Read) => roles.with(Role::Write),
            _ => roles,
        };
        (id, roles)
    }

    fn member(&mut self, reader: &mut Reader, key: &Key, id: KeyId, roles: Roles) -> Result {
        let peek = reader.peek()?;
        let is_plain_text = peek == Peek::String && roles == Roles::default();
        if is_plain_text || roles.has(Role::Opaque) || peek == Peek::Null || peek == Peek::False {
            return reader.skip();
        }
        self.outline.has_attachment |= roles.has(Role::Attachment) || roles.has(Role::Read);
        self.outline.is_background |= roles.has(Role::Background);
        let (root, is_in_data) = (self.root, self.is_in_data);
        self.keys.push(id);
        if roles.has(Role::Root) {
            self.root = self.keys.len();
        }
        self.is_in_data |= roles.has(Role::MostlyOpaque);
        let value = reader.span(|reader| {
            if roles.has(Role::Tools) || roles.has(Role::Plugins) {
                self.tool_list(reader, key, roles)
            } else if roles.has(Role::Copies) {
                self.copies(reader)
            } else if roles.has(Role::Batch) && peek == Peek::Array {
                self.batch(reader)
            } else if roles.has(Role::Map) {
                self.map(reader)
            } else {
                self.value(reader, roles)
            }
        })?;
        self.keys.pop();
        (self.root, self.is_in_data) = (root, is_in_data);
        if roles.has(Role::ToolField) {
            // One that names the model cannot be done without.
            let whole = (!roles.has(Role::Model)).then_some(key.start..value.end);
            self.add_tool(Tool { kind: key.as_str().into(), value, whole, element: None })?;
        }
        Ok(())
    }

    fn value(&mut self, reader: &mut Reader, roles: Roles) -> Result {
        match reader.peek()? {
            Peek::Object => reader.members(|reader, key| {
                let (id, roles) = self.look_up(key);
                self.member(reader, key, id, roles)
            }),
            Peek::Array => reader.elements(|reader| self.value(reader, roles)),
            Peek::String if roles.has(Role::Read) => self.url(reader, List::Read),
            Peek::String if roles.has(Role::Write) => self.url(reader, List::Write),
            Peek::String if roles.has(Role::Model) => self.model(reader),
            _ => reader.skip(),
        }
    }

    fn url(&mut self, reader: &mut Reader, list: List) -> Result {
        let position = reader.position();
        let Some(text) = reader.string()?.filter(|text| !is_inline(text, list)) else {
            return Ok(());
        };
        if self.outline.urls.len() == MAX_URLS || text.len() > MAX_URL_BYTES {
            return Err(Malformed::Shape("it has over 10,000 URLs, or one of over 16 KiB"));
        }
        self.outline.urls.push(Url { text: text.into(), list, position });
        Ok(())
    }

    fn model(&mut self, reader: &mut Reader) -> Result {
        let name = reader.string()?.unwrap_or_default();
        let models = &mut self.outline.models;
        if models.len() == MAX_MODELS || name.len() > MAX_NAME_BYTES {
            return Err(Malformed::Shape("it names over 100 models, or one in over 256 bytes"));
        }
        let is_own = self.keys[self.root..] == [FIELDS.id(b"model")];
        models.retain(|known| !is_own || known != name);
        if !models.iter().any(|known| known == name) {
            models.insert(if is_own { 0 } else { models.len() }, name.into());
        }
        Ok(())
    }

    /// Some providers take a number in quotes, or with a fraction.
    fn copies(&mut self, reader: &mut Reader) -> Result {
        let mut copies = None;
        reader.elements(|reader| {
            copies = match reader.peek()? {
                Peek::String => reader.string()?.and_then(|text| text.trim().parse().ok()),
                _ => reader.count()?,
            };
            Ok(())
        })?;
        self.multiply(copies.unwrap_or(MAX_COPIES));
        Ok(())
    }

    fn batch(&mut self, reader: &mut Reader) -> Result {
        let mut prompts = 0;
        reader.elements(|reader| {
            // An array of numbers is one prompt.
            prompts += u64::from(!reader.peek()?.is_num());
            self.value(reader, Roles::default())
        })?;
        self.multiply(prompts);
        Ok(())
    }

    fn multiply(&mut self, copies: u64) {
        self.outline.copies = self.outline.copies.saturating_mul(copies.max(1));
    }

    fn map(&mut self, reader: &mut Reader) -> Result {
        self.keys.push(UNKNOWN);
        reader
            .elements(|reader| reader.members(|reader, _| self.value(reader, Roles::default())))?;
        self.keys.pop();
        Ok(())
    }

    fn tool_list(&mut self, reader: &mut Reader, key: &Key, roles: Roles) -> Result {
        let (is_array, mut elements) = (reader.peek()? == Peek::Array, 0);
        reader.elements(|reader| {
            elements += 1;
            self.tool(reader, roles, is_array.then_some(key.start))
        })?;
        // Leaving out the empty ones keeps these as few as the tools.
        if roles.has(Role::KeyedTools) && self.root == 0 && elements > 0 {
            let whole = key.start..reader.position();
            self.outline.tool_lists.push(ToolList { whole, elements });
        }
        Ok(())
    }

    /// `array` is where the key of the array starts that holds it, if one does.
    fn tool(&mut self, reader: &mut Reader, list: Roles, array: Option<usize>) -> Result {
        self.tools_seen += 1;
        if self.tools_seen > MAX_TOOLS {
            return Err(TOO_MANY_TOOLS);
        }
        let kind_key = if list.has(Role::Plugins) { "id" } else { "type" };
        let (mut kind, mut has_name, mut keyed, mut keys) = (None, false, Vec::new(), 0);
        let span = reader.span(|reader| match reader.peek()? {
            Peek::Object => reader.members(|reader, key| {
                if key.as_str() == kind_key && reader.peek()? != Peek::Null {
                    let written = reader.string()?.filter(|kind| kind.len() <= MAX_NAME_BYTES);
                    kind = Some(written.unwrap_or_default().to_owned());
                    return Ok(());
                }
                has_name |= key.as_str() == "name";
                let ((id, roles), is_null) = (self.look_up(key), reader.peek()? == Peek::Null);
                let value = reader.span(|reader| {
                    if roles.has(Role::OpaqueInTool) {
                        reader.skip()
                    } else {
                        self.member(reader, key, id, roles)
                    }
                })?;
                keys += usize::from(!is_null);
                if list.has(Role::KeyedTools) && !is_null {
                    keyed.push((key.as_str().to_owned(), key.start, value));
                }
                if keyed.len() > MAX_HOSTED_TOOLS { Err(TOO_MANY_TOOLS) } else { Ok(()) }
            }),
            Peek::Array => Err(Malformed::Shape("a list of tools holds another list")),
            // Some gateways take a hosted tool by its name alone.
            Peek::String if list.has(Role::KeyedTools) => {
                kind = reader.string()?.map(|kind| kind.chars().take(MAX_NAME_BYTES).collect());
                Ok(())
            }
            _ => reader.skip(),
        })?;
        let element = |tools| array.map(|list| Element { span: span.clone(), list, tools });
        // Beside a type or a name, a key is a field of that tool, unless a gateway could take it for another.
        let says_it_with_keys = kind.is_none() && !has_name;
        for (kind, start, value) in keyed {
            if says_it_with_keys || tools::reads_the_web(&kind) {
                let element = element(keys).filter(|_| says_it_with_keys);
                self.add_tool(Tool { kind, whole: Some(start..value.end), value, element })?;
            }
        }
        let Some(kind) = kind else { return Ok(()) };
        let whole = array.map(|_| span.clone());
        self.add_tool(Tool { kind, value: span.clone(), whole, element: element(1) })
    }

    fn add_tool(&mut self, tool: Tool) -> Result {
        if self.outline.tools.len() == MAX_HOSTED_TOOLS {
            return Err(TOO_MANY_TOOLS);
        }
        self.outline.tools.extend(Some(tool).filter(|tool| !tools::is_harmless(&tool.kind)));
        Ok(())
    }
}

const TOO_MANY_TOOLS: Malformed =
    Malformed::Shape("it offers over 20,000 tools, or over 200 hosted ones");

/// Whether a field holds a file, or the provider's ID for one, and so nothing that could be fetched.
fn is_inline(text: &str, list: List) -> bool {
    let is_data = text.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("data:"));
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/=-_\r\n".contains(&byte);
    // With no dot, a host can still be a number.
    let is_number = || {
        let first = text.trim_start_matches('/').split('/').next().unwrap_or_default();
        first.parse::<u32>().is_ok_and(|number| number >> 24 > 0) || first.starts_with("0x")
    };
    text.is_empty()
        || list == List::Read && (is_data || text.bytes().all(is_base64) && !is_number())
}
