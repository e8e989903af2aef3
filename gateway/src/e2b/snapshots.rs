//! Snapshots, which the SDKs use and delete as templates, and forks.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_pool::{Changes, Error, LeaseChange, Snapshot};

use super::info::{Page, opened, page};
use super::refuse;
use super::sandboxes::{check_timeout, template_name};
use crate::call::{Call, check_label};
use crate::error::{Result, require};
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

/// By id, or the newest of that name.
pub fn find(call: &Call, name: &str) -> Option<Snapshot> {
    let all = call.app.engine.snapshots(&call.owner.team_id, None);
    all.into_iter().find(|snapshot| is_called(snapshot, name))
}

fn describe(snapshot: &Snapshot) -> Value {
    json!({"snapshotID": snapshot.id, "names": snapshot.name.as_slice()})
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Take {
    name: Option<String>,
    memory: Option<bool>,
}

async fn take(mut call: Call) -> Result<Created<Value>> {
    let (sandbox, Take { name, memory }) = (call.sandbox()?, call.json().await?);
    let name = name.as_deref().map(template_name);
    check_label("name", name)?;
    let engine = &call.app.engine;
    if name.is_some_and(|name| engine.template(&call.owner.team_id, name).is_ok()) {
        return Err(Error::Conflict("a template has this name".into()).into());
    }
    let saves_memory = engine.backend().saves_memory();
    refuse(memory == Some(true) && !saves_memory, "a snapshot with memory, on this backend")?;
    refuse(memory == Some(false) && saves_memory, "a snapshot without memory, on this backend")?;
    let snapshot = engine.take_snapshot(&call.owner, &sandbox, name.map(Into::into), None).await?;
    Ok(created(snapshot.id.clone(), describe(&snapshot)))
}

async fn list(call: Call) -> Result<Page> {
    let (sandbox, name) = (call.query::<String>("sandboxID")?, call.query::<String>("name")?);
    let mut all = call.app.engine.snapshots(&call.owner.team_id, sandbox.as_deref());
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

async fn fork(mut call: Call) -> Result<(StatusCode, Json<Vec<Value>>)> {
    let (parent, Fork { count, timeout }) = (call.sandbox()?, call.json().await?);
    let (count, lease) = (count.unwrap_or(1), Some(LeaseChange::EndIn(check_timeout(timeout)?)));
    require((1..=32).contains(&count), "count must be 1 to 32")?;
    let other_ports_private = parent.view().record.ports.others.map(|port| port.is_private);
    let changes = Changes { lease, other_ports_private, ..Changes::default() };
    let forks = call.app.engine.fork(&call.owner, &parent, count, changes, call.arrived).await?;
    let replies = forks.iter().map(|fork| json!({"sandbox": opened(&call, &fork.sandbox)}));
    Ok((StatusCode::CREATED, Json(replies.collect())))
}
