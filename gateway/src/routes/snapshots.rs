//! Snapshots, forks and rollbacks.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_sandboxes::{Keep, Snapshot};
use utoipa::ToSchema;

use super::sandboxes::SandboxReply;
use super::{Created, LASTING, created};
use crate::call::{About, Call, check_key, check_label, nullable, timestamp};
use crate::error::{Result, require};
use crate::table::{Table, Who};

const KIND: &str = "mem+fs";

pub fn routes(table: &mut Table) {
    let page = &["limit", "offset"];
    for prefix in LASTING {
        table
            .add(&format!("POST {prefix}/snapshot"), Who::Key, "Take a snapshot", take)
            .takes::<TakeSnapshot>()
            .gives::<SnapshotReply>("201");
        table
            .add(&format!("GET {prefix}/snapshots"), Who::Key, "List its snapshots", list)
            .query(page)
            .gives_list::<SnapshotReply>("200");
        table
            .add(&format!("POST {prefix}/fork"), Who::Key, "Fork a sandbox", fork)
            .takes::<Fork>()
            .gives_list::<SandboxReply>("201");
        table
            .add(&format!("POST {prefix}/rollback"), Who::Key, "Roll back in place", roll_back)
            .takes::<Rollback>()
            .gives::<SandboxReply>("200");
    }
    table
        .add("GET /snapshots", Who::Key, "List snapshots", list)
        .query(page)
        .gives_list::<SnapshotReply>("200");
    table.add("GET /snapshots/{id}", Who::Key, "Get a snapshot", get).gives::<SnapshotReply>("200");
    table
        .add("PATCH /snapshots/{id}", Who::Key, "Name a snapshot", rename)
        .takes::<Rename>()
        .gives::<SnapshotReply>("200");
    table.add("DELETE /snapshots/{id}", Who::Key, "Delete a snapshot", delete).gives_nothing("204");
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
#[schema(example = json!({"name": "before the upgrade"}))]
struct TakeSnapshot {
    /// Up to 64 characters. The default is none.
    name: Option<String>,
    /// Up to 256 bytes. A repeat with the same key gives the same snapshot.
    idempotency_key: Option<String>,
    /// This may only be `mem+fs`.
    kind: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "known good"}))]
struct Rename {
    /// Up to 64 characters. Null clears it.
    #[serde(default, deserialize_with = "nullable")]
    name: Option<Option<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"count": 2}))]
struct Fork {
    /// How many copies to make, up to 32. The default is 1.
    count: Option<usize>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"snapshot_id": "0b6f7c1e-52d4-4a39-9c0e-7d1f3a8b2e64"}))]
struct Rollback {
    /// The id of one of this sandbox's snapshots.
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
        .take(&call.owner, &sandbox, request.name, request.idempotency_key, Keep::All)
        .await?;
    Ok(created(snapshot.id.clone(), snapshot.into()))
}

async fn list(call: Call) -> Result<Json<Vec<SnapshotReply>>> {
    let of_sandbox = match call.about {
        About::Tenant => Some(call.sandbox()?.id.clone()),
        _ => call.params.first().cloned(),
    };
    let snapshots = call.app.snapshots.index.list(&call.owner.team_id, of_sandbox.as_deref());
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
    // It has happened, and an error would say that it had not. The upload is tried again by itself.
    let _ = call.app.sandboxes.await_upload(&sandbox).await;
    Ok(Json(SandboxReply::opened(&call.app, &sandbox, activation)))
}
