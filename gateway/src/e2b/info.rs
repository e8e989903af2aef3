//! Describing, listing and measuring sandboxes.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use simmer_sandboxes::{Query, Record, Sample, Sandbox};
use simmer_snapshotter::{SYSTEM_PREFIX, shown_name};

use super::ENVD_VERSION;
use super::network::{self, NetworkReply};
use super::sandboxes::origin_name;
use crate::call::{Call, timestamp};
use crate::error::{ApiError, Result, require};
use crate::table::{Table, Who};

/// A sandbox that does not expire is shown as ending in the year 9000.
const NEVER_MS: u64 = 221_845_392_000_000;

pub fn routes(table: &mut Table) {
    for line in ["GET /e2b/sandboxes", "GET /e2b/v2/sandboxes"] {
        let filters =
            &["metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"];
        table.add(line, Who::Key, "", list).query(filters);
    }
    table.add("GET /e2b/sandboxes/{id}", Who::Key, "", get);
    table.add("GET /e2b/sandboxes/{id}/metrics", Who::Key, "", metrics).query(&["start", "end"]);
}

/// A pause that the gateway chose is its own affair, and ends with the next call.
fn state(record: &Record) -> &'static str {
    if record.is_held() { "paused" } else { "running" }
}

fn template_of(record: &Record) -> &str {
    shown_name(&record.template.key).trim_start_matches(SYSTEM_PREFIX)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxReply {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "templateID")]
    origin: String,
    alias: String,
    #[serde(rename = "clientID")]
    client: &'static str,
    envd_version: &'static str,
    state: &'static str,
    started_at: String,
    end_at: String,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    disk_mib: u32,
    metadata: BTreeMap<String, String>,
    network: NetworkReply,
    paused_retention_seconds: Option<u64>,
    expires_at: Option<String>,
    lifecycle: Lifecycle,
    volume_mounts: Vec<serde_json::Value>,
    #[serde(flatten)]
    access: Option<Access>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    on_timeout: &'static str,
    auto_resume: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Access {
    domain: String,
    envd_access_token: String,
    traffic_access_token: String,
}

fn describe(record: &Record) -> SandboxReply {
    let (expiry, resources) = (record.timers.expiry, record.template.resources);
    let mount = |name| serde_json::json!({"name": name, "path": record.mounts.workspace_path()});
    SandboxReply {
        id: record.id.clone(),
        origin: record.source_snapshot_id.as_deref().unwrap_or(template_of(record)).into(),
        alias: template_of(record).into(),
        client: "simmer",
        envd_version: ENVD_VERSION,
        state: state(record),
        started_at: timestamp(record.created_us / 1000),
        end_at: timestamp(expiry.map_or(NEVER_MS, |expiry| expiry.until_ms)),
        cpu_count: resources.vcpu,
        memory_mib: resources.memory_mib,
        disk_mib: resources.disk_mib,
        metadata: record.metadata.clone(),
        network: network::describe(record),
        paused_retention_seconds: record.timers.auto_delete_seconds,
        expires_at: record.auto_delete_at_ms().map(timestamp),
        lifecycle: Lifecycle {
            on_timeout: if expiry.is_some_and(|expiry| expiry.pauses) { "pause" } else { "kill" },
            auto_resume: expiry.is_none_or(|expiry| expiry.wakes_on_call),
        },
        volume_mounts: record.workspace.iter().map(mount).collect(),
        access: None,
    }
}

/// Describes a sandbox with what a client needs to start using it.
pub fn opened(call: &Call, sandbox: &Sandbox) -> SandboxReply {
    let access = Access {
        domain: crate::preview::domain(&call.app, &call.head.headers),
        envd_access_token: call.app.access.token(sandbox),
        traffic_access_token: call.app.access.traffic_token(sandbox),
    };
    SandboxReply { access: Some(access), ..sandbox.read(describe) }
}

async fn get(call: Call) -> Result<Json<SandboxReply>> {
    Ok(Json(opened(&call, &*call.sandbox()?)))
}

pub type Page<T> = (HeaderMap, Json<Vec<T>>);

/// Gives one page of `items`, which are in the order of their `key` or its reverse. The token is a key,
/// so deleting what has been listed skips nothing.
pub fn page<T, R>(
    call: &Call,
    items: impl IntoIterator<Item = T>,
    ascending: bool,
    key: impl Fn(&T) -> (u64, &str),
    show: impl Fn(&T) -> R,
) -> Result<Page<R>> {
    let (limit, token) = (call.limit(100)?, call.query::<String>("nextToken")?);
    let token_of = |item: &T| format!("{:020}.{}", key(item).0, key(item).1);
    let is_seen = |item: &T| match &token {
        Some(token) if ascending => token_of(item) <= *token,
        Some(token) => token_of(item) >= *token,
        None => false,
    };
    let items: Vec<_> = items.into_iter().skip_while(is_seen).take(limit + 1).collect();
    let mut headers = HeaderMap::new();
    if let Some(Ok(next)) =
        items.get(limit).map(|_| HeaderValue::try_from(token_of(&items[limit - 1])))
    {
        headers.insert("x-next-token", next);
    }
    Ok((headers, Json(items.iter().take(limit).map(show).collect())))
}

/// Reads a query string within the query, whose parts are percent-encoded once more.
fn metadata_filter(nested: &str) -> Result<Vec<(String, String)>> {
    let malformed = || ApiError::bad_request("metadata is not a query string");
    let uri = format!("/?{nested}").parse().map_err(|_| malformed())?;
    let axum::extract::Query::<Vec<(String, String)>>(pairs) =
        axum::extract::Query::try_from_uri(&uri).map_err(|_| malformed())?;
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(pairs.iter().map(|(key, value)| (decode(key), decode(value))).collect())
}

async fn list(call: Call) -> Result<Page<SandboxReply>> {
    let states = call.query.iter().filter(|(name, _)| name == "state");
    let states: Vec<_> = states.flat_map(|(_, names)| names.split(',')).collect();
    let are_known = states.iter().all(|state| ["running", "paused"].contains(state));
    require(are_known, "state must be running or paused")?;
    let order = call.query::<String>("order")?.unwrap_or_else(|| "desc".into());
    require(order == "asc" || order == "desc", "order must be asc or desc")?;
    let after_us = call.query::<jiff::Timestamp>("startedAfter")?.map(|at| at.as_microsecond());
    let template = call.query::<String>("template")?;
    let template = template.as_deref().map(|id| origin_name(&call, id));
    let metadata = metadata_filter(&call.query::<String>("metadata")?.unwrap_or_default())?;

    let test = |record: &Record| {
        let origins = [Some(template_of(record)), record.source_snapshot_id.as_deref()];
        (states.is_empty() || states.contains(&state(record)))
            && after_us.is_none_or(|after| record.created_us as i64 >= after)
            && (template.is_none() || origins.contains(&template))
    };
    let after = call.query_with("nextToken", |token| {
        let (created_us, id) = token.split_once('.').filter(|_| !token.contains('\0'))?;
        Some((created_us.parse().ok()?, id.to_owned()))
    })?;
    let (oldest_first, limit) = (order == "asc", Some(call.limit(100)? + 1));
    let query =
        Query { metadata, test: Some(&test), oldest_first, after, limit, ..Query::default() };
    let found = call.app.directory.sandboxes(&call.owner.team_id, &query).await?;
    let records = found.iter().map(|it| it.view().record);
    page(&call, records, oldest_first, |record| (record.created_us, &record.id), describe)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Metrics {
    timestamp: String,
    timestamp_unix: u64,
    cpu_count: u32,
    cpu_used_pct: f64,
    mem_used: u64,
    mem_cache: u64,
    mem_total: u64,
    disk_used: u64,
    disk_total: u64,
}

async fn metrics(call: Call) -> Result<Json<Vec<Metrics>>> {
    let sandbox = call.sandbox()?;
    let span = call.query("start")?.unwrap_or(0)..=call.query("end")?.unwrap_or(u64::MAX);
    let resources = sandbox.read(|record| record.template.resources);
    let show = |sample: Sample| Metrics {
        timestamp: timestamp(sample.at_ms),
        timestamp_unix: sample.at_ms / 1000,
        cpu_count: resources.vcpu,
        cpu_used_pct: (sample.cores / f64::from(resources.vcpu) * 10_000.0).round() / 100.0,
        mem_used: sample.memory_used,
        mem_cache: sample.memory_cached,
        mem_total: u64::from(resources.memory_mib) << 20,
        disk_used: sample.disk_used,
        disk_total: sample.disk_total,
    };
    let samples = sandbox.usage().await.into_iter();
    Ok(Json(samples.filter(|sample| span.contains(&(sample.at_ms / 1000))).map(show).collect()))
}
