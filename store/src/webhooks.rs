//! Receivers of events, and what each is still owed. A trigger adds that as an event is written.

use std::time::Duration;

use anyhow::Result;

use crate::batches::oldest_kept;
use crate::sql::{Row, sql};
use crate::{Event, Store, events};

/// A receiver that has been too slow for this long is owed no more of that time's events.
const OWED_FOR: Duration = Duration::from_secs(3 * 86_400);
const COLUMNS: &str = "id, team_id, types, record, last_error, \
    (SELECT count(*) FROM deliveries WHERE webhook_id = webhooks.id)";

#[derive(Debug, Clone, Default)]
pub struct WebhookRow {
    pub id: String,
    pub team_id: String,
    /// It gets every type if this is empty.
    pub kinds: Vec<String>,
    pub record: String,
    /// Why its last delivery failed, if it did.
    pub last_error: Option<String>,
    pub pending: i64,
}

pub struct Delivery {
    pub webhook_id: String,
    pub record: String,
    pub event: Event,
    /// This counts the try that has just been claimed.
    pub tries: i64,
}

fn read(row: &Row) -> Option<WebhookRow> {
    Some(WebhookRow {
        id: row.text(0)?,
        team_id: row.text(1)?,
        kinds: row.text(2)?.split_whitespace().map(String::from).collect(),
        record: row.text(3)?,
        last_error: row.text(4),
        pending: row.number(5)?,
    })
}

impl Store {
    /// Inserts or replaces it.
    pub async fn put_webhook(
        &self,
        WebhookRow { id, team_id, kinds, record, .. }: &WebhookRow,
    ) -> Result<()> {
        let text = "INSERT INTO webhooks (id, team_id, types, record) VALUES ($1, $2, $3, $4) \
                    ON CONFLICT (id) DO UPDATE SET types = excluded.types, record = excluded.record";
        let types: String = kinds.iter().map(|kind| format!(" {kind} ")).collect();
        self.run(&[sql!(text, &**id, &**team_id, &*types, &**record)]).await.map(drop)
    }

    pub async fn webhooks(&self, team_id: &str) -> Result<Vec<WebhookRow>> {
        let query = sql!(format!("SELECT {COLUMNS} FROM webhooks WHERE team_id = $1"), team_id);
        Ok(self.run(&[query]).await?.iter().filter_map(read).collect())
    }

    pub async fn delete_webhook(&self, id: &str) -> Result<()> {
        let owed = sql!("DELETE FROM deliveries WHERE webhook_id = $1", id);
        self.run(&[sql!("DELETE FROM webhooks WHERE id = $1", id), owed]).await.map(drop)
    }

    pub async fn next_delivery_ms(&self) -> Result<Option<i64>> {
        let rows = self.run_now(&[sql!("SELECT min(due_ms) FROM deliveries")]).await?;
        Ok(rows.first().and_then(|row| row.number(0)))
    }

    /// Takes one that is due, unless its webhook is among `except`. No host takes it again before `again_ms`.
    pub async fn claim_delivery(
        &self,
        now_ms: i64,
        again_ms: i64,
        except: &[String],
    ) -> Result<Option<Delivery>> {
        let text = "UPDATE deliveries SET due_ms = $2, tries = tries + 1 WHERE (webhook_id, event_id) = \
                    (SELECT webhook_id, event_id FROM deliveries WHERE due_ms <= $1";
        let mut claim = sql!(text, now_ms, again_ms);
        if !except.is_empty() {
            // Going by time alone would walk through all that a slow receiver is owed.
            let first = "(SELECT min(due_ms) FROM deliveries WHERE webhook_id = webhooks.id)";
            claim.text +=
                &format!(" AND webhook_id = (SELECT id FROM webhooks WHERE {first} <= $1");
            except.iter().for_each(|id| _ = claim.push(" AND id <> ?", &**id));
            claim.text += &format!(" ORDER BY {first} LIMIT 1)");
        }
        let lock = if self.is_shared() { "FOR UPDATE SKIP LOCKED" } else { "" };
        claim.text +=
            &format!(" ORDER BY due_ms LIMIT 1 {lock}) RETURNING webhook_id, event_id, tries");
        let Some(row) = self.run_now(&[claim]).await?.pop() else { return Ok(None) };
        let [webhook_id, event_id] = [0, 1].map(|column| row.text(column).unwrap_or_default());
        let text = format!(
            "SELECT {}, (SELECT record FROM webhooks WHERE id = $1) FROM events WHERE id = $2",
            events::COLUMNS
        );
        let found = self.run_now(&[sql!(text, &*webhook_id, &*event_id)]).await?.pop();
        let Some((event, record)) = found.and_then(|row| events::read(&row).zip(row.text(7)))
        else {
            return self.settle_delivery(&webhook_id, &event_id, None, None).await.map(|()| None);
        };
        Ok(Some(Delivery { webhook_id, record, event, tries: row.number(2).unwrap_or(1) }))
    }

    /// With no `again_ms` it is owed no more.
    pub async fn settle_delivery(
        &self,
        webhook_id: &str,
        event_id: &str,
        again_ms: Option<i64>,
        error: Option<&str>,
    ) -> Result<()> {
        let which = "WHERE webhook_id = $1 AND event_id = $2";
        let change = match again_ms {
            Some(at) => {
                sql!(format!("UPDATE deliveries SET due_ms = $3 {which}"), webhook_id, event_id, at)
            }
            None => sql!(format!("DELETE FROM deliveries {which}"), webhook_id, event_id),
        };
        let note = sql!("UPDATE webhooks SET last_error = $2 WHERE id = $1", webhook_id, error);
        self.run(&[change, note]).await.map(drop)
    }

    pub async fn prune_deliveries(&self) -> Result<()> {
        let prune = sql!("DELETE FROM deliveries WHERE at_ms < $1", oldest_kept(OWED_FOR));
        self.run_now(&[prune]).await.map(drop)
    }
}
