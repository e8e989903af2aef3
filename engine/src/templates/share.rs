//! Templates in a cluster: one host makes a version, and the others fetch it from the bucket.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;
use simmer_snapshotter::{Layers, Parcel, Template};
use simmer_store::{Document, Order, Search};

use super::SYSTEM;
use crate::lasting::{Pin, version_tag};
use crate::team::NameLocks;
use crate::{Engine, Error, Result};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VersionRecord {
    id: String,
    /// Its name in the catalog.
    key: String,
    version: String,
    pub parcel: Parcel,
    /// The key's highest is the current version, unless that is 0.
    rank: u64,
    changed_ms: u64,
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

fn version_id(key: &str, version: &str) -> String {
    Layers::key(Some(key), version)[..32].into()
}

#[derive(Default)]
pub struct Shared {
    /// By id.
    versions: Mutex<HashMap<String, VersionRecord>>,
    /// The keys whose pools may not be of the current version, and whether fetching has failed.
    behind: Mutex<HashMap<String, bool>>,
    fetching: NameLocks,
}

impl Shared {
    /// The lowest rank first.
    fn of(&self, key: &str) -> Vec<VersionRecord> {
        let mut found: Vec<_> =
            self.versions.lock().values().filter(|it| it.key == key).cloned().collect();
        found.sort_by(|a, b| (a.rank, &a.id).cmp(&(b.rank, &b.id)));
        found
    }

    fn current(&self, key: &str) -> Option<VersionRecord> {
        self.of(key).pop().filter(|record| record.rank > 0)
    }
}

impl Engine {
    async fn save_version(&self, record: VersionRecord) -> Result<()> {
        let record = VersionRecord { changed_ms: unix_ms(), ..record };
        self.store.put(&record).await?;
        self.templates.shared.versions.lock().insert(record.id.clone(), record);
        Ok(())
    }

    /// `extra` are layers that it does not use, but its next build will.
    async fn share(
        &self,
        key: &str,
        version: &str,
        extra: Vec<String>,
        is_current: bool,
    ) -> Result<()> {
        let (shared, id) = (&self.templates.shared, version_id(key, version));
        let known = |layer: &str| {
            shared.versions.lock().values().find_map(|it| it.parcel.layers.get(layer).cloned())
        };
        let parcel = match self.store.get::<VersionRecord>(&id).await? {
            Some(earlier) => earlier.parcel,
            None => {
                self.catalog
                    .pack(self.storage()?, &format!("templates/{id}"), (key, version), extra, known)
                    .await?
            }
        };
        let rank = if is_current { shared.current(key).map_or(0, |it| it.rank) + 1 } else { 0 };
        let (key, version) = (key.to_owned(), version.to_owned());
        self.save_version(VersionRecord {
            id,
            key: key.clone(),
            version: version.clone(),
            parcel,
            rank,
            changed_ms: 0,
        })
        .await?;
        Ok(self.catalog.mark_shared(&key, &version)?)
    }

    /// Makes a version that this host has made the current one, on every host.
    pub(super) async fn publish(
        self: &Arc<Self>,
        template: Arc<Template>,
        extra: Vec<String>,
    ) -> Result<()> {
        let key = template.image.name.clone();
        if self.cluster.is_none() {
            return self.serve_as_current(template);
        }
        self.share(&key, &template.version, extra, true).await?;
        self.follow_current(&key).await
    }

    fn serve_as_current(self: &Arc<Self>, template: Arc<Template>) -> Result<()> {
        let key = &template.image.name;
        self.catalog.make_current(key, &template.version)?;
        let is_first = || {
            template.built.is_none() && self.pools.iter().all(|it| it.template().built.is_some())
        };
        let is_default =
            self.default_template().map_or_else(is_first, |name| super::stands_for(key, &name));
        self.serve_template(template, is_default).map(drop)
    }

    pub(super) async fn unpublish(&self, key: &str) -> Result<()> {
        for record in self.templates.shared.of(key).into_iter().filter(|record| record.rank > 0) {
            self.save_version(VersionRecord { rank: 0, ..record }).await?;
        }
        Ok(())
    }

    async fn fetch_version(&self, record: &VersionRecord) -> Result<Template> {
        let _fetching_layers = self.templates.layers_in_flux.read().await;
        Ok(self
            .catalog
            .unpack(self.storage()?, (&record.key, &record.version), &record.parcel)
            .await?)
    }

    /// Makes sure of a version that a sandbox or a snapshot from another host was made from.
    pub(crate) async fn fetch_pinned(&self, pin: &Pin) -> Result<()> {
        let record = self
            .templates
            .shared
            .versions
            .lock()
            .get(&version_id(&pin.template, &pin.version))
            .cloned();
        if let Some(record) =
            record.filter(|_| !self.catalog.is_shared(&pin.template, &pin.version))
        {
            let _fetching = self.templates.shared.fetching.lock("", &pin.template).await;
            self.fetch_version(&record).await?;
        }
        Ok(())
    }

    async fn follow_current(self: &Arc<Self>, key: &str) -> Result<()> {
        let shared = &self.templates.shared;
        let _fetching = shared.fetching.lock("", key).await;
        loop {
            let served = self.pools.get(key).map(|pool| pool.template().version.clone());
            let wanted = {
                let mut behind = shared.behind.lock();
                let wanted = shared.current(key);
                // What the cluster never had is an import that is on its way there.
                let is_foreign =
                    |version: &String| wanted.is_none() && !self.catalog.is_shared(key, version);
                if wanted.as_ref().map(|it| &it.version) == served.as_ref()
                    || served.as_ref().is_some_and(is_foreign)
                {
                    behind.remove(key);
                    return Ok(());
                }
                wanted
            };
            match wanted {
                Some(record) => self.serve_as_current(self.fetch_version(&record).await?.into())?,
                None => self.catalog.withdraw(key).map(|()| self.close_pool(key))?,
            }
            self.templates.untidy.notify_one();
        }
    }

    fn start_following(self: &Arc<Self>, key: String) -> tokio::task::JoinHandle<()> {
        let engine = self.clone();
        self.tasks.spawn(async move {
            if let Some(Err(error)) =
                engine.closing.run_until_cancelled(engine.follow_current(&key)).await
            {
                tracing::error!(template = key, %error, "cannot fetch a template");
                engine.templates.shared.behind.lock().insert(key, true);
            }
        })
    }

    /// Tries again those that failed.
    pub(crate) fn keep_templates_current(self: &Arc<Self>) {
        let failed: Vec<_> = self
            .templates
            .shared
            .behind
            .lock()
            .iter()
            .filter(|(_, has_failed)| **has_failed)
            .map(|(key, _)| key.clone())
            .collect();
        for key in failed.into_iter().filter(|key| self.templates.shared.fetching.is_free("", key))
        {
            self.start_following(key);
        }
    }

    /// Waits for the templates that are being fetched and `matter`. Returns whether all are here.
    pub async fn await_templates(
        self: &Arc<Self>,
        matter: impl Fn(&str) -> bool,
        wait: Duration,
    ) -> bool {
        let behind = || -> Vec<_> {
            let behind = self.templates.shared.behind.lock().clone();
            behind.into_iter().filter(|(key, _)| matter(key)).collect()
        };
        let coming = behind().into_iter().filter(|(_, has_failed)| !has_failed);
        let coming: Vec<_> = coming.map(|(key, _)| self.start_following(key)).collect();
        if !coming.is_empty() {
            let _ = tokio::time::timeout(wait, futures_util::future::join_all(coming)).await;
        }
        behind().is_empty()
    }

    fn fall_behind(self: &Arc<Self>, key: String) {
        self.templates.shared.behind.lock().entry(key.clone()).or_default();
        self.start_following(key);
    }

    pub(crate) async fn refresh_version(self: &Arc<Self>, id: &str) -> anyhow::Result<()> {
        match self.store.get::<VersionRecord>(id).await? {
            Some(record) => {
                let key = record.key.clone();
                self.templates.shared.versions.lock().insert(id.into(), record);
                self.fall_behind(key);
            }
            None => drop(self.templates.shared.versions.lock().remove(id)),
        }
        Ok(())
    }

    /// At start: shares what this host made before it joined, and fetches what it has missed.
    pub(crate) async fn exchange_templates(self: &Arc<Self>) -> Result<()> {
        let (shared, records) = (&self.templates.shared, self.store.all::<VersionRecord>().await?);
        shared
            .versions
            .lock()
            .extend(records.into_iter().map(|record| (record.id.clone(), record)));
        for (key, version) in self.catalog.unshared()? {
            if shared.versions.lock().contains_key(&version_id(&key, &version)) {
                self.catalog.mark_shared(&key, &version)?;
            } else {
                tracing::info!(template = key, "uploading a template for the other hosts");
                let is_current = self.catalog.current(&key).as_ref() == Some(&version);
                self.share(&key, &version, self.contexts_of(&key), is_current).await?;
            }
        }
        let mut keys: Vec<_> = shared.versions.lock().values().map(|it| it.key.clone()).collect();
        keys.extend(self.pools.iter().map(|pool| pool.key().clone()));
        keys.into_iter().for_each(|key| self.fall_behind(key));
        Ok(())
    }

    pub(super) async fn has_sandboxes_with(&self, tag: String) -> Result<bool> {
        let search =
            Search { tags: vec![tag], order: Order::Any, limit: Some(1), ..Search::default() };
        Ok(self.cluster.is_some() && !self.search(search).await?.is_empty())
    }

    pub(crate) async fn forget_unused_versions(&self, unchanged_for: Duration) -> Result<()> {
        let shared = &self.templates.shared;
        let all: Vec<_> = shared.versions.lock().values().cloned().collect();
        for VersionRecord { id, key, version, .. } in all {
            let is_recent =
                |it: &VersionRecord| it.changed_ms + unchanged_for.as_millis() as u64 > unix_ms();
            let is_used = shared.of(&key).iter().any(is_recent)
                || shared.current(&key).is_some_and(|current| current.id == id)
                || self.has_snapshots_with(|pin| (&pin.template, &pin.version) == (&key, &version))
                || self.has_sandboxes_with(version_tag(&key, &version)).await?;
            if !is_used {
                self.store.delete::<VersionRecord>(&id).await.map_err(Error::from)?;
            }
        }
        Ok(())
    }
}
