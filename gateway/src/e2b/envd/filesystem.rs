//! Describing, changing and watching the file system.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use simmer_pool::{Error, Session};
use simmer_protocol::Env;
use simmer_protocol::services::{Change, ChangeKind, Entry, EntryKind, FileCall, Service, Watch};
use simmer_runtime::agent::Piece;

use super::connect::{Requests, respond, unary};
use super::{check_path, named_user};
use crate::call::{Call, timestamp};
use crate::e2b::{add_data_route, context, enter};
use crate::error::{ApiError, Result};
use crate::table::Table;

pub fn routes(table: &mut Table) {
    add_data_route(table, "POST /filesystem.Filesystem/Stat", stat);
    add_data_route(table, "POST /filesystem.Filesystem/ListDir", list);
    add_data_route(table, "POST /filesystem.Filesystem/MakeDir", make_dir);
    add_data_route(table, "POST /filesystem.Filesystem/Move", rename);
    add_data_route(table, "POST /filesystem.Filesystem/Remove", remove);
    add_data_route(table, "POST /filesystem.Filesystem/WatchDir", watch);
    add_data_route(table, "POST /filesystem.Filesystem/CreateWatcher", create_watcher);
    add_data_route(table, "POST /filesystem.Filesystem/GetWatcherEvents", poll_watcher);
    add_data_route(table, "POST /filesystem.Filesystem/RemoveWatcher", remove_watcher);
}

pub fn user(call: &Call, session: &Session) -> Result<String> {
    Ok(context(session, named_user(call)?, None, Env::new()).user)
}

pub fn service(call: &Call, session: &Session, path: String, what: FileCall) -> Result<Service> {
    check_path(&path)?;
    Ok(Service::Files { user: user(call, session)?, path, call: what })
}

async fn ask<T: DeserializeOwned>(call: &Call, path: String, what: FileCall) -> Result<T> {
    let session = enter(call).await?;
    Ok(session.ask(service(call, &session, path, what)?).await?)
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or(path)
}

fn describe(entry: &Entry) -> Value {
    let (kind, letter) = match (entry.kind, &entry.link) {
        (Some(EntryKind::Folder), None) => ("DIRECTORY", 'd'),
        (_, None) => ("FILE", '-'),
        (Some(EntryKind::Folder), Some(_)) => ("DIRECTORY", 'L'),
        (Some(EntryKind::File), Some(_)) => ("FILE", 'L'),
        (None, Some(_)) => ("SYMLINK", 'L'),
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let bits = bits.map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    json!({
        "name": file_name(&entry.path),
        "path": entry.path,
        "type": format!("FILE_TYPE_{kind}"),
        "size": entry.size.to_string(),
        "mode": entry.mode & 0o777,
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": timestamp(entry.modified_ms),
        "isSymlink": entry.link.is_some(),
        "symlinkTarget": entry.link,
        "metadata": entry.notes,
    })
}

fn one(entry: Entry) -> Json<Value> {
    Json(json!({"entry": describe(&entry)}))
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct At {
    path: String,
}

async fn stat(mut call: Call) -> Result<Json<Value>> {
    let At { path } = unary(&mut call).await?;
    ask(&call, path, FileCall::Stat).await.map(one)
}

async fn list(mut call: Call) -> Result<Json<Value>> {
    #[derive(Deserialize, Default)]
    #[serde(default, deny_unknown_fields)]
    struct List {
        path: String,
        depth: u32,
    }
    let List { path, depth } = unary(&mut call).await?;
    let entries: Vec<Entry> = ask(&call, path, FileCall::List(depth.max(1))).await?;
    Ok(Json(json!({"entries": entries.iter().map(describe).collect::<Vec<_>>()})))
}

async fn make_dir(mut call: Call) -> Result<Json<Value>> {
    let At { path } = unary(&mut call).await?;
    let exists = || ApiError::new(StatusCode::CONFLICT, "already_exists", "the folder exists");
    ask::<Option<_>>(&call, path, FileCall::MakeDir).await?.map(one).ok_or_else(exists)
}

async fn rename(mut call: Call) -> Result<Json<Value>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Move {
        source: String,
        destination: String,
    }
    let Move { source, destination } = unary(&mut call).await?;
    check_path(&destination)?;
    ask(&call, source, FileCall::Move(destination)).await.map(one)
}

async fn remove(mut call: Call) -> Result<Json<Value>> {
    let At { path } = unary(&mut call).await?;
    // It would mean the whole home folder.
    crate::error::require(!path.is_empty(), "the path is empty")?;
    ask(&call, path, FileCall::Remove).await.map(|()| Json(json!({})))
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct NewWatch {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// No mount is ever refused.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

impl NewWatch {
    fn options(&self) -> Watch {
        Watch { recursive: self.recursive, with_entries: self.include_entry }
    }
}

fn event(change: &Change) -> Value {
    let kind = match change.kind {
        ChangeKind::Create => "EVENT_TYPE_CREATE",
        ChangeKind::Write => "EVENT_TYPE_WRITE",
        ChangeKind::Remove => "EVENT_TYPE_REMOVE",
        ChangeKind::Rename => "EVENT_TYPE_RENAME",
        ChangeKind::Chmod => "EVENT_TYPE_CHMOD",
    };
    json!({"name": change.name, "type": kind, "entry": change.entry.as_ref().map(describe)})
}

async fn watch(mut call: Call) -> Result<Response> {
    let (new, session): (NewWatch, _) = (Requests::only(&mut call).await?, enter(&call).await?);
    let service = service(&call, &session, new.path.clone(), FileCall::Follow(new.options()))?;
    let (_, feed) = session.follow::<Vec<Change>>(service).await?;
    let batches = stream::try_unfold(feed, |mut feed| async move {
        let Some(Piece::Item(changes)) = feed.next::<Vec<Change>>().await? else {
            return Ok::<_, ApiError>(None);
        };
        let messages = changes.into_iter().map(|change| Ok(json!({"filesystem": event(&change)})));
        Ok(Some((stream::iter(messages), feed)))
    });
    let messages = stream::iter([Ok(json!({"start": {}}))]).chain(batches.try_flatten());
    Ok(respond(messages, json!({"keepalive": {}})))
}

async fn create_watcher(mut call: Call) -> Result<Json<Value>> {
    let new: NewWatch = unary(&mut call).await?;
    let id: u64 = ask(&call, new.path.clone(), FileCall::Watch(new.options())).await?;
    Ok(Json(json!({"watcherId": id.to_string()})))
}

async fn watcher_id(call: &mut Call) -> Result<u64> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct Watcher {
        watcher_id: String,
    }
    let Watcher { watcher_id: id } = unary(call).await?;
    Ok(id.parse().map_err(|_| Error::no_such("watcher", &id))?)
}

async fn poll_watcher(mut call: Call) -> Result<Json<Value>> {
    let id = watcher_id(&mut call).await?;
    let changes: Vec<Change> = enter(&call).await?.ask(Service::PollWatch(id)).await?;
    Ok(Json(json!({"events": changes.iter().map(event).collect::<Vec<_>>()})))
}

async fn remove_watcher(mut call: Call) -> Result<Json<Value>> {
    let id = watcher_id(&mut call).await?;
    enter(&call).await?.ask::<()>(Service::EndWatch(id)).await?;
    Ok(Json(json!({})))
}
