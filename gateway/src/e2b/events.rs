//! Lifecycle events.

use axum::Json;
use serde_json::{Value, json};
use simmer_snapshotter::SYSTEM_PREFIX;
use simmer_store::{Event, EventQuery};

use crate::call::{Call, timestamp};
use crate::error::{ApiError, Result};
use crate::table::{Table, Who};

const TYPE_PREFIX: &str = "sandbox.lifecycle.";
/// Each of E2B's types, with one of ours.
const TYPES: [(&str, &str); 7] = [
    ("created", "sandbox.created"),
    ("updated", "sandbox.resized"),
    ("updated", "sandbox.upgraded"),
    ("paused", "sandbox.paused"),
    ("resumed", "sandbox.resumed"),
    ("checkpointed", "sandbox.snapshotted"),
    ("killed", "sandbox.deleted"),
];

pub fn routes(table: &mut Table) {
    for line in ["GET /e2b/events/sandboxes", "GET /e2b/events/sandboxes/{id}"] {
        table.add(line, Who::Key, "", list).query(&["offset", "limit", "orderAsc", "types"]);
    }
}

/// Gives our types for these of E2B's. No types stand for all.
pub fn kinds(types: &[String]) -> Result<Vec<String>> {
    let is = |name: &String, theirs| name.strip_prefix(TYPE_PREFIX) == Some(theirs);
    if let Some(name) = types.iter().find(|name| !TYPES.iter().any(|it| is(name, it.0))) {
        return Err(ApiError::bad_request(format!("{name:?} is no type of event")));
    }
    let wanted =
        TYPES.iter().filter(|it| types.is_empty() || types.iter().any(|name| is(name, it.0)));
    Ok(wanted.map(|it| it.1.into()).collect())
}

/// A delivery spells its keys in snake case, and a list in camel case.
pub fn describe(event: &Event, is_delivery: bool) -> Value {
    let Event { id, at_ms, team_id, kind, sandbox_id, data, .. } = event;
    let name = TYPES.iter().find(|it| it.1 == kind).map_or("updated", |it| it.0);
    let (sandbox, mut details) = (&data["sandbox"], json!({}));
    let started_ms = sandbox["started_ms"].as_i64();
    if let Some(started_ms) = started_ms {
        details["sandbox_metadata"] = sandbox["metadata"].clone();
        // The pause has told of a paused sandbox's last run.
        if name == "paused" || data["was_paused"] == false {
            details["execution"] = json!({
                "started_at": timestamp(started_ms as u64), "execution_time": at_ms - started_ms,
                "vcpu_count": sandbox["vcpu"], "memory_mb": sandbox["memory_mib"],
            });
        }
    }
    let text = |field: &str| sandbox[field].as_str().or(data[field].as_str()).unwrap_or_default();
    let mut shown = json!({"version": "v2", "id": id, "type": format!("{TYPE_PREFIX}{name}"), "timestamp": timestamp(*at_ms as u64)});
    for (snake, camel, value) in [
        ("event_data", "eventData", details),
        ("sandbox_id", "sandboxId", json!(sandbox_id)),
        (
            "sandbox_execution_id",
            "sandboxExecutionId",
            json!(format!("{sandbox_id}-{}", started_ms.unwrap_or(0))),
        ),
        (
            "sandbox_template_id",
            "sandboxTemplateId",
            json!(text("template").trim_start_matches(SYSTEM_PREFIX)),
        ),
        ("sandbox_build_id", "sandboxBuildId", json!(text("version"))),
        ("sandbox_team_id", "sandboxTeamId", json!(team_id)),
    ] {
        shown[if is_delivery { snake } else { camel }] = value;
    }
    shown
}

async fn list(call: Call) -> Result<Json<Vec<Value>>> {
    let types = call.query.iter().filter(|(name, _)| name == "types");
    let query = EventQuery {
        team_id: call.team_id(),
        sandbox_id: call.params.first().cloned(),
        kinds: kinds(&types.map(|(_, it)| it.clone()).collect::<Vec<_>>())?,
        oldest_first: call.query("orderAsc")? == Some(true),
        offset: call.offset()?,
        limit: call.limit(10)?,
        ..EventQuery::default()
    };
    call.app.registry.store_events(&query.team_id).await;
    Ok(Json(call.app.webhooks.events(&query).await?.iter().map(|it| describe(it, false)).collect()))
}
