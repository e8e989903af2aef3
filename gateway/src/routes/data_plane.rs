//! Execs and file transfers, under each way of naming a sandbox.

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use simmer_pool::Download;
use simmer_snapshotter::check_path;
use utoipa::ToSchema;

use super::archive::{is_folder, zipped};
use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::exec::{self, ExecRequest, ExecResult};
use crate::ops::{open_existing, open_session};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    add_execs(table, "/run", Who::Key, "Run code in a fresh sandbox");
    table
        .add(
            "GET /run/connect",
            Who::Key,
            "Run code in a fresh sandbox over a WebSocket",
            exec::connect,
        )
        .audited_soon()
        .gives_nothing("101");
    for (prefix, who) in
        [("/sandboxes/{id}", Who::KeyOrToken), ("/tenants/{key}", Who::Key), ("", Who::KeyOrToken)]
    {
        add_execs(table, &format!("{prefix}/exec"), who, "Run code, waking the sandbox if need be");
        table
            .add(
                &format!("GET {prefix}/exec/connect"),
                who,
                "Run code over a WebSocket",
                exec::connect,
            )
            .audited_soon()
            .gives_nothing("101");
        table
            .add(&format!("POST {prefix}/files"), who, "Write a file", upload)
            .audited_soon()
            .query(&["path"])
            .takes_bytes()
            .gives::<Uploaded>("200");
        table
            .add(&format!("GET {prefix}/files"), who, "Read a file", download)
            .audited_soon()
            .query(&["path", "format"])
            .gives_media("application/octet-stream");
    }
    let desktop = |_| async { Err::<(), _>(ApiError::not_offered("a desktop")) };
    table.add(
        "POST /superserve.boxd.v1.DesktopService/{method}",
        Who::Anyone,
        "Not offered",
        desktop,
    );
}

fn add_execs(table: &mut Table, path: &str, who: Who, summary: &str) {
    let buffered = table.add(&format!("POST {path}"), who, summary, exec::buffered);
    buffered.audited_soon().takes::<ExecRequest>().gives::<ExecResult>("200");
    let streamed = table.add(&format!("POST {path}/stream"), who, summary, exec::streamed);
    streamed.audited_soon().takes::<ExecRequest>().gives_media("text/event-stream");
}

#[derive(Serialize, ToSchema)]
struct Uploaded {
    path: String,
    size: u64,
}

pub fn path(call: &Call) -> Result<String> {
    let path: String =
        call.query("path")?.ok_or_else(|| ApiError::bad_request("path is missing"))?;
    check_path("path", &path)?;
    Ok(path)
}

async fn upload(mut call: Call) -> Result<Json<Uploaded>> {
    let (path, only_new, content) = (path(&call)?, call.is_only_for_new()?, call.upload()?);
    let session = open_session(&call, None, None).await?;
    let size = match only_new {
        true => session.create_file(path.clone(), content).await?,
        false => session.write_file(path.clone(), None, content).await?,
    };
    Ok(Json(Uploaded { path, size }))
}

async fn download(call: Call) -> Result<Response> {
    let (path, format) = (path(&call)?, call.query::<String>("format")?);
    require(format.as_ref().is_none_or(|format| format == "zip"), "format may only be zip")?;
    let session = open_existing(&call).await?;
    if format.is_some() && is_folder(&session, &path).await? {
        return zipped(session, path).await;
    }
    Ok(file_reply(session.read_file(path).await?))
}

pub fn file_reply(file: Download) -> Response {
    // An error on the way aborts the connection, so a cut file cannot pass for a whole one.
    let chunks = stream::try_unfold(file, |mut file| async move {
        file.next().await.map(|chunk| chunk.map(|chunk| (chunk, file)))
    });
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, Body::from_stream(chunks)).into_response()
}
