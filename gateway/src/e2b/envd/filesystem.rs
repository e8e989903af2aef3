//! Describing, changing and watching the file system.

use std::collections::BTreeMap;

use axum::Json;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_pool::{Feed, Session};
use simmer_protocol::Env;
use simmer_protocol::services::{Change, ChangeKind, Entry, EntryKind, FileCall, Service, Watch};
use simmer_runtime::agent::Piece;

use super::connect::{Requests, respond, unary};
use super::{check_path, named_user};
use crate::call::{Call, timestamp};
use crate::e2b::{Empty, add_data_route, context, enter};
use crate::error::{ApiError, Code, Result};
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

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EntryReply {
    name: String,
    path: String,
    r#type: String,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    is_symlink: bool,
    symlink_target: Option<String>,
    metadata: BTreeMap<String, String>,
}

/// Each reply is an object with one field, which is named after the variant.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Reply {
    Entry(EntryReply),
    Entries(Vec<EntryReply>),
    WatcherId(String),
    Events(Vec<Event>),
    Start(Empty),
    Filesystem(Event),
    Keepalive(Empty),
}

#[derive(Serialize)]
struct Event {
    name: String,
    r#type: &'static str,
    entry: Option<EntryReply>,
}

fn describe(entry: Entry) -> EntryReply {
    let (kind, letter) = match (entry.kind, &entry.link) {
        (Some(EntryKind::Folder), None) => ("DIRECTORY", 'd'),
        (_, None) => ("FILE", '-'),
        (Some(EntryKind::Folder), Some(_)) => ("DIRECTORY", 'L'),
        (Some(EntryKind::File), Some(_)) => ("FILE", 'L'),
        (None, Some(_)) => ("SYMLINK", 'L'),
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let bits = bits.map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    EntryReply {
        name: file_name(&entry.path).into(),
        r#type: format!("FILE_TYPE_{kind}"),
        size: entry.size.to_string(),
        mode: entry.mode & 0o777,
        permissions: std::iter::once(letter).chain(bits).collect(),
        modified_time: timestamp(entry.modified_ms),
        is_symlink: entry.link.is_some(),
        path: entry.path,
        owner: entry.owner,
        group: entry.group,
        symlink_target: entry.link,
        metadata: entry.notes,
    }
}

fn one(entry: Entry) -> Json<Reply> {
    Json(Reply::Entry(describe(entry)))
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct At {
    path: String,
}

async fn stat(mut call: Call) -> Result<Json<Reply>> {
    let At { path } = unary(&mut call).await?;
    ask(&call, path, FileCall::Stat).await.map(one)
}

async fn list(mut call: Call) -> Result<Json<Reply>> {
    #[derive(Deserialize, Default)]
    #[serde(default, deny_unknown_fields)]
    struct List {
        path: String,
        depth: u32,
    }
    let List { path, depth } = unary(&mut call).await?;
    let entries: Vec<Entry> = ask(&call, path, FileCall::List(depth.max(1))).await?;
    Ok(Json(Reply::Entries(entries.into_iter().map(describe).collect())))
}

async fn make_dir(mut call: Call) -> Result<Json<Reply>> {
    let At { path } = unary(&mut call).await?;
    let exists = || ApiError::new(Code::AlreadyExists, "the folder exists");
    ask::<Option<_>>(&call, path, FileCall::MakeDir).await?.map(one).ok_or_else(exists)
}

async fn rename(mut call: Call) -> Result<Json<Reply>> {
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

async fn remove(mut call: Call) -> Result<Json<Empty>> {
    let At { path } = unary(&mut call).await?;
    // It would mean the whole home folder.
    crate::error::require(!path.is_empty(), "the path is empty")?;
    ask(&call, path, FileCall::Remove).await.map(|()| Json(Empty {}))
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

fn event(change: Change) -> Event {
    let kind = match change.kind {
        ChangeKind::Create => "EVENT_TYPE_CREATE",
        ChangeKind::Write => "EVENT_TYPE_WRITE",
        ChangeKind::Remove => "EVENT_TYPE_REMOVE",
        ChangeKind::Rename => "EVENT_TYPE_RENAME",
        ChangeKind::Chmod => "EVENT_TYPE_CHMOD",
    };
    Event { name: change.name, r#type: kind, entry: change.entry.map(describe) }
}

async fn watch(mut call: Call) -> Result<Response> {
    let (new, session): (NewWatch, _) = (Requests::only(&mut call).await?, enter(&call).await?);
    let service = service(&call, &session, new.path.clone(), FileCall::Follow(new.options()))?;
    let (_, feed) = Feed::open::<Vec<Change>>(session, service).await?;
    let batches = stream::try_unfold(feed, |mut feed| async move {
        let Some(Piece::Item(changes)) = feed.next::<Vec<Change>>().await? else {
            return Ok::<_, ApiError>(None);
        };
        let messages = changes.into_iter().map(|change| Ok(Reply::Filesystem(event(change))));
        Ok(Some((stream::iter(messages), feed)))
    });
    let messages = stream::iter([Ok(Reply::Start(Empty {}))]).chain(batches.try_flatten());
    Ok(respond(messages, Reply::Keepalive(Empty {})))
}

async fn create_watcher(mut call: Call) -> Result<Json<Reply>> {
    let new: NewWatch = unary(&mut call).await?;
    let id: u64 = ask(&call, new.path.clone(), FileCall::Watch(new.options())).await?;
    Ok(Json(Reply::WatcherId(id.to_string())))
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

async fn poll_watcher(mut call: Call) -> Result<Json<Reply>> {
    let id = watcher_id(&mut call).await?;
    let changes: Vec<Change> = enter(&call).await?.ask(Service::PollWatch(id)).await?;
    Ok(Json(Reply::Events(changes.into_iter().map(event).collect())))
}

async fn remove_watcher(mut call: Call) -> Result<Json<Empty>> {
    let id = watcher_id(&mut call).await?;
    enter(&call).await?.ask::<()>(Service::EndWatch(id)).await?;
    Ok(Json(Empty {}))
}
