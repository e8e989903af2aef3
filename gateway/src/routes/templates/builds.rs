//! A template's builds and their logs.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use simmer_common::Error;
use simmer_snapshotter::{Build, BuildRecord, BuildStatus, LogStream};
use utoipa::ToSchema;

use super::request::Rebuild;
use crate::call::{Call, timestamp};
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    let line = |method, rest| format!("{method} /templates/{{name}}/builds{rest}");
    table
        .add(&line("POST", ""), Who::Key, "Build again", start)
        .takes::<Rebuild>()
        .gives::<BuildReply>("201")
        .gives::<BuildReply>("200");
    table
        .add(&line("GET", ""), Who::Key, "List builds", list)
        .query(&["limit"])
        .gives_list::<BuildReply>("200");
    table.add(&line("GET", "/{id}"), Who::Key, "Get a build", get).gives::<BuildReply>("200");
    table.add(&line("DELETE", "/{id}"), Who::Key, "Cancel a build", cancel).gives_nothing("204");
    table
        .add(&line("GET", "/{id}/logs"), Who::Key, "Follow a build's log", logs)
        .gives_events("Each event is `{timestamp, stream, text}`, from the build's start. The last has `finished: true` and `status`.");
}

#[derive(Serialize, ToSchema)]
#[schema(as = Build)]
struct BuildReply {
    id: String,
    template_id: String,
    /// `pending`, `building`, `snapshotting`, `ready`, `failed` or `cancelled`.
    #[schema(value_type = String)]
    status: BuildStatus,
    build_spec_hash: String,
    /// The version that it made.
    version: Option<String>,
    /// `code: detail`.
    error_message: Option<String>,
    created_at: String,
    started_at: Option<String>,
    finalized_at: Option<String>,
}

impl From<BuildRecord> for BuildReply {
    fn from(build: BuildRecord) -> Self {
        Self {
            id: build.id,
            template_id: build.template_id,
            status: build.status,
            build_spec_hash: build.recipe_hash,
            version: build.version,
            error_message: build.error,
            created_at: timestamp(build.created_us / 1000),
            started_at: build.started_ms.map(timestamp),
            finalized_at: build.finished_ms.map(timestamp),
        }
    }
}

fn named(call: &Call) -> Result<Arc<Build>> {
    Ok(call.app.templates.build(&call.owner.team_id, call.subject(), &call.params[1])?)
}

async fn start(mut call: Call) -> Result<(StatusCode, Json<BuildReply>)> {
    let request: Rebuild = call.json().await?;
    let (app, team_id, name) = (&call.app, &call.owner.team_id, call.subject());
    let imported = || Error::Conflict(format!("the template {name:?} was imported, not built"));
    let stored = app.templates.get(team_id, name)?.recipe.ok_or_else(imported)?;
    let request = request.for_build(&call, stored)?;
    let (build, is_new) = app.builder.build(team_id, name, request).await?;
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(build.view().into())))
}

async fn list(call: Call) -> Result<Json<Vec<BuildReply>>> {
    call.page(
        call.app
            .templates
            .builds(&call.owner.team_id, call.subject())?
            .iter()
            .map(|build| build.view()),
    )
    .map(Json)
}

async fn get(call: Call) -> Result<Json<BuildReply>> {
    Ok(Json(named(&call)?.view().into()))
}

async fn cancel(call: Call) -> Result<StatusCode> {
    let build = named(&call)?;
    if build.view().team_id != call.owner.team_id && !call.is_admin {
        return Err(Error::NeedsAdmin("cancelling a system template's build").into());
    }
    build.cancel().await;
    Ok(StatusCode::NO_CONTENT)
}

async fn logs(call: Call) -> Result<impl IntoResponse> {
    let build = named(&call)?;
    call.app.builder.fetch_log(&build).await?;
    let lines = build.log.follow().map(|line| json!({"timestamp": timestamp(line.at_ms), "stream": line.stream, "text": line.text}));
    let end = stream::once(async move {
        let BuildRecord { status, finished_ms, error, .. } = build.view();
        json!({
            "timestamp": timestamp(finished_ms.unwrap_or_default()), "stream": LogStream::System,
            "text": "", "finished": true, "status": status, "error_message": error,
        })
    });
    let events =
        lines.chain(end).map(|event| Ok::<_, Infallible>(Event::default().data(event.to_string())));
    Ok(Sse::new(events).keep_alive(KeepAlive::new()))
}
