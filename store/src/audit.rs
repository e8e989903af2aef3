//! The append-only log of who did what. Entries are written in batches, off the request's path.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use sqlx::{QueryBuilder, Sqlite};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::Store;

const BATCH_WAIT: Duration = Duration::from_millis(200);
const BATCH: usize = 1000;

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

fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

impl AuditEntry {
    pub fn new(team_id: &str, actor: &str, action: String, status: u16) -> Self {
        let (team_id, actor, status) = (team_id.into(), actor.into(), status.into());
        Self {
            id: 0,
            at_ms: now_ms(),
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

enum Job {
    Append(AuditEntry),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct AuditLog {
    store: Store,
    retention: Duration,
    jobs: mpsc::Sender<Job>,
}

fn oldest_kept(retention: Duration) -> i64 {
    now_ms().saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX))
}

impl AuditLog {
    pub fn start(store: Store, retention: Duration) -> Self {
        let (jobs, queue) = mpsc::channel(10 * BATCH);
        tokio::spawn(write_batches(store.clone(), retention, queue));
        Self { store, retention, jobs }
    }

    /// Waits only if the writer has fallen far behind.
    pub async fn append(&self, entry: AuditEntry) {
        let _ = self.jobs.send(Job::Append(entry)).await;
    }

    /// Returns once all that was appended before has been written.
    pub async fn flush(&self) {
        let (done, wait) = oneshot::channel();
        let _ = self.jobs.send(Job::Flush(done)).await;
        let _ = wait.await;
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

async fn write_batches(store: Store, retention: Duration, mut queue: mpsc::Receiver<Job>) {
    let mut pruning = tokio::time::interval(Duration::from_secs(60));
    loop {
        let mut next = tokio::select! {
            job = queue.recv() => match job {
                Some(job) => Some(job),
                None => return,
            },
            _ = pruning.tick() => {
                let prune = sqlx::query("DELETE FROM audit WHERE at_ms < $1");
                if let Err(error) = prune.bind(oldest_kept(retention)).execute(&store.pool).await {
                    tracing::error!(%error, "cannot prune the audit log");
                }
                continue;
            }
        };
        let (mut batch, deadline) = (Vec::new(), Instant::now() + BATCH_WAIT);
        while let Some(Job::Append(entry)) = next {
            batch.push(entry);
            next = match batch.len() {
                BATCH => None,
                _ => timeout_at(deadline, queue.recv()).await.ok().flatten(),
            };
        }
        if let Err(error) = insert(&store, &batch).await {
            tracing::error!(%error, lost = batch.len(), "cannot write the audit log");
        }
        if let Some(Job::Flush(done)) = next {
            let _ = done.send(());
        }
    }
}

async fn insert(store: &Store, batch: &[AuditEntry]) -> sqlx::Result<()> {
    if batch.is_empty() {
        return Ok(());
    }
    let mut transaction = store.pool.begin().await?;
    for entry in batch {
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
        .execute(&mut *transaction)
        .await?;
    }
    transaction.commit().await
}
