//! A span for each request. None of what a client sends is recorded, but for its request id.

use axum::body::Body;
use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use simmer_runtime::spans::{Open, TARGET};
use tracing::field::Empty;
use tracing::{Instrument, Span};

use crate::error::ApiError;

/// Puts a new span in the trace that a request's headers name.
pub type JoinTrace = fn(&Span, &HeaderMap);

/// Monitors call these all day.
const UNTRACED: [&str; 3] = ["/health", "/ready", "/metrics"];

pub async fn trace(State(join): State<JoinTrace>, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    if route.is_some_and(|route| UNTRACED.contains(&route)) {
        return next.run(request).await;
    }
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
    let response = next.run(request).instrument(span.clone()).await;
    span.record("http.response.status_code", i64::from(response.status().as_u16()));
    span.record("error.type", response.extensions().get::<ApiError>().map(|error| error.code));
    if response.status().is_server_error() {
        span.record("otel.status_code", "error");
    }
    // A stream's request lasts as long as its body. Of the adapters, this one keeps the length.
    let open = Open(span);
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &open;
            error
        }))
    })
}
