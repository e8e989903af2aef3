//! The table of every route, in every dialect.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::IntoResponse;

use crate::call::Call;
use crate::error::Result;
use crate::table::{About, Table, Who};
use crate::{console, e2b, mcp, routes};

/// What the routes under each path are about. In a cluster this decides which host serves a call.
const SUBJECTS: &[(About, &[&str])] = &[
    (About::Run, &["/run"]),
    (About::NewSandbox, &["/sandboxes", "/e2b/sandboxes", "/e2b/v2/sandboxes"]),
    (About::Sandbox, &["/sandboxes/{id}", "/exec", "/files"]),
    (About::Sandbox, &["/e2b/sandboxes/{id}", "/e2b/v2/sandboxes/{id}", "/e2b/envd/{id}"]),
    (About::Tenant, &["/tenants/{key}"]),
    (About::NewWorkspace, &["/workspaces"]),
    (About::Workspace, &["/workspaces/{name}"]),
    (About::Templates, &["/templates", "/build-contexts", "/e2b/uploads"]),
    (About::Templates, &["/e2b/templates", "/e2b/v2/templates", "/e2b/v3/templates"]),
    (
        About::Shared,
        &["/keys", "/teams", "/secrets", "/secrets-key", "/snapshots", "/e2b/snapshots"],
    ),
    (About::Host, &["/", "/console", "/health", "/ready", "/metrics", "/openapi.json", "/audit"]),
    (About::Host, &["/hosts", "/pools", "/providers", "/tenants", "/templates/import"]),
    (About::Host, &["/superserve.boxd.v1.DesktopService"]),
];

pub fn table() -> Table {
    let mut table = Table::new(SUBJECTS);
    table
        .add("GET /openapi.json", Who::Anyone, "This document", openapi)
        .gives_media("application/json");
    routes::routes(&mut table);
    console::routes(&mut table);
    mcp::routes(&mut table);
    e2b::routes(&mut table);
    table
}

async fn openapi(_: Call) -> Result<impl IntoResponse> {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| table().openapi(e2b::PREFIX).to_string());
    Ok(([(header::CONTENT_TYPE, "application/json")], DOCUMENT.as_str()))
}
