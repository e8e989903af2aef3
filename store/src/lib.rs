//! Durable records.
//!
//! Callers see documents and never SQL, and the statements here keep to what SQLite and
//! PostgreSQL share.

mod audit;
mod batches;
mod data_dir;
mod network_log;
mod reserve;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, SqlitePool};

pub use crate::audit::{AuditEntry, AuditLog, AuditQuery};
pub use crate::data_dir::DataDir;
pub use crate::network_log::{NetworkEntry, NetworkLog, NetworkQuery, SecretUse, Verdict};

/// A kind of record. Fields that a later version adds need a default.
pub trait Document: Serialize + DeserializeOwned + Sync {
    const TABLE: &'static str;

    fn id(&self) -> &str;

    fn team_id(&self) -> &str;

    /// What no other record of this kind in the team may have.
    fn unique_name(&self) -> Option<&str> {
        None
    }
}

/// Implements [`Document`] for a record with the fields `id`, `team_id` and a unique `name`.
#[macro_export]
macro_rules! named_document {
    ($kind:ty, $table:literal) => {
        impl $crate::Document for $kind {
            const TABLE: &'static str = $table;

            fn id(&self) -> &str {
                &self.id
            }

            fn team_id(&self) -> &str {
                &self.team_id
            }

            fn unique_name(&self) -> Option<&str> {
                Some(&self.name)
            }
        }
    };
}

/// A write is on disk when it returns.
#[derive(Clone)]
pub struct Store {
    pool: SqlitePool,
    data_dir: PathBuf,
}

impl Store {
    pub async fn open(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join("simmer.db");
        // An empty store would have every sandbox swept away as a leftover.
        let has_files =
            |name| data_dir.join(name).read_dir().is_ok_and(|mut dir| dir.next().is_some());
        ensure!(
            path.metadata().is_ok_and(|file| file.len() > 0)
                || !["sandboxes", "snapshots", "workspaces"].into_iter().any(has_files),
            "{path:?} is missing or empty, but the folder holds users' files: restore it, or move them away"
        );
        reserve::balance(data_dir);
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        // SQLite has one writer, and queueing here is fairer than its own sleeping and retrying.
        let pool = SqlitePoolOptions::new()
            .max_connections(1)
            .test_before_acquire(false)
            .idle_timeout(None)
            .max_lifetime(None)
            .connect_with(options)
            .await
            .with_context(|| format!("cannot open {path:?}"))?;
        let migrations = sqlx::migrate!("migrations/sqlite");
        migrations.run(&pool).await.with_context(|| format!("cannot migrate {path:?}"))?;
        Ok(Self { pool, data_dir: data_dir.into() })
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }

    pub async fn put<D: Document>(&self, document: &D) -> Result<()> {
        self.put_all(std::slice::from_ref(document)).await
    }

    /// Inserts or replaces all of them, or none.
    pub async fn put_all<D: Document>(&self, documents: &[D]) -> Result<()> {
        let rows: Vec<_> = (0..documents.len() * 4)
            .step_by(4)
            .map(|n| format!("(${}, ${}, ${}, ${})", n + 1, n + 2, n + 3, n + 4))
            .collect();
        let mut query = sqlx::query(AssertSqlSafe(format!(
            "INSERT INTO {} (id, team_id, name, record) VALUES {} \
             ON CONFLICT (id) DO UPDATE SET name = excluded.name, record = excluded.record",
            D::TABLE,
            rows.join(", "),
        )));
        for document in documents {
            query = query.bind(document.id()).bind(document.team_id()).bind(document.unique_name());
            query = query.bind(serde_json::to_string(document)?);
        }
        query.execute(&self.pool).await.with_context(|| format!("cannot write to {}", D::TABLE))?;
        Ok(())
    }

    pub async fn delete<D: Document>(&self, id: &str) -> Result<()> {
        reserve::balance(&self.data_dir);
        let query = sqlx::query(AssertSqlSafe(format!("DELETE FROM {} WHERE id = $1", D::TABLE)));
        let deleted = query.bind(id).execute(&self.pool).await;
        deleted.map(drop).with_context(|| format!("cannot delete from {}", D::TABLE))
    }

    pub async fn all<D: Document>(&self) -> Result<Vec<D>> {
        let query = sqlx::query_scalar(AssertSqlSafe(format!("SELECT record FROM {}", D::TABLE)));
        let records: Vec<String> = query.fetch_all(&self.pool).await?;
        let documents = records.iter().map(|record| serde_json::from_str(record));
        documents
            .collect::<Result<_, _>>()
            .with_context(|| format!("a record in {} is damaged", D::TABLE))
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1");
        Ok(query.bind(name).fetch_optional(&self.pool).await?)
    }

    pub async fn set_setting(&self, name: &str, value: &str) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO settings (name, value) VALUES ($1, $2) \
             ON CONFLICT (name) DO UPDATE SET value = excluded.value",
        );
        Ok(query.bind(name).bind(value).execute(&self.pool).await.map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Named(String, String);

    impl Document for Named {
        const TABLE: &'static str = "sandboxes";

        fn id(&self) -> &str {
            &self.0
        }

        fn team_id(&self) -> &str {
            "team"
        }

        fn unique_name(&self) -> Option<&str> {
            Some(&self.1)
        }
    }

    #[tokio::test]
    async fn a_batch_with_a_taken_name_writes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let named = |id: &str, name: &str| Named(id.into(), name.into());
        store.put(&named("a", "'; --")).await.unwrap();
        store.put_all(&[named("b", "free"), named("c", "'; --")]).await.unwrap_err();
        assert_eq!(store.all::<Named>().await.unwrap(), [named("a", "'; --")]);
    }

    #[tokio::test]
    async fn users_files_without_their_database_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(folder.path().join("sandboxes/one")).unwrap();
        std::fs::write(folder.path().join("simmer.db"), "").unwrap();
        let error = Store::open(folder.path()).await.err().unwrap();
        assert!(error.to_string().contains("simmer.db"), "{error}");
    }
}
