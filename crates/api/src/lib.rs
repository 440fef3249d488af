//! The operations that the command line and the HTTP API share, and the types that they take and return.
//! The comments on those types are the descriptions in the API's schema.

#![forbid(unsafe_code)]

mod error;
mod finding;
mod grant;
mod openapi;
mod operation;
mod question;
pub mod routes;
mod sandbox_spec;
mod status;
mod targets;

pub use error::{ApiError, Code, OrCode};
pub use finding::{Finding, Outcome};
pub use grant::{Grant, GrantSpec, Lifetime, parse_duration};
pub use openapi::openapi;
pub use operation::{
    Attached, Checks, Operation, RecordBatch, RecordQuery, Reply, SandboxFilter, Session,
};
pub use question::{Answer, Approval, Question};
pub use sandbox_spec::SandboxSpec;
pub use status::{ListedRule, Maker, RuleSource, Sandbox, SandboxStatus, Status};
pub use targets::{Container, Targets};
