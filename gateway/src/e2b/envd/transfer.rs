//! `/files`: downloads, and uploads that are raw, gzipped or multipart.

use std::collections::BTreeMap;
use std::io::Write;

use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use bytes::Bytes;
use flate2::write::GzDecoder;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::IgnoredAny;
use simmer_pool::Session;
use simmer_protocol::services::FileCall;

use super::filesystem::{file_name, service, user};
use super::form::{Form, Part};
use crate::call::{Call, MAX_UPLOAD};
use crate::e2b::{add_data_route, enter};
use crate::error::{ApiError, Result, require};
use crate::routes::file_reply;
use crate::table::Table;

pub fn routes(table: &mut Table) {
    let query = &["path", "username", "signature", "signature_expiration"];
    add_data_route(table, "GET /files", download).query(query);
    add_data_route(table, "POST /files", upload).query(query);
}

async fn resolve(call: &Call, session: &Session, path: Option<String>) -> Result<String> {
    let path = path.ok_or_else(|| ApiError::bad_request("path is missing"))?;
    let path: String = session.ask(service(call, session, path, FileCall::Resolve)?).await?;
    super::check_path(&path).map(|()| path)
}

async fn download(call: Call) -> Result<impl IntoResponse> {
    let session = enter(&call).await?;
    let path = resolve(&call, &session, call.query("path")?).await?;
    Ok(file_reply(session.read_file(path).await?))
}

type Notes = BTreeMap<String, String>;

fn metadata(call: &Call) -> Result<Notes> {
    let note = |(name, value): (&header::HeaderName, &header::HeaderValue)| {
        let key = name.as_str().strip_prefix("x-metadata-")?;
        Some((key.to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned()))
    };
    let notes: Notes = call.head.headers.iter().filter_map(note).collect();
    // They share one block of the file system, in which each takes some 32 bytes more.
    let size: usize = notes.iter().map(|(key, value)| key.len() + value.len() + 32).sum();
    let fits = size <= 3072 && notes.keys().all(|key| key.len() <= 240);
    require(fits, "a file's metadata is larger than 3 KiB, or a key longer than 240 bytes")?;
    Ok(notes)
}

async fn upload(mut call: Call) -> Result<Json<Vec<Stored>>> {
    let text = |name| call.head.headers.get(name).and_then(|value| value.to_str().ok());
    let boundary = text(header::CONTENT_TYPE).and_then(Form::boundary);
    let body = match text(header::CONTENT_ENCODING) {
        None | Some("identity") => call.upload()?.boxed(),
        Some("gzip") => gunzip(call.upload()?.boxed()).boxed(),
        Some(_) => return Err(ApiError::bad_request("Content-Encoding may only be gzip")),
    };
    let (path, notes) = (call.query::<String>("path")?.filter(|p| !p.is_empty()), metadata(&call)?);
    let session = enter(&call).await?;
    let Some(boundary) = boundary else {
        return Ok(Json(vec![store(&call, &session, path, &notes, body).await?]));
    };
    let (mut form, mut stored) = (Form::new(body, &boundary), Vec::new());
    while let Some(Part { name, file_name }) = form.next_part().await? {
        require(name.as_deref() == Some("file"), "every part of the form must be named file")?;
        require(path.is_none() || stored.is_empty(), "with path, upload one file")?;
        require(stored.len() < 10_000, "the form has more than 10,000 files")?;
        let content = stream::try_unfold(&mut form, |form| async move {
            form.content().await.map(|piece| piece.map(|piece| (piece, form)))
        });
        stored.push(store(&call, &session, path.clone().or(file_name), &notes, content).await?);
    }
    require(!stored.is_empty(), "the form has no file").map(|()| Json(stored))
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "file")]
struct Stored {
    name: String,
    path: String,
    metadata: Notes,
}

async fn store(
    call: &Call,
    session: &Session,
    path: Option<String>,
    notes: &Notes,
    content: impl Stream<Item = Result<Bytes>>,
) -> Result<Stored> {
    let path = resolve(call, session, path).await?;
    session.write_file(path.clone(), Some(user(call, session)?), content).await?;
    if !notes.is_empty() {
        let annotate = service(call, session, path.clone(), FileCall::Annotate(notes.clone()))?;
        session.ask::<IgnoredAny>(annotate).await?;
    }
    Ok(Stored { name: file_name(&path).into(), path, metadata: notes.clone() })
}

fn gunzip(body: BoxStream<'static, Result<Bytes>>) -> impl Stream<Item = Result<Bytes>> {
    let damaged = |_| ApiError::bad_request("the body is not whole gzip");
    let start = Some((body, Bytes::new(), GzDecoder::new(Vec::new()), 0));
    stream::try_unfold(start, move |state| async move {
        let Some((mut body, mut unread, mut decoder, size)) = state else { return Ok(None) };
        if unread.is_empty() {
            match body.try_next().await? {
                Some(chunk) => unread = chunk,
                None => return Ok(Some((decoder.finish().map_err(damaged)?.into(), None))),
            }
        }
        // It is inflated a little at a time, since it can grow a thousandfold.
        decoder.write_all(&unread.split_to(unread.len().min(4096))).map_err(damaged)?;
        let plain = std::mem::take(decoder.get_mut());
        match size + plain.len() as u64 {
            size if size > MAX_UPLOAD => Err(ApiError::too_large("the file", "4 GiB")),
            size => Ok(Some((plain.into(), Some((body, unread, decoder, size))))),
        }
    })
}
