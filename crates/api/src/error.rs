//! Why an operation failed, as a code for programs and a sentence for people.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt::Display;

#[derive(Debug, thiserror::Error, Serialize, Deserialize, JsonSchema)]
#[error("{message}")]
pub struct ApiError {
    pub code: Code,
    /// It names the cause and the fix.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    /// 400: the request cannot be read, or a value in it is not valid.
    BadRequest,
    /// 403: the caller may not do this.
    Forbidden,
    /// 404: there is no such path, sandbox, grant or question.
    NotFound,
    /// 405: the path does not take this method.
    MethodNotAllowed,
    /// 409: it is at odds with another sandbox, or with the host.
    Conflict,
    /// 413: the body is too large.
    TooLarge,
    /// 500: egress could not do it.
    Failed,
    /// 503: the agent is not running, or a key's source is failing.
    Unavailable,
}

/// Gives a code to an error that has none.
pub trait OrCode<T> {
    fn or_code(self, code: Code) -> anyhow::Result<T>;
}

impl Code {
    pub fn because(self, message: impl Display) -> ApiError {
        ApiError { code: self, message: message.to_string() }
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::BadRequest => 400,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::Conflict => 409,
            Self::TooLarge => 413,
            Self::Failed => 500,
            Self::Unavailable => 503,
        }
    }

    fn unless_coded(self, error: anyhow::Error) -> ApiError {
        error
            .downcast_ref::<ApiError>()
            .map_or(self, |own| own.code)
            .because(format_args!("{error:#}"))
    }
}

impl<T> OrCode<T> for anyhow::Result<T> {
    fn or_code(self, code: Code) -> anyhow::Result<T> {
        self.map_err(|error| code.unless_coded(error).into())
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Code::Failed.unless_coded(error)
    }
}
