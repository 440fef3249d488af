//! The answers that the proxy gives itself.

use super::ResponseBody;
use crate::{context::RequestContext, inspect::mcp::Refused};
use egress_net::{ForwardError, UpstreamErrorKind};
use egress_policy::{Host, Limit, Reason, verify_targets};
use egress_scan::Scanner;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use serde_json::json;

pub const EGRESS_REASON: HeaderName = HeaderName::from_static("egress-reason");
const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
const CHALLENGE: HeaderValue = HeaderValue::from_static("Basic realm=\"egress\"");

pub fn explain(
    failure: &ForwardError,
    host: Option<&Host>,
    secrets: &Scanner,
) -> Response<ResponseBody> {
    let host = host.map(Host::to_string).filter(|host| !secrets.finds_in_name(host));
    let host = host.as_deref().unwrap_or("an unknown host");
    match failure {
        ForwardError::Refused(refusal) => {
            let (status, error) = match refusal.reason {
                Reason::BadRequest => (StatusCode::BAD_REQUEST, "http_request_error"),
                Reason::LimitReached if refusal.limit == Some(Limit::Head) => {
                    (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "http_request_error")
                }
                Reason::LimitReached => {
                    (StatusCode::SERVICE_UNAVAILABLE, "connection_limit_reached")
                }
                Reason::CredentialUnavailable => {
                    (StatusCode::BAD_GATEWAY, "proxy_configuration_error")
                }
                Reason::LoginRequired => (StatusCode::UNAUTHORIZED, "http_request_denied"),
                Reason::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "http_request_denied"),
                Reason::DeniedAddress => (StatusCode::FORBIDDEN, "destination_ip_prohibited"),
                _ => (StatusCode::FORBIDDEN, "http_request_denied"),
            };
            let code = refusal.reason.code();
            let text =
                format!("egress refused a request to {host} ({code}).\n{}\n", refusal.explanation);
            let mut response = respond(status, error, text.clone().into());
            if matches!(
                refusal.reason,
                Reason::BudgetExhausted
                    | Reason::EndpointNotAllowed
                    | Reason::ModelNotAllowed
                    | Reason::ProviderFetch
            ) {
                word_for_sdks(&mut response, code, &text);
            }
            let headers = response.headers_mut();
            match refusal.reason {
                Reason::LoginRequired => headers.insert(header::WWW_AUTHENTICATE, CHALLENGE),
                Reason::MethodNotAllowed => {
                    headers.insert(header::ALLOW, HeaderValue::from_static("GET"))
                }
                _ => None,
            };
            headers.insert(EGRESS_REASON, HeaderValue::from_static(code));
            response
        }
        ForwardError::Upstream(error) if error.kind == UpstreamErrorKind::Unrecorded => {
            cannot_record()
        }
        ForwardError::Upstream(error) => {
            let status = match error.kind {
                UpstreamErrorKind::Timeout | UpstreamErrorKind::DnsTimeout => {
                    StatusCode::GATEWAY_TIMEOUT
                }
                _ => StatusCode::BAD_GATEWAY,
            };
            // The cause can quote the origin: its certificate, or its reason for hanging up.
            let (error, cause) = (error.kind.code(), error.cause.replace(char::is_control, " "));
            let mut text =
                format!("egress got no answer from {host} ({error}): {cause}\n").into_bytes();
            secrets.mask(&mut text);
            respond(status, error, text)
        }
    }
}

/// Answers a refused call as its server would answer one that fails, so that the session goes on.
pub fn for_mcp(
    Refused { refusal, messages }: Refused,
    context: &RequestContext,
) -> Result<Response<ResponseBody>, ForwardError> {
    let text = format!("egress refused this ({}). {}", refusal.reason.code(), refusal.explanation);
    let Some(errors) = messages.and_then(|messages| messages.errors(&text)) else {
        return Err(refusal.into());
    };
    let failure = refusal.into();
    context.failed(&failure);
    let mut response = explain(&failure, context.host.get(), &context.scanner());
    // Clients take a 403 for a call to log in again.
    *response.status_mut() = StatusCode::OK;
    set_json(&mut response, errors);
    Ok(response)
}

/// Has the error where each provider's SDK looks for it, and tells them not to try again.
fn word_for_sdks(response: &mut Response<ResponseBody>, code: &str, text: &str) {
    let message = text.trim_end().replace('\n', " ");
    let error = json!({"type": code, "status": "PERMISSION_DENIED", "message": message});
    set_json(
        response,
        format!("{}\n", json!({"type": "error", "error": error, "message": message})).into(),
    );
    let headers = response.headers_mut();
    headers.insert("x-should-retry", HeaderValue::from_static("false"));
    headers.insert("x-amzn-errortype", HeaderValue::from_static("AccessDeniedException"));
}

fn set_json(response: &mut Response<ResponseBody>, json: Vec<u8>) {
    *response.body_mut() = ResponseBody::Own(json.into());
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
}

pub fn ask_for_token() -> Response<ResponseBody> {
    let text =
        "egress needs a sandbox's proxy token. `egress env NAME` prints a proxy URL with it.\n";
    let mut response =
        respond(StatusCode::PROXY_AUTHENTICATION_REQUIRED, "http_request_denied", text.into());
    response.headers_mut().extend([
        (header::PROXY_AUTHENTICATE, CHALLENGE),
        (EGRESS_REASON, HeaderValue::from_static(Reason::ProxyTokenRequired.code())),
    ]);
    response
}

/// What `egress verify` asks for.
pub fn greet(path: &str, context: &RequestContext) -> Response<ResponseBody> {
    let text = match path {
        verify_targets::CA_PATH => context.downstream.shard.sandbox.certificates.load().ca.clone(),
        _ => format!("{}\n", context.config.audit.sandbox()),
    };
    Response::new(ResponseBody::Own(text.into()))
}

fn cannot_record() -> Response<ResponseBody> {
    let text =
        "egress forwards nothing while its audit log cannot be written. Free some disk space.\n";
    respond(StatusCode::SERVICE_UNAVAILABLE, UpstreamErrorKind::Unrecorded.code(), text.into())
}

fn respond(status: StatusCode, error: &str, text: Vec<u8>) -> Response<ResponseBody> {
    let mut response = Response::new(ResponseBody::Own(text.into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.extend(
        HeaderValue::try_from(format!("egress; error={error}")).map(|value| (PROXY_STATUS, value)),
    );
    response
}
