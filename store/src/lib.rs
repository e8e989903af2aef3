//! Durable records, in SQLite or PostgreSQL. Callers see documents and never SQL.

mod audit;
mod backup;
mod batches;
mod changes;
mod data_dir;
mod documents;
mod events;
mod hosts;
mod jobs;
mod membership;
mod migrations;
mod network_log;
mod notes;
mod owned;
mod postgres;
mod reserve;
mod sql;
mod sqlite;
#[cfg(test)]
mod tests;
mod transfer;
mod usage;
mod webhooks;

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::SqlitePool;
use sqlx::error::ErrorKind;

pub use crate::audit::{AuditEntry, AuditLog, AuditQuery, SandboxNames};
pub use crate::changes::{Announce, Change};
pub use crate::data_dir::DataDir;
pub use crate::documents::Document;
pub use crate::events::{Event, EventQuery};
pub use crate::hosts::{Beat, HostRow, NewHost};
pub use crate::jobs::{JobRow, JobStatus};
pub use crate::membership::Membership;
pub use crate::network_log::{NetworkEntry, NetworkLog, NetworkQuery, SecretUse, Verdict};
pub use crate::owned::{Key, Listing, Order, Owned, Placed, Search};
use crate::postgres::Postgres;
use crate::sql::{Row, Statement};
pub use crate::sqlite::{FILE as DATABASE_FILE, has_records};
pub use crate::transfer::Transfer;
pub use crate::usage::{Amounts, Consumer, GroupBy, UsageLog, UsageQuery, UsageRow};
pub use crate::webhooks::{Delivery, WebhookRow};

/// The setting that tells one installation's database and objects from another's.
const INSTALLATION: &str = "installation";

/// The failures that callers act on. Found with `error.downcast_ref()`.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the name is taken")]
    Taken,
    #[error("the team is at its quota")]
    Quota,
    #[error("the team was being deleted while something was made for it")]
    Teamless,
    #[error("another host has taken it over")]
    Fenced,
    #[error("the database is out of reach: {0}")]
    Unreachable(String),
}

impl Refusal {
    pub fn is_outage(error: &anyhow::Error) -> bool {
        matches!(error.downcast_ref(), Some(Self::Unreachable(_)))
    }
}

enum Database {
    Sqlite(SqlitePool),
    Postgres(Box<Postgres>),
}

/// A write is on disk when it returns.
#[derive(Clone)]
pub struct Store {
    database: Arc<Database>,
    data_dir: PathBuf,
    /// This is empty on SQLite.
    host_id: String,
    /// Numbers writes to owned records.
    written: Arc<AtomicI64>,
    announce: Arc<OnceLock<Announce>>,
    new_events: Arc<tokio::sync::Notify>,
}

impl Store {
    fn new(database: Database, data_dir: &Path) -> Self {
        let (host_id, written, announce, new_events) = Default::default();
        Self {
            database: database.into(),
            data_dir: data_dir.into(),
            host_id,
            written,
            announce,
            new_events,
        }
    }

    /// The folder's own SQLite database.
    pub async fn open(data_dir: &Path) -> Result<Self> {
        ensure!(
            Membership::read(data_dir)?.is_none(),
            "the records of {data_dir:?} are in PostgreSQL: give --database"
        );
        Ok(Self::new(Database::Sqlite(sqlite::open(data_dir).await?), data_dir))
    }

    /// While the database is out of reach, a write waits for as long as `patience`.
    pub async fn connect(data_dir: &Path, url: &str, patience: Duration) -> Result<Self> {
        let earlier = Membership::read(data_dir)?;
        ensure!(
            earlier.is_some() || !Self::has_own_records(data_dir).await?,
            "{data_dir:?} has records of its own: move them with `simmer migrate`, or use a new folder"
        );
        let postgres = Postgres::open(url, patience).await?;
        let store = Self::new(Database::Postgres(postgres.into()), data_dir);
        let installation = store.installation().await?;
        let member = earlier.unwrap_or_else(|| Membership {
            host_id: uuid::Uuid::new_v4().to_string(),
            installation: installation.clone(),
        });
        ensure!(
            member.installation == installation,
            "{data_dir:?} belongs to another database: give that one, or use a new folder"
        );
        member.write(data_dir)?;
        Ok(Self { host_id: member.host_id, ..store })
    }

    /// An import before the first start leaves a database with nothing in it.
    async fn has_own_records(data_dir: &Path) -> Result<bool> {
        if !data_dir.join(sqlite::FILE).exists() {
            return Ok(sqlite::holds_users_files(data_dir));
        }
        let own = Self::open(data_dir).await?;
        let keys = own.run(&[sql::sql!("SELECT id FROM api_keys LIMIT 1")]).await;
        own.close().await;
        Ok(!keys?.is_empty())
    }

    pub async fn installation(&self) -> Result<String> {
        self.setting_or(INSTALLATION, || Ok(uuid::Uuid::new_v4().to_string())).await
    }

    /// Whether other hosts may write to it too.
    pub fn is_shared(&self) -> bool {
        self.postgres().is_ok()
    }

    pub fn host_id(&self) -> &str {
        &self.host_id
    }

    /// The host and port of the database, unless it is SQLite.
    pub fn address(&self) -> Option<(String, u16)> {
        self.postgres().ok().map(Postgres::address)
    }

    /// Rids SQLite's files of what records used to hold. PostgreSQL is its operator's to vacuum.
    pub async fn scrub(&self) -> Result<()> {
        if matches!(*self.database, Database::Sqlite(_)) {
            self.run(&[sql::sql!("VACUUM")]).await?;
            self.run(&[sql::sql!("PRAGMA wal_checkpoint(TRUNCATE)")]).await?;
        }
        Ok(())
    }

    pub async fn close(&self) {
        if let Database::Sqlite(pool) = &*self.database {
            pool.close().await;
        }
    }

    fn postgres(&self) -> Result<&Postgres> {
        let postgres =
            if let Database::Postgres(it) = &*self.database { Some(&**it) } else { None };
        postgres.context("this needs PostgreSQL")
    }

    /// Runs statements as one transaction, which may be run twice. Gives the last statement's rows.
    async fn run(&self, statements: &[Statement]) -> Result<Vec<Row>> {
        self.run_within(statements, self.postgres().map_or(Duration::ZERO, |it| it.patience)).await
    }

    /// This is like `run`, for a caller that has something better to do than wait out an outage.
    async fn run_now(&self, statements: &[Statement]) -> Result<Vec<Row>> {
        self.run_within(statements, Duration::ZERO).await
    }

    /// Runs a query that may take long. On SQLite it gets a connection of its own, so that no write waits.
    async fn read_aside(&self, query: Statement) -> Result<Vec<Row>> {
        if self.is_shared() {
            return self.run(&[query]).await;
        }
        let aside = Self::new(Database::Sqlite(sqlite::aside(&self.data_dir)), &self.data_dir);
        let rows = aside.run(&[query]).await;
        aside.close().await;
        rows
    }

    /// This is boxed, or every crate that awaits a query would compile both database drivers again.
    fn run_within<'a>(
        &'a self,
        statements: &'a [Statement],
        patience: Duration,
    ) -> Pin<Box<dyn Future<Output = Result<Vec<Row>>> + Send + 'a>> {
        Box::pin(self.run_on_either(statements, patience))
    }

    async fn run_on_either(
        &self,
        statements: &[Statement],
        patience: Duration,
    ) -> Result<Vec<Row>> {
        let outcome = match &*self.database {
            Database::Sqlite(pool) => sqlite::run(pool, statements).await.map_err(Into::into),
            Database::Postgres(postgres) => postgres.run(statements, patience).await,
        };
        outcome.map_err(|error| {
            let cause = error.downcast_ref().and_then(sqlx::Error::as_database_error);
            let is_full = cause.and_then(|cause| cause.code()).is_some_and(|it| it == sqlite::FULL);
            match cause.map(|cause| cause.kind()) {
                _ if is_full => std::io::Error::from(std::io::ErrorKind::StorageFull).into(),
                Some(ErrorKind::UniqueViolation) => Refusal::Taken.into(),
                Some(ErrorKind::CheckViolation) => Refusal::Quota.into(),
                Some(ErrorKind::ForeignKeyViolation) => Refusal::Teamless.into(),
                _ => error,
            }
        })
    }
}
