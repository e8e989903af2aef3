//! The versions of templates that the cluster has in its bucket.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use simmer_common::Result;
use simmer_protocol::unix_ms;
use simmer_snapshotter::{Blob, Layers, Package, SYSTEM};
use simmer_store::{Document, Store};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VersionRecord {
    pub id: String,
    /// Its name in the catalog.
    pub key: String,
    pub version: String,
    #[serde(rename = "parcel")]
    pub package: Package,
    /// Of a template's versions, the one with the highest rank is current, unless that is 0.
    pub rank: u64,
    pub changed_ms: u64,
}

impl Document for VersionRecord {
    const TABLE: &'static str = "template_versions";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        SYSTEM
    }
}

pub fn version_id(key: &str, version: &str) -> String {
    Layers::key(Some(key), version)[..32].into()
}

pub struct Versions {
    store: Store,
    by_id: Mutex<HashMap<String, VersionRecord>>,
}

impl Versions {
    pub async fn read(store: Store) -> anyhow::Result<Self> {
        let by_id: HashMap<_, _> =
            store.all::<VersionRecord>().await?.into_iter().map(|it| (it.id.clone(), it)).collect();
        Ok(Self { store, by_id: by_id.into() })
    }

    pub fn all(&self) -> Vec<VersionRecord> {
        self.by_id.lock().values().cloned().collect()
    }

    pub fn get(&self, key: &str, version: &str) -> Option<VersionRecord> {
        self.by_id.lock().get(&version_id(key, version)).cloned()
    }

    /// The lowest rank is first.
    pub fn of(&self, key: &str) -> Vec<VersionRecord> {
        let mut found: Vec<_> =
            self.by_id.lock().values().filter(|it| it.key == key).cloned().collect();
        found.sort_by(|a, b| (a.rank, &a.id).cmp(&(b.rank, &b.id)));
        found
    }

    pub fn current(&self, key: &str) -> Option<VersionRecord> {
        self.of(key).pop().filter(|record| record.rank > 0)
    }

    /// Gives a layer's upload, if any version has one.
    pub fn layer(&self, key: &str) -> Option<Blob> {
        self.by_id.lock().values().find_map(|it| it.package.layers.get(key).cloned())
    }

    pub async fn save(&self, record: VersionRecord) -> Result<()> {
        let record = VersionRecord { changed_ms: unix_ms(), ..record };
        self.store.put(&record).await?;
        self.by_id.lock().insert(record.id.clone(), record);
        Ok(())
    }

    /// Reads a record again. Gives its template's key, unless it has been deleted.
    pub async fn refresh(&self, id: &str) -> anyhow::Result<Option<String>> {
        let Some(record) = self.store.get::<VersionRecord>(id).await? else {
            self.by_id.lock().remove(id);
            return Ok(None);
        };
        let key = record.key.clone();
        self.by_id.lock().insert(id.into(), record);
        Ok(Some(key))
    }
}
