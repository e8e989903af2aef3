//! The append-only log of who did what.

use std::time::Duration;

use anyhow::Result;
use simmer_protocol::unix_ms;

use crate::Store;
use crate::batches::{Batches, Writer, oldest_kept, prune};
use crate::sql::{Row, Statement, Value, sql};

pub const COLUMNS: &str = "at_ms, team_id, actor, action, target, status, request_id";

#[derive(Debug, Clone)]
pub struct AuditEntry {
    pub id: i64,
    pub at_ms: i64,
    pub team_id: String,
    pub actor: String,
    pub action: String,
    pub target: Option<String>,
    pub status: i32,
    pub request_id: Option<String>,
}

impl AuditEntry {
    pub fn new(team_id: &str, actor: &str, action: String, status: u16) -> Self {
        let (team_id, actor, status) = (team_id.into(), actor.into(), status.into());
        Self {
            id: 0,
            at_ms: unix_ms() as i64,
            team_id,
            actor,
            action,
            target: None,
            status,
            request_id: None,
        }
    }
}

pub struct AuditQuery {
    pub team_id: String,
    pub target: Option<String>,
    pub before: Option<i64>,
    pub limit: usize,
}

#[derive(Clone)]
pub struct AuditLog {
    store: Store,
    retention: Duration,
    batches: Batches<AuditEntry>,
}

impl AuditLog {
    pub fn start(store: Store, retention: Duration) -> Self {
        Self { batches: Batches::start(store.clone(), Retention(retention)), store, retention }
    }

    /// Waits only if the writer has fallen far behind.
    pub async fn append(&self, entry: AuditEntry) {
        self.batches.append(entry).await;
    }

    /// Succeeds once all that was appended before has been written.
    pub async fn flush(&self) -> Result<()> {
        self.batches.flush().await
    }

    pub async fn read(&self, query: AuditQuery) -> Result<Vec<AuditEntry>> {
        // What has been written must stay readable on a full disk.
        let _ = self.flush().await;
        let mut sql =
            sql!(format!("SELECT {COLUMNS}, id FROM audit WHERE team_id = $1"), &*query.team_id);
        if let Some(target) = &query.target {
            sql.push(" AND target = ?", &**target);
        }
        sql.push(" AND id < ?", query.before.unwrap_or(i64::MAX));
        sql.push(" AND at_ms >= ?", oldest_kept(self.retention));
        sql.push(" ORDER BY id DESC LIMIT ?", query.limit as i64);
        Ok(self.store.run(&[sql]).await?.iter().filter_map(read).collect())
    }
}

fn read(row: &Row) -> Option<AuditEntry> {
    Some(AuditEntry {
        at_ms: row.number(0)?,
        team_id: row.text(1)?,
        actor: row.text(2)?,
        action: row.text(3)?,
        target: row.text(4),
        status: row.number(5)? as i32,
        request_id: row.text(6),
        id: row.number(7)?,
    })
}

struct Retention(Duration);

impl Writer for Retention {
    type Entry = AuditEntry;
    const TABLE: &'static str = "audit";
    const COLUMNS: &'static str = COLUMNS;

    fn row(&mut self, entry: &AuditEntry) -> Vec<Value> {
        vec![
            entry.at_ms.into(),
            entry.team_id.as_str().into(),
            entry.actor.as_str().into(),
            entry.action.as_str().into(),
            entry.target.as_deref().into(),
            i64::from(entry.status).into(),
            entry.request_id.as_deref().into(),
        ]
    }

    fn pruning(&mut self) -> Vec<Statement> {
        vec![sql!(prune("audit", "at_ms < $1"), oldest_kept(self.0))]
    }
}
