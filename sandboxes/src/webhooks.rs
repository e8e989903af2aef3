//! Telling teams' own servers about events.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use simmer_common::{Error, Result, new_id};
use simmer_egress::Egress;
use simmer_egress::outbox::{Message, Outbox, check_receiver};
use simmer_egress::secrets::Variables;
use simmer_store::{Delivery, Event, EventQuery, Store, WebhookRow};

use crate::clock::unix_ms;
use crate::record::EventKind;

const MAX_WEBHOOKS: usize = 16;
/// No event has this type, and a webhook that is turned off asks for it alone.
const NO_KIND: &str = "none";
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

#[derive(Clone, Serialize, Deserialize)]
pub struct Receiver {
    pub url: String,
    pub secret: Vec<u8>,
    pub created_ms: u64,
    #[serde(default)]
    pub foreign: Option<Foreign>,
}

/// What a receiver has that was made in another dialect, and gets events in that.
#[derive(Clone, Serialize, Deserialize)]
pub struct Foreign {
    pub name: String,
    pub is_enabled: bool,
    /// The types of event, as that dialect names them.
    pub types: Vec<String>,
}

/// Gives the body and the headers for a foreign receiver, from its id, its secret and the event.
pub type Translate = fn(&str, &[u8], &Event) -> (String, Vec<(&'static str, String)>);

pub struct Webhook {
    pub id: String,
    pub receiver: Receiver,
    /// It gets every type if this is empty.
    pub kinds: Vec<String>,
    pub pending: i64,
    pub last_error: Option<String>,
}

pub struct Webhooks {
    pub(crate) store: Store,
    pub(crate) egress: Arc<Egress>,
    pub(crate) translate: Translate,
}

/// Gives an event as the API and its deliveries show it.
pub fn event_json(Event { id, at_ms, kind, sandbox_id, tenant, data, .. }: &Event) -> Value {
    let at = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(*at_ms as u64))
        .to_string();
    json!({"id": id, "at": at, "type": kind, "sandbox_id": sandbox_id, "tenant": tenant, "data": data})
}

fn check_kinds(kinds: &[String]) -> Result<()> {
    match kinds.iter().find(|kind| !EventKind::NAMES.contains(&kind.as_str())) {
        Some(kind) => {
            Err(Error::Invalid(format!("{kind:?} is none of {}", EventKind::NAMES.join(", "))))
        }
        None => Ok(()),
    }
}

impl Receiver {
    pub fn new(url: String) -> Self {
        Self {
            url,
            secret: rand::random::<[u8; 32]>().into(),
            created_ms: unix_ms(),
            foreign: None,
        }
    }
}

impl Webhooks {
    pub async fn events(&self, query: &EventQuery) -> Result<Vec<Event>> {
        check_kinds(&query.kinds)?;
        Ok(self.store.events(query).await?)
    }

    /// A URL may hold a token, so it is encrypted with the secret.
    async fn seal(&self, team_id: &str, receiver: &Receiver) -> anyhow::Result<String> {
        let mut sealed =
            Variables::Plain([(String::new(), serde_json::to_string(receiver)?)].into());
        self.egress.vault.seal_variables(team_id, &mut sealed).await?;
        Ok(serde_json::to_string(&sealed)?)
    }

    fn open(&self, record: &str) -> anyhow::Result<Receiver> {
        let mut opened = self.egress.vault.open_variables(&serde_json::from_str(record)?)?;
        Ok(serde_json::from_str(&opened.remove("").unwrap_or_default())?)
    }

    pub async fn create(
        &self,
        team_id: &str,
        receiver: Receiver,
        kinds: Vec<String>,
    ) -> Result<Webhook> {
        if self.store.webhooks(team_id).await?.len() >= MAX_WEBHOOKS {
            return Err(Error::Conflict(format!("a team may have {MAX_WEBHOOKS} webhooks")));
        }
        self.put(team_id, Webhook { id: new_id(), receiver, kinds, pending: 0, last_error: None })
            .await
    }

    /// Stores a new webhook, or one of the team's that has been changed.
    pub async fn put(&self, team_id: &str, mut webhook: Webhook) -> Result<Webhook> {
        let Webhook { id, receiver, kinds, .. } = &mut webhook;
        check_kinds(kinds)?;
        kinds.sort();
        kinds.dedup();
        if receiver.foreign.as_ref().is_some_and(|it| !it.is_enabled) {
            *kinds = vec![NO_KIND.into()];
        }
        check_receiver(&self.egress, &receiver.url)
            .await
            .map_err(|error| Error::Invalid(format!("url: {error:#}")))?;
        let record = self.seal(team_id, receiver).await?;
        let row = WebhookRow {
            id: id.clone(),
            team_id: team_id.into(),
            kinds: kinds.clone(),
            record,
            ..WebhookRow::default()
        };
        self.store.put_webhook(&row).await?;
        Ok(webhook)
    }

    /// The newest is first.
    pub async fn list(&self, team_id: &str) -> Result<Vec<Webhook>> {
        let open = |WebhookRow { id, kinds, record, last_error, pending, .. }| {
            Ok(Webhook { id, receiver: self.open(&record)?, kinds, pending, last_error })
        };
        let mut all = self
            .store
            .webhooks(team_id)
            .await?
            .into_iter()
            .map(open)
            .collect::<Result<Vec<_>>>()?;
        all.sort_by_key(|it| std::cmp::Reverse(it.receiver.created_ms));
        Ok(all)
    }

    pub async fn get(&self, team_id: &str, id: &str) -> Result<Webhook> {
        self.list(team_id)
            .await?
            .into_iter()
            .find(|it| it.id == id)
            .ok_or_else(|| Error::no_such("webhook", id))
    }

    /// What it is still owed is dropped.
    pub async fn delete(&self, team_id: &str, id: &str) -> Result<()> {
        Ok(self.store.delete_webhook(&self.get(team_id, id).await?.id).await?)
    }

    pub(crate) async fn keep_pruning(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PRUNE_EVERY).await;
            if let Err(error) =
                self.store.prune_deliveries().await.and(self.store.prune_events().await)
            {
                tracing::error!(error = format!("{error:#}"), "cannot prune events");
            }
        }
    }
}

#[async_trait]
impl Outbox for Webhooks {
    fn is_shared(&self) -> bool {
        self.store.is_shared()
    }

    async fn changed(&self) {
        self.store.has_new_events().await;
        // The call that caused them gets the database first.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    async fn next_due(&self) -> anyhow::Result<Option<i64>> {
        self.store.next_delivery_ms().await
    }

    async fn claim(
        &self,
        now: i64,
        again: i64,
        full: &[String],
    ) -> anyhow::Result<Option<Message>> {
        let claimed = self.store.claim_delivery(now, again, full).await?;
        let Some(Delivery { webhook_id, record, event, tries }) = claimed else { return Ok(None) };
        let Receiver { url, secret, foreign, .. } = self.open(&record)?;
        let (body, headers) = match foreign {
            Some(_) => (self.translate)(&webhook_id, &secret, &event),
            None => (event_json(&event).to_string(), Vec::new()),
        };
        Ok(Some(Message {
            id: event.id,
            lane: webhook_id,
            tries,
            url,
            is_put: false,
            body,
            secret,
            headers,
        }))
    }

    async fn settle(
        &self,
        message: &Message,
        again: Option<i64>,
        error: Option<&str>,
    ) -> anyhow::Result<()> {
        self.store.settle_delivery(&message.lane, &message.id, again, error).await
    }
}
