//! A span for each request. None of what a client sends is recorded, but for its request id.

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use http_body_util::BodyExt;
use simmer_runtime::spans::{Open, TARGET};
use tracing::field::Empty;
use tracing::{Instrument, Span};

use crate::error::Result;

/// Puts a new span in the trace that a request's headers name.
pub type JoinTrace = fn(&Span, &HeaderMap);

/// Monitors call these all day.
const UNTRACED: [&str; 3] = ["/health", "/ready", "/metrics"];

/// This is empty for a request that is not traced.
pub struct RequestSpan(Option<Span>);

pub fn open(join: Option<JoinTrace>, route: Option<&str>, request: &Request) -> RequestSpan {
    let Some(join) = join.filter(|_| route.is_none_or(|route| !UNTRACED.contains(&route))) else {
        return RequestSpan(None);
    };
    let method = match request.method().as_str() {
        known @ ("GET" | "HEAD" | "POST" | "PUT" | "PATCH" | "DELETE" | "OPTIONS") => known,
        _ => "_OTHER",
    };
    let request_id = request.headers().get("x-request-id").and_then(|id| id.to_str().ok());
    let span = tracing::debug_span!(
        target: TARGET,
        "request",
        otel.name = route.map_or(method.into(), |route| format!("{method} {route}")),
        otel.kind = "server",
        otel.status_code = Empty,
        http.request.method = method,
        http.route = route,
        http.response.status_code = Empty,
        "error.type" = Empty,
        simmer.request_id = request_id.map(|id| &id[..id.len().min(128)]),
    );
    join(&span, request.headers());
    RequestSpan(Some(span))
}

impl RequestSpan {
    pub async fn around(self, serving: impl Future<Output = Result<Response>>) -> Result<Response> {
        let Some(span) = self.0 else { return serving.await };
        let served = serving.instrument(span.clone()).await;
        let status = served.as_ref().map_or_else(|error| error.status, Response::status);
        span.record("http.response.status_code", i64::from(status.as_u16()));
        span.record("error.type", served.as_ref().err().map(|error| error.code.name()));
        if status.is_server_error() {
            span.record("otel.status_code", "error");
        }
        // A stream's request lasts as long as its body. Of the adapters, this one keeps the length.
        let open = Open(span);
        let hold = move |error| {
            let _held = &open;
            error
        };
        Ok(served?.map(|body| Body::new(body.map_err(hold))))
    }
}
