//! Health, readiness, metrics and the API's description.

use std::sync::LazyLock;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use crate::call::Call;
use crate::error::{ApiError, Result};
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
    table
        .add("GET /openapi.json", Who::Anyone, "This document", openapi)
        .gives_media("application/json");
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
    let backend = call.app.engine.backend().name();
    let preview_domain = crate::preview::domain(&call.app, &call.head.headers);
    Ok(Json(Health { status: "ok", version: env!("CARGO_PKG_VERSION"), backend, preview_domain }))
}

async fn ready(call: Call) -> Result<Json<Health>> {
    let why_not = match &call.app.engine {
        engine if engine.is_draining() => "this host is being drained",
        engine if !engine.is_ready() => "the pools have not filled yet",
        engine if engine.is_disk_full() => "this host's disk is full",
        _ => return health(call).await,
    };
    Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", why_not))
}

async fn metrics(call: Call) -> Result<impl IntoResponse> {
    call.app.engine.report_gauges();
    Ok((
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        call.app.telemetry.render(),
    ))
}

async fn openapi(_: Call) -> Result<impl IntoResponse> {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| super::table().openapi().to_string());
    Ok(([(header::CONTENT_TYPE, "application/json")], DOCUMENT.as_str()))
}
