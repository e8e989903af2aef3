//! The append-only log of who did what.

use std::time::Duration;

use anyhow::Result;
use simmer_protocol::unix_ms;
use sqlx::{QueryBuilder, Sqlite, SqliteConnection};

use crate::Store;
use crate::batches::{Batches, Writer, oldest_kept};

#[derive(Debug, Clone, sqlx::FromRow)]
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

    /// Returns once all that was appended before has been written.
    pub async fn flush(&self) {
        self.batches.flush().await;
    }

    pub async fn read(&self, query: AuditQuery) -> Result<Vec<AuditEntry>> {
        self.flush().await;
        let mut sql = QueryBuilder::<Sqlite>::new("SELECT * FROM audit WHERE team_id = ");
        sql.push_bind(query.team_id);
        if let Some(target) = query.target {
            sql.push(" AND target = ").push_bind(target);
        }
        sql.push(" AND id < ").push_bind(query.before.unwrap_or(i64::MAX));
        sql.push(" AND at_ms >= ").push_bind(oldest_kept(self.retention));
        sql.push(" ORDER BY id DESC LIMIT ").push_bind(query.limit as i64);
        Ok(sql.build_query_as().fetch_all(&self.store.pool).await?)
    }
}

struct Retention(Duration);

impl Writer for Retention {
    type Entry = AuditEntry;
    const NAME: &'static str = "audit log";

    async fn insert(&mut self, to: &mut SqliteConnection, entry: &AuditEntry) -> sqlx::Result<()> {
        sqlx::query(
            "INSERT INTO audit (at_ms, team_id, actor, action, target, status, request_id) \
             VALUES ($1, $2, $3, $4, $5, $6, $7)",
        )
        .bind(entry.at_ms)
        .bind(&entry.team_id)
        .bind(&entry.actor)
        .bind(&entry.action)
        .bind(&entry.target)
        .bind(entry.status)
        .bind(&entry.request_id)
        .execute(to)
        .await
        .map(drop)
    }

    async fn prune(&mut self, store: &Store) -> sqlx::Result<()> {
        let prune = sqlx::query("DELETE FROM audit WHERE at_ms < $1");
        prune.bind(oldest_kept(self.0)).execute(&store.pool).await.map(drop)
    }
}
