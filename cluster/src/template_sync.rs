//! Templates in a cluster: the lead builds a version, and the others fetch it from the bucket.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use simmer_common::{Error, KeyedLocks, Result, Tasks};
use simmer_protocol::unix_ms;
use simmer_runtime::{Backend, blocking, disk};
use simmer_sandboxes::orphans::{self, GRACE};
use simmer_sandboxes::{Snapshots, tags};
use simmer_snapshotter::{
    Blob, Build, BuildRecord, Catalog, Collector, Distribution, Peers, Storage, Template,
    TemplateIndex,
};
use simmer_store::Store;
use tokio::task::JoinHandle;

use crate::directory::is_tag_used;
use crate::membership::Membership;
use crate::message::Ask;
use crate::versions::{VersionRecord, Versions, version_id};

const LOG: &str = "log";

pub struct TemplateSync {
    this: Weak<Self>,
    versions: Versions,
    /// The templates that may not be at their current version here, and whether fetching has failed.
    behind: Mutex<HashMap<String, bool>>,
    fetching: KeyedLocks,
    membership: Arc<Membership>,
    index: Arc<TemplateIndex>,
    collector: Arc<Collector>,
    catalog: Arc<Catalog>,
    backend: Arc<dyn Backend>,
    storage: Arc<Storage>,
    store: Store,
    tasks: Tasks,
}

impl TemplateSync {
    pub async fn open(
        membership: Arc<Membership>,
        (index, collector, catalog): (Arc<TemplateIndex>, Arc<Collector>, Arc<Catalog>),
        backend: Arc<dyn Backend>,
        storage: Arc<Storage>,
        store: Store,
        tasks: Tasks,
    ) -> anyhow::Result<Arc<Self>> {
        let (versions, (behind, fetching)) =
            (Versions::read(store.clone()).await?, Default::default());
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            versions,
            behind,
            fetching,
            membership,
            index,
            collector,
            catalog,
            backend,
            storage,
            store,
            tasks,
        }))
    }

    /// Shares what this host made before it joined, and starts to fetch what it has missed.
    pub(crate) async fn exchange(&self) -> Result<()> {
        for (key, version) in self.catalog.unshared()? {
            if self.versions.get(&key, &version).is_some() {
                self.catalog.mark_shared(&key, &version)?;
            } else {
                tracing::info!(template = key, "uploading a template for the other hosts");
                self.share(&key, &version, self.catalog.current(&key).as_ref() == Some(&version))
                    .await?;
            }
        }
        for key in self.versions.all().into_iter().map(|it| it.key).chain(self.index.current_keys())
        {
            self.fall_behind(key);
        }
        Ok(())
    }

    async fn share(&self, key: &str, version: &str, is_current: bool) -> Result<()> {
        // The version does not use its build contexts, but its next build will.
        let (id, contexts) = (version_id(key, version), self.index.context_layers(key));
        let package = match self.store.get::<VersionRecord>(&id).await? {
            Some(earlier) => earlier.package,
            None => {
                let (scope, known) =
                    (format!("templates/{id}"), |layer: &str| self.versions.layer(layer));
                self.catalog.pack(&self.storage, &scope, (key, version), contexts, known).await?
            }
        };
        let rank =
            if is_current { self.versions.current(key).map_or(0, |it| it.rank) + 1 } else { 0 };
        self.versions
            .save(VersionRecord {
                id,
                key: key.into(),
                version: version.into(),
                package,
                rank,
                changed_ms: 0,
            })
            .await?;
        Ok(self.catalog.mark_shared(key, version)?)
    }

    async fn download(&self, record: &VersionRecord) -> Result<Template> {
        let _adding_layers = self.collector.keep_layers().await;
        Ok(self
            .catalog
            .unpack(&self.storage, (&record.key, &record.version), &record.package)
            .await?)
    }

    async fn catch_up(&self, key: &str) -> Result<()> {
        let _fetching = self.fetching.lock(key).await;
        loop {
            let served = self.index.current(key).map(|template| template.version.clone());
            let wanted = {
                let mut behind = self.behind.lock();
                let wanted = self.versions.current(key);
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
                Some(record) => {
                    self.index.make_current(self.download(&record).await?.into()).await?
                }
                None => self.index.withdraw(key).await?,
            }
            self.collector.collect_soon();
        }
    }

    fn start_catching_up(&self, key: String) -> JoinHandle<()> {
        let this = self.this.upgrade().expect("it is only ever in an `Arc`");
        self.tasks.spawn(async move {
            if let Some(Err(error)) =
                this.tasks.closing().run_until_cancelled(this.catch_up(&key)).await
            {
                tracing::error!(template = key, %error, "cannot fetch a template");
                this.behind.lock().insert(key, true);
            }
        })
    }

    fn fall_behind(&self, key: String) {
        self.behind.lock().entry(key.clone()).or_default();
        self.start_catching_up(key);
    }

    pub(crate) fn retry_failures(&self) {
        let behind = self.behind.lock().clone();
        for (key, has_failed) in behind {
            if has_failed && self.fetching.of(&key).try_write().is_ok() {
                self.start_catching_up(key);
            }
        }
    }

    pub(crate) async fn refresh(&self, id: &str) -> anyhow::Result<()> {
        if let Some(key) = self.versions.refresh(id).await? {
            self.fall_behind(key);
        }
        Ok(())
    }

    /// The lead marks as failed the builds whose host is lost.
    pub(crate) async fn end_abandoned_builds(&self) -> Result<()> {
        let roster = self.membership.roster();
        for mut build in
            self.index.running_builds().into_iter().filter(|_| self.membership.is_lead())
        {
            if !self.index.is_own(&build)
                && roster.get(&build.host).is_none_or(|host| host.is_lost())
            {
                build.cut_off();
                self.store.replace(&build).await?;
            }
        }
        Ok(())
    }

    /// Removes from the bucket and the store what no template, sandbox or snapshot needs.
    pub(crate) async fn collect(&self, snapshots: &Snapshots) -> anyhow::Result<()> {
        let (store, storage) = (&self.store, &self.storage);
        orphans::remove::<BuildRecord>(store, storage, "builds").await?;
        orphans::remove::<VersionRecord>(store, storage, "templates").await?;
        // Layers go a round after their last version, so a build that has just reused one is seen.
        let (layers, versions) =
            (storage.scopes("layers").await?, store.all::<VersionRecord>().await?);
        for key in layers
            .iter()
            .filter(|key| !versions.iter().any(|it| it.package.layers.contains_key(*key)))
        {
            storage.remove_if_older(&format!("layers/{key}"), GRACE).await?;
        }
        for VersionRecord { id, key, version, .. } in self.versions.all() {
            let is_recent =
                |it: &VersionRecord| it.changed_ms + GRACE.as_millis() as u64 > unix_ms();
            let is_used = self.versions.of(&key).iter().any(is_recent)
                || self.versions.current(&key).is_some_and(|current| current.id == id)
                || !snapshots
                    .index
                    .filter(|it| it.template.key == key && it.template.version == version)
                    .is_empty()
                || self.index.is_tagged(&key, &version)
                || is_tag_used(store, tags::version(&key, &version)).await?;
            if !is_used {
                store.delete::<VersionRecord>(&id).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Peers for TemplateSync {
    async fn fetch(&self, key: &str, version: &str) -> Result<()> {
        if let Some(record) =
            self.versions.get(key, version).filter(|_| !self.catalog.is_shared(key, version))
        {
            let _fetching = self.fetching.lock(key).await;
            self.download(&record).await?;
        }
        Ok(())
    }

    async fn fetch_layer(&self, key: &str) -> Result<()> {
        let Some(blob) = self.versions.layer(key) else { return Ok(()) };
        Ok(self.catalog.unpack_layer(&self.storage, key, &blob).await?)
    }
}

#[async_trait]
impl Distribution for TemplateSync {
    async fn publish(&self, template: Arc<Template>) -> Result<()> {
        self.share(&template.image.name, &template.version, true).await?;
        self.catch_up(&template.image.name).await
    }

    async fn offer(&self, Template { image, version, .. }: &Template) -> Result<()> {
        // Saving it again keeps it from being collected before its tag is stored.
        match self.versions.get(&image.name, version) {
            Some(record) => self.versions.save(record).await,
            None => self.share(&image.name, version, false).await,
        }
    }

    async fn withdraw(&self, key: &str) -> Result<()> {
        for record in self.versions.of(key).into_iter().filter(|record| record.rank > 0) {
            self.versions.save(VersionRecord { rank: 0, ..record }).await?;
        }
        self.index.withdraw(key).await
    }

    async fn wait_for(
        &self,
        test: &(dyn for<'a> Fn(&'a str) -> bool + Sync),
        most: Duration,
    ) -> bool {
        let behind = || -> Vec<_> {
            let behind = self.behind.lock().clone();
            behind.into_iter().filter(|(key, _)| test(key)).collect()
        };
        let coming = behind().into_iter().filter(|(_, has_failed)| !has_failed);
        let coming: Vec<_> = coming.map(|(key, _)| self.start_catching_up(key)).collect();
        if !coming.is_empty() {
            let _ = tokio::time::timeout(most, join_all(coming)).await;
        }
        behind().is_empty()
    }

    async fn delegate_build(&self, key: &str) -> Result<bool> {
        let roster = self.membership.roster();
        let Some(lead) = roster.others().find(|peer| peer.id == roster.lead()) else {
            return Ok(false);
        };
        let unreachable = |error| Error::Unavailable(format!("cannot reach the lead: {error:#}"));
        self.membership
            .link
            .ask(lead, &Ask::Build(key.into()))
            .await
            .map_err(unreachable)?
            .map_err(Error::Conflict)?;
        self.wait_for(&|other| other == key, Duration::MAX).await;
        Ok(true)
    }

    /// This is for whichever host is the lead later. A log is not worth failing a build for.
    async fn upload_log(&self, build: &Build) -> Option<Blob> {
        let (scope, files) =
            (format!("builds/{}", build.view().id), vec![(LOG, build.log.path.clone())]);
        self.storage.upload(&scope, files, None).await.ok().map(|upload| upload.blob)
    }

    async fn fetch_log(&self, build: &Build) -> Result<()> {
        let Some(log) = build.view().log.filter(|_| !build.log.path.exists()) else {
            return Ok(());
        };
        let (draft, path) = (self.backend.scratch(), build.log.path.clone());
        self.storage.download(&log, &draft).await?;
        Ok(blocking(move || disk::commit(&draft.join(LOG), &path)).await?)
    }
}
