//! The audit log.

use std::collections::HashMap;

use axum::Json;
use serde::Serialize;
use simmer_store::{AuditEntry, AuditQuery};
use utoipa::ToSchema;

use crate::call::{Call, instant, timestamp};
use crate::error::Result;
use crate::table::{Table, Who};

const EVERY_TEAM: &str = "*";

pub fn routes(table: &mut Table) {
    table
        .add("GET /audit", Who::Key, "Read the audit log", read)
        .query(&["target", "action", "actor", "since", "until", "team_id", "before", "limit"])
        .gives_list::<Entry>("200");
}

#[derive(Serialize, ToSchema)]
#[schema(as = AuditEntry)]
struct Entry {
    id: i64,
    at: String,
    team_id: String,
    /// A key's id, `token` or `gateway`.
    actor: String,
    /// The name of that key.
    actor_name: Option<String>,
    action: String,
    target: Option<String>,
    /// The sandbox that the target was.
    sandbox_id: Option<String>,
    /// Its tenant's key at the time, or else its name.
    sandbox_name: Option<String>,
    status: i32,
    request_id: Option<String>,
}

async fn read(call: Call) -> Result<Json<Vec<Entry>>> {
    let query = AuditQuery {
        team_id: Some(call.team_in_query()?).filter(|id| id != EVERY_TEAM),
        target: call.query("target")?,
        action: call.query("action")?,
        actor: call.query("actor")?,
        since_ms: call.query_with("since", instant)?,
        until_ms: call.query_with("until", instant)?,
        before: call.query("before")?,
        limit: call.limit(100)?,
    };
    let entries = call.app.audit.read(query).await?;
    let names: HashMap<_, _> =
        call.app.access.keys().into_iter().map(|it| (it.id, it.name)).collect();
    let show = |entry| {
        let AuditEntry { id, at_ms, team_id, actor, action, target, status, request_id, sandbox } =
            entry;
        let (sandbox_id, name) = sandbox.map(|it| (it.id, it.tenant.or(it.name))).unzip();
        let (at, actor_name) = (timestamp(at_ms as u64), names.get(&actor).cloned());
        let sandbox_name = name.flatten();
        Entry {
            id,
            at,
            team_id,
            actor,
            actor_name,
            action,
            target,
            sandbox_id,
            sandbox_name,
            status,
            request_id,
        }
    };
    Ok(Json(entries.into_iter().map(show).collect()))
}
