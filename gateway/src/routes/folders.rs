//! Listing and making folders, and removing files.

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use simmer_pool::Overrides;
use simmer_protocol::services::{Entry, EntryKind, FileCall, Service};
use simmer_snapshotter::check_path;
use utoipa::ToSchema;

use super::LASTING;
use super::archive::about;
use super::data_plane::path;
use crate::call::{Call, timestamp};
use crate::error::{Result, require};
use crate::ops::open_existing;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    for (prefix, who) in LASTING.into_iter().zip([Who::KeyOrToken, Who::Key]) {
        table
            .add(&format!("GET {prefix}/folders"), who, "List a folder", list)
            .audited_soon()
            .query(&["path", "limit", "offset"])
            .gives::<Folder>("200");
        table
            .add(&format!("POST {prefix}/folders"), who, "Make a folder and its parents", make)
            .audited_soon()
            .query(&["path"])
            .gives_nothing("204");
        table
            .add(&format!("DELETE {prefix}/files"), who, "Remove a file or a folder", remove)
            .audited_soon()
            .query(&["path"])
            .gives_nothing("204");
    }
}

#[derive(Serialize, ToSchema)]
struct Folder {
    path: String,
    total: usize,
    /// Folders first, and then by name.
    entries: Vec<FolderEntry>,
}

#[derive(Serialize, ToSchema)]
struct FolderEntry {
    name: String,
    /// `file`, `folder` or `other`. For a link, what it leads to.
    kind: &'static str,
    link: Option<String>,
    size: u64,
    mode: u32,
    owner: String,
    modified_at: String,
}

impl From<Entry> for FolderEntry {
    fn from(Entry { path, kind, link, size, mode, owner, modified_ms, .. }: Entry) -> Self {
        let name = path.rsplit('/').next().unwrap_or_default().into();
        let kind = match kind {
            Some(EntryKind::File) => "file",
            Some(EntryKind::Folder) => "folder",
            None => "other",
        };
        let modified_at = timestamp(modified_ms);
        Self { name, kind, link, size, mode, owner, modified_at }
    }
}

async fn list(call: Call) -> Result<Json<Folder>> {
    let given = call.query::<String>("path")?;
    given.iter().try_for_each(|path| check_path("path", path))?;
    let session = open_existing(&call).await?;
    let path = given.unwrap_or_else(|| session.context(Overrides::default()).working_dir);
    let mut entries: Vec<Entry> = session.ask(about(&path, FileCall::List(1))).await?;
    entries.sort_by_cached_key(|it| (it.kind != Some(EntryKind::Folder), it.path.to_lowercase()));
    Ok(Json(Folder { path, total: entries.len(), entries: call.page(entries)? }))
}

async fn change(call: &Call, service: Service) -> Result<StatusCode> {
    open_existing(call).await?.ask::<Option<Entry>>(service).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn make(call: Call) -> Result<StatusCode> {
    change(&call, about(&path(&call)?, FileCall::MakeDir)).await
}

async fn remove(call: Call) -> Result<StatusCode> {
    let path = path(&call)?;
    require(path.split('/').any(|part| !["", "."].contains(&part)), "the root cannot be removed")?;
    change(&call, about(&path, FileCall::Remove)).await
}
