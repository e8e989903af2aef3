//! Health, readiness and metrics.

use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::{ApiError, Code, Result};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("GET /health", Who::Anyone, "Whether the gateway is up", health)
        .gives::<Health>("200");
    table
        .add("GET /ready", Who::Anyone, "Whether the pools have first filled", ready)
        .gives::<Health>("200");
    table
        .add("GET /metrics", Who::Monitor, "Prometheus metrics", metrics)
        .gives_media("text/plain");
}

#[derive(Serialize, ToSchema)]
struct Health {
    status: &'static str,
    version: &'static str,
    backend: &'static str,
    /// What follows `{port}-{id}.` in a preview's address.
    preview_domain: String,
}

async fn health(call: Call) -> Result<Json<Health>> {
    let backend = call.app.backend.name();
    let preview_domain = crate::preview::domain(&call.app, &call.head.headers);
    Ok(Json(Health { status: "ok", version: env!("CARGO_PKG_VERSION"), backend, preview_domain }))
}

async fn ready(call: Call) -> Result<Json<Health>> {
    let app = &call.app;
    let why_not = if app.cluster.as_ref().is_some_and(|cluster| cluster.membership.is_draining()) {
        "this host is being drained"
    } else if !app.pools.is_ready() {
        "the pools have not filled yet"
    } else if app.disk.is_full() {
        "this host's disk is full"
    } else {
        return health(call).await;
    };
    Err(ApiError::new(Code::NotReady, why_not))
}

async fn metrics(call: Call) -> Result<impl IntoResponse> {
    call.app.report_gauges();
    Ok((
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        call.app.telemetry.render(),
    ))
}
