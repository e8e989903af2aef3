//! Before routing: finds the SDKs' calls, and gives them a path and credentials that the guard
//! knows. After it: puts their errors in the shape that each expects.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use sha2::{Digest, Sha256};
use simmer_pool::Sandbox;
use subtle::ConstantTimeEq;

use super::envd::connect;
use super::signature::{Signed, is_signed};
use super::{PREFIX, feature_not_offered, gone, refuse};
use crate::error::{ApiError, Result};
use crate::{App, preview};

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;

#[derive(Clone, Copy)]
enum Shape {
    Rest,
    Unary,
    Stream,
}

/// Opens a sandbox's ports and its list of contexts, but runs no code.
pub fn traffic_token(app: &App, sandbox: &Sandbox) -> String {
    hex::encode(Sha256::digest(format!("traffic:{}", app.access.token(sandbox))))
}

/// Removes the header, and says whether it held the sandbox's token.
pub fn take_traffic_token(app: &App, sandbox: &Sandbox, headers: &mut HeaderMap) -> bool {
    let given = headers.remove("e2b-traffic-access-token");
    given.is_some_and(|given| given.as_bytes().ct_eq(traffic_token(app, sandbox).as_bytes()).into())
}

fn text<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

enum Plane {
    Control,
    /// With the sandbox's id, unless only a signature names it.
    Data(Option<String>),
}

/// `None` for a call that is not E2B's.
fn plane(app: &App, request: &Request) -> Option<Plane> {
    let host = text(request, "host").unwrap_or_default();
    if let Some((port, id)) = preview::parse_host(app, host) {
        let is_published = app.engine.any_sandbox(&id).is_some_and(|sandbox| {
            sandbox.view().record.ports.published.contains_key(&INTERPRETER_PORT)
        });
        let is_ours = port == ENVD_PORT || (port == INTERPRETER_PORT && !is_published);
        return is_ours.then_some(Plane::Data(Some(id)));
    }
    let named = text(request, "e2b-sandbox-id").map(str::to_owned);
    if named.is_some() || is_signed(request.uri()) {
        return Some(Plane::Data(named));
    }
    let domain = host.split(':').next().and_then(|name| name.strip_prefix("api."));
    (domain == Some(&app.preview_domain) || has_prefix(request)).then_some(Plane::Control)
}

fn has_prefix(request: &Request) -> bool {
    request.uri().path().strip_prefix(PREFIX).is_some_and(|rest| rest.starts_with('/'))
}

fn prepend(request: &mut Request, prefix: &str) -> Result<()> {
    let rest = request.uri().path_and_query().map_or("/", |rest| rest.as_str());
    let uri = format!("{prefix}{rest}").parse();
    *request.uri_mut() = uri.map_err(|_| ApiError::bad_request("the path is malformed"))?;
    Ok(())
}

fn shape(request: &Request) -> Shape {
    let path = request.uri().path();
    match text(request, "content-type") {
        Some(media) if media.starts_with("application/connect+") => Shape::Stream,
        _ if path.starts_with("/process.") || path.starts_with("/filesystem.") => Shape::Unary,
        _ => Shape::Rest,
    }
}

/// For an error that arises before `translate`.
pub fn in_dialect(app: &App, head: &Parts, error: ApiError) -> Response {
    let request = Request::from_parts(head.clone(), Default::default());
    match plane(app, &request) {
        Some(_) => reshape(error.into_response(), shape(&request)),
        None => error.into_response(),
    }
}

pub async fn translate(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let Some(plane) = plane(&app, &request) else { return next.run(request).await };
    let shape = shape(&request);
    let prepared = match plane {
        Plane::Control => point_at_control(&app, &mut request),
        Plane::Data(id) => point_at_sandbox(&app, &mut request, id).await,
    };
    let response = match prepared {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    reshape(response, shape)
}

fn point_at_control(app: &App, request: &mut Request) -> Result<()> {
    if !has_prefix(request) {
        prepend(request, PREFIX)?;
    }
    decode_key(app, request);
    let feature = feature_not_offered(&request.uri().path()[PREFIX.len()..]);
    feature.map_or(Ok(()), |feature| Err(ApiError::not_offered(feature)))
}

/// Some versions of the SDKs insist on a key that is `e2b_` and hexadecimal digits.
fn decode_key(app: &App, request: &mut Request) {
    let decoded = || {
        let digits = text(request, "x-api-key")?.strip_prefix("e2b_")?;
        let key = String::from_utf8(hex::decode(digits).ok()?).ok()?;
        app.access.find_key(&key).and_then(|_| HeaderValue::try_from(key).ok())
    };
    if let Some(key) = decoded() {
        request.headers_mut().insert("x-api-key", key);
    }
}

async fn point_at_sandbox(app: &Arc<App>, request: &mut Request, id: Option<String>) -> Result<()> {
    let is_ours = |port: &str| matches!(port.parse(), Ok(ENVD_PORT | INTERPRETER_PORT));
    let other_port = text(request, "e2b-sandbox-port").is_some_and(|port| !is_ours(port));
    refuse(other_port, "naming a sandbox's own port in a header")?;
    let named = id.map(|id| app.engine.any_sandbox(&id).ok_or_else(gone)).transpose()?;
    let (sandbox, is_proven) = match named {
        Some(sandbox) if !is_signed(request.uri()) => {
            // The SDKs send no access token with these.
            let is_proven = request.uri().path().split('/').nth(1) == Some("contexts")
                && take_traffic_token(app, &sandbox, request.headers_mut());
            (sandbox, is_proven)
        }
        named => (Signed::read(request)?.signer(app.clone(), named).await?, true),
    };
    if is_proven {
        let token = HeaderValue::try_from(app.access.token(&sandbox)).expect("it is base64");
        request.headers_mut().insert("x-access-token", token);
    }
    // Or it would be taken for a preview.
    request.headers_mut().remove(header::HOST);
    prepend(request, &format!("{PREFIX}/envd/{}", sandbox.id))
}

fn reshape(response: Response, shape: Shape) -> Response {
    let Some(error) = response.extensions().get::<ApiError>() else { return response };
    let mut reshaped = match shape {
        Shape::Rest => {
            let (code, message) = (error.status.as_u16(), &error.message);
            let body = json!({"code": code, "message": message, "error_code": error.code});
            (error.status, Json(body)).into_response()
        }
        Shape::Unary => connect::unary_error(error),
        Shape::Stream => connect::stream_error(error),
    };
    for name in [header::RETRY_AFTER.as_str(), "x-request-id"] {
        if let Some(value) = response.headers().get(name) {
            reshaped.headers_mut().insert(name, value.clone());
        }
    }
    reshaped.extensions_mut().insert(error.clone());
    reshaped
}
