//! The E2B dialect.
//!
//! Its control plane is under `/e2b`. Its SDKs send data-plane calls to bare paths and name the
//! sandbox elsewhere, so [`edge`] finds their routes under `/e2b/envd/{id}`.

mod code;
mod edge;
mod envd;
mod events;
mod info;
mod load;
mod network;
mod sandboxes;
mod secrets;
mod signature;
mod snapshots;
mod templates;
mod volumes;
mod webhooks;

use std::sync::Arc;

use serde::Serialize;
use simmer_common::Error;
use simmer_pool::{Overrides, Session};
use simmer_protocol::{Context, Env};
use simmer_sandboxes::Sandbox;

pub use self::edge::{Plane, Shape, find_sandbox, recognise, takes_port};
pub use self::envd::connect::Requests;
pub use self::envd::form::Form;
pub use self::sandboxes::template_name;
pub use self::webhooks::translate_event;
use crate::call::Call;
use crate::error::{ApiError, Code, Result};
use crate::table::{Table, Who};

pub const PREFIX: &str = "/e2b";
/// The SDKs turn features on by this, and it turns on all that they have.
const ENVD_VERSION: &str = "0.6.4";

/// Paths, each with the feature that it belongs to.
const NOT_OFFERED: [(&str, &str); 3] = [
    ("sandboxes/{id}/logs", "sandbox logs"),
    ("v2/sandboxes/{id}/logs", "sandbox logs"),
    ("sandboxes/metrics", "metrics of many sandboxes at once"),
];

pub fn routes(table: &mut Table) {
    sandboxes::routes(table);
    info::routes(table);
    snapshots::routes(table);
    templates::routes(table);
    envd::routes(table);
    code::routes(table);
    volumes::routes(table);
    secrets::routes(table);
    events::routes(table);
    webhooks::routes(table);
    load::routes(table);
    table
        .not_offered
        .extend(NOT_OFFERED.map(|(path, feature)| (format!("{PREFIX}/{path}"), feature)));
}

/// A reply, or a part of one, that has no fields.
#[derive(Serialize)]
struct Empty {}

/// Fails with a 501 if the feature is `asked` for.
fn refuse(asked: bool, feature: &str) -> Result<()> {
    if asked { Err(ApiError::not_offered(feature)) } else { Ok(()) }
}

/// Adds a data-plane route. `line` is a method and the path that the SDKs use.
fn add_data_route<'a, F, R>(
    table: &'a mut Table,
    line: &str,
    handler: fn(Call) -> F,
) -> &'a mut crate::table::Route
where
    F: Future<Output = Result<R>> + Send + 'static,
    R: axum::response::IntoResponse + 'static,
{
    let line = line.replacen(' ', " /e2b/envd/{id}", 1);
    table.add(&line, Who::KeyOrToken, "", handler).audited_soon()
}

/// The SDKs look for the last three words.
fn gone() -> ApiError {
    let message = "the sandbox is paused, has ended, or was not found";
    ApiError::new(Code::SandboxGone, message)
}

fn running_sandbox(call: &Call) -> Result<Arc<Sandbox>> {
    call.sandbox().ok().filter(|sandbox| !sandbox.ignores_calls()).ok_or_else(gone)
}

async fn enter(call: &Call) -> Result<Session> {
    match call.app.sandboxes.enter_if_allowed(&running_sandbox(call)?, call.arrived).await {
        Err(Error::NotFound(_)) => Err(gone()),
        entered => Ok(entered?),
    }
}

/// Where a template leaves them at Simmer's defaults, E2B's apply: `user`, in the user's home.
fn context(session: &Session, user: Option<String>, folder: Option<String>, env: Env) -> Context {
    let defaults = session.context(Overrides { env, ..Overrides::default() });
    let or = |value: &String, usual, instead: &str| {
        if value == usual { instead.into() } else { value.clone() }
    };
    Context {
        user: user.unwrap_or_else(|| or(&defaults.user, "root", "user")),
        working_dir: folder.unwrap_or_else(|| or(&defaults.working_dir, "/home/user", "~")),
        ..defaults
    }
}
