//! A folder as a zip archive, written as it is sent.

use std::io::{self, Write};
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use simmer_pool::Session;
use simmer_protocol::services::{Entry, EntryKind, FileCall, Service};
use tokio::sync::mpsc;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::error::{ApiError, Result};

/// What the archive's writer has put out and nobody has taken yet.
#[derive(Clone, Default)]
struct Written(Arc<Mutex<Vec<u8>>>);

impl Write for Written {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.lock().write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn about(path: &str, call: FileCall) -> Service {
    Service::Files { user: "root".into(), path: path.into(), call }
}

pub async fn is_folder(session: &Session, path: &str) -> Result<bool> {
    Ok(session.ask::<Entry>(about(path, FileCall::Stat)).await?.kind == Some(EntryKind::Folder))
}

pub async fn zipped(session: Session, path: String) -> Result<Response> {
    let folder: String = session.ask(about(&path, FileCall::Resolve)).await?;
    let entries: Vec<Entry> = session.ask(about(&path, FileCall::List(u32::MAX))).await?;
    let (chunks, mut inbox) = mpsc::channel(1);
    // An error on the way aborts the connection, so a cut archive cannot pass for a whole one.
    let writing = async move { write(session, &folder, entries, chunks).await.err().map(Err) };
    let sent = stream::poll_fn(move |task| inbox.poll_recv(task)).map(Ok);
    let body = stream::select(sent, stream::once(writing).filter_map(std::future::ready));
    Ok(([(header::CONTENT_TYPE, "application/zip")], Body::from_stream(body)).into_response())
}

fn modified(entry: &Entry) -> Option<zip::DateTime> {
    let at = jiff::Timestamp::from_millisecond(entry.modified_ms.try_into().ok()?).ok()?;
    let at = jiff::tz::Offset::UTC.to_datetime(at);
    let [month, day, hour, minute, second] =
        [at.month(), at.day(), at.hour(), at.minute(), at.second()].map(|part| part as u8);
    zip::DateTime::from_date_and_time(at.year() as u16, month, day, hour, minute, second).ok()
}

/// Names start with the folder's own. Links and special files are left out.
async fn write(
    mut session: Session,
    folder: &str,
    entries: Vec<Entry>,
    chunks: mpsc::Sender<Bytes>,
) -> Result<()> {
    let failed = |error: zip::result::ZipError| ApiError::internal(format!("cannot zip: {error}"));
    let (written, parent) = (Written::default(), folder.rfind('/').map_or(0, |at| at + 1));
    let send = async || {
        let chunk = std::mem::take(&mut *written.0.lock());
        let _ = chunks.send(chunk.into()).await;
    };
    let mut zip = ZipWriter::new_stream(written.clone());
    for entry in entries.into_iter().filter(|entry| entry.link.is_none()) {
        // The names come from the sandbox, and must not lead whoever unpacks them elsewhere.
        let is_inside = |name: &&str| {
            !name.starts_with(['/', '\\']) && name.split(['/', '\\']).all(|part| part != "..")
        };
        let Some(name) = entry.path.get(parent..).filter(is_inside) else { continue };
        let options = SimpleFileOptions::default()
            .unix_permissions(entry.mode)
            .last_modified_time(modified(&entry).unwrap_or_default())
            .large_file(entry.size >= 1 << 31);
        match entry.kind {
            Some(EntryKind::Folder) => zip.add_directory(name, options).map_err(failed)?,
            Some(EntryKind::File) => {
                zip.start_file(name, options).map_err(failed)?;
                let mut file = session.read_file(entry.path).await?;
                while let Some(chunk) = file.next().await? {
                    zip.write_all(&chunk).map_err(|error| failed(error.into()))?;
                    send().await;
                }
                session = file.into_session();
            }
            None => {}
        }
    }
    zip.finish().map_err(failed)?;
    send().await;
    Ok(())
}
