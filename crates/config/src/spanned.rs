//! A value of a TOML file, with where in the file it stands.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use std::{borrow::Cow, ops::Deref};

/// The parser's own type has no schema. This one has that of its value.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Spanned<T>(toml::Spanned<T>);

impl<T> Spanned<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Spanned<U> {
        Spanned(toml::Spanned::new(self.span(), change(self.into_inner())))
    }

    pub fn into_inner(self) -> T {
        self.0.into_inner()
    }
}

/// Wraps a value that stands in no file.
impl<T> From<T> for Spanned<T> {
    fn from(value: T) -> Self {
        Self(toml::Spanned::new(0..0, value))
    }
}

impl<T> Deref for Spanned<T> {
    type Target = toml::Spanned<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T: JsonSchema> JsonSchema for Spanned<T> {
    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn schema_id() -> Cow<'static, str> {
        T::schema_id()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}
