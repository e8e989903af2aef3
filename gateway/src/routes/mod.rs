//! The native API.

mod admin;
mod archive;
mod audit;
mod backup;
mod code;
mod data_plane;
mod events;
mod folders;
mod hosts;
mod jobs;
mod judge;
mod network;
mod pools;
mod previews;
mod sandboxes;
mod schedules;
mod secrets;
mod service;
mod services;
mod settings;
mod snapshots;
pub mod templates;
mod tenants;
mod tunnels;
mod upgrades;
mod usage;
mod workspaces;

use axum::http::StatusCode;
use axum::{Extension, Json};

pub use self::data_plane::file_reply;
pub use self::pools::Pool as PoolReply;
pub use self::previews::publish_port;
pub use self::sandboxes::{SandboxReply, idempotency};
pub use self::settings::checked;
pub use self::workspaces::DEFAULT_SIZE_MIB;
use crate::error::{ApiError, Result};
use crate::guard::Made;
use crate::table::Table;

pub fn routes(table: &mut Table) {
    service::routes(table);
    data_plane::routes(table);
    judge::routes(table);
    jobs::routes(table);
    folders::routes(table);
    sandboxes::routes(table);
    tenants::routes(table);
    snapshots::routes(table);
    upgrades::routes(table);
    services::routes(table);
    schedules::routes(table);
    usage::routes(table);
    events::routes(table);
    workspaces::routes(table);
    network::routes(table);
    secrets::routes(table);
    tunnels::routes(table);
    previews::routes(table);
    templates::routes(table);
    pools::routes(table);
    hosts::routes(table);
    admin::routes(table);
    audit::routes(table);
    backup::routes(table);
    code::routes(table);
}

/// The two ways to name a lasting sandbox.
pub const LASTING: [&str; 2] = ["/sandboxes/{id}", "/tenants/{key}"];

pub type Created<T> = (StatusCode, Extension<Made>, Json<T>);

/// A 201, naming the new object for the audit log.
pub fn created<T>(name: String, body: T) -> Created<T> {
    (StatusCode::CREATED, Extension(Made(name)), Json(body))
}

/// A client that hangs up must not leave the store changed and memory not.
pub async fn to_the_end<T: Send + 'static, E: Into<ApiError> + Send + 'static>(
    change: impl Future<Output = std::result::Result<T, E>> + Send + 'static,
) -> Result<T> {
    let done = tokio::spawn(change).await.map_err(|panic| ApiError::internal(panic.to_string()))?;
    done.map_err(Into::into)
}
