//! The daemon that E2B runs in a sandbox: processes and files.

pub mod connect;
mod filesystem;
pub mod form;
mod process;
mod transfer;

use axum::http::{StatusCode, header};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{add_data_route, running_sandbox};
use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::table::{Audit, Table};

pub use self::filesystem::file_name;

pub fn routes(table: &mut Table) {
    add_data_route(table, "GET /health", health).audit = Audit::Never;
    process::routes(table);
    filesystem::routes(table);
    transfer::routes(table);
}

async fn health(call: Call) -> Result<StatusCode> {
    running_sandbox(&call).map(|_| StatusCode::NO_CONTENT)
}

/// The user that a call names, in its query or as a Basic credential with no password.
fn named_user(call: &Call) -> Result<Option<String>> {
    let basic =
        || call.head.headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Basic ");
    let decode = |text| {
        let text = String::from_utf8(STANDARD.decode(text).ok()?).ok()?;
        Some(text.rsplit_once(':')?.0.to_owned())
    };
    let malformed = || ApiError::bad_request("Authorization does not name a user");
    let user = match call.query::<String>("username")? {
        None => basic().map(|text| decode(text).ok_or_else(malformed)).transpose()?,
        named => named,
    };
    require(user.as_ref().is_none_or(|user| user.len() <= 256), "the user's name is too long")?;
    Ok(user.filter(|user| !user.is_empty()))
}

/// Unlike a native path, this may be relative and hold `..`.
pub fn check_path(path: &str) -> Result<()> {
    require(path.len() <= 4095, "the path is longer than 4095 bytes")?;
    require(!path.contains('\0'), "the path contains a NUL byte")
}
