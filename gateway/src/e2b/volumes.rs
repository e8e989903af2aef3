//! Volumes, which are workspaces. A volume's name is also its id.

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_common::Error;
use simmer_protocol::absolute;
use simmer_protocol::contents::{Attributes, Operation, Stat, Task};
use simmer_sandboxes::WorkspaceView;
use simmer_snapshotter::check_path;

use super::envd::file_name;
use crate::call::{Call, timestamp};
use crate::error::{ApiError, Result, require};
use crate::guard::key_of;
use crate::routes::{Created, DEFAULT_SIZE_MIB, created};
use crate::table::{Table, Who};

/// The id of `user`, who runs E2B's commands.
const USER: u32 = 1000;
const MAX_LISTED: usize = 100_000;

pub fn routes(table: &mut Table) {
    table.add("POST /e2b/volumes", Who::Key, "", create);
    table.add("GET /e2b/volumes", Who::Key, "", list);
    table.add("GET /e2b/volumes/{name}", Who::Key, "", get);
    table.add("DELETE /e2b/volumes/{name}", Who::Key, "", delete);
    let (line, who) =
        (|method, what| format!("{method} /e2b/volumecontent/{{name}}/{what}"), Who::KeyOrVolume);
    let making = &["path", "uid", "gid", "mode", "force"];
    table.add(&line("GET", "path"), who, "", stat).query(&["path"]);
    table.add(&line("PATCH", "path"), who, "", set).query(&["path"]);
    table.add(&line("DELETE", "path"), who, "", remove).query(&["path"]);
    table.add(&line("GET", "dir"), who, "", list_folder).query(&["path", "depth"]);
    table.add(&line("POST", "dir"), who, "", make_folder).query(making);
    table.add(&line("GET", "file"), who, "", read).audited_soon().query(&["path"]);
    table.add(&line("PUT", "file"), who, "", write).query(making);
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewVolume {
    name: String,
}

fn opened(call: &Call, WorkspaceView { record, .. }: WorkspaceView) -> Result<Value> {
    let token =
        key_of(&call.app, &call.head)?.map(|key| call.app.access.volume_token(&key, &record.id));
    Ok(json!({"volumeID": record.name, "name": record.name, "token": token}))
}

async fn create(mut call: Call) -> Result<Created<Value>> {
    let (NewVolume { name }, app) = (call.json().await?, &call.app);
    let view =
        app.workspaces.create(call.owner.clone(), name.clone(), DEFAULT_SIZE_MIB, None).await?;
    let operation = Operation::Set(Attributes { uid: Some(USER), gid: Some(USER), mode: None });
    if let Err(error) =
        app.contents.ask(call.team_id(), name.clone(), Task { path: "/".into(), operation }).await
    {
        app.workspaces.delete(call.team_id(), name).await?;
        return Err(error.into());
    }
    Ok(created(name, opened(&call, view)?))
}

async fn list(call: Call) -> Result<Json<Vec<Value>>> {
    let all = call.app.directory.workspaces(&call.owner.team_id, 0, MAX_LISTED).await?;
    Ok(Json(
        all.iter().map(|it| json!({"volumeID": it.record.name, "name": it.record.name})).collect(),
    ))
}

async fn get(call: Call) -> Result<Json<Value>> {
    opened(&call, call.app.workspaces.view(&call.owner.team_id, call.subject())?).map(Json)
}

async fn delete(call: Call) -> Result<StatusCode> {
    call.app.workspaces.delete(call.team_id(), call.subject().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn task(call: &Call, operation: Operation) -> Result<Task> {
    let path: String =
        call.query("path")?.ok_or_else(|| ApiError::bad_request("path is missing"))?;
    let path = absolute("/", &path);
    check_path("path", &path)?;
    Ok(Task { path, operation })
}

fn checked(attributes: Attributes) -> Result<Attributes> {
    let Attributes { uid, gid, mode } = attributes;
    require(uid.max(gid) <= Some(65_535), "uid and gid must be at most 65535")?;
    require(mode <= Some(0o7777), "mode must be at most 0o7777").map(|()| attributes)
}

/// Also gives `force`.
fn in_query(call: &Call) -> Result<(Attributes, bool)> {
    let attributes =
        Attributes { uid: call.query("uid")?, gid: call.query("gid")?, mode: call.query("mode")? };
    Ok((checked(attributes)?, call.query("force")? == Some(true)))
}

fn describe(Stat { path, size, mode, uid, gid, times_ms, target }: &Stat) -> Value {
    let kind = match mode & 0o170_000 {
        0o100_000 => "file",
        0o040_000 => "directory",
        0o120_000 => "symlink",
        _ => "unknown",
    };
    let [atime, mtime, ctime] = times_ms.map(timestamp);
    let mut stat = json!({
        "name": file_name(path), "type": kind, "path": path, "size": size, "mode": mode & 0o7777,
        "uid": uid, "gid": gid, "atime": atime, "mtime": mtime, "ctime": ctime,
    });
    if let Some(target) = target {
        stat["target"] = json!(target);
    }
    stat
}

async fn ask(call: &Call, operation: Operation) -> Result<Vec<Stat>> {
    Ok(call.app.contents.ask(call.team_id(), call.subject().into(), task(call, operation)?).await?)
}

fn only(stats: Vec<Stat>) -> Result<Json<Value>> {
    let nonsense = || Error::SandboxFailed("its answer made no sense".into());
    Ok(Json(describe(stats.first().ok_or_else(nonsense)?)))
}

async fn stat(call: Call) -> Result<Json<Value>> {
    only(ask(&call, Operation::Stat).await?)
}

async fn set(mut call: Call) -> Result<Json<Value>> {
    let attributes = checked(call.json().await?)?;
    only(ask(&call, Operation::Set(attributes)).await?)
}

async fn remove(call: Call) -> Result<StatusCode> {
    ask(&call, Operation::Remove).await.map(|_| StatusCode::NO_CONTENT)
}

async fn list_folder(call: Call) -> Result<Json<Vec<Value>>> {
    let depth = call.query("depth")?.unwrap_or(1);
    Ok(Json(ask(&call, Operation::List(depth)).await?.iter().map(describe).collect()))
}

async fn make_folder(call: Call) -> Result<impl IntoResponse> {
    let (attributes, with_parents) = in_query(&call)?;
    Ok((
        StatusCode::CREATED,
        only(ask(&call, Operation::MakeDir { attributes, with_parents }).await?)?,
    ))
}

async fn write(mut call: Call) -> Result<impl IntoResponse> {
    let ((attributes, replaces), content) = (in_query(&call)?, call.upload()?);
    let task = task(&call, Operation::Write { attributes, replaces })?;
    let stats =
        call.app.contents.perform(call.team_id(), call.subject().into(), task, content).await?;
    Ok((StatusCode::CREATED, only(stats)?))
}

async fn read(call: Call) -> Result<impl IntoResponse> {
    let path = task(&call, Operation::Read)?.path;
    let mut file = call.app.contents.read(call.team_id(), call.subject().into(), path).await?;
    let first = file.next().await?;
    // An error on the way aborts the connection, so a cut file cannot pass for a whole one.
    let rest = stream::try_unfold(first.is_some().then_some(file), async |file| {
        let Some(mut file) = file else { return Ok::<_, Error>(None) };
        Ok(file.next().await?.map(|chunk| (chunk, Some(file))))
    });
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(stream::iter(first.map(Ok)).chain(rest))))
}
