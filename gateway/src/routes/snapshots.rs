//! Snapshots, forks and rollbacks.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_sandboxes::Snapshot;
use utoipa::ToSchema;

use super::sandboxes::SandboxReply;
use super::{Created, created};
use crate::call::{Call, check_key, check_label, nullable, timestamp};
use crate::error::{Result, require};
use crate::table::{Table, Who};

const KIND: &str = "mem+fs";

pub fn routes(table: &mut Table) {
    table
        .add("POST /sandboxes/{id}/snapshot", Who::Key, "Take a snapshot", take)
        .takes::<TakeSnapshot>()
        .gives::<SnapshotReply>("201");
    for line in ["GET /sandboxes/{id}/snapshots", "GET /snapshots"] {
        table
            .add(line, Who::Key, "List snapshots", list)
            .query(&["limit", "offset"])
            .gives_list::<SnapshotReply>("200");
    }
    table.add("GET /snapshots/{id}", Who::Key, "Get a snapshot", get).gives::<SnapshotReply>("200");
    table
        .add("PATCH /snapshots/{id}", Who::Key, "Name a snapshot", rename)
        .takes::<Rename>()
        .gives::<SnapshotReply>("200");
    table.add("DELETE /snapshots/{id}", Who::Key, "Delete a snapshot", delete).gives_nothing("204");
    table
        .add("POST /sandboxes/{id}/fork", Who::Key, "Fork a sandbox", fork)
        .takes::<Fork>()
        .gives_list::<SandboxReply>("201");
    table
        .add("POST /sandboxes/{id}/rollback", Who::Key, "Roll back in place", roll_back)
        .takes::<Rollback>()
        .gives::<SandboxReply>("200");
}

#[derive(Serialize, ToSchema)]
#[schema(as = Snapshot)]
struct SnapshotReply {
    id: String,
    sandbox_id: String,
    name: Option<String>,
    status: &'static str,
    /// This is always `mem+fs`, as Superserve's SDK knows no other. `memory_preserved` says what it
    /// holds.
    kind: &'static str,
    template_id: String,
    size_bytes: u64,
    memory_preserved: bool,
    created_at: String,
    resources: SnapshotResources,
}

#[derive(Serialize, ToSchema)]
struct SnapshotResources {
    vcpu_count: u32,
    memory_mib: u32,
    disk_mib: u32,
}

impl From<Snapshot> for SnapshotReply {
    fn from(snapshot: Snapshot) -> Self {
        let simmer_runtime::Resources { vcpu, memory_mib, disk_mib, .. } =
            snapshot.template.resources;
        Self {
            id: snapshot.id,
            sandbox_id: snapshot.sandbox_id,
            name: snapshot.name,
            status: "ready",
            kind: KIND,
            template_id: simmer_snapshotter::shown_name(&snapshot.template.key).into(),
            size_bytes: snapshot.size_bytes,
            memory_preserved: snapshot.memory_preserved,
            created_at: timestamp(snapshot.created_ms),
            resources: SnapshotResources { vcpu_count: vcpu, memory_mib, disk_mib },
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TakeSnapshot {
    name: Option<String>,
    idempotency_key: Option<String>,
    /// This may only be `mem+fs`.
    kind: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Rename {
    #[serde(default, deserialize_with = "nullable")]
    name: Option<Option<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Fork {
    count: Option<usize>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    snapshot_id: String,
}

async fn take(mut call: Call) -> Result<Created<SnapshotReply>> {
    let (sandbox, request) = (call.sandbox()?, call.json::<TakeSnapshot>().await?);
    require(request.kind.is_none_or(|kind| kind == KIND), "kind must be \"mem+fs\"")?;
    check_label("name", request.name.as_deref())?;
    request.idempotency_key.iter().try_for_each(|key| check_key("idempotency_key", key))?;
    let snapshot = call
        .app
        .snapshots
        .take(&call.owner, &sandbox, request.name, request.idempotency_key)
        .await?;
    Ok(created(snapshot.id.clone(), snapshot.into()))
}

async fn list(call: Call) -> Result<Json<Vec<SnapshotReply>>> {
    let of_sandbox = call.params.first().map(String::as_str);
    let snapshots = call.app.snapshots.index.list(&call.owner.team_id, of_sandbox);
    // Snapshots outlive their sandbox, and stay listed under its id.
    if of_sandbox.is_some() && snapshots.is_empty() {
        call.sandbox()?;
    }
    call.page(snapshots).map(Json)
}

async fn get(call: Call) -> Result<Json<SnapshotReply>> {
    Ok(Json(call.app.snapshots.index.get(&call.owner.team_id, call.subject())?.into()))
}

async fn rename(mut call: Call) -> Result<Json<SnapshotReply>> {
    let Some(name) = call.json::<Rename>().await?.name else { return get(call).await };
    check_label("name", name.as_deref())?;
    Ok(Json(call.app.snapshots.rename(call.team_id(), call.subject().into(), name).await?.into()))
}

async fn delete(call: Call) -> Result<StatusCode> {
    call.app.snapshots.delete(call.team_id(), call.subject().into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn fork(mut call: Call) -> Result<(StatusCode, Json<Vec<SandboxReply>>)> {
    let (parent, count) = (call.sandbox()?, call.json::<Fork>().await?.count.unwrap_or(1));
    let forks = call
        .app
        .creator
        .fork(&call.owner, &parent, count, Default::default(), call.arrived)
        .await?;
    let replies =
        forks.iter().map(|fork| SandboxReply::opened(&call.app, &fork.sandbox, fork.activation));
    Ok((StatusCode::CREATED, Json(replies.collect())))
}

async fn roll_back(mut call: Call) -> Result<Json<SandboxReply>> {
    let (sandbox, request) = (call.sandbox()?, call.json::<Rollback>().await?);
    let activation =
        call.app.snapshots.roll_back(&sandbox, &request.snapshot_id, call.arrived).await?;
    Ok(Json(SandboxReply::opened(&call.app, &sandbox, activation)))
}
