//! Creating sandboxes, and their lifecycle.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use simmer_common::Error;
use simmer_runtime::Resources;
use simmer_sandboxes::{Changes, Expiry, ExpiryChange, Keep, NewMount, NewSandbox, Origin};

use super::info::{SandboxReply, opened};
use super::network::{self, Network};
use super::{refuse, snapshots};
use crate::call::Call;
use crate::error::{ApiError, Result, require};
use crate::routes::{Created, checked, created, idempotency};
use crate::table::{Table, Who};

const DEFAULT_TIMEOUT: u64 = 300;

pub fn routes(table: &mut Table) {
    for root in ["/e2b", "/e2b/v2"] {
        table.add(&format!("POST {root}/sandboxes"), Who::Key, "", create).takes_json = true;
        table.add(&format!("POST {root}/sandboxes/{{id}}/connect"), Who::Key, "", connect);
    }
    table.add("POST /e2b/sandboxes/{id}/resume", Who::Key, "", connect);
    table.add("DELETE /e2b/sandboxes/{id}", Who::Key, "", kill).deletes_subject();
    table.add("POST /e2b/sandboxes/{id}/pause", Who::Key, "", pause);
    table.add("POST /e2b/sandboxes/{id}/timeout", Who::Key, "", set_timeout);
    table.add("POST /e2b/sandboxes/{id}/refreshes", Who::Key, "", refresh);
    table.add("PUT /e2b/sandboxes/{id}/network", Who::Key, "", network::replace);
    table.add("PUT /e2b/sandboxes/{id}/paused-retention", Who::Key, "", set_retention);
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    /// A token is always issued, and the SDKs always send one that they have.
    secure: Option<bool>,
    mcp: Option<Value>,
    iam: Option<Value>,
    volume_mounts: Option<Vec<VolumeMount>>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct VolumeMount {
    name: String,
    path: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

pub fn check_timeout(seconds: Option<u64>) -> Result<u64> {
    let seconds = seconds.unwrap_or(DEFAULT_TIMEOUT);
    require(seconds <= 366 * 86_400, "timeout must be at most a year").map(|()| seconds)
}

fn check_size(has: Resources, cpu_count: Option<u32>, memory_mb: Option<u32>) -> Result<()> {
    let Resources { vcpu, memory_mib, .. } = has;
    refuse(
        cpu_count.is_some_and(|n| n != vcpu) || memory_mb.is_some_and(|n| n != memory_mib),
        &format!("a size other than the template's, {vcpu} vCPU and {memory_mib} MiB"),
    )
}

async fn create(mut call: Call) -> Result<Created<SandboxReply>> {
    let request: Create = call.json().await?;
    refuse(request.mcp.is_some(), "E2B's MCP gateway")?;
    refuse(request.iam.is_some(), "workload identity tokens")?;
    let ends_processes = request.auto_pause_memory == Some(false);
    require(
        !ends_processes || request.auto_pause == Some(true),
        "autoPauseMemory needs autoPause",
    )?;
    require(request.volume_mounts.iter().flatten().count() <= 1, "a sandbox can mount one volume")?;
    let idempotency = idempotency(&call, &request)?;
    let mut network = request.network.unwrap_or_default();
    network.allow_internet_access = network.allow_internet_access.or(request.allow_internet_access);
    let (app, name) = (&call.app, origin_name(&call, &request.template));
    let (origin, resources) = match app.builder.ready(&call.owner.team_id, Some(name)).await {
        Ok(template) => (Origin::Template(Some(name.into())), template.image.resources),
        Err(no_template @ Error::NotFound(_)) => {
            let snapshot = snapshots::find(&call, name).ok_or(no_template)?;
            (Origin::Snapshot(snapshot.id), snapshot.template.resources)
        }
        Err(error) => return Err(error.into()),
    };
    check_size(resources, request.cpu_count, request.memory_mb)?;
    let expiry = Expiry {
        seconds: check_timeout(request.timeout)?,
        pauses: request.auto_pause.unwrap_or(false),
        wakes_on_call: request.auto_resume.is_some_and(|resume| resume.enabled),
        until_ms: 0,
        ends_processes,
    };
    let settings = checked(Changes {
        metadata: request.metadata,
        env_vars: request.env_vars,
        // Its programs expect to run until the timeout, however quiet they are.
        idle_pause_seconds: Some(Some(0.0)),
        auto_delete_seconds: Some(request.paused_retention_seconds),
        expiry: Some(ExpiryChange::New(expiry)),
        other_ports_private: Some(network.allow_public_traffic == Some(false)),
        host_mask: network.host_mask()?,
        headers: network.headers(&call).await?.map(Some),
        policy: network.policy()?,
        ..Changes::default()
    })?;
    let language = app.templates.kernel_language(&call.owner.team_id, Some(name));
    let mount =
        |VolumeMount { name, path }| NewMount { workspace: name, path: Some(path), version: None };
    let mounts = request.volume_mounts.into_iter().flatten().map(mount).collect();
    let new = NewSandbox { settings, mounts, idempotency, language, ..NewSandbox::new(origin) };
    let made = app.creator.create(&call.owner, new, call.arrived).await?;
    Ok(created(made.sandbox.id.clone(), opened(&call, &made.sandbox)))
}

/// This is `template_name` for what a sandbox or a build starts from. E2B's SDK starts a desktop itself.
pub fn origin_name<'a>(call: &Call, id: &'a str) -> &'a str {
    match template_name(id) {
        name @ "desktop" if call.app.templates.is_system(&call.owner.team_id, name) => {
            "e2b-desktop"
        }
        name => name,
    }
}

/// Gives Simmer's name for what the SDKs call a template or a snapshot.
pub fn template_name(id: &str) -> &str {
    match id.strip_suffix(":default").unwrap_or(id) {
        "code-interpreter-v1" => "code-interpreter",
        name => name,
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    cpu_count: Option<u32>,
}

async fn connect(mut call: Call) -> Result<(StatusCode, Json<SandboxReply>)> {
    let (sandbox, request) = (call.sandbox()?, call.json::<Connect>().await?);
    let record = sandbox.record();
    check_size(record.template.resources, request.cpu_count, request.memory_mb)?;
    let timeout = check_timeout(request.timeout)?;
    if request.memory == Some(false) && record.is_held() {
        // It must not wake with what was left of its last timeout.
        update(
            &call,
            Changes { expiry: Some(ExpiryChange::Extend(timeout)), ..Changes::default() },
        )
        .await?;
        call.app.sandboxes.restart(&sandbox, call.arrived).await?;
    }
    call.app.sandboxes.enter_for(&sandbox, timeout, call.arrived).await?;
    let status = if record.is_held() { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(opened(&call, &sandbox))))
}

async fn kill(call: Call) -> Result<StatusCode> {
    call.app.sandboxes.delete(&call.sandbox()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

pub fn keep(memory: Option<bool>) -> Keep {
    if memory == Some(false) { Keep::Files } else { Keep::All }
}

async fn pause(mut call: Call) -> Result<StatusCode> {
    let (sandbox, request) = (call.sandbox()?, call.json::<Pause>().await?);
    refuse(request.require_healthy_guest == Some(true), "a strict pause")?;
    call.app.sandboxes.pause(&sandbox, keep(request.memory)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn update(call: &Call, changes: Changes) -> Result<StatusCode> {
    call.sandbox()?.update(checked(changes)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeout {
    #[serde(alias = "duration")]
    timeout: Option<u64>,
}

async fn set_timeout(mut call: Call) -> Result<StatusCode> {
    let seconds = call.json::<Timeout>().await?.timeout;
    let seconds = seconds.ok_or_else(|| ApiError::bad_request("timeout is missing"))?;
    let expiry = Some(ExpiryChange::EndIn(check_timeout(Some(seconds))?));
    update(&call, Changes { expiry, ..Changes::default() }).await
}

async fn refresh(mut call: Call) -> Result<StatusCode> {
    let expiry = Some(ExpiryChange::Extend(check_timeout(call.json::<Timeout>().await?.timeout)?));
    update(&call, Changes { expiry, ..Changes::default() }).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Retention {
    paused_retention_seconds: Option<u64>,
}

async fn set_retention(mut call: Call) -> Result<StatusCode> {
    let auto_delete_seconds = Some(call.json::<Retention>().await?.paused_retention_seconds);
    update(&call, Changes { auto_delete_seconds, ..Changes::default() }).await
}
