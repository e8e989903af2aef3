//! Every route.

mod admin;
mod archive;
mod code;
mod data_plane;
mod folders;
mod hosts;
mod network;
mod pools;
mod previews;
mod sandboxes;
mod secrets;
mod service;
mod settings;
mod snapshots;
pub mod templates;
mod tenants;
mod tunnels;
mod workspaces;

use axum::http::StatusCode;
use axum::{Extension, Json};

pub use self::data_plane::file_reply;
pub use self::pools::Pool as PoolReply;
pub use self::sandboxes::{SandboxReply, idempotency};
pub use self::settings::checked;
use crate::error::{ApiError, Result};
use crate::guard::Made;
use crate::table::{About, Table};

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
    service::routes(&mut table);
    data_plane::routes(&mut table);
    folders::routes(&mut table);
    sandboxes::routes(&mut table);
    tenants::routes(&mut table);
    snapshots::routes(&mut table);
    workspaces::routes(&mut table);
    network::routes(&mut table);
    secrets::routes(&mut table);
    tunnels::routes(&mut table);
    previews::routes(&mut table);
    templates::routes(&mut table);
    pools::routes(&mut table);
    hosts::routes(&mut table);
    admin::routes(&mut table);
    code::routes(&mut table);
    crate::console::routes(&mut table);
    crate::mcp::routes(&mut table);
    crate::e2b::routes(&mut table);
    table
}

/// The two ways to name a lasting sandbox.
const LASTING: [&str; 2] = ["/sandboxes/{id}", "/tenants/{key}"];

pub type Created<T> = (StatusCode, Extension<Made>, Json<T>);

/// A 201, naming the new object for the audit log.
pub fn created<T>(name: String, body: T) -> Created<T> {
    (StatusCode::CREATED, Extension(Made(name)), Json(body))
}

/// A client that hangs up must not leave the store changed and memory not.
async fn to_the_end<T: Send + 'static, E: Into<ApiError> + Send + 'static>(
    change: impl Future<Output = std::result::Result<T, E>> + Send + 'static,
) -> Result<T> {
    let done = tokio::spawn(change).await.map_err(|panic| ApiError::internal(panic.to_string()))?;
    done.map_err(Into::into)
}
