//! Snapshots, which the SDKs use and delete as templates, and forks.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_sandboxes::{Changes, ExpiryChange, Snapshot};

use super::info::{Page, SandboxReply, opened, page};
use super::refuse;
use super::sandboxes::{check_timeout, keep, template_name};
use crate::call::{Call, check_label};
use crate::error::Result;
use crate::routes::{Created, created};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table.add("POST /e2b/sandboxes/{id}/snapshots", Who::Key, "", take);
    table.add("POST /e2b/sandboxes/{id}/fork", Who::Key, "", fork);
    table.add("GET /e2b/snapshots", Who::Key, "", list).query(&[
        "sandboxID",
        "name",
        "limit",
        "nextToken",
    ]);
}

fn is_called(snapshot: &Snapshot, name: &str) -> bool {
    snapshot.id == name || snapshot.name.as_deref() == Some(name)
}

/// Finds a snapshot by its id, or the newest of that name.
pub fn find(call: &Call, name: &str) -> Option<Snapshot> {
    let all = call.app.snapshots.index.list(&call.owner.team_id, None);
    all.into_iter().find(|snapshot| is_called(snapshot, name))
}

#[derive(Serialize)]
struct SnapshotReply {
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
}

fn describe(snapshot: &Snapshot) -> SnapshotReply {
    SnapshotReply { id: snapshot.id.clone(), names: snapshot.name.as_slice().into() }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Take {
    name: Option<String>,
    memory: Option<bool>,
}

async fn take(mut call: Call) -> Result<Created<SnapshotReply>> {
    let (sandbox, Take { name, memory }) = (call.sandbox()?, call.json().await?);
    let name = name.as_deref().map(template_name);
    check_label("name", name)?;
    let app = &call.app;
    if name.is_some_and(|name| app.templates.get(&call.owner.team_id, name).is_ok()) {
        return Err(Error::Conflict("a template has this name".into()).into());
    }
    let saves_memory = app.backend.saves_memory();
    refuse(memory == Some(true) && !saves_memory, "a snapshot with memory, on this backend")?;
    let snapshot =
        app.snapshots.take(&call.owner, &sandbox, name.map(Into::into), None, keep(memory)).await?;
    Ok(created(snapshot.id.clone(), describe(&snapshot)))
}

async fn list(call: Call) -> Result<Page<SnapshotReply>> {
    let (sandbox, name) = (call.query::<String>("sandboxID")?, call.query::<String>("name")?);
    let mut all = call.app.snapshots.index.list(&call.owner.team_id, sandbox.as_deref());
    all.retain(|snapshot| {
        name.as_ref().is_none_or(|name| is_called(snapshot, template_name(name)))
    });
    page(&call, all, false, |snapshot| (snapshot.created_ms, &snapshot.id), describe)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    count: Option<usize>,
    timeout: Option<u64>,
}

#[derive(Serialize)]
struct Forked {
    sandbox: SandboxReply,
}

async fn fork(mut call: Call) -> Result<(StatusCode, Json<Vec<Forked>>)> {
    let (parent, Fork { count, timeout }) = (call.sandbox()?, call.json().await?);
    let (count, expiry) = (count.unwrap_or(1), Some(ExpiryChange::EndIn(check_timeout(timeout)?)));
    let other_ports_private = parent.record().ports.others.map(|port| port.is_private);
    let changes = Changes {
        expiry,
        other_ports_private,
        host_mask: parent.record().ports.host_mask,
        ..Changes::default()
    };
    let forks = call.app.creator.fork(&call.owner, &parent, count, changes, call.arrived).await?;
    let replies = forks.iter().map(|fork| Forked { sandbox: opened(&call, &fork.sandbox) });
    Ok((StatusCode::CREATED, Json(replies.collect())))
}
