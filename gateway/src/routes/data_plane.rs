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

use super::LASTING;
use super::archive::{is_folder, zipped};
use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::exec::{self, ExecRequest, ExecResult};
use crate::ops::{WAKE, open_existing, open_session};
use crate::table::{Table, Who};

const EXEC_EVENTS: &str = "Each event is `{stdout}` or `{stderr}`. The last has `finished: true` and the rest of an exec's \
    result, or `error`, `code` and an `exit_code` of -1 if the sandbox was lost.";
const EXEC_MESSAGES: &str = "Send the body of an exec as the first text message. Then send input as binary messages that start \
    with the byte 0, or the texts `{\"type\": \"stdin_close\"}`, `{\"type\": \"signal\", name}` and `{\"type\": \"resize\", cols, rows}`. \
    Output comes in binary messages that start with 1 for stdout or 2 for stderr. The last message is a stream's last event.";
const TERMINAL_MESSAGES: &str = "The first message is `{pid, rejoined}`. Output follows in binary messages that start with the byte 1, \
    beginning with up to 256 KiB that nobody has seen. Send input as binary messages that start with 0, or the text \
    `{\"type\": \"resize\", cols, rows}`. The last message has `finished: true` and `exit_code`. Closing leaves the shell running.";

pub fn routes(table: &mut Table) {
    for (prefix, who) in LASTING.into_iter().zip([Who::KeyOrToken, Who::Key]) {
        let line = format!("GET {prefix}/terminals/{{terminal}}/connect");
        table
            .add(&line, who, "Open or rejoin a shell over a WebSocket", exec::terminal::connect)
            .audited_soon()
            .query(&["cols", "rows"])
            .headers(&[WAKE])
            .upgrades(TERMINAL_MESSAGES);
    }
    add_execs(table, "/run", Who::Key, "Run code in a fresh sandbox");
    table
        .add(
            "GET /run/connect",
            Who::Key,
            "Run code in a fresh sandbox over a WebSocket",
            exec::connect,
        )
        .audited_soon()
        .upgrades(EXEC_MESSAGES);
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
            .headers(&[WAKE])
            .upgrades(EXEC_MESSAGES);
        table
            .add(&format!("POST {prefix}/files"), who, "Write a file", upload)
            .audited_soon()
            .query(&["path"])
            .headers(&["If-None-Match", WAKE])
            .takes_bytes()
            .gives::<Uploaded>("200");
        table
            .add(&format!("GET {prefix}/files"), who, "Read a file", download)
            .audited_soon()
            .query(&["path", "format"])
            .headers(&[WAKE])
            .gives_media("application/octet-stream");
    }
}

fn add_execs(table: &mut Table, path: &str, who: Who, summary: &str) {
    let headers: &[_] = if path == "/run" { &[] } else { &[WAKE] };
    let buffered = table.add(&format!("POST {path}"), who, summary, exec::buffered);
    buffered.audited_soon().headers(headers).takes::<ExecRequest>().gives::<ExecResult>("200");
    let streamed = table.add(&format!("POST {path}/stream"), who, summary, exec::streamed);
    streamed.audited_soon().headers(headers).takes::<ExecRequest>().gives_events(EXEC_EVENTS);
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
