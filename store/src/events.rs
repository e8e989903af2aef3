//! What has happened to sandboxes. An event is written in one transaction with its sandbox's record.

use std::time::Duration;

use anyhow::Result;

use crate::Store;
use crate::batches::{PRUNE_BATCH, oldest_kept};
use crate::sql::{Row, Statement, sql};

pub(crate) const COLUMNS: &str = "id, at_ms, team_id, type, sandbox_id, tenant, data";
const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub id: String,
    pub at_ms: i64,
    pub team_id: String,
    pub kind: String,
    pub sandbox_id: String,
    pub tenant: Option<String>,
    pub data: serde_json::Value,
}

#[derive(Default)]
pub struct EventQuery {
    pub team_id: String,
    pub sandbox_id: Option<String>,
    pub tenant: Option<String>,
    /// An event must have one of these, if there are any.
    pub kinds: Vec<String>,
    pub from_ms: i64,
    pub oldest_first: bool,
    /// Leaves only `was_paused` of each one's data, since the rest may be large.
    pub is_brief: bool,
    pub offset: usize,
    pub limit: usize,
}

/// It bears being run twice.
pub(crate) fn insertion(event: &Event) -> Statement {
    let Event { id, at_ms, team_id, kind, sandbox_id, tenant, data } = event;
    let text = format!(
        "INSERT INTO events ({COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (id) DO NOTHING"
    );
    sql!(
        text,
        &**id,
        *at_ms,
        &**team_id,
        &**kind,
        &**sandbox_id,
        tenant.as_deref(),
        &*data.to_string()
    )
}

pub(crate) fn read(row: &Row) -> Option<Event> {
    Some(Event {
        id: row.text(0)?,
        at_ms: row.number(1)?,
        team_id: row.text(2)?,
        kind: row.text(3)?,
        sandbox_id: row.text(4)?,
        tenant: row.text(5),
        data: row.json(6, "events").ok()?,
    })
}

impl Store {
    pub async fn events(&self, query: &EventQuery) -> Result<Vec<Event>> {
        let brief =
            r#"CASE WHEN data LIKE '%"was_paused":true%' THEN '{"was_paused":true}' ELSE '{}' END"#;
        let columns = if query.is_brief { COLUMNS.replace("data", brief) } else { COLUMNS.into() };
        let mut sql =
            sql!(format!("SELECT {columns} FROM events WHERE team_id = $1"), &*query.team_id);
        sql.push_if(" AND sandbox_id = ?", &query.sandbox_id)
            .push_if(" AND tenant = ?", &query.tenant);
        sql.push(" AND at_ms >= ?", query.from_ms);
        if !query.kinds.is_empty() {
            sql.text += " AND type IN (''";
            query.kinds.iter().for_each(|kind| _ = sql.push(", ?", &**kind));
            sql.text += ")";
        }
        let order = if query.oldest_first { "ASC" } else { "DESC" };
        sql.push(&format!(" ORDER BY at_ms {order}, number {order} LIMIT ?"), query.limit as i64);
        sql.push(" OFFSET ?", i64::try_from(query.offset).unwrap_or(i64::MAX));
        Ok(self.read_aside(sql).await?.iter().filter_map(read).collect())
    }

    /// Resolves once this host has written an event since it last did.
    pub async fn has_new_events(&self) {
        self.new_events.notified().await;
    }

    pub async fn prune_events(&self) -> Result<()> {
        let text = format!(
            "DELETE FROM events WHERE number IN \
             (SELECT number FROM events WHERE at_ms < $1 LIMIT {PRUNE_BATCH}) RETURNING number"
        );
        while !self.run_now(&[sql!(&text, oldest_kept(KEPT_FOR))]).await?.is_empty() {}
        Ok(())
    }
}
