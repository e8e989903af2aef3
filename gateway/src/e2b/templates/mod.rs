//! Templates and their builds. A template's name is also its id here.

mod build;
mod recipe;

use axum::Json;
use axum::http::StatusCode;
use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};
use simmer_pool::{BuildRecord, BuildStatus, Error, LogLine, TemplateView, shown_name};

pub use self::build::Tickets;
use super::info::{Page, page};
use super::sandboxes::template_name;
use super::{ENVD_VERSION, refuse, snapshots};
use crate::call::{Call, timestamp};
use crate::error::Result;
use crate::table::{Table, Who};

const LINES_AT_ONCE: usize = 1000;

pub fn routes(table: &mut Table) {
    build::routes(table);
    table.add("GET /e2b/v2/templates", Who::Key, "", list).query(&["limit", "nextToken"]);
    table.add("GET /e2b/v2/templates/{id}", Who::Key, "", get);
    table.add("GET /e2b/templates/aliases/{id}", Who::Key, "", get);
    table.add("DELETE /e2b/templates/{id}", Who::Key, "", delete);
    table.add("GET /e2b/templates/{id}/builds", Who::Key, "", builds).query(&[
        "limit",
        "nextToken",
        "statuses",
        "tags",
    ]);
    table
        .add("GET /e2b/templates/{id}/builds/{build}/status", Who::Key, "", status)
        .query(&["logsOffset", "limit"]);
}

fn find(call: &Call) -> Result<TemplateView> {
    Ok(call.app.engine.template(&call.owner.team_id, template_name(call.subject()))?)
}

fn status_name(status: BuildStatus) -> &'static str {
    match status {
        BuildStatus::Pending => "waiting",
        BuildStatus::Building | BuildStatus::Snapshotting => "building",
        BuildStatus::Ready => "ready",
        BuildStatus::Failed | BuildStatus::Cancelled => "error",
    }
}

fn describe_build(template: &TemplateView, build: &BuildRecord) -> Value {
    let created_ms = build.created_us / 1000;
    let mut reply = json!({
        "buildID": build.id,
        "status": status_name(build.status),
        "createdAt": timestamp(created_ms),
        "updatedAt": timestamp(build.finished_ms.or(build.started_ms).unwrap_or(created_ms)),
        "cpuCount": template.resources.vcpu,
        "memoryMB": template.resources.memory_mib,
        "tags": [],
    });
    build.finished_ms.inspect(|at| reply["finishedAt"] = timestamp(*at).into());
    reply
}

/// `spawned` has the template and the time of each sandbox that exists.
fn describe(call: &Call, template: &TemplateView, spawned: &[(String, u64)]) -> Value {
    let builds = call.app.engine.builds(&call.owner.team_id, &template.id).unwrap_or_default();
    let serving =
        builds.iter().map(|build| build.view()).find(|it| it.status == BuildStatus::Ready);
    let latest = template.latest_build.as_ref();
    let status = match template.current {
        Some(_) => BuildStatus::Ready,
        None => latest.map_or(BuildStatus::Pending, |build| build.status),
    };
    let own = spawned.iter().filter(|(name, _)| *name == template.name);
    let mut reply = json!({
        "templateID": template.name,
        "names": [template.name],
        "aliases": [template.name],
        "public": template.team_id.is_none(),
        "isDefault": template.team_id.is_none(),
        "buildID": serving.as_ref().or(latest).map_or("", |build| &build.id),
        "buildStatus": status_name(status),
        "buildCount": builds.len(),
        "cpuCount": template.resources.vcpu,
        "memoryMB": template.resources.memory_mib,
        "diskSizeMB": template.resources.disk_mib,
        "envdVersion": ENVD_VERSION,
        "createdAt": timestamp(template.created_ms),
        "updatedAt": timestamp(latest.map_or(template.created_ms, |it| it.created_us / 1000)),
        "createdBy": null,
        "spawnCount": own.clone().count(),
        "lastSpawnedAt": own.map(|(_, at_ms)| *at_ms).max().map(timestamp),
    });
    serving.inspect(|build| reply["defaultBuild"] = describe_build(template, build));
    reply
}

async fn spawned(call: &Call) -> Result<Vec<(String, u64)>> {
    let all = call.app.engine.survey(&call.owner.team_id, "").await?;
    Ok(all
        .iter()
        .map(|it| it.judge(|it, _| (shown_name(&it.pin.template).into(), it.created_us / 1000)))
        .collect())
}

async fn list(call: Call) -> Result<Page> {
    let (all, spawned) = (call.app.engine.templates(&call.owner.team_id), spawned(&call).await?);
    page(&call, all, true, |template| (0, &template.name), |it| describe(&call, it, &spawned))
}

async fn get(call: Call) -> Result<Json<Value>> {
    Ok(Json(describe(&call, &find(&call)?, &spawned(&call).await?)))
}

async fn delete(call: Call) -> Result<StatusCode> {
    let (engine, name) = (&call.app.engine, template_name(call.subject()));
    match snapshots::find(&call, name) {
        Some(snapshot) => engine.delete_snapshot(call.team_id(), snapshot.id).await?,
        None => engine.delete_template(&call.owner.team_id, name, call.is_admin).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn builds(call: Call) -> Result<Page> {
    refuse(call.query::<String>("tags")?.is_some(), "template tags")?;
    let (template, wanted) = (find(&call)?, call.query::<String>("statuses")?);
    let is_wanted = |build: &BuildRecord| {
        wanted.as_ref().is_none_or(|all| all.split(',').any(|it| it == status_name(build.status)))
    };
    let all = call.app.engine.builds(&call.owner.team_id, &template.id)?;
    let all = all.iter().map(|build| build.view()).filter(is_wanted);
    page(&call, all, false, |it| (it.created_us, &it.id), |it| describe_build(&template, it))
}

async fn status(call: Call) -> Result<Json<Value>> {
    let (template, id) = (find(&call)?, &call.params[1]);
    let all = call.app.engine.builds(&call.owner.team_id, &template.id)?;
    let build = all.iter().find(|build| build.view().id == *id);
    let build = build.ok_or_else(|| Error::no_such("build", id))?;
    call.app.engine.fetch_log(build).await?;
    let record = build.view();
    let lines = build.log.follow().skip(call.query("logsOffset")?.unwrap_or(0));
    let mut lines = std::pin::pin!(lines.take(call.limit(LINES_AT_ONCE)?));
    // Only what is there now: the client polls.
    let entries = std::iter::from_fn(|| lines.next().now_or_never().flatten());
    let entry = |LogLine { at_ms, text, .. }| json!({"timestamp": timestamp(at_ms), "level": "info", "message": text.trim_end()});
    let mut reply = json!({
        "templateID": template.name,
        "buildID": id,
        "status": status_name(record.status),
        "logs": [],
        "logEntries": entries.map(entry).collect::<Vec<_>>(),
    });
    if reply["status"] == "error" {
        reply["reason"] = json!({"message": record.error.as_deref().unwrap_or("cancelled")});
    }
    Ok(Json(reply))
}
