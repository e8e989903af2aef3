//! Templates and their builds. A template's name is also its id here.

mod build;
mod recipe;
mod tags;

use axum::Json;
use axum::http::StatusCode;
use futures_util::{FutureExt, StreamExt};
use serde::Serialize;
use simmer_common::Error;
use simmer_sandboxes::Snapshot;
use simmer_snapshotter::{BuildRecord, BuildStatus, LogLine, TemplateView, shown_name};

use super::info::{Page, page};
use super::sandboxes::template_name;
use super::{ENVD_VERSION, snapshots};
use crate::call::{Call, timestamp};
use crate::error::Result;
use crate::table::{Table, Who};

const LINES_AT_ONCE: usize = 1000;

pub fn routes(table: &mut Table) {
    build::routes(table);
    tags::routes(table);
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
    Ok(call.app.templates.get(&call.owner.team_id, template_name(call.subject()))?)
}

fn status_name(status: BuildStatus) -> &'static str {
    match status {
        BuildStatus::Pending => "waiting",
        BuildStatus::Building | BuildStatus::Snapshotting => "building",
        BuildStatus::Ready => "ready",
        BuildStatus::Failed | BuildStatus::Cancelled => "error",
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BuildReply {
    #[serde(rename = "buildID")]
    id: String,
    status: &'static str,
    created_at: String,
    updated_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<String>,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u32,
    tags: Vec<String>,
}

fn tags_of(call: &Call, template: &TemplateView, build: &BuildRecord) -> Vec<String> {
    let all = call.app.templates.tags(&call.owner.team_id, &template.id).unwrap_or_default();
    all.into_iter().filter(|(_, tag)| tag.build_id == build.id).map(|(name, _)| name).collect()
}

fn describe_build(call: &Call, template: &TemplateView, build: &BuildRecord) -> BuildReply {
    let tags = tags_of(call, template, build);
    let created_ms = build.created_us / 1000;
    BuildReply {
        id: build.id.clone(),
        status: status_name(build.status),
        created_at: timestamp(created_ms),
        updated_at: timestamp(build.finished_ms.or(build.started_ms).unwrap_or(created_ms)),
        finished_at: build.finished_ms.map(timestamp),
        cpu_count: template.resources.vcpu,
        memory_mib: template.resources.memory_mib,
        tags,
    }
}

/// The fields by which every reply names a template and one of its builds.
#[derive(Serialize)]
struct Names {
    #[serde(rename = "templateID")]
    id: String,
    #[serde(rename = "buildID")]
    build_id: String,
    names: [String; 1],
    aliases: [String; 1],
    public: bool,
}

impl Names {
    fn new(name: &str, build_id: &str, public: bool) -> Self {
        Self {
            id: name.into(),
            build_id: build_id.into(),
            names: [name.into()],
            aliases: [name.into()],
            public,
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TemplateReply {
    #[serde(flatten)]
    names: Names,
    is_default: bool,
    build_status: &'static str,
    build_count: usize,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    disk_mib: u32,
    envd_version: &'static str,
    created_at: String,
    updated_at: String,
    created_by: (),
    spawn_count: usize,
    last_spawned_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    default_build: Option<BuildReply>,
}

/// `spawned` has the template and the time of each sandbox that exists.
fn describe(call: &Call, template: &TemplateView, spawned: &[(String, u64)]) -> TemplateReply {
    let builds = call.app.templates.builds(&call.owner.team_id, &template.id).unwrap_or_default();
    let version = template.current.as_ref().map(|it| &it.version);
    let is_serving = |it: &BuildRecord| {
        it.status == BuildStatus::Ready && (it.version.is_none() || it.version.as_ref() == version)
    };
    let serving = builds.iter().map(|build| build.view()).find(is_serving);
    let latest = template.latest_build.as_ref();
    let status = match template.current {
        Some(_) => BuildStatus::Ready,
        None => latest.map_or(BuildStatus::Pending, |build| build.status),
    };
    let own = spawned.iter().filter(|(name, _)| *name == template.name);
    let (build_id, is_shared) =
        (serving.as_ref().or(latest).map_or("", |it| &it.id), template.team_id.is_none());
    TemplateReply {
        names: Names::new(&template.name, build_id, is_shared),
        is_default: is_shared,
        build_status: status_name(status),
        build_count: builds.len(),
        cpu_count: template.resources.vcpu,
        memory_mib: template.resources.memory_mib,
        disk_mib: template.resources.disk_mib,
        envd_version: ENVD_VERSION,
        created_at: timestamp(template.created_ms),
        updated_at: timestamp(latest.map_or(template.created_ms, |it| it.created_us / 1000)),
        created_by: (),
        spawn_count: own.clone().count(),
        last_spawned_at: own.map(|(_, at_ms)| *at_ms).max().map(timestamp),
        default_build: serving.map(|build| describe_build(call, template, &build)),
    }
}

async fn spawned(call: &Call) -> Result<Vec<(String, u64)>> {
    let all = call.app.directory.survey(&call.owner.team_id, "").await?;
    Ok(all
        .iter()
        .map(|it| it.read(|it, _| (shown_name(&it.template.key).into(), it.created_us / 1000)))
        .collect())
}

async fn list(call: Call) -> Result<Page<TemplateReply>> {
    let (all, spawned) = (call.app.templates.list(&call.owner.team_id), spawned(&call).await?);
    page(&call, all, true, |template| (0, &template.name), |it| describe(&call, it, &spawned))
}

async fn get(call: Call) -> Result<Json<TemplateReply>> {
    Ok(Json(describe(&call, &find(&call)?, &spawned(&call).await?)))
}

async fn delete(call: Call) -> Result<StatusCode> {
    let (app, name) = (&call.app, template_name(call.subject()));
    let is_own_template = find(&call).is_ok_and(|it| it.team_id == Some(call.team_id()));
    match snapshots::find(&call, name) {
        Some(Snapshot { id, .. }) if is_own_template => {
            let why =
                format!("{name:?} is both a template and the snapshot {id}: delete one by its id");
            return Err(Error::Conflict(why).into());
        }
        Some(snapshot) => app.snapshots.delete(call.team_id(), snapshot.id).await?,
        None => crate::ops::delete_template(&call, name).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

async fn builds(call: Call) -> Result<Page<BuildReply>> {
    let tags = call.query::<String>("tags")?;
    let (template, wanted) = (find(&call)?, call.query::<String>("statuses")?);
    let is_wanted = |build: &BuildRecord| {
        wanted.as_ref().is_none_or(|all| all.split(',').any(|it| it == status_name(build.status)))
            && tags.as_ref().is_none_or(|all| {
                tags_of(&call, &template, build)
                    .iter()
                    .any(|own| all.split(',').any(|it| it == own))
            })
    };
    let all = call.app.templates.builds(&call.owner.team_id, &template.id)?;
    let all = all.iter().map(|build| build.view()).filter(is_wanted);
    page(&call, all, false, |it| (it.created_us, &it.id), |it| describe_build(&call, &template, it))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Progress {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(rename = "buildID")]
    id: String,
    status: &'static str,
    logs: [String; 0],
    log_entries: Vec<LogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
}

#[derive(Serialize)]
struct LogEntry {
    timestamp: String,
    level: &'static str,
    message: String,
}

#[derive(Serialize)]
struct Reason {
    message: String,
}

async fn status(call: Call) -> Result<Json<Progress>> {
    let template = find(&call)?;
    let build = call.app.templates.build(&call.owner.team_id, &template.id, &call.params[1])?;
    call.app.builder.fetch_log(&build).await?;
    let record = build.view();
    let lines = build.log.follow().skip(call.query("logsOffset")?.unwrap_or(0));
    let mut lines = std::pin::pin!(lines.take(call.limit(LINES_AT_ONCE)?));
    // The client polls, so this takes only what is there now.
    let entries = std::iter::from_fn(|| lines.next().now_or_never().flatten());
    let entry = |LogLine { at_ms, text, .. }| LogEntry {
        timestamp: timestamp(at_ms),
        level: "info",
        message: text.trim_end().into(),
    };
    let (status, message) =
        (status_name(record.status), record.error.unwrap_or("cancelled".into()));
    let (log_entries, reason) =
        (entries.map(entry).collect(), (status == "error").then_some(Reason { message }));
    Ok(Json(Progress {
        template: template.name,
        id: record.id,
        status,
        logs: [],
        log_entries,
        reason,
    }))
}
