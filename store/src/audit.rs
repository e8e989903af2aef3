//! The append-only log of who did what.

use std::time::Duration;

use anyhow::Result;
use simmer_protocol::unix_ms;

use crate::Store;
use crate::batches::{Batches, Writer, oldest_kept, prune};
use crate::sql::{Row, Statement, Value, sql};

pub const COLUMNS: &str =
    "at_ms, team_id, actor, action, target, status, request_id, sandbox_id, tenant, name";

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
    pub sandbox: Option<SandboxNames>,
}

/// What a sandbox was called at the time of an entry.
#[derive(Debug, Clone)]
pub struct SandboxNames {
    pub id: String,
    pub tenant: Option<String>,
    pub name: Option<String>,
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
            sandbox: None,
        }
    }
}

#[derive(Default)]
pub struct AuditQuery {
    /// `None` is every team.
    pub team_id: Option<String>,
    /// An entry's target, or any of its sandbox's names, or the start of that one's id.
    pub target: Option<String>,
    /// A part of the action.
    pub action: Option<String>,
    pub actor: Option<String>,
    pub since_ms: Option<i64>,
    pub until_ms: Option<i64>,
    pub before: Option<i64>,
    pub limit: usize,
}

/// The ways in which a target can match. Each has an index.
const MATCHES: [&str; 4] = [
    " AND target = ?",
    " AND tenant = ?",
    " AND name = ?",
    " AND sandbox_id IS NOT NULL AND substr(sandbox_id, 1, 8) = substr(?, 1, 8) \
     AND substr(sandbox_id, 1, length(?)) = ?",
];

impl AuditQuery {
    /// It is a union, since neither database reads an `OR` from its indexes in order.
    fn statement(&self, oldest_ms: i64) -> Statement {
        let ways = if self.target.is_some() { &MATCHES[..] } else { &[""] };
        let mut sql = sql!("");
        for (index, way) in ways.iter().enumerate() {
            sql.text += if index == 0 { "" } else { " UNION " };
            sql.text += &format!("SELECT * FROM (SELECT {COLUMNS}, id FROM audit");
            // The sums keep a database from choosing the index by age, and then sorting all.
            sql.push(" WHERE id < ?", self.before.unwrap_or(i64::MAX))
                .push(" AND at_ms + 0 >= ?", self.since_ms.unwrap_or(0).max(oldest_ms))
                .push(" AND at_ms + 0 < ?", self.until_ms.unwrap_or(i64::MAX))
                .push_if(" AND team_id = ?", &self.team_id)
                .push_if(" AND actor = ?", &self.actor)
                .push_if(" AND replace(lower(action), lower(?), '') <> lower(action)", &self.action)
                .push_if(way, &self.target)
                .push(" ORDER BY id DESC LIMIT ?) AS part", self.limit as i64);
        }
        sql.push(" ORDER BY id DESC LIMIT ?", self.limit as i64);
        sql
    }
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
        let sql = query.statement(oldest_kept(self.retention));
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
        sandbox: row.text(7).map(|id| SandboxNames { id, tenant: row.text(8), name: row.text(9) }),
        id: row.number(10)?,
    })
}

struct Retention(Duration);

impl Writer for Retention {
    type Entry = AuditEntry;
    const TABLE: &'static str = "audit";
    const COLUMNS: &'static str = COLUMNS;

    fn row(&mut self, entry: &AuditEntry) -> Vec<Value> {
        let sandbox = entry.sandbox.as_ref();
        vec![
            entry.at_ms.into(),
            entry.team_id.as_str().into(),
            entry.actor.as_str().into(),
            entry.action.as_str().into(),
            entry.target.as_deref().into(),
            i64::from(entry.status).into(),
            entry.request_id.as_deref().into(),
            sandbox.map(|it| it.id.as_str()).into(),
            sandbox.and_then(|it| it.tenant.as_deref()).into(),
            sandbox.and_then(|it| it.name.as_deref()).into(),
        ]
    }

    fn pruning(&mut self) -> Vec<Statement> {
        vec![sql!(prune("audit", "at_ms < $1"), oldest_kept(self.0))]
    }
}
