//! The network log.

use axum::Json;
use serde::Serialize;
use simmer_store::{NetworkEntry, NetworkQuery, Verdict};
use utoipa::ToSchema;

use super::LASTING;
use crate::call::{Call, instant, timestamp};
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    for prefix in LASTING {
        table
            .add(&format!("GET {prefix}/network"), Who::Key, "Read the network log", log)
            .query(&["limit", "before", "since", "verdict"])
            .gives::<NetworkPage>("200");
    }
}

#[derive(Serialize, ToSchema)]
pub struct NetworkEvent {
    id: i64,
    /// `connection` or `request`.
    kind: &'static str,
    ts: String,
    sandbox_id: String,
    sandbox_name: Option<String>,
    host: Option<String>,
    dst_ip: Option<String>,
    dst_port: u16,
    /// `allowed`, `blocked` or `failed`.
    verdict: &'static str,
    match_rule: Option<String>,
    error_code: Option<String>,
    bytes_sent: u64,
    bytes_recv: u64,
    secret_id: Option<String>,
    method: Option<String>,
    path: Option<String>,
    status: Option<u16>,
    upstream_status: Option<u16>,
    latency_ms: Option<u64>,
}

pub async fn read(call: &Call, query: NetworkQuery) -> Result<Vec<NetworkEvent>> {
    let app = &call.app;
    let entries =
        app.egress.log.read(NetworkQuery { before: call.query("before")?, ..query }).await?;
    let event = |(id, entry): (i64, NetworkEntry)| {
        let request = entry.request.as_ref();
        NetworkEvent {
            id,
            kind: if request.is_some() { "request" } else { "connection" },
            ts: timestamp(entry.at_ms),
            sandbox_name: app
                .registry
                .any_sandbox(&entry.sandbox_id)
                .map(|sandbox| sandbox.record().name),
            sandbox_id: entry.sandbox_id,
            host: entry.host,
            dst_ip: entry.dst_ip.map(|address| address.to_string()),
            dst_port: entry.dst_port,
            verdict: entry.verdict.name(),
            match_rule: entry.match_rule,
            error_code: entry.error_code,
            bytes_sent: entry.bytes_sent,
            bytes_recv: entry.bytes_recv,
            secret_id: request.map(|request| request.secret_id.clone()),
            method: request.map(|request| request.method.clone()),
            path: request.map(|request| request.path.clone()),
            status: request.map(|request| request.status),
            upstream_status: request.and_then(|request| request.upstream_status),
            latency_ms: request.map(|request| request.latency_ms),
        }
    };
    Ok(entries.into_iter().map(event).collect())
}

#[derive(Serialize, ToSchema)]
struct NetworkPage {
    data: Vec<NetworkEvent>,
    /// The `before` of the next page.
    next_cursor: Option<String>,
    has_more: bool,
}

async fn log(call: Call) -> Result<Json<NetworkPage>> {
    let (limit, sandbox_id) = (call.limit(100)?, Some(call.sandbox()?.id.clone()));
    let verdict = call.query_with("verdict", |name| {
        Verdict::ALL.into_iter().find(|known| known.name() == name)
    })?;
    let since_ms = call.query_with("since", instant)?.map(|ms| ms as u64);
    let query =
        NetworkQuery { sandbox_id, verdict, since_ms, limit: limit + 1, ..Default::default() };
    let mut data = read(&call, query).await?;
    let has_more = data.len() > limit;
    data.truncate(limit);
    let next_cursor = data.last().filter(|_| has_more).map(|event| event.id.to_string());
    Ok(Json(NetworkPage { data, next_cursor, has_more }))
}
