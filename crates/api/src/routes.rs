//! The HTTP API's routes. The server and the schema are both made from this table.

use crate::{
    Answer, ApiError, Approval, Attached, Checks, Code, Grant, GrantSpec, Operation, Question,
    RecordQuery, Sandbox, SandboxFilter, SandboxSpec, SandboxStatus, Status,
};
use egress_audit::{Cursor, FlowRow, LogLine};
use egress_policy::SandboxName;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use std::{collections::BTreeMap, fmt::Display};

pub const SOCKET: &str = "/run/egress/api.sock";
pub const MAX_BODY_BYTES: usize = 8 << 20;
pub const JSON: &str = "application/json";
/// One JSON object a line.
pub const JSON_LINES: &str = "application/x-ndjson";

pub struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub(crate) id: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) query: Option<Describe>,
    pub(crate) body: Option<Describe>,
    /// Its media type and schema, unless it has no content.
    pub(crate) reply: Option<(&'static str, Describe)>,
    parse: Box<Parse>,
}

type Describe = fn(&mut SchemaGenerator) -> Schema;
type Parse = dyn Fn(&Input) -> Result<Operation, ApiError>;

/// What a request holds besides its route.
struct Input<'r> {
    /// The segments that stand for `{name}` and `{id}`.
    parameters: BTreeMap<&'static str, &'r str>,
    query: &'r str,
    body: &'r [u8],
}

#[derive(JsonSchema)]
#[expect(dead_code, reason = "the cursor is put into the record's text")]
struct Record<'a> {
    /// Pass it as `after` to go on from this record.
    cursor: Cursor,
    #[serde(flatten)]
    record: LogLine<'a>,
}

pub(crate) fn all() -> Vec<Route> {
    use Operation as Op;
    vec![
        Route::new(
            "GET /v1/status",
            "status",
            "Show the agent, its problems and its sandboxes",
            |_| Ok(Op::Status),
        )
        .gives::<Status>(),
        Route::new("GET /v1/sandboxes", "listSandboxes", "List the sandboxes", |_| {
            Ok(Op::Sandboxes)
        })
        .gives::<Vec<SandboxStatus>>(),
        Route::new(
            "GET /v1/sandboxes/{name}",
            "getSandbox",
            "Show a sandbox and its rules",
            |input| Ok(Op::Sandbox(input.name()?)),
        )
        .gives::<Sandbox>(),
        Route::with_body(
            "PUT /v1/sandboxes/{name}",
            "putSandbox",
            "Confine a sandbox, and return once that is enforced",
            |input, spec: SandboxSpec| Ok(Op::Attach(input.name()?, spec.into())),
        )
        .gives::<Attached>(),
        Route::new(
            "DELETE /v1/sandboxes/{name}",
            "deleteSandbox",
            "Release a sandbox, which opens its network",
            |input| Ok(Op::Detach(input.name()?)),
        ),
        Route::new(
            "POST /v1/sandboxes/{name}/teardown",
            "teardown",
            "End a job: revoke its keys, kill it and release it",
            |input| Ok(Op::Teardown(input.name()?)),
        )
        .gives::<Checks>(),
        Route::new(
            "GET /v1/sandboxes/{name}/variables",
            "getVariables",
            "Show the variables that its workers need",
            |input| Ok(Op::Variables(input.name()?)),
        )
        .gives::<BTreeMap<String, String>>(),
        Route::new("GET /v1/sandboxes/{name}/grants", "listGrants", "List its grants", |input| {
            Ok(Op::Grants(input.name()?))
        })
        .gives::<Vec<Grant>>(),
        Route::with_body(
            "POST /v1/sandboxes/{name}/grants",
            "allow",
            "Grant rules, from its next request on",
            |input, spec: GrantSpec| Ok(Op::Allow(input.name()?, spec)),
        )
        .gives::<Vec<Grant>>(),
        Route::new(
            "DELETE /v1/sandboxes/{name}/grants/{id}",
            "revoke",
            "Take a grant back, and break off what it allowed",
            |input| Ok(Op::Revoke(input.name()?, input.id())),
        ),
        Route::with_query(
            "GET /v1/pending",
            "listPending",
            "List the requests that wait for an answer",
            |filter: SandboxFilter| Op::Pending(filter),
        )
        .gives::<Vec<Question>>(),
        Route::with_body(
            "POST /v1/pending/{id}/approve",
            "approve",
            "Allow a request that waits",
            |input, approval: Approval| Ok(Op::Answer(input.id(), Answer::Approve(approval))),
        )
        .gives::<Question>(),
        Route::new(
            "POST /v1/pending/{id}/reject",
            "reject",
            "Refuse a request that waits, and all like it",
            |input| Ok(Op::Answer(input.id(), Answer::Reject)),
        )
        .gives::<Question>(),
        Route::with_query(
            "GET /v1/flows",
            "listFlows",
            "Count requests and bytes by sandbox, destination and verdict",
            |filter: SandboxFilter| Op::Flows(filter),
        )
        .gives::<Vec<FlowRow>>(),
        Route {
            reply: Some((JSON_LINES, SchemaGenerator::subschema_for::<Record>)),
            ..Route::with_query(
                "GET /v1/records",
                "streamRecords",
                "Stream the audit log, oldest first",
                |query: RecordQuery| Op::Records(query),
            )
        },
    ]
}

/// Returns the operation that a request asks for.
pub fn parse(method: &str, path: &str, query: &str, body: &[u8]) -> Result<Operation, ApiError> {
    let routes = all();
    let mut matching =
        routes.iter().filter_map(|route| Some((route, route.parameters(path)?))).peekable();
    if matching.peek().is_none() {
        return Err(Code::NotFound.because("there is no such path; `egress api schema` lists them"));
    }
    let Some((route, parameters)) = matching.find(|(route, _)| route.method == method) else {
        return Err(
            Code::MethodNotAllowed.because(format_args!("this path takes {}", methods(path)))
        );
    };
    if route.query.is_none() && !query.is_empty() {
        return Err(bad("the query", "this path takes none"));
    }
    if route.body.is_none() && !matches!(body.trim_ascii(), b"" | b"{}") {
        return Err(bad("the body", "this request takes none"));
    }
    (route.parse)(&Input { parameters, query, body })
}

/// Returns the methods that `path` takes, as an `Allow` header has them.
pub fn methods(path: &str) -> String {
    let matching = all().into_iter().filter(|route| route.parameters(path).is_some());
    Vec::from_iter(matching.map(|route| route.method)).join(", ")
}

impl Route {
    fn new(
        line: &'static str,
        id: &'static str,
        summary: &'static str,
        parse: impl Fn(&Input) -> Result<Operation, ApiError> + 'static,
    ) -> Self {
        let (method, path) = line.split_once(' ').unwrap_or_default();
        Self {
            method,
            path,
            id,
            summary,
            query: None,
            body: None,
            reply: None,
            parse: Box::new(parse),
        }
    }

    fn with_body<B: DeserializeOwned + JsonSchema + 'static>(
        line: &'static str,
        id: &'static str,
        summary: &'static str,
        make: fn(&Input, B) -> Result<Operation, ApiError>,
    ) -> Self {
        let route = Self::new(line, id, summary, move |input| make(input, input.body()?));
        Self { body: Some(SchemaGenerator::subschema_for::<B>), ..route }
    }

    fn with_query<Q: DeserializeOwned + JsonSchema + 'static>(
        line: &'static str,
        id: &'static str,
        summary: &'static str,
        make: fn(Q) -> Operation,
    ) -> Self {
        let route = Self::new(line, id, summary, move |input| input.query().map(make));
        Self { query: Some(Q::json_schema), ..route }
    }

    fn gives<R: JsonSchema>(self) -> Self {
        Self { reply: Some((JSON, SchemaGenerator::subschema_for::<R>)), ..self }
    }

    /// Returns `None` if `path` is not this route's.
    fn parameters<'r>(&self, path: &'r str) -> Option<BTreeMap<&'static str, &'r str>> {
        let (mut segments, mut parameters) = (path.split('/'), BTreeMap::new());
        for own in self.path.split('/') {
            match (parameter(own), segments.next()?) {
                (Some(name), segment) => drop(parameters.insert(name, segment)),
                (None, segment) if segment == own => {}
                (None, _) => return None,
            }
        }
        segments.next().is_none().then_some(parameters)
    }
}

impl Input<'_> {
    fn name(&self) -> Result<SandboxName, ApiError> {
        self.parameters["name"].parse().map_err(|error| bad("the sandbox's name", error))
    }

    fn id(&self) -> String {
        self.parameters["id"].into()
    }

    fn body<B: DeserializeOwned>(&self) -> Result<B, ApiError> {
        let text = Some(self.body.trim_ascii()).filter(|text| !text.is_empty()).unwrap_or(b"{}");
        // A list would be read as the fields in their order.
        if !text.starts_with(b"{") {
            return Err(bad("the body", "expected a JSON object"));
        }
        let mut reader = serde_json::Deserializer::from_slice(text);
        let body = serde_path_to_error::deserialize(&mut reader)
            .map_err(|error| bad("the body", error))?;
        reader.end().map(|()| body).map_err(|error| bad("the body", error))
    }

    fn query<Q: DeserializeOwned>(&self) -> Result<Q, ApiError> {
        let reader =
            serde_urlencoded::Deserializer::new(form_urlencoded::parse(self.query.as_bytes()));
        serde_path_to_error::deserialize(reader).map_err(|error| bad("the query", error))
    }
}

/// Returns `name` for the segment `{name}`.
pub(crate) fn parameter(segment: &str) -> Option<&str> {
    segment.strip_prefix('{')?.strip_suffix('}')
}

fn bad(part: &str, cause: impl Display) -> ApiError {
    Code::BadRequest.because(format_args!("{part}: {:.1000}", cause.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_request_gets_its_code_and_names_its_cause() {
        for (line, body, code, cause) in [
            ("GET /v2/status", "", Code::NotFound, "api schema"),
            ("GET /v1/sandboxes/a/b/c/d", "", Code::NotFound, "no such path"),
            ("POST /v1/sandboxes/a", "", Code::MethodNotAllowed, "GET, PUT, DELETE"),
            ("GET /v1/sandboxes/..", "", Code::BadRequest, "name"),
            ("GET /v1/status?x=1", "", Code::BadRequest, "takes none"),
            ("GET /v1/records?folow=true", "", Code::BadRequest, "folow"),
            ("GET /v1/records?after=1", "", Code::BadRequest, "cursor"),
            ("PUT /v1/sandboxes/a", "[]", Code::BadRequest, "object"),
            ("PUT /v1/sandboxes/a", "{} {}", Code::BadRequest, "trailing"),
            ("PUT /v1/sandboxes/a", r#"{"cgroup": []}"#, Code::BadRequest, "`cgroups`"),
            ("PUT /v1/sandboxes/a", r#"{"read": [], "read": []}"#, Code::BadRequest, "duplicate"),
            (
                "PUT /v1/sandboxes/a",
                r#"{"read": ["a.example", "a b c"]}"#,
                Code::BadRequest,
                "read[1]",
            ),
            ("POST /v1/pending/1/approve", r#"{"for": "soon"}"#, Code::BadRequest, "10m"),
            (
                "POST /v1/pending/1/approve",
                r#"{"for": "18446744073709551615s 1000ms"}"#,
                Code::BadRequest,
                "10m",
            ),
            ("POST /v1/pending/1/reject", r#"{"once": true}"#, Code::BadRequest, "takes none"),
        ] {
            let (method, target) = line.split_once(' ').unwrap();
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            let error = parse(method, path, query, body.as_bytes()).err().unwrap();
            assert!(error.code == code && error.message.contains(cause), "{line}: {error:?}");
        }
    }
}
