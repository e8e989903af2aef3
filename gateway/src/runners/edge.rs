//! Telling the runners' calls from others, finding their key, and shaping their errors.

use axum::Json;
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use percent_encoding::percent_decode_str;
use serde_json::json;

use crate::error::{ApiError, Code};
use crate::headers::header_text;

pub const PREFIXES: [&str; 3] = ["/judge0/", "/piston/", "/sandboxfusion/"];

#[derive(Clone, Copy)]
pub enum Dialect {
    Judge0,
    Piston,
    SandboxFusion,
}

/// Also moves the key from where these clients put it to where the guard looks.
pub fn recognise(head: &mut Parts) -> Option<Dialect> {
    let mut all =
        PREFIXES.into_iter().zip([Dialect::Judge0, Dialect::Piston, Dialect::SandboxFusion]);
    let (_, dialect) = all.find(|(prefix, _)| head.uri.path().starts_with(prefix))?;
    if let Some(key) = key(head).and_then(|key| HeaderValue::from_bytes(&key).ok()) {
        head.headers.entry("x-api-key").or_insert(key);
    }
    Some(dialect)
}

fn key(head: &Parts) -> Option<Vec<u8>> {
    let in_query = || {
        let value =
            head.uri.query()?.split('&').find_map(|pair| pair.strip_prefix("X-Auth-Token="))?;
        Some(percent_decode_str(value).collect())
    };
    let in_authorization = || {
        let value = header_text(head, "authorization")?;
        let Some(basic) = value.strip_prefix("Basic ") else {
            return Some(value.strip_prefix("Bearer ").unwrap_or(value).into());
        };
        let pair = BASE64_STANDARD.decode(basic).ok()?;
        Some(pair.splitn(2, |byte| *byte == b':').nth(1)?.into())
    };
    let in_header =
        ["x-auth-token", "x-rapidapi-key"].into_iter().find_map(|name| header_text(head, name));
    in_header.map(Vec::from).or_else(in_query).or_else(in_authorization)
}

impl Dialect {
    pub fn render(self, error: ApiError) -> Response {
        let (status, field) = match self {
            Self::Judge0 if error.code == Code::Overloaded => {
                (StatusCode::SERVICE_UNAVAILABLE, "error")
            }
            Self::Judge0 => (error.status, "error"),
            Self::Piston => (error.status, "message"),
            // A trainer retries only this status, and takes any other for a wrong answer.
            Self::SandboxFusion if error.may_pass() => (StatusCode::GATEWAY_TIMEOUT, "detail"),
            Self::SandboxFusion => (error.status, "detail"),
        };
        (status, error.headers(), Json(json!({field: error.message}))).into_response()
    }
}
