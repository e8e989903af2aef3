//! Secrets, and binding them to sandboxes' variables.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use simmer_common::Error;
use simmer_egress::secrets::{Auth, Binding, Kind, NewSecret, Secret, Vault, providers};
use simmer_egress::{Domain, Rules};
use simmer_sandboxes::{Changes, Query, View};
use simmer_store::NetworkQuery;
use utoipa::ToSchema;

use super::network::{self, NetworkEvent};
use super::{Created, LASTING, created, to_the_end};
use crate::App;
use crate::call::{Call, timestamp};
use crate::egress::bind;
use crate::error::{ApiError, Result};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("POST /secrets", Who::Key, "Create a secret", create)
        .takes::<CreateSecret>()
        .gives::<SecretReply>("201");
    table.add("GET /secrets", Who::Key, "List secrets", list).gives_list::<SecretReply>("200");
    table.add("GET /secrets/{name}", Who::Key, "Get a secret", get).gives::<SecretReply>("200");
    table
        .add("PATCH /secrets/{name}", Who::Key, "Replace its value", rotate)
        .takes::<NewValue>()
        .gives::<SecretReply>("200");
    table.add("DELETE /secrets/{name}", Who::Key, "Delete a secret", delete).gives_nothing("204");
    table
        .add("GET /secrets/{name}/audit", Who::Key, "List a secret's uses", audit)
        .query(&["limit", "before", "status"])
        .gives_list::<NetworkEvent>("200");
    table
        .add("GET /secrets/{name}/sandboxes", Who::Key, "List where it is bound", holders)
        .gives_list::<Holder>("200");
    table
        .add("GET /providers", Who::Key, "List presets for secrets", presets)
        .gives_list::<Provider>("200");
    table
        .add(
            "POST /secrets-key/rotate",
            Who::Admin,
            "Encrypt every secret with a new key",
            rotate_key,
        )
        .gives::<Rotated>("200");
    for prefix in LASTING {
        table
            .add(&format!("POST {prefix}/secrets"), Who::Key, "Bind a secret", attach)
            .takes::<Attach>()
            .gives::<BindingReply>("201");
        table
            .add(
                &format!("DELETE {prefix}/secrets/{{env_key}}"),
                Who::Key,
                "Unbind a secret",
                detach,
            )
            .gives_nothing("204");
    }
}

fn vault(call: &Call) -> &Vault {
    &call.app.egress.vault
}

fn secret(call: &Call) -> Result<Arc<Secret>> {
    Ok(vault(call).get(&call.owner.team_id, call.subject())?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"name": "example", "value": "s3cret", "hosts": ["api.example.com"], "auth": {"type": "bearer"}}))]
struct CreateSecret {
    /// Up to 128 characters. A team may have 1,000 secrets.
    name: String,
    /// 1 to 8,192 bytes that fit a header. It is never returned.
    value: String,
    /// A preset from `GET /providers`, in place of `hosts` and `auth`.
    provider: Option<String>,
    /// Up to 64 domains or `*.` domains. The value is sent to no other.
    #[schema(value_type = Option<Vec<String>>)]
    hosts: Option<Vec<Domain>>,
    /// How the value goes into a request.
    auth: Option<Auth>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"value": "n3w-s3cret"}))]
struct NewValue {
    /// 1 to 8,192 bytes that fit a header.
    value: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"env_key": "API_TOKEN", "secret_name": "example"}))]
struct Attach {
    /// The variable in which new processes get a stand-in for the value.
    env_key: String,
    /// The secret's name. A sandbox may have 32.
    secret_name: String,
}

#[derive(Serialize, ToSchema)]
struct Usage {
    auth_type: Kind,
    auth_config: Auth,
    #[schema(value_type = Vec<String>)]
    hosts: Vec<Domain>,
}

impl Usage {
    fn new(auth: &Auth, hosts: &[Domain]) -> Self {
        Self { auth_type: auth.kind(), auth_config: auth.clone(), hosts: hosts.into() }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Secret)]
struct SecretReply {
    id: String,
    name: String,
    provider_shortcut: Option<String>,
    #[serde(flatten)]
    usage: Usage,
    created_at: String,
    updated_at: String,
    last_used_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Provider {
    name: &'static str,
    display: &'static str,
    #[serde(flatten)]
    usage: Usage,
    token_shape: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = SecretBinding)]
pub struct BindingReply {
    env_key: String,
    secret_name: String,
    /// The secret has been deleted.
    revoked: bool,
}

impl BindingReply {
    pub fn all(app: &App, rules: &Rules) -> Vec<Self> {
        let reply = |(variable, bound): (&String, &Binding)| Self {
            env_key: variable.clone(),
            secret_name: bound.secret_name.clone(),
            revoked: app.egress.vault.by_id(&bound.secret_id).is_none(),
        };
        rules.secrets.iter().map(reply).collect()
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = SecretHolder)]
struct Holder {
    sandbox_id: String,
    sandbox_name: String,
    env_key: String,
    status: &'static str,
}

#[derive(Serialize, ToSchema)]
struct Rotated {
    secrets: usize,
}

async fn describe(call: &Call, secret: &Secret) -> Result<SecretReply> {
    let record = secret.record.clone();
    let last = NetworkQuery { secret_id: Some(record.id.clone()), limit: 1, ..Default::default() };
    let last = call.app.egress.log.read(last).await?;
    Ok(SecretReply {
        usage: Usage::new(&record.auth, &record.hosts),
        id: record.id,
        name: record.name,
        provider_shortcut: record.provider,
        created_at: timestamp(record.created_ms),
        updated_at: timestamp(record.updated_ms),
        last_used_at: last.first().map(|(_, entry)| timestamp(entry.at_ms)),
    })
}

async fn create(mut call: Call) -> Result<Created<SecretReply>> {
    let CreateSecret { name, value, provider, hosts, auth } = call.json().await?;
    let new = NewSecret { name: name.clone(), value, provider, hosts, auth };
    to_the_end::<_, ApiError>(async move {
        let secret = vault(&call).create(&call.owner.team_id, new).await?;
        Ok(created(name, describe(&call, &secret).await?))
    })
    .await
}

async fn list(call: Call) -> Result<Json<Vec<SecretReply>>> {
    let mut replies = Vec::new();
    for secret in vault(&call).list(&call.owner.team_id) {
        replies.push(describe(&call, &secret).await?);
    }
    Ok(Json(replies))
}

async fn get(call: Call) -> Result<Json<SecretReply>> {
    describe(&call, &*secret(&call)?).await.map(Json)
}

async fn rotate(mut call: Call) -> Result<Json<SecretReply>> {
    let NewValue { value } = call.json().await?;
    to_the_end::<_, ApiError>(async move {
        let secret =
            vault(&call).set_value(&call.owner.team_id, call.subject(), &value, None).await?;
        describe(&call, &secret).await.map(Json)
    })
    .await
}

async fn delete(call: Call) -> Result<StatusCode> {
    to_the_end::<_, ApiError>(async move {
        vault(&call).delete(&call.owner.team_id, call.subject()).await?;
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

async fn rotate_key(call: Call) -> Result<Json<Rotated>> {
    to_the_end::<_, ApiError>(async move {
        let vault = &call.app.egress.vault;
        let secrets = match call.app.cluster.as_ref().map(|cluster| &cluster.keyring) {
            None => vault.rotate_key(|_| async { Ok(()) }).await?,
            Some(Some(keyring)) => keyring.rotate(vault).await?,
            Some(None) => {
                return Err(Error::Conflict(
                    "with egress.key_file set, a cluster cannot pass a new key on".into(),
                )
                .into());
            }
        };
        Ok(Json(Rotated { secrets }))
    })
    .await
}

async fn audit(call: Call) -> Result<Json<Vec<NetworkEvent>>> {
    let status = call.query_with("status", |class| match class.as_bytes() {
        [digit @ b'2'..=b'5', b'x', b'x'] => {
            let first = u16::from(digit - b'0') * 100;
            Some(first..=first + 99)
        }
        b"errors" => Some(400..=599),
        _ => None,
    })?;
    let (secret_id, limit) = (Some(secret(&call)?.record.id.clone()), call.limit(100)?);
    network::read(&call, NetworkQuery { secret_id, status, limit, ..Default::default() })
        .await
        .map(Json)
}

async fn holders(call: Call) -> Result<Json<Vec<Holder>>> {
    let (id, mut holders) = (secret(&call)?.record.id.clone(), Vec::new());
    let query = Query { secret_id: Some(&id), oldest_first: true, ..Query::default() };
    for found in call.app.directory.sandboxes(&call.owner.team_id, &query).await? {
        let View { record, status, .. } = found.view();
        for (env_key, _) in record.network.secrets.into_iter().filter(|(_, it)| it.secret_id == id)
        {
            let (sandbox_id, sandbox_name) = (record.id.clone(), record.name.clone());
            holders.push(Holder { sandbox_id, sandbox_name, status: status.name(), env_key });
        }
    }
    Ok(Json(holders))
}

async fn presets(_: Call) -> Result<Json<Vec<Provider>>> {
    let replies = providers().iter().map(|preset| Provider {
        name: preset.name,
        display: preset.display,
        usage: Usage::new(&preset.auth, &preset.hosts),
        token_shape: format!("{}...", preset.prefix),
    });
    Ok(Json(replies.collect()))
}

async fn attach(mut call: Call) -> Result<(StatusCode, Json<BindingReply>)> {
    let (sandbox, Attach { env_key, secret_name }) = (call.sandbox()?, call.json().await?);
    let binding = bind(&call, &[(env_key.clone(), secret_name.clone())].into())?.remove(&env_key);
    let changes = Changes { secret: Some((env_key.clone(), binding)), ..Changes::default() };
    sandbox.update(changes).await?;
    Ok((StatusCode::CREATED, Json(BindingReply { env_key, secret_name, revoked: false })))
}

async fn detach(call: Call) -> Result<StatusCode> {
    let (sandbox, variable) = (call.sandbox()?, call.params[1].clone());
    if !sandbox.record().network.secrets.contains_key(&variable) {
        return Err(Error::no_such("secret bound to", &variable).into());
    }
    sandbox.update(Changes { secret: Some((variable, None)), ..Changes::default() }).await?;
    Ok(StatusCode::NO_CONTENT)
}
