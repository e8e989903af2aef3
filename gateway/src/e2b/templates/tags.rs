//! Tags, and those that a build has announced.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_common::Error;
use tokio::sync::Mutex;

use crate::call::{Call, timestamp};
use crate::e2b::sandboxes::template_name;
use crate::error::Result;
use crate::table::{Table, Who};

/// A team's earlier announcements are forgotten.
const MAX_ANNOUNCED: usize = 64;

pub fn routes(table: &mut Table) {
    table.add("POST /e2b/templates/tags", Who::Key, "", assign);
    table.add("DELETE /e2b/templates/tags", Who::Key, "", remove);
    table.add("GET /e2b/templates/{id}/tags", Who::Key, "", list);
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Change {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

async fn assign(mut call: Call) -> Result<(StatusCode, Json<Value>)> {
    let Change { target, tags } = call.json().await?;
    let tag = call
        .app
        .builder
        .tagger
        .assign(&call.owner.team_id, template_name(&target), tags.clone())
        .await?;
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": tag.build_id}))))
}

async fn remove(mut call: Call) -> Result<StatusCode> {
    let Change { target, tags } = call.json().await?;
    call.app.builder.tagger.remove(&call.owner.team_id, template_name(&target), tags).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn list(call: Call) -> Result<Json<Vec<Value>>> {
    let tags = call.app.templates.tags(&call.owner.team_id, template_name(call.subject()))?;
    let all = tags.iter().map(|(tag, it)| json!({"tag": tag, "buildID": it.build_id, "createdAt": timestamp(it.created_ms)}));
    Ok(Json(all.collect()))
}

fn setting(call: &Call) -> String {
    format!("announced tags of {}", call.owner.team_id)
}

async fn all_announced(call: &Call) -> anyhow::Result<Vec<(String, Vec<String>)>> {
    let stored = call.app.access.store.setting(&setting(call)).await?;
    Ok(serde_json::from_str(stored.as_deref().unwrap_or("[]"))?)
}

pub async fn announce(call: &Call, build_id: &str, tags: &[String]) -> anyhow::Result<()> {
    // Only the lead serves these calls.
    static TURN: Mutex<()> = Mutex::const_new(());
    let (_turn, mut all) = (TURN.lock().await, all_announced(call).await?);
    all.insert(0, (build_id.into(), tags.into()));
    all.truncate(MAX_ANNOUNCED);
    call.app.access.store.set_setting(&setting(call), &serde_json::to_string(&all)?).await
}

pub async fn announced(call: &Call, build_id: &str) -> Result<Vec<String>> {
    let found = all_announced(call).await?.into_iter().find(|(id, _)| id == build_id);
    Ok(found.ok_or_else(|| Error::no_such("build that is yet to start,", build_id))?.1)
}
