//! Events, and the webhooks that are sent them.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use simmer_egress::outbox::show_secret;
use simmer_sandboxes::{Receiver, Webhook, event_json};
use simmer_store::EventQuery;
use utoipa::ToSchema;

use super::{Created, created};
use crate::call::{Call, timestamp};
use crate::error::Result;
use crate::table::{Table, Who};

pub fn routes(table: &mut Table) {
    table
        .add("GET /events", Who::Key, "List what has happened to sandboxes", events)
        .query(&["type", "tenant", "sandbox_id", "team_id", "limit", "offset"])
        .gives_list::<Event>("200");
    table
        .add("POST /webhooks", Who::Key, "Have events sent to a URL", create)
        .takes::<NewWebhook>()
        .gives::<WebhookReply>("201");
    table.add("GET /webhooks", Who::Key, "List webhooks", list).gives_list::<WebhookReply>("200");
    table.add("GET /webhooks/{id}", Who::Key, "Get a webhook", get).gives::<WebhookReply>("200");
    table.add("DELETE /webhooks/{id}", Who::Key, "Delete a webhook", delete).gives_nothing("204");
}

/// This is also the body of a delivery.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes what `event_json` gives")]
struct Event {
    id: String,
    at: String,
    r#type: String,
    sandbox_id: String,
    tenant: Option<String>,
    data: Value,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"url": "https://hooks.example.com/simmer", "events": ["sandbox.paused"]}))]
struct NewWebhook {
    /// An HTTP or HTTPS URL of up to 2,048 bytes, which is not at a closed address.
    url: String,
    /// The types of event to send, such as `sandbox.paused`. The default is all.
    events: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Webhook)]
struct WebhookReply {
    id: String,
    url: String,
    /// It gets every type if this is empty.
    events: Vec<String>,
    created_at: String,
    /// The events that it has yet to take.
    pending: i64,
    /// Why the last delivery failed, if it did.
    last_error: Option<String>,
    /// The key that signs its deliveries. It is shown only when the webhook is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
}

impl From<Webhook> for WebhookReply {
    fn from(Webhook { id, receiver, kinds, pending, last_error }: Webhook) -> Self {
        let created_at = timestamp(receiver.created_ms);
        Self { id, url: receiver.url, events: kinds, created_at, pending, last_error, secret: None }
    }
}

async fn events(call: Call) -> Result<Json<Vec<Value>>> {
    let kinds = call.query::<String>("type")?.unwrap_or_default();
    let query = EventQuery {
        team_id: call.team_in_query()?,
        sandbox_id: call.query("sandbox_id")?,
        tenant: call.query("tenant")?,
        kinds: kinds.split_terminator(',').take(64).map(String::from).collect(),
        offset: call.offset()?,
        limit: call.limit(100)?,
        ..EventQuery::default()
    };
    call.app.registry.store_events(&query.team_id).await;
    Ok(Json(call.app.webhooks.events(&query).await?.iter().map(event_json).collect()))
}

async fn create(mut call: Call) -> Result<Created<WebhookReply>> {
    let NewWebhook { url, events } = call.json().await?;
    let webhook = call
        .app
        .webhooks
        .create(&call.owner.team_id, Receiver::new(url), events.unwrap_or_default())
        .await?;
    let secret = Some(show_secret(&webhook.receiver.secret));
    Ok(created(webhook.id.clone(), WebhookReply { secret, ..webhook.into() }))
}

async fn list(call: Call) -> Result<Json<Vec<WebhookReply>>> {
    call.page(call.app.webhooks.list(&call.owner.team_id).await?).map(Json)
}

async fn get(call: Call) -> Result<Json<WebhookReply>> {
    Ok(Json(call.app.webhooks.get(&call.owner.team_id, call.subject()).await?.into()))
}

async fn delete(call: Call) -> Result<StatusCode> {
    call.app.webhooks.delete(&call.owner.team_id, call.subject()).await?;
    Ok(StatusCode::NO_CONTENT)
}
