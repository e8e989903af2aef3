//! Lasting sandboxes and their lifecycle.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use sha2::{Digest, Sha256};
use simmer_pool::Activation;
use simmer_sandboxes::{
    Changes, Holder, Keep, NewSandbox, Origin, Query, Sandbox, Status, Stored, View,
};
use utoipa::ToSchema;

use super::previews::Access;
use super::secrets::BindingReply;
use super::settings::{CreateSandbox, PatchSandbox};
use super::{Created, LASTING, created};
use crate::App;
use crate::call::{Call, check_key, timestamp};
use crate::egress::Network;
use crate::error::{ApiError, Result};
use crate::exec::ActivationReply;
use crate::mounts::{Mount, reshape};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("POST /sandboxes", Who::Key, "Create a sandbox", create)
        .headers(&["Idempotency-Key"])
        .takes::<CreateSandbox>()
        .gives::<SandboxReply>("201");
    table
        .add("GET /sandboxes", Who::Key, "List sandboxes; filter with metadata.KEY=value", list)
        .query(&["metadata.", "status", "limit", "offset"])
        .gives_list::<SandboxReply>("200");
    table.add("GET /sandboxes/{id}", Who::Key, "Get a sandbox", get).gives::<SandboxReply>("200");
    table
        .add("PATCH /sandboxes/{id}", Who::Key, "Change a sandbox", patch)
        .takes::<PatchSandbox>()
        .gives_nothing("204");
    table
        .add("DELETE /sandboxes/{id}", Who::Key, "Delete a sandbox", delete)
        .deletes_subject()
        .gives_nothing("204");
    table
        .add("POST /sandboxes/{id}/activate", Who::Key, "Resume if paused", activate)
        .gives::<SandboxReply>("200");
    for prefix in LASTING {
        table.add(&format!("POST {prefix}/pause"), Who::Key, "Pause", pause).gives_nothing("204");
        table
            .add(&format!("POST {prefix}/resume"), Who::Key, "Resume", resume)
            .gives::<SandboxReply>("200");
        let summary = "End its processes, and start it from its files";
        table
            .add(&format!("POST {prefix}/restart"), Who::Key, summary, restart)
            .gives::<SandboxReply>("200");
    }
    table
        .add("POST /sandboxes/{id}/token/rotate", Who::Key, "Replace the access token", rotate)
        .gives::<Token>("200");
}

#[derive(Serialize, ToSchema)]
#[schema(as = Sandbox)]
pub struct SandboxReply {
    pub id: String,
    name: String,
    /// `active`, `pausing`, `paused` or `resuming`.
    status: &'static str,
    backend: &'static str,
    /// It has the tag that the sandbox was made from, if any.
    template: String,
    template_version: String,
    /// Whether it will be upgraded when it next wakes.
    upgrade_pending: bool,
    created_at: String,
    vcpu_count: u32,
    memory_mib: u32,
    disk_mib: u32,
    mounts: Vec<Mount>,
    /// Those of `vcpu`, `memory_mib`, `disk_mib` and `mounts` that take effect only at its next restart.
    after_restart: Vec<&'static str>,
    metadata: BTreeMap<String, String>,
    network: Network,
    secrets: Vec<BindingReply>,
    preview_access: Access,
    pub tenant: Option<String>,
    workspace: Option<String>,
    source_snapshot_id: Option<String>,
    idle_pause_seconds: Option<f64>,
    timeout_seconds: Option<u64>,
    auto_delete_seconds: Option<u64>,
    auto_delete_at: Option<String>,
    /// `memory`, `disk` or `storage`.
    paused_in: Option<&'static str>,
    /// The host that owns it, in a cluster.
    host: Option<String>,
    uploaded_at: Option<String>,
    /// The time of the upload that it went back to when it last lost its host.
    recovered_from: Option<String>,
    /// Holds what that host had written since, if it came back.
    rescued_snapshot_id: Option<String>,
    warning: Option<String>,
    /// How many of its processes have been killed for memory.
    oom_kills: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    access_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    activation: Option<ActivationReply>,
}

impl SandboxReply {
    pub fn new(app: &App, View { record, status, paused_in, holder }: View) -> Self {
        let host = app.cluster.as_ref().map(|cluster| &cluster.membership).and_then(|cluster| {
            let id = if let Holder::Other(id) = &holder { id.as_deref()? } else { cluster.id() };
            Some(cluster.roster().get(id)?.name.clone())
        });
        let resources = record.resources();
        Self {
            host,
            mounts: Mount::of(&record),
            after_restart: record.after_restart(),
            upgrade_pending: record.upgrade_at_wake.is_some(),
            rescued_snapshot_id: app.snapshots.index.rescued(&record),
            uploaded_at: record.stored.as_ref().and_then(Stored::uploaded_ms).map(timestamp),
            recovered_from: record.recovered_from_ms.map(timestamp),
            auto_delete_at: record.auto_delete_at_ms().map(timestamp),
            id: record.id,
            name: record.name,
            status: status.name(),
            backend: app.backend.name(),
            template: simmer_snapshotter::shown_name(&record.template.tagged_key()).into(),
            template_version: record.template.version,
            created_at: timestamp(record.created_us / 1000),
            vcpu_count: resources.vcpu,
            memory_mib: resources.memory_mib,
            disk_mib: resources.disk_mib,
            metadata: record.metadata,
            secrets: BindingReply::all(app, &record.network),
            network: record.network.policy.into(),
            preview_access: record.ports.private_by_default.into(),
            tenant: record.tenant,
            workspace: record.workspace,
            source_snapshot_id: record.source_snapshot_id,
            idle_pause_seconds: record.timers.idle_pause_seconds,
            timeout_seconds: record.timers.timeout_seconds,
            auto_delete_seconds: record.timers.auto_delete_seconds,
            paused_in: paused_in.map(|place| place.name()),
            warning: record.warning,
            oom_kills: record.oom_kills.total(),
            access_token: None,
            activation: None,
        }
    }

    /// With what a client needs to start using it.
    pub fn opened(app: &App, sandbox: &Arc<Sandbox>, activation: Option<Activation>) -> Self {
        let (access_token, activation) =
            (Some(app.access.token(sandbox)), activation.map(Into::into));
        Self { access_token, activation, ..Self::new(app, sandbox.view()) }
    }
}

#[derive(Serialize, ToSchema)]
struct Token {
    access_token: String,
}

/// A create's `Idempotency-Key`, and a digest of its request.
pub fn idempotency(call: &Call, request: &impl Serialize) -> Result<Option<(String, String)>> {
    let Some(key) = call.head.headers.get("idempotency-key") else { return Ok(None) };
    let key = String::from_utf8_lossy(key.as_bytes()).into_owned();
    check_key("Idempotency-Key", &key)?;
    Ok(Some((key, hex::encode(Sha256::digest(serde_json::json!(request).to_string())))))
}

async fn create(mut call: Call) -> Result<Created<SandboxReply>> {
    let request: CreateSandbox = call.json().await?;
    let idempotency = idempotency(&call, &request)?;
    let settings = request.changes(&call)?;
    let (size, mounts) =
        (request.size()?, Mount::all(request.workspace.as_ref(), request.mounts.as_ref()));
    let origin = match (request.from_template, request.from_snapshot) {
        (template, None) => Origin::Template(template),
        (None, Some(snapshot)) => Origin::Snapshot(snapshot),
        _ => return Err(ApiError::bad_request("give from_template or from_snapshot, not both")),
    };
    let new = NewSandbox { settings, idempotency, size, mounts, ..NewSandbox::new(origin) };
    let made = call.app.creator.create(&call.owner, new, call.arrived).await?;
    Ok(created(
        made.sandbox.id.clone(),
        SandboxReply::opened(&call.app, &made.sandbox, made.activation),
    ))
}

/// Statuses of the Superserve API that no sandbox of ours is ever in.
const NEVER: [&str; 4] = ["starting", "migrating", "failed", "deleted"];

async fn list(call: Call) -> Result<Json<Vec<SandboxReply>>> {
    let parse = |name: &str| {
        let status = Status::ALL.into_iter().find(|status| status.name() == name);
        status.ok_or_else(|| ApiError::bad_request(format!("unknown status {name:?}")))
    };
    let parse_all =
        |names: String| names.split(',').filter(|name| !NEVER.contains(name)).map(parse).collect();
    let statuses = call.query("status")?.map(parse_all).transpose()?;
    let pair = |(name, value): &(String, String)| {
        Some((name.strip_prefix("metadata.")?.into(), value.clone()))
    };
    let metadata = call.query.iter().filter_map(pair).collect();
    let (offset, limit) = (call.offset()?, Some(call.limit(usize::MAX)?));
    let query = Query { metadata, statuses, offset, limit, ..Query::default() };
    let found = call.app.directory.sandboxes(&call.owner.team_id, &query).await?;
    Ok(Json(found.iter().map(|it| SandboxReply::new(&call.app, it.view())).collect()))
}

async fn get(call: Call) -> Result<Json<SandboxReply>> {
    Ok(Json(SandboxReply::new(&call.app, call.sandbox()?.view())))
}

async fn patch(mut call: Call) -> Result<StatusCode> {
    let (sandbox, request) = (call.sandbox()?, call.json::<PatchSandbox>().await?);
    let changes = request.changes(&call)?;
    let mounts = request.mounts.as_ref().map(|mounts| Mount::all(None, Some(mounts)));
    reshape(&call, &sandbox, request.size()?, mounts).await?;
    sandbox.update(changes).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete(call: Call) -> Result<StatusCode> {
    let sandbox = call.sandbox()?;
    call.app.sandboxes.delete(&sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn pause(call: Call) -> Result<StatusCode> {
    let sandbox = call.sandbox()?;
    call.app.sandboxes.pause(&sandbox, Keep::All).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn resume(call: Call) -> Result<Json<SandboxReply>> {
    let sandbox = call.sandbox()?;
    let activation = call.app.sandboxes.resume(&sandbox, call.arrived).await?;
    Ok(Json(SandboxReply::opened(&call.app, &sandbox, Some(activation))))
}

async fn restart(call: Call) -> Result<Json<SandboxReply>> {
    let sandbox = call.sandbox()?;
    let activation = call.app.sandboxes.restart(&sandbox, call.arrived).await?;
    Ok(Json(SandboxReply::opened(&call.app, &sandbox, Some(activation))))
}

async fn activate(call: Call) -> Result<Json<SandboxReply>> {
    let sandbox = call.sandbox()?;
    let session = call.app.sandboxes.enter(&sandbox, call.arrived).await?;
    Ok(Json(SandboxReply::opened(&call.app, &sandbox, Some(session.activation))))
}

async fn rotate(call: Call) -> Result<Json<Token>> {
    let sandbox = call.sandbox()?;
    sandbox.update(Changes { rotate_token: true, ..Changes::default() }).await?;
    Ok(Json(Token { access_token: call.app.access.token(&sandbox) }))
}
