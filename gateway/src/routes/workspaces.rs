//! Workspaces, their versions and their archives.

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::stream;
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_runtime::agent::Event;
use simmer_sandboxes::{Branch, Version, WorkspaceView};
use utoipa::ToSchema;

use super::{Created, created};
use crate::call::{Call, check_label, timestamp};
use crate::error::{Result, require};
use crate::table::{Table, Who};

pub const DEFAULT_SIZE_MIB: u32 = 4096;

pub fn routes(table: &mut Table) {
    let page = &["limit", "offset"];
    table
        .add("POST /workspaces", Who::Key, "Create or branch a workspace", create)
        .takes::<CreateWorkspace>()
        .gives::<Workspace>("201");
    table
        .add("GET /workspaces", Who::Key, "List workspaces", list)
        .query(page)
        .gives_list::<Workspace>("200");
    table.add("GET /workspaces/{name}", Who::Key, "Get a workspace", get).gives::<Workspace>("200");
    table
        .add("DELETE /workspaces/{name}", Who::Key, "Delete a workspace", delete)
        .gives_nothing("204");
    table
        .add("POST /workspaces/{name}/versions", Who::Key, "Keep a version", add_version)
        .takes::<AddVersion>()
        .gives::<VersionReply>("201");
    table
        .add("GET /workspaces/{name}/versions", Who::Key, "List versions", versions)
        .query(page)
        .gives_list::<VersionReply>("200");
    table
        .add(
            "DELETE /workspaces/{name}/versions/{version}",
            Who::Key,
            "Delete a version",
            delete_version,
        )
        .gives_nothing("204");
    table
        .add("POST /workspaces/{name}/restore", Who::Key, "Go back to a version", restore)
        .takes::<Restore>()
        .gives_nothing("204");
    table
        .add("GET /workspaces/{name}/export", Who::Key, "Export as tar", export)
        .audited_soon()
        .query(&["version"])
        .gives_media("application/x-tar");
    table
        .add("POST /workspaces/{name}/import", Who::Key, "Unpack a tar archive into it", import)
        .takes_bytes()
        .gives_nothing("204");
}

#[derive(Serialize, ToSchema)]
struct Workspace {
    name: String,
    size_mib: u32,
    /// A sandbox's id.
    attached_to: Option<String>,
    created_at: String,
}

impl From<WorkspaceView> for Workspace {
    fn from(WorkspaceView { record, attached_to }: WorkspaceView) -> Self {
        Self {
            name: record.name,
            size_mib: record.size_mib,
            attached_to,
            created_at: timestamp(record.created_ms),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = WorkspaceVersion)]
struct VersionReply {
    version: u32,
    label: Option<String>,
    size_bytes: u64,
    created_at: String,
}

impl From<Version> for VersionReply {
    fn from(Version { number, label, size_bytes, created_ms, .. }: Version) -> Self {
        Self { version: number, label, size_bytes, created_at: timestamp(created_ms) }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "datasets", "size_mib": 64}))]
struct CreateWorkspace {
    /// Up to 64 letters, digits, `.`, `_` and `-`.
    name: String,
    /// From 16 to 65,536. The default is 4,096. A branch has its source's.
    size_mib: Option<u32>,
    /// The workspace to branch from. By default it starts empty.
    from_workspace: Option<String>,
    /// The version of that one. The default is what it holds now.
    from_version: Option<u32>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"label": "before the import"}))]
struct AddVersion {
    /// Up to 64 characters. The default is none.
    label: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"version": 1}))]
struct Restore {
    /// The version whose files replace the workspace's.
    version: u32,
}

async fn create(mut call: Call) -> Result<Created<Workspace>> {
    let CreateWorkspace { name, size_mib, from_workspace, from_version } = call.json().await?;
    require(
        size_mib.is_none_or(|size| (16..=65_536).contains(&size)),
        "size_mib must be 16 to 65536",
    )?;
    require(
        from_workspace.is_none() || size_mib.is_none(),
        "a branch keeps its source's size_mib",
    )?;
    require(
        from_workspace.is_some() || from_version.is_none(),
        "from_version needs from_workspace",
    )?;
    let from = from_workspace.map(|workspace| Branch { workspace, version: from_version });
    let view = call
        .app
        .workspaces
        .create(call.owner.clone(), name.clone(), size_mib.unwrap_or(DEFAULT_SIZE_MIB), from)
        .await?;
    Ok(created(name, view.into()))
}

async fn list(call: Call) -> Result<Json<Vec<Workspace>>> {
    let views = call
        .app
        .directory
        .workspaces(&call.owner.team_id, call.offset()?, call.limit(100)?)
        .await?;
    Ok(Json(views.into_iter().map(Into::into).collect()))
}

async fn get(call: Call) -> Result<Json<Workspace>> {
    Ok(Json(call.app.workspaces.view(&call.owner.team_id, call.subject())?.into()))
}

async fn delete(call: Call) -> Result<StatusCode> {
    call.app.workspaces.delete(call.team_id(), call.subject().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn add_version(mut call: Call) -> Result<(StatusCode, Json<VersionReply>)> {
    let AddVersion { label } = call.json().await?;
    check_label("label", label.as_deref())?;
    let version =
        call.app.workspaces.add_version(call.owner.clone(), call.subject().into(), label).await?;
    Ok((StatusCode::CREATED, Json(version.into())))
}

async fn versions(call: Call) -> Result<Json<Vec<VersionReply>>> {
    let view = call.app.workspaces.view(&call.owner.team_id, call.subject())?;
    call.page(view.record.versions.into_iter().rev()).map(Json)
}

async fn delete_version(call: Call) -> Result<StatusCode> {
    let number = call.params[1].parse().map_err(|_| Error::no_such("version", &call.params[1]))?;
    call.app.workspaces.delete_version(call.team_id(), call.subject().into(), number).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn restore(mut call: Call) -> Result<StatusCode> {
    let Restore { version } = call.json().await?;
    call.app.workspaces.restore_version(call.team_id(), call.subject().into(), version).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn export(call: Call) -> Result<impl IntoResponse> {
    let (name, version) = (call.subject().to_owned(), call.query("version")?);
    let packing = call.app.workspaces.export(call.team_id(), name, version).await?;
    // An error on the way aborts the connection, so a cut archive cannot pass for a whole one.
    let chunks = stream::try_unfold(packing, |mut packing| async move {
        loop {
            match packing.next().await? {
                Event::Stdout(chunk) => return Ok(Some((chunk, packing))),
                Event::Stderr(_) => {}
                Event::Exit(exit) if exit.code == 0 => return Ok(None),
                Event::Exit(_) => {
                    return Err(Error::SandboxFailed("cannot pack the workspace".into()));
                }
            }
        }
    });
    Ok(([(header::CONTENT_TYPE, "application/x-tar")], Body::from_stream(chunks)))
}

async fn import(mut call: Call) -> Result<StatusCode> {
    let (name, archive) = (call.subject().to_owned(), call.upload()?);
    call.app.workspaces.import(call.team_id(), name, archive).await?;
    Ok(StatusCode::NO_CONTENT)
}
