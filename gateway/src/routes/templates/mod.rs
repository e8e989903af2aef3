//! Templates.

mod builds;
mod import;
pub mod request;
mod tags;

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Serialize;
use simmer_snapshotter::{BuildStatus, Dockerfile, Recipe, TemplateView};
use utoipa::ToSchema;

use self::request::CreateTemplate;
use super::{Created, created};
use crate::call::{Call, timestamp};
use crate::error::Result;
use crate::guard::Made;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("POST /templates", Who::Key, "Create a template, and start building it", create)
        .takes::<CreateTemplate>()
        .gives::<TemplateReply>("202");
    table
        .add("GET /templates", Who::Key, "List templates", list)
        .query(&["name_prefix"])
        .gives_list::<TemplateReply>("200");
    // Some clients leave the slash in a system template's name as it is.
    table
        .add("GET /templates/superserve/{name}", Who::Key, "Get a template", get_system)
        .gives::<TemplateReply>("200");
    table
        .add("GET /templates/{name}", Who::Key, "Get a template", get)
        .gives::<TemplateReply>("200");
    table
        .add("DELETE /templates/{name}", Who::Key, "Delete a template", delete)
        .gives_nothing("204");
    table
        .add(
            "POST /templates/import",
            Who::Admin,
            "Import a root file system from the host",
            import::import,
        )
        .takes::<import::Import>()
        .gives::<TemplateReply>("201");
    table
        .add("POST /build-contexts", Who::Key, "Upload files for a build to copy", upload)
        .takes_bytes()
        .gives::<BuildContext>("201");
    builds::routes(table);
    tags::routes(table);
}

#[derive(Serialize, ToSchema)]
#[schema(as = Template)]
pub struct TemplateReply {
    id: String,
    name: String,
    /// `system` for one that every team may use.
    team_id: String,
    /// `pending`, `building`, `ready` or `failed`.
    status: &'static str,
    version: Option<String>,
    vcpu: u32,
    memory_mib: u32,
    disk_mib: u32,
    pids: u32,
    size_bytes: Option<u64>,
    /// The error of the latest build.
    error_message: Option<String>,
    created_at: String,
    built_at: Option<String>,
    latest_build_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    build_id: Option<String>,
    /// What its latest build was given, if that was a Dockerfile. A list leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<Source>,
}

/// These can be sent as they are, or edited, to build it again.
#[derive(Serialize, ToSchema)]
#[schema(as = TemplateSource)]
struct Source {
    dockerfile: String,
    build_args: BTreeMap<String, String>,
    target: Option<String>,
    start_cmd: Option<String>,
}

impl TemplateReply {
    fn new(view: TemplateView) -> Self {
        let simmer_runtime::Resources { vcpu, memory_mib, disk_mib, pids } = view.resources;
        let status = match view.latest_build.as_ref().map(|build| build.status) {
            _ if view.current.is_some() => "ready",
            None | Some(BuildStatus::Pending) => "pending",
            Some(BuildStatus::Building | BuildStatus::Snapshotting) => "building",
            Some(BuildStatus::Ready) => "ready",
            Some(_) => "failed",
        };
        let (latest_build_id, error_message) =
            view.latest_build.map(|build| (build.id, build.error)).unzip();
        Self {
            id: view.id,
            name: view.name,
            team_id: view.team_id.unwrap_or_else(|| "system".into()),
            version: view.current.as_ref().map(|template| template.version.clone()),
            size_bytes: view.size_bytes,
            error_message: error_message.flatten(),
            created_at: timestamp(view.created_ms),
            built_at: view.current.map(|template| timestamp(template.created_ms)),
            build_id: None,
            source: None,
            status,
            vcpu,
            memory_mib,
            disk_mib,
            pids,
            latest_build_id,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct BuildContext {
    id: String,
}

async fn create(mut call: Call) -> Result<Created<TemplateReply>> {
    let request: CreateTemplate = call.json().await?;
    let (app, team_id, name) = (&call.app, &call.owner.team_id, request.name.clone());
    let build = request.for_build(&call, Recipe::default())?;
    let build = app.builder.create(team_id, &name, build).await?;
    let reply = TemplateReply {
        build_id: Some(build.view().id),
        ..TemplateReply::new(app.templates.get(team_id, &name)?)
    };
    Ok((StatusCode::ACCEPTED, Extension(Made(name)), Json(reply)))
}

async fn list(call: Call) -> Result<Json<Vec<TemplateReply>>> {
    let prefix: String = call.query("name_prefix")?.unwrap_or_default();
    let all = call.app.templates.list(&call.owner.team_id).into_iter();
    Ok(Json(all.filter(|view| view.name.starts_with(&prefix)).map(TemplateReply::new).collect()))
}

async fn get(call: Call) -> Result<Json<TemplateReply>> {
    let mut view = call.app.templates.get(&call.owner.team_id, call.subject())?;
    let source = view.recipe.take().and_then(|Recipe { dockerfile, settings, .. }| {
        let Dockerfile { text, arguments, target } = dockerfile?;
        Some(Source {
            dockerfile: text,
            build_args: arguments,
            target,
            start_cmd: settings.start_cmd,
        })
    });
    Ok(Json(TemplateReply { source, ..TemplateReply::new(view) }))
}

async fn get_system(mut call: Call) -> Result<Json<TemplateReply>> {
    call.params = vec![format!("{}{}", simmer_snapshotter::SYSTEM_PREFIX, call.subject())];
    get(call).await
}

async fn delete(call: Call) -> Result<StatusCode> {
    crate::ops::delete_template(&call, call.subject()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn upload(mut call: Call) -> Result<Created<BuildContext>> {
    let archive = call.upload()?;
    let id = call.app.builder.store_context(&call.owner.team_id, None, archive).await?;
    Ok(created(id.clone(), BuildContext { id }))
}
