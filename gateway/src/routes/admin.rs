//! Teams and keys.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Created, created, to_the_end};
use crate::access::{Key, Team};
use crate::call::{Call, check_label, nullable, timestamp};
use crate::error::{Result, require};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    let page = &["limit", "offset"];
    table
        .add("POST /teams", Who::Admin, "Create a team", add_team)
        .takes::<AddTeam>()
        .gives::<Team>("201");
    table.add("GET /teams", Who::Admin, "List teams", teams).query(page).gives_list::<Team>("200");
    table
        .add("PATCH /teams/{id}", Who::Admin, "Change a team's name or quotas", change_team)
        .takes::<ChangeTeam>()
        .gives::<Team>("200");
    table
        .add("DELETE /teams/{id}", Who::Admin, "Delete a team that has no data", delete_team)
        .gives_nothing("204");
    table
        .add("POST /keys", Who::Admin, "Create a key", add_key)
        .takes::<AddKey>()
        .gives::<KeyReply>("201");
    table.add("GET /keys", Who::Admin, "List keys", keys).query(page).gives_list::<KeyReply>("200");
    table.add("DELETE /keys/{id}", Who::Admin, "Revoke a key", revoke).gives_nothing("204");
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "research", "max_sandboxes": 50}))]
struct AddTeam {
    /// Up to 64 characters, and no other team's.
    name: String,
    /// The most lasting sandboxes, paused or not, and `/run` calls in progress. The default is no limit.
    max_sandboxes: Option<u32>,
    /// The most that the `memory_mib` of those may sum to. The default is no limit.
    max_memory_mib: Option<u64>,
    /// The most that its disks, workspaces, snapshots and versions may sum to. The default is no limit.
    max_disk_mib: Option<u64>,
    /// The rate of its calls, above 0. The default is no limit.
    requests_per_second: Option<f64>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"max_sandboxes": 100}))]
struct ChangeTeam {
    /// Up to 64 characters, and no other team's.
    name: Option<String>,
    /// The most lasting sandboxes, paused or not, and `/run` calls in progress. Null lifts it.
    #[serde(default, deserialize_with = "nullable")]
    max_sandboxes: Option<Option<u32>>,
    /// The most that the `memory_mib` of those may sum to. Null lifts it.
    #[serde(default, deserialize_with = "nullable")]
    max_memory_mib: Option<Option<u64>>,
    /// The most that its disks, workspaces, snapshots and versions may sum to. Null lifts it.
    #[serde(default, deserialize_with = "nullable")]
    max_disk_mib: Option<Option<u64>>,
    /// The rate of its calls, above 0. Null lifts it.
    #[serde(default, deserialize_with = "nullable")]
    requests_per_second: Option<Option<f64>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "backend"}))]
struct AddKey {
    /// Up to 64 characters, for the audit log. The default is empty.
    name: Option<String>,
    /// The team that it acts for. The default is your own.
    team_id: Option<String>,
    /// Whether it may manage teams, keys, pools and hosts. The default is false.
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

fn check_name(name: &str) -> Result<()> {
    require(!name.trim().is_empty(), "name is empty")?;
    check_label("name", Some(name))
}

fn check_rate(rate: Option<f64>) -> Result<()> {
    require(rate.is_none_or(|rate| rate > 0.0), "requests_per_second must be above 0")
}

async fn add_team(mut call: Call) -> Result<Created<Team>> {
    let AddTeam { name, max_sandboxes, max_memory_mib, max_disk_mib, requests_per_second } =
        call.json().await?;
    check_name(&name)?;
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
    let given: ChangeTeam = call.json().await?;
    given.name.as_deref().map(check_name).transpose()?;
    check_rate(given.requests_per_second.flatten())?;
    let change = move |team: &mut Team| {
        team.name = given.name.unwrap_or_else(|| team.name.clone());
        team.max_sandboxes = given.max_sandboxes.unwrap_or(team.max_sandboxes);
        team.max_memory_mib = given.max_memory_mib.unwrap_or(team.max_memory_mib);
        team.max_disk_mib = given.max_disk_mib.unwrap_or(team.max_disk_mib);
        team.requests_per_second = given.requests_per_second.unwrap_or(team.requests_per_second);
    };
    to_the_end(async move { call.app.access.change_team(&call.params[0], change).await })
        .await
        .map(Json)
}

async fn delete_team(call: Call) -> Result<StatusCode> {
    to_the_end(crate::ops::delete_team(call)).await?;
    Ok(StatusCode::NO_CONTENT)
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
