//! Teams, keys and the audit log.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_store::{AuditEntry, AuditQuery};
use utoipa::ToSchema;

use super::{Created, created, to_the_end};
use crate::access::{Key, Team};
use crate::call::{Call, check_label, nullable, timestamp};
use crate::error::{ApiError, Result, require};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    let page = &["limit", "offset"];
    table
        .add("POST /teams", Who::Admin, "Create a team", add_team)
        .takes::<AddTeam>()
        .gives::<Team>("201");
    table.add("GET /teams", Who::Admin, "List teams", teams).query(page).gives_list::<Team>("200");
    table
        .add("PATCH /teams/{id}", Who::Admin, "Change a team's quotas", change_team)
        .takes::<Quotas>()
        .gives::<Team>("200");
    table
        .add("POST /keys", Who::Admin, "Create a key", add_key)
        .takes::<AddKey>()
        .gives::<KeyReply>("201");
    table.add("GET /keys", Who::Admin, "List keys", keys).query(page).gives_list::<KeyReply>("200");
    table.add("DELETE /keys/{id}", Who::Admin, "Revoke a key", revoke).gives_nothing("204");
    table
        .add("GET /audit", Who::Key, "Read the audit log", audit)
        .query(&["limit", "before", "target", "team_id"])
        .gives_list::<AuditReply>("200");
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AddTeam {
    name: String,
    max_sandboxes: Option<u32>,
    max_memory_mib: Option<u64>,
    max_disk_mib: Option<u64>,
    requests_per_second: Option<f64>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Quotas {
    #[serde(default, deserialize_with = "nullable")]
    max_sandboxes: Option<Option<u32>>,
    #[serde(default, deserialize_with = "nullable")]
    max_memory_mib: Option<Option<u64>>,
    #[serde(default, deserialize_with = "nullable")]
    max_disk_mib: Option<Option<u64>>,
    #[serde(default, deserialize_with = "nullable")]
    requests_per_second: Option<Option<f64>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AddKey {
    name: Option<String>,
    team_id: Option<String>,
    admin: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Key)]
struct KeyReply {
    id: String,
    name: String,
    team_id: String,
    admin: bool,
    revoked: bool,
    created_at: String,
    /// The key is shown only when it is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

impl From<Key> for KeyReply {
    fn from(Key { id, name, team_id, admin, revoked, created_ms, .. }: Key) -> Self {
        Self { id, name, team_id, admin, revoked, created_at: timestamp(created_ms), key: None }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = AuditEntry)]
struct AuditReply {
    id: i64,
    at: String,
    team_id: String,
    actor: String,
    action: String,
    target: Option<String>,
    status: i32,
    request_id: Option<String>,
}

impl From<AuditEntry> for AuditReply {
    fn from(
        AuditEntry { id, at_ms, team_id, actor, action, target, status, request_id }: AuditEntry,
    ) -> Self {
        Self { id, at: timestamp(at_ms as u64), team_id, actor, action, target, status, request_id }
    }
}

fn check_rate(rate: Option<f64>) -> Result<()> {
    require(rate.is_none_or(|rate| rate > 0.0), "requests_per_second must be above 0")
}

async fn add_team(mut call: Call) -> Result<Created<Team>> {
    let AddTeam { name, max_sandboxes, max_memory_mib, max_disk_mib, requests_per_second } =
        call.json().await?;
    require(!name.is_empty(), "name is empty")?;
    check_label("name", Some(&name))?;
    check_rate(requests_per_second)?;
    let team = Team {
        id: uuid::Uuid::new_v4().to_string(),
        name,
        max_sandboxes,
        max_memory_mib,
        max_disk_mib,
        requests_per_second,
    };
    let team = to_the_end(async move { call.app.access.add_team(team).await }).await?;
    Ok(created(team.id.clone(), team))
}

async fn teams(call: Call) -> Result<Json<Vec<Team>>> {
    call.page(call.app.access.teams()).map(Json)
}

async fn change_team(mut call: Call) -> Result<Json<Team>> {
    let quotas: Quotas = call.json().await?;
    check_rate(quotas.requests_per_second.flatten())?;
    let change = move |team: &mut Team| {
        team.max_sandboxes = quotas.max_sandboxes.unwrap_or(team.max_sandboxes);
        team.max_memory_mib = quotas.max_memory_mib.unwrap_or(team.max_memory_mib);
        team.max_disk_mib = quotas.max_disk_mib.unwrap_or(team.max_disk_mib);
        team.requests_per_second = quotas.requests_per_second.unwrap_or(team.requests_per_second);
    };
    to_the_end(async move { call.app.access.change_team(&call.params[0], change).await })
        .await
        .map(Json)
}

async fn add_key(mut call: Call) -> Result<Created<KeyReply>> {
    let AddKey { name, team_id, admin } = call.json().await?;
    check_label("name", name.as_deref())?;
    let (team_id, name) = (team_id.unwrap_or(call.owner.team_id), name.unwrap_or_default());
    let (key, secret) =
        to_the_end(
            async move { call.app.access.add_key(team_id, name, admin.unwrap_or(false)).await },
        )
        .await?;
    Ok(created(key.id.clone(), KeyReply { key: Some(secret), ..key.into() }))
}

async fn keys(call: Call) -> Result<Json<Vec<KeyReply>>> {
    call.page(call.app.access.keys()).map(Json)
}

async fn revoke(call: Call) -> Result<StatusCode> {
    to_the_end(async move { call.app.access.revoke_key(&call.params[0]).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn audit(call: Call) -> Result<Json<Vec<AuditReply>>> {
    let team_id = call.query("team_id")?.unwrap_or_else(|| call.team_id());
    if team_id != call.owner.team_id && !call.is_admin {
        return Err(ApiError::forbidden());
    }
    let query = AuditQuery {
        team_id,
        target: call.query("target")?,
        before: call.query("before")?,
        limit: call.limit(100)?,
    };
    Ok(Json(call.app.audit.read(query).await?.into_iter().map(Into::into).collect()))
}
