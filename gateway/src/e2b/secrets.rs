//! Secrets, which name no hosts and are used by header rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use simmer_egress::secrets::{Record, Secret};

use super::info::{Page, page};
use crate::call::{Call, timestamp};
use crate::error::{Result, require};
use crate::routes::{Created, created, to_the_end};
use crate::table::{Table, Who};

const ID_PREFIX: &str = "sec_";

pub fn routes(table: &mut Table) {
    table.add("POST /e2b/secrets", Who::Key, "", create);
    table.add("GET /e2b/secrets", Who::Key, "", list).query(&["limit", "nextToken"]);
    table.add("GET /e2b/secrets/{name}", Who::Key, "", get).query(&["includePlaceholder"]);
    table.add("POST /e2b/secrets/{name}", Who::Key, "", update);
    table.add("DELETE /e2b/secrets/{name}", Who::Key, "", delete);
}

type Metadata = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NewSecret {
    name: String,
    value: String,
    metadata: Option<Metadata>,
    randomized_placeholder: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Update {
    value: String,
    metadata: Option<Metadata>,
}

fn check_metadata(metadata: &Metadata) -> Result<()> {
    let bytes: usize = metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    require(metadata.len() <= 32 && bytes <= 8 << 10, "metadata may have 32 entries, and 8 KiB")
}

fn describe(secret: &Secret, with_placeholder: bool) -> Value {
    let Record { id, name, rotations, metadata, created_ms, updated_ms, alias, .. } =
        &secret.record;
    let mut reply = json!({
        "secretID": format!("{ID_PREFIX}{id}"), "name": name, "currentVersion": rotations + 1,
        "metadata": metadata, "randomizedPlaceholder": alias.is_some(),
        "createdAt": timestamp(*created_ms), "updatedAt": timestamp(*updated_ms),
    });
    if with_placeholder {
        reply["placeholder"] =
            json!(format!("${{e2b.secrets.{}}}", alias.as_ref().unwrap_or(name)));
    }
    reply
}

/// Takes an id, or a name in any case.
fn find(call: &Call) -> Result<Arc<Secret>> {
    let (vault, team_id, name) = (&call.app.egress.vault, &call.owner.team_id, call.subject());
    let by_id = name.strip_prefix(ID_PREFIX).and_then(|id| vault.by_id(id));
    let name = by_id
        .as_ref()
        .filter(|it| it.record.team_id == *team_id)
        .map_or(name, |it| &it.record.name);
    Ok(vault.get(team_id, name).or_else(|_| vault.get(team_id, &name.to_lowercase()))?)
}

async fn create(mut call: Call) -> Result<Created<Value>> {
    let NewSecret { name, value, metadata, randomized_placeholder } = call.json().await?;
    metadata.iter().try_for_each(check_metadata)?;
    let create = async move {
        let (metadata, has_alias) =
            (metadata.unwrap_or_default(), randomized_placeholder == Some(true));
        call.app
            .egress
            .vault
            .create_for_rules(&call.owner.team_id, name.to_lowercase(), &value, metadata, has_alias)
            .await
    };
    let secret = to_the_end(create).await?;
    Ok(created(secret.record.name.clone(), describe(&secret, true)))
}

async fn list(call: Call) -> Result<Page<Value>> {
    let all = call.app.egress.vault.list(&call.owner.team_id);
    page(&call, all, true, |it| (0, &it.record.name), |it| describe(it, false))
}

async fn get(call: Call) -> Result<Json<Value>> {
    Ok(Json(describe(&*find(&call)?, call.query("includePlaceholder")? != Some(false))))
}

async fn update(mut call: Call) -> Result<Json<Value>> {
    let (secret, Update { value, metadata }) = (find(&call)?, call.json().await?);
    metadata.iter().try_for_each(check_metadata)?;
    let update = async move {
        call.app
            .egress
            .vault
            .set_value(&call.owner.team_id, &secret.record.name, &value, metadata)
            .await
    };
    Ok(Json(describe(&*to_the_end(update).await?, false)))
}

async fn delete(call: Call) -> Result<StatusCode> {
    let secret = find(&call)?;
    to_the_end(async move {
        call.app.egress.vault.delete(&call.owner.team_id, &secret.record.name).await
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}
