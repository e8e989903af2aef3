//! Where sandboxes connected, and which of their requests used a secret.

use std::collections::HashSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::Store;
use crate::batches::{Batches, Writer, oldest_kept, prune};
use crate::sql::{Statement, Value, sql};

pub const COLUMNS: &str = "at_ms, sandbox_id, secret_id, verdict, status, entry";
const RETENTION: Duration = Duration::from_secs(30 * 86_400);
/// This many connections, and as many requests, are kept for each sandbox.
pub const KEPT_OF_A_KIND: i64 = 10_000;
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

    pub async fn flush(&self) -> Result<()> {
        self.batches.flush().await
    }

    /// Gives entries with their ids, newest first.
    pub async fn read(&self, query: NetworkQuery) -> Result<Vec<(i64, NetworkEntry)>> {
        // What has been written must stay readable on a full disk.
        let _ = self.flush().await;
        let before = query.before.unwrap_or(i64::MAX);
        let mut sql = sql!("SELECT id, entry FROM network_log WHERE id < $1", before);
        for (test, value) in [
            (" AND sandbox_id = ?", query.sandbox_id.as_deref()),
            (" AND secret_id = ?", query.secret_id.as_deref()),
            (" AND verdict = ?", query.verdict.map(Verdict::name)),
        ] {
            if let Some(value) = value {
                sql.push(test, value);
            }
        }
        if let Some(range) = query.status {
            sql.push(" AND status BETWEEN ?", i64::from(*range.start()));
            sql.push(" AND ?", i64::from(*range.end()));
        }
        sql.push(" AND at_ms >= ?", query.since_ms.unwrap_or(0) as i64);
        sql.push(" ORDER BY id DESC LIMIT ?", query.limit as i64);
        let rows = self.store.run(&[sql]).await?;
        rows.iter()
            .map(|row| Ok((row.number(0).unwrap_or(0), row.json(1, "network_log")?)))
            .collect()
    }
}

/// The sandboxes, and kinds of entry, that have grown since the last pruning.
#[derive(Default)]
pub struct Grown(HashSet<(String, bool)>);

impl Writer for Grown {
    type Entry = NetworkEntry;
    const TABLE: &'static str = "network_log";
    const COLUMNS: &'static str = COLUMNS;

    fn row(&mut self, entry: &NetworkEntry) -> Vec<Value> {
        let request = entry.request.as_ref();
        self.0.insert((entry.sandbox_id.clone(), request.is_none()));
        vec![
            (entry.at_ms as i64).into(),
            entry.sandbox_id.as_str().into(),
            request.map(|request| &*request.secret_id).into(),
            entry.verdict.name().into(),
            request.map(|request| i64::from(request.status)).into(),
            serde_json::json!(entry).to_string().as_str().into(),
        ]
    }

    fn pruning(&mut self) -> Vec<Statement> {
        let of_a_kind = self.0.drain().map(|(sandbox_id, is_connection)| {
            let not = if is_connection { "" } else { "NOT" };
            let own = format!("network_log WHERE sandbox_id = $1 AND secret_id IS {not} NULL");
            let text = format!(
                "DELETE FROM {own} AND id <= (SELECT id FROM {own} ORDER BY id DESC LIMIT 1 OFFSET $2)"
            );
            sql!(text, &*sandbox_id, KEPT_OF_A_KIND)
        });
        let old = sql!(prune("network_log", "at_ms < $1"), oldest_kept(RETENTION));
        let surplus = prune("network_log", "id <= (SELECT max(id) FROM network_log) - $1");
        of_a_kind.chain([old, sql!(surplus, KEPT_IN_ALL)]).collect()
    }
}
