//! Learning which shared records other hosts have changed.

use std::pin::Pin;

use anyhow::Result;

use crate::Store;
use crate::sql::{Statement, sql};

/// Has the other hosts read the changes, and returns when they have.
pub type Announce = Box<dyn Fn() -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>;

/// A record that was written or deleted.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    /// Its table, or `settings`.
    pub kind: String,
    pub id: String,
    pub tick: i64,
}

impl Store {
    /// This is called after every write to a shared record, before that returns.
    pub fn announce_with(&self, announce: Announce) {
        let _ = self.announce.set(announce);
    }

    pub(crate) async fn change(&self, statement: Statement) -> Result<()> {
        self.run(&[statement]).await?;
        if let Some(announce) = self.announce.get() {
            announce().await;
        }
        Ok(())
    }

    /// That of the latest change.
    pub async fn tick(&self) -> Result<i64> {
        let rows = self.run(&[sql!("SELECT tick FROM clock")]).await?;
        Ok(rows.first().and_then(|row| row.number(0)).unwrap_or(0))
    }

    /// The oldest is first.
    pub async fn changes_after(&self, tick: i64) -> Result<Vec<Change>> {
        let query = sql!("SELECT kind, id, tick FROM changes WHERE tick > $1 ORDER BY tick", tick);
        let rows = self.run_now(&[query]).await?;
        let change = |row: &crate::Row| {
            Some(Change { kind: row.text(0)?, id: row.text(1)?, tick: row.number(2)? })
        };
        Ok(rows.iter().filter_map(change).collect())
    }

    /// Forgets those that every host has read.
    pub async fn prune_changes(&self) -> Result<()> {
        let prune = sql!("DELETE FROM changes WHERE tick <= (SELECT min(seen) FROM hosts)");
        self.run(&[prune]).await.map(drop)
    }
}
