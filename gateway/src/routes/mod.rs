//! Every route.

mod admin;
mod data_plane;
mod pools;
mod sandboxes;
mod service;
mod settings;
mod snapshots;
mod tenants;
mod workspaces;

use axum::http::StatusCode;
use axum::{Extension, Json};

use crate::guard::Made;
use crate::table::Table;

pub fn table() -> Table {
    let mut table = Table::default();
    service::routes(&mut table);
    data_plane::routes(&mut table);
    sandboxes::routes(&mut table);
    tenants::routes(&mut table);
    snapshots::routes(&mut table);
    workspaces::routes(&mut table);
    pools::routes(&mut table);
    admin::routes(&mut table);
    table
}

type Created<T> = (StatusCode, Extension<Made>, Json<T>);

/// A 201, naming the new object for the audit log.
fn created<T>(name: String, body: T) -> Created<T> {
    (StatusCode::CREATED, Extension(Made(name)), Json(body))
}
