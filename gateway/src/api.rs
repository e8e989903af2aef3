//! The table of every route, in every dialect.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::IntoResponse;

use crate::call::Call;
use crate::error::Result;
use crate::table::{About, Table, Who};
use crate::{console, desktop, e2b, mcp, reference, routes, runners};

/// What the routes under each path are about. In a cluster this decides which host serves a call.
const SUBJECTS: &[(About, &[&str])] = &[
    (About::Run, &["/run", "/judge", "/piston", "/sandboxfusion"]),
    (About::Host, &["/languages", "/jobs", "/judge0"]),
    (About::NewSandbox, &["/sandboxes", "/e2b/sandboxes", "/e2b/v2/sandboxes"]),
    (About::Sandbox, &["/sandboxes/{id}", "/exec", "/files"]),
    (About::Sandbox, &["/e2b/sandboxes/{id}", "/e2b/v2/sandboxes/{id}", "/e2b/envd/{id}"]),
    (About::Tenant, &["/tenants/{key}"]),
    (About::NewWorkspace, &["/workspaces", "/e2b/volumes"]),
    (About::Workspace, &["/workspaces/{name}", "/e2b/volumes/{name}", "/e2b/volumecontent"]),
    (About::Templates, &["/templates", "/build-contexts", "/e2b/uploads"]),
    (About::Templates, &["/e2b/templates", "/e2b/v2/templates", "/e2b/v3/templates"]),
    (
        About::Shared,
        &[
            "/keys",
            "/teams",
            "/secrets",
            "/secrets-key",
            "/snapshots",
            "/e2b/snapshots",
            "/e2b/secrets",
        ],
    ),
    (About::Host, &["/", "/console", "/health", "/ready", "/metrics", "/openapi.json", "/audit"]),
    (About::Host, &["/usage", "/events", "/webhooks", "/backup", "/e2b/events", "/e2b/teams"]),
    (About::Host, &["/hosts", "/pools", "/providers", "/tenants", "/templates/import"]),
    (About::Sandbox, &[desktop::SUPERSERVE]),
];

pub fn table() -> Table {
    let mut table = Table::new(SUBJECTS);
    table
        .add("GET /openapi.json", Who::Anyone, "This document", openapi)
        .gives_media("application/json");
    routes::routes(&mut table);
    console::routes(&mut table);
    desktop::routes(&mut table);
    mcp::routes(&mut table);
    e2b::routes(&mut table);
    runners::routes(&mut table);
    table
}

/// Gives the paths of other products' APIs, which have documents of their own.
pub fn dialects() -> Vec<&'static str> {
    [&[e2b::PREFIX, desktop::SUPERSERVE][..], &runners::PREFIXES].concat()
}

async fn openapi(_: Call) -> Result<impl IntoResponse> {
    static DOCUMENT: LazyLock<String> =
        LazyLock::new(|| reference::document(&table(), &dialects()).to_string());
    Ok(([(header::CONTENT_TYPE, "application/json")], DOCUMENT.as_str()))
}
