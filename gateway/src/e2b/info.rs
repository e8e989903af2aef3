//! Describing, listing and measuring sandboxes.

use axum::Json;
use axum::extract::Query;
use axum::http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use simmer_pool::{Filter, Record, Sample, Sandbox, shown_name};
use simmer_snapshotter::SYSTEM_PREFIX;

use super::ENVD_VERSION;
use super::edge::traffic_token;
use super::sandboxes::template_name;
use crate::call::{Call, timestamp};
use crate::error::{ApiError, Result, require};
use crate::table::{Table, Who};

/// The end of a sandbox that has no lease: the year 9000.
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
    shown_name(&record.pin.template).trim_start_matches(SYSTEM_PREFIX)
}

fn describe(record: &Record) -> Value {
    let (lease, resources) = (record.timers.lease, record.pin.resources);
    json!({
        "sandboxID": record.id,
        "templateID": record.source_snapshot_id.as_deref().unwrap_or(template_of(record)),
        "alias": template_of(record),
        "clientID": "simmer",
        "envdVersion": ENVD_VERSION,
        "state": state(record),
        "startedAt": timestamp(record.created_us / 1000),
        "endAt": timestamp(lease.map_or(NEVER_MS, |lease| lease.until_ms)),
        "cpuCount": resources.vcpu,
        "memoryMB": resources.memory_mib,
        "diskSizeMB": resources.disk_mib,
        "metadata": record.metadata,
        "network": super::network::describe(record),
        "pausedRetentionSeconds": record.timers.auto_delete_seconds,
        "expiresAt": record.auto_delete_at_ms().map(timestamp),
        "lifecycle": {
            "onTimeout": if lease.is_some_and(|lease| lease.pauses) { "pause" } else { "kill" },
            "autoResume": lease.is_none_or(|lease| lease.wakes_on_call),
        },
    })
}

/// With what a client needs to start using it.
pub fn opened(call: &Call, sandbox: &Sandbox) -> Value {
    let mut reply = describe(&sandbox.view().record);
    reply["domain"] = crate::preview::domain(&call.app, &call.head.headers).into();
    reply["envdAccessToken"] = call.app.access.token(sandbox).into();
    reply["trafficAccessToken"] = traffic_token(&call.app, sandbox).into();
    reply
}

async fn get(call: Call) -> Result<Json<Value>> {
    Ok(Json(opened(&call, &*call.sandbox()?)))
}

pub type Page = (HeaderMap, Json<Vec<Value>>);

/// One page of `items`, which are in the order of their `key` or its reverse. The token is a key,
/// so deleting what has been listed skips nothing.
pub fn page<T>(
    call: &Call,
    items: impl IntoIterator<Item = T>,
    ascending: bool,
    key: impl Fn(&T) -> (u64, &str),
    show: impl Fn(&T) -> Value,
) -> Result<Page> {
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

/// A query string within the query, whose parts are percent-encoded once more.
fn metadata_filter(nested: &str) -> Result<Vec<(String, String)>> {
    let malformed = || ApiError::bad_request("metadata is not a query string");
    let uri = format!("/?{nested}").parse().map_err(|_| malformed())?;
    let Query::<Vec<(String, String)>>(pairs) =
        Query::try_from_uri(&uri).map_err(|_| malformed())?;
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(pairs.iter().map(|(key, value)| (decode(key), decode(value))).collect())
}

async fn list(call: Call) -> Result<Page> {
    let states = call.query.iter().filter(|(name, _)| name == "state");
    let states: Vec<_> = states.flat_map(|(_, names)| names.split(',')).collect();
    let are_known = states.iter().all(|state| ["running", "paused"].contains(state));
    require(are_known, "state must be running or paused")?;
    let order = call.query::<String>("order")?.unwrap_or_else(|| "desc".into());
    require(order == "asc" || order == "desc", "order must be asc or desc")?;
    let after_us = call.query::<jiff::Timestamp>("startedAfter")?.map(|at| at.as_microsecond());
    let template = call.query::<String>("template")?;
    let template = template.as_deref().map(template_name);
    let metadata = metadata_filter(&call.query::<String>("metadata")?.unwrap_or_default())?;

    let filter = Filter { metadata, statuses: None, offset: 0, limit: usize::MAX };
    let views = call.app.engine.list(&call.owner.team_id, &filter).await?;
    let mut records: Vec<_> = views.into_iter().map(|view| view.record).collect();
    records.retain(|record| {
        let origins = [Some(template_of(record)), record.source_snapshot_id.as_deref()];
        (states.is_empty() || states.contains(&state(record)))
            && after_us.is_none_or(|after| record.created_us as i64 >= after)
            && (template.is_none() || origins.contains(&template))
    });
    if order == "asc" {
        records.reverse();
    }
    page(&call, records, order == "asc", |record| (record.created_us, &record.id), describe)
}

async fn metrics(call: Call) -> Result<Json<Vec<Value>>> {
    let sandbox = call.sandbox()?;
    let span = call.query("start")?.unwrap_or(0)..=call.query("end")?.unwrap_or(u64::MAX);
    let resources = sandbox.view().record.pin.resources;
    let show = |sample: &Sample| {
        json!({
            "timestamp": timestamp(sample.at_ms),
            "timestampUnix": sample.at_ms / 1000,
            "cpuCount": resources.vcpu,
            "cpuUsedPct": (sample.cores / f64::from(resources.vcpu) * 10_000.0).round() / 100.0,
            "memUsed": sample.memory_used,
            "memCache": sample.memory_cached,
            "memTotal": u64::from(resources.memory_mib) << 20,
            "diskUsed": sample.disk_used,
            "diskTotal": sample.disk_total,
        })
    };
    let samples = sandbox.usage().await;
    Ok(Json(
        samples.iter().filter(|sample| span.contains(&(sample.at_ms / 1000))).map(show).collect(),
    ))
}
