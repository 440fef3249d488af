//! JSON as it was sent, and how it is sifted through a description of what is allowed.

use super::facts::{Facts, Judged, Stop, refuse};
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

/// It has no key twice. A plain [`Value`] would keep the last without a word.
pub struct Strict(pub Value);

pub type Fields = &'static [(&'static str, Shape)];

pub enum Shape {
    /// Nothing in it gives any power.
    Any,
    /// One of these words, or none.
    Word(&'static [&'static str]),
    /// Even an empty list would weaken it.
    Null,
    /// The fields of all these lists. Any other is dropped if it has its default, and else refused.
    Object(&'static [Fields]),
    /// These are all the fields that the daemon reads. Clients send many more, which are dropped.
    Complete(Fields),
    /// The daemon would ignore or overwrite it, so it is dropped.
    Ignored,
    List(&'static Shape),
    /// Text, which the function may replace.
    Text(fn(&Facts, &str) -> Judged<String>),
    /// That shape, and then a check of the whole.
    Checked(&'static Shape, fn(&Facts, Value) -> Judged<Value>),
}

impl Shape {
    pub fn has_field(&self, name: &str) -> bool {
        match self {
            Self::Object(lists) => find(lists, name).is_some(),
            Self::Complete(fields) => find(&[fields], name).is_some(),
            _ => false,
        }
    }

    /// What may be sent on, with each field spelt as the API's documentation has it.
    pub fn sift(&self, value: &Value, facts: &Facts) -> Judged<Value> {
        match (self, value) {
            (Self::Any, _) | (_, Value::Null) => Ok(value.clone()),
            (Self::Word(words), Value::String(word))
                if word.is_empty() || words.contains(&word.as_str()) =>
            {
                Ok(value.clone())
            }
            (Self::Word(words), _) => refuse(format!("it must be one of: {}", words.join(", "))),
            (Self::Null, _) => refuse("it must be left to the daemon"),
            (Self::Object(lists), Value::Object(fields)) => sift_fields(lists, fields, facts),
            (Self::Complete(known), Value::Object(fields)) => {
                sift_fields(&[known], fields.iter().filter(|(name, _)| self.has_field(name)), facts)
            }
            (Self::List(shape), Value::Array(items)) => {
                items.iter().map(|item| shape.sift(item, facts)).collect()
            }
            (Self::Text(check), Value::String(text)) => check(facts, text).map(Value::String),
            (Self::Checked(shape, check), _) => check(facts, shape.sift(value, facts)?),
            _ => refuse("it has the wrong type"),
        }
    }
}

fn find(lists: &[Fields], name: &str) -> Option<&'static (&'static str, Shape)> {
    lists.iter().copied().flatten().find(|(known, _)| known.eq_ignore_ascii_case(name))
}

fn sift_fields<'v>(
    lists: &[Fields],
    fields: impl IntoIterator<Item = (&'v String, &'v Value)>,
    facts: &Facts,
) -> Judged<Value> {
    let mut kept = Map::new();
    for (name, value) in fields {
        let known = find(lists, name);
        let sifted = match known {
            None if is_default(value) => continue,
            Some((_, Shape::Ignored)) => continue,
            None => refuse("it is not allowed in a sandbox"),
            Some((known, _)) if kept.contains_key(*known) => refuse("it is given twice"),
            Some((known, shape)) => {
                shape.sift(value, facts).map(|value| kept.insert((*known).into(), value))
            }
        };
        sifted.map_err(|stop: Stop| stop.within(known.map_or(name, |(known, _)| known)))?;
    }
    Ok(kept.into())
}

/// Whether Go would read it as it reads a field that is missing.
pub fn is_default(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_set) => !is_set,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_default),
        Value::Object(fields) => fields.values().all(is_default),
    }
}

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StrictVisitor).map(Self)
    }
}

struct StrictVisitor;

macro_rules! visit_plain {
    ($($method:ident($kind:ty)),*) => {$(
        fn $method<E: Error>(self, value: $kind) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for StrictVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("JSON")
    }

    visit_plain!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element::<Strict>().transpose())
            .map(|item| Ok(item?.0))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((name, Strict(value))) = fields.next_entry::<String, Strict>()? {
            if object.contains_key(&name) {
                return Err(A::Error::custom(format_args!("{name:?} is given twice")));
            }
            object.insert(name, value);
        }
        Ok(object.into())
    }
}
