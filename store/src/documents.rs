//! Records and settings that any host may write.

use anyhow::{Context, Result};
use serde::{Serialize, de::DeserializeOwned};

use crate::sql::{Statement, Value, sql};
use crate::{Store, reserve};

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

/// The values of `id`, `team_id`, `name` and `record`.
pub(crate) fn columns(document: &impl Document) -> Result<Vec<Value>> {
    let record = Value::Text(Some(serde_json::to_string(document)?));
    Ok(vec![document.id().into(), document.team_id().into(), document.unique_name().into(), record])
}

pub(crate) fn upsert<D: Document>(documents: &[D]) -> Result<Statement> {
    Ok(Statement::insert(
        &format!("{} (id, team_id, name, record)", D::TABLE),
        documents.iter().map(columns).collect::<Result<Vec<_>>>()?,
        "ON CONFLICT (id) DO UPDATE SET name = excluded.name, record = excluded.record",
    ))
}

impl Store {
    /// Inserts or replaces it.
    pub async fn put<D: Document>(&self, document: &D) -> Result<()> {
        self.put_all(std::slice::from_ref(document)).await
    }

    /// All of them, or none.
    pub(crate) async fn put_all<D: Document>(&self, documents: &[D]) -> Result<()> {
        self.change(upsert(documents)?)
            .await
            .with_context(|| format!("cannot write to {}", D::TABLE))
    }

    /// This is like `put`, but a record that has been deleted stays so.
    pub async fn replace<D: Document>(&self, document: &D) -> Result<()> {
        let text = format!(
            "UPDATE {} SET name = $3, record = $4 WHERE id = $1 AND team_id = $2",
            D::TABLE
        );
        self.change(Statement { text, values: columns(document)? }).await
    }

    pub async fn delete<D: Document>(&self, id: &str) -> Result<()> {
        reserve::balance(&self.data_dir);
        let deleted = self.change(sql!(format!("DELETE FROM {} WHERE id = $1", D::TABLE), id));
        deleted.await.with_context(|| format!("cannot delete from {}", D::TABLE))
    }

    pub async fn get<D: Document>(&self, id: &str) -> Result<Option<D>> {
        let rows =
            self.run(&[sql!(format!("SELECT record FROM {} WHERE id = $1", D::TABLE), id)]).await?;
        rows.first().map(|row| row.json(0, D::TABLE)).transpose()
    }

    pub async fn all<D: Document>(&self) -> Result<Vec<D>> {
        let rows = self.run(&[sql!(format!("SELECT record FROM {}", D::TABLE))]).await?;
        rows.iter().map(|row| row.json(0, D::TABLE)).collect()
    }

    /// Those of `ids` that name no record of this kind.
    pub async fn missing<D: Document>(&self, ids: &[String]) -> Result<Vec<String>> {
        let mut missing = Vec::new();
        for ids in ids.chunks(500) {
            let mut query = sql!(format!("SELECT id FROM {} WHERE id IN (''", D::TABLE));
            for id in ids {
                query.push(", ?", &**id);
            }
            query.text += ")";
            let found: Vec<_> =
                self.run(&[query]).await?.iter().flat_map(|row| row.text(0)).collect();
            missing.extend(ids.iter().filter(|id| !found.contains(id)).cloned());
        }
        Ok(missing)
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        let rows = self.run(&[sql!("SELECT value FROM settings WHERE name = $1", name)]).await?;
        Ok(rows.first().and_then(|row| row.text(0)))
    }

    pub async fn set_setting(&self, name: &str, value: &str) -> Result<()> {
        let text = "INSERT INTO settings (name, value) VALUES ($1, $2) \
                    ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        self.change(sql!(text, name, value)).await
    }

    /// The stored value, or else a new one. Hosts that start together all get the same.
    pub async fn setting_or(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<String>,
    ) -> Result<String> {
        if let Some(value) = self.setting(name).await? {
            return Ok(value);
        }
        let text = "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.run(&[sql!(text, name, &*make()?)]).await?;
        self.setting(name).await?.context("a setting has gone")
    }
}
