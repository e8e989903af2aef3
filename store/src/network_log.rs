//! Where sandboxes connected, and which of their requests used a secret.

use std::collections::HashSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{QueryBuilder, Sqlite, SqliteConnection};

use crate::Store;
use crate::batches::{Batches, Writer, oldest_kept};

const RETENTION: Duration = Duration::from_secs(30 * 86_400);
/// For each sandbox: connections, and requests.
const KEPT_OF_A_KIND: i64 = 10_000;
const KEPT_IN_ALL: i64 = 5_000_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allowed,
    Blocked,
    #[default]
    Failed,
}

impl Verdict {
    pub const ALL: [Self; 3] = [Self::Allowed, Self::Blocked, Self::Failed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Blocked => "blocked",
            Self::Failed => "failed",
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NetworkEntry {
    pub at_ms: u64,
    pub sandbox_id: String,
    pub host: Option<String>,
    pub dst_ip: Option<IpAddr>,
    pub dst_port: u16,
    pub verdict: Verdict,
    pub match_rule: Option<String>,
    pub error_code: Option<String>,
    pub bytes_sent: u64,
    pub bytes_recv: u64,
    /// `None` for a connection.
    pub request: Option<SecretUse>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SecretUse {
    pub secret_id: String,
    pub method: String,
    pub path: String,
    pub status: u16,
    pub upstream_status: Option<u16>,
    pub latency_ms: u64,
}

#[derive(Default)]
pub struct NetworkQuery {
    pub sandbox_id: Option<String>,
    pub secret_id: Option<String>,
    pub verdict: Option<Verdict>,
    pub status: Option<RangeInclusive<u16>>,
    pub since_ms: Option<u64>,
    pub before: Option<i64>,
    pub limit: usize,
}

#[derive(Clone)]
pub struct NetworkLog {
    store: Store,
    batches: Batches<NetworkEntry>,
}

impl NetworkLog {
    pub fn start(store: Store) -> Self {
        Self { batches: Batches::start(store.clone(), Grown::default()), store }
    }

    /// Never waits. Returns whether there was room.
    pub fn offer(&self, entry: NetworkEntry) -> bool {
        self.batches.offer(entry)
    }

    pub async fn flush(&self) {
        self.batches.flush().await;
    }

    /// Newest first, each with its id.
    pub async fn read(&self, query: NetworkQuery) -> Result<Vec<(i64, NetworkEntry)>> {
        self.flush().await;
        let mut sql = QueryBuilder::<Sqlite>::new("SELECT id, entry FROM network_log WHERE id < ");
        sql.push_bind(query.before.unwrap_or(i64::MAX));
        let verdict = query.verdict.map(|verdict| verdict.name().to_owned());
        for (test, value) in [
            (" AND sandbox_id = ", query.sandbox_id),
            (" AND secret_id = ", query.secret_id),
            (" AND verdict = ", verdict),
        ] {
            if let Some(value) = value {
                sql.push(test).push_bind(value);
            }
        }
        if let Some(range) = query.status {
            sql.push(" AND status BETWEEN ").push_bind(i32::from(*range.start()));
            sql.push(" AND ").push_bind(i32::from(*range.end()));
        }
        sql.push(" AND at_ms >= ").push_bind(query.since_ms.unwrap_or(0) as i64);
        sql.push(" ORDER BY id DESC LIMIT ").push_bind(query.limit as i64);
        let rows: Vec<(i64, String)> = sql.build_query_as().fetch_all(&self.store.pool).await?;
        rows.into_iter().map(|(id, entry)| Ok((id, serde_json::from_str(&entry)?))).collect()
    }
}

/// The sandboxes, and kinds of entry, that have grown since the last pruning.
#[derive(Default)]
struct Grown(HashSet<(String, bool)>);

impl Writer for Grown {
    type Entry = NetworkEntry;
    const NAME: &'static str = "network log";

    async fn insert(
        &mut self,
        to: &mut SqliteConnection,
        entry: &NetworkEntry,
    ) -> sqlx::Result<()> {
        self.0.insert((entry.sandbox_id.clone(), entry.request.is_none()));
        sqlx::query(
            "INSERT INTO network_log (at_ms, sandbox_id, secret_id, verdict, status, entry) \
             VALUES ($1, $2, $3, $4, $5, $6)",
        )
        .bind(entry.at_ms as i64)
        .bind(&entry.sandbox_id)
        .bind(entry.request.as_ref().map(|request| &request.secret_id))
        .bind(entry.verdict.name())
        .bind(entry.request.as_ref().map(|request| i32::from(request.status)))
        .bind(serde_json::json!(entry).to_string())
        .execute(to)
        .await
        .map(drop)
    }

    async fn prune(&mut self, store: &Store) -> sqlx::Result<()> {
        for (sandbox_id, is_connection) in std::mem::take(&mut self.0) {
            let prune = sqlx::query(
                "DELETE FROM network_log WHERE sandbox_id = $1 AND (secret_id IS NULL) = $2 \
                 AND id <= (SELECT id FROM network_log WHERE sandbox_id = $1 \
                 AND (secret_id IS NULL) = $2 ORDER BY id DESC LIMIT 1 OFFSET $3)",
            );
            let prune = prune.bind(sandbox_id).bind(is_connection).bind(KEPT_OF_A_KIND);
            prune.execute(&store.pool).await?;
        }
        let prune = sqlx::query(
            "DELETE FROM network_log WHERE at_ms < $1 OR id <= (SELECT max(id) FROM network_log) - $2",
        );
        prune.bind(oldest_kept(RETENTION)).bind(KEPT_IN_ALL).execute(&store.pool).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_of_connections_pushes_out_only_its_own_kind_and_sandbox() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let entry = |sandbox: &str, request| NetworkEntry {
            at_ms: simmer_protocol::unix_ms(),
            sandbox_id: sandbox.into(),
            request,
            ..NetworkEntry::default()
        };
        let (secret_id, method, path) = ("s".into(), "GET".into(), "/".into());
        let used = SecretUse {
            secret_id,
            method,
            path,
            status: 200,
            upstream_status: None,
            latency_ms: 0,
        };
        let flood = (0..KEPT_OF_A_KIND + 5).map(|_| entry("a", None));
        let (mut writer, mut transaction) = (Grown::default(), store.pool.begin().await.unwrap());
        for entry in [entry("a", Some(used)), entry("b", None)].into_iter().chain(flood) {
            writer.insert(&mut transaction, &entry).await.unwrap();
        }
        transaction.commit().await.unwrap();
        writer.prune(&store).await.unwrap();

        let ids: Vec<i64> = sqlx::query_scalar("SELECT id FROM network_log ORDER BY id")
            .fetch_all(&store.pool)
            .await
            .unwrap();
        assert_eq!((&ids[..3], ids.len() as i64), (&[1, 2, 8][..], KEPT_OF_A_KIND + 2));
    }
}
