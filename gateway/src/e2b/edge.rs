//! Telling the SDKs' calls from others, finding their sandbox, and shaping their errors.

use std::sync::Arc;

use axum::Json;
use axum::http::HeaderValue;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use simmer_sandboxes::Sandbox;

use super::envd::connect;
use super::signature::{Signed, is_signed};
use super::{PREFIX, gone, refuse};
use crate::App;
use crate::error::{ApiError, Result};
use crate::headers::header_text;

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;

pub enum Plane {
    Control,
    /// It has no `id` if only a signature names the sandbox.
    Data {
        id: Option<String>,
        is_signed: bool,
    },
}

impl Plane {
    /// Gives the path under which the route table has a call.
    pub fn route_path(&self, path: &str) -> String {
        match self {
            Self::Control if has_prefix(path) => path.into(),
            Self::Control => format!("{PREFIX}{path}"),
            Self::Data { .. } => format!("{PREFIX}/envd/-{path}"),
        }
    }
}

/// The kind of error that a call expects.
#[derive(Clone, Copy)]
pub enum Shape {
    Rest,
    Unary,
    Stream,
}

impl Shape {
    pub fn render(self, error: &ApiError) -> Response {
        #[derive(Serialize)]
        struct RestError<'a> {
            code: u16,
            message: &'a str,
            error_code: &'static str,
        }
        let response = match self {
            Self::Rest => {
                let (code, error_code) = (error.status.as_u16(), error.code.name());
                (error.status, Json(RestError { code, message: &error.message, error_code }))
                    .into_response()
            }
            Self::Unary => connect::unary_error(error),
            Self::Stream => connect::stream_error(error),
        };
        (error.headers(), response).into_response()
    }
}

fn has_prefix(path: &str) -> bool {
    path.strip_prefix(PREFIX).is_some_and(|rest| rest.starts_with('/'))
}

/// Gives `None` for a call that is not E2B's. `preview` is the port and the label in its host name.
pub fn recognise(
    app: &App,
    head: &mut Parts,
    preview: Option<&(u16, String)>,
) -> Option<(Plane, Shape)> {
    let (path, is_signed) = (head.uri.path(), is_signed(&head.uri));
    let shape = match header_text(head, "content-type") {
        Some(media) if media.starts_with("application/connect+") => Shape::Stream,
        _ if path.starts_with("/process.") || path.starts_with("/filesystem.") => Shape::Unary,
        _ => Shape::Rest,
    };
    let id = match preview {
        Some((ENVD_PORT | INTERPRETER_PORT, label)) => Some(label.clone()),
        Some(_) => return None,
        None => header_text(head, "e2b-sandbox-id").map(str::to_owned),
    };
    if id.is_some() || is_signed {
        return Some((Plane::Data { id, is_signed }, shape));
    }
    let domain =
        header_text(head, "host").and_then(|host| host.split(':').next()?.strip_prefix("api."));
    if domain != Some(&app.preview_domain) && !has_prefix(path) {
        return None;
    }
    decode_key(app, head);
    Some((Plane::Control, shape))
}

/// Whether a preview's address is this dialect's. An owner may publish the interpreter's port.
pub fn takes_port(app: &App, port: u16, id: &str) -> bool {
    let is_published = || {
        app.registry
            .any_sandbox(id)
            .is_some_and(|it| it.read(|record| record.ports.published.contains_key(&port)))
    };
    port == ENVD_PORT || (port == INTERPRETER_PORT && !is_published())
}

fn decode_key(app: &App, head: &mut Parts) {
    let decoded = header_text(head, "x-api-key").and_then(|it| app.access.decode_e2b_key(it));
    if let Some(Ok(key)) = decoded.map(HeaderValue::try_from) {
        head.headers.insert("x-api-key", key);
    }
}

/// Also returns whether the call has opened the sandbox, with a signature or a traffic token.
pub async fn find_sandbox(
    app: &Arc<App>,
    head: &mut Parts,
    id: Option<&str>,
    is_signed: bool,
) -> Result<(Arc<Sandbox>, bool)> {
    let is_ours = |port: &str| matches!(port.parse(), Ok(ENVD_PORT | INTERPRETER_PORT));
    let other_port = header_text(head, "e2b-sandbox-port").is_some_and(|port| !is_ours(port));
    refuse(other_port, "naming a sandbox's own port in a header")?;
    match id.map(|id| app.registry.any_sandbox(id).ok_or_else(gone)).transpose()? {
        Some(sandbox) if !is_signed => {
            // The SDKs send no access token with these.
            let is_proven = head.uri.path().starts_with("/contexts")
                && app.access.take_traffic_token(&sandbox, &mut head.headers);
            Ok((sandbox, is_proven))
        }
        named => Ok((Signed::read(head)?.signer(app.clone(), named).await?, true)),
    }
}
