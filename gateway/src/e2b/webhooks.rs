//! Webhooks that get events in E2B's shape.

use axum::Json;
use axum::http::StatusCode;
use base64::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use simmer_common::{Error, new_id};
use simmer_sandboxes::{Foreign, Receiver, Webhook};
use simmer_store::Event;

use super::events::{describe, kinds};
use crate::call::{Call, check_key, timestamp};
use crate::error::{Result, require};
use crate::routes::{Created, created};
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table.add("POST /e2b/events/webhooks", Who::Key, "", create);
    table.add("GET /e2b/events/webhooks", Who::Key, "", list);
    table.add("GET /e2b/events/webhooks/{id}", Who::Key, "", get);
    table.add("PATCH /e2b/events/webhooks/{id}", Who::Key, "", patch);
    table.add("DELETE /e2b/events/webhooks/{id}", Who::Key, "", delete);
}

/// E2B's signature is a plain hash of the secret and the body.
pub fn translate_event(
    webhook_id: &str,
    secret: &[u8],
    event: &Event,
) -> (String, Vec<(&'static str, String)>) {
    let body = describe(event, true).to_string();
    let signature = BASE64_STANDARD_NO_PAD
        .encode(Sha256::new_with_prefix(secret).chain_update(&body).finalize());
    let headers = vec![
        ("e2b-webhook-id", webhook_id.into()),
        ("e2b-delivery-id", new_id()),
        ("e2b-signature-version", "v1".into()),
        ("e2b-signature", signature),
    ];
    (body, headers)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Settings {
    name: Option<String>,
    url: Option<String>,
    enabled: Option<bool>,
    events: Option<Vec<String>>,
    signature_secret: Option<String>,
}

impl Settings {
    /// Also gives our types of event.
    fn over(self, old: Receiver) -> Result<(Receiver, Vec<String>)> {
        self.name.iter().try_for_each(|name| check_key("name", name))?;
        self.signature_secret.iter().try_for_each(|it| check_key("signatureSecret", it))?;
        require(
            self.events.as_ref().is_none_or(|it| it.len() <= 16),
            "events has more than 16 types",
        )?;
        let before = old.foreign.unwrap_or(Foreign {
            name: String::new(),
            is_enabled: true,
            types: Vec::new(),
        });
        let foreign = Foreign {
            name: self.name.unwrap_or(before.name),
            is_enabled: self.enabled.unwrap_or(before.is_enabled),
            types: self.events.unwrap_or(before.types),
        };
        let (kinds, url) = (kinds(&foreign.types)?, self.url.unwrap_or(old.url));
        let secret = self.signature_secret.map_or(old.secret, String::into_bytes);
        Ok((Receiver { url, secret, foreign: Some(foreign), ..old }, kinds))
    }
}

/// Gives `None` for a native one.
fn show(call: &Call, Webhook { id, receiver, .. }: &Webhook) -> Option<Value> {
    let Foreign { name, is_enabled, types } = receiver.foreign.as_ref()?;
    Some(json!({
        "id": id, "teamId": call.owner.team_id, "name": name, "url": receiver.url,
        "enabled": is_enabled, "events": types, "createdAt": timestamp(receiver.created_ms),
    }))
}

async fn find(call: &Call) -> Result<Webhook> {
    let webhook = call.app.webhooks.get(&call.owner.team_id, call.subject()).await?;
    Ok(Some(webhook)
        .filter(|it| it.receiver.foreign.is_some())
        .ok_or_else(|| Error::no_such("webhook", call.subject()))?)
}

async fn create(mut call: Call) -> Result<Created<Option<Value>>> {
    let settings: Settings = call.json().await?;
    require(settings.signature_secret.is_some(), "signatureSecret is missing")?;
    let (receiver, kinds) = settings.over(Receiver::new(String::new()))?;
    let webhook = call.app.webhooks.create(&call.owner.team_id, receiver, kinds).await?;
    Ok(created(webhook.id.clone(), show(&call, &webhook)))
}

async fn list(call: Call) -> Result<Json<Vec<Value>>> {
    Ok(Json(
        call.app
            .webhooks
            .list(&call.owner.team_id)
            .await?
            .iter()
            .filter_map(|it| show(&call, it))
            .collect(),
    ))
}

async fn get(call: Call) -> Result<Json<Option<Value>>> {
    Ok(Json(show(&call, &find(&call).await?)))
}

async fn patch(mut call: Call) -> Result<Json<Option<Value>>> {
    let old = find(&call).await?;
    let (receiver, kinds) = call.json::<Settings>().await?.over(old.receiver)?;
    let webhook =
        call.app.webhooks.put(&call.owner.team_id, Webhook { receiver, kinds, ..old }).await?;
    Ok(Json(show(&call, &webhook)))
}

async fn delete(call: Call) -> Result<StatusCode> {
    call.app.webhooks.delete(&call.owner.team_id, &find(&call).await?.id).await?;
    Ok(StatusCode::OK)
}
