//! Builds in a cluster. They run on the lead, and every other host follows their records.

use std::sync::Arc;

use simmer_cluster::{Ask, Cluster};
use simmer_runtime::{blocking, disk};

use super::{Build, BuildRecord, BuildRequest, Entry, SYSTEM, TemplateRecord};
use crate::{Engine, Error, Result};

const LOG: &str = "log";

impl Engine {
    fn all_entries(&self) -> Vec<Arc<Entry>> {
        self.templates.entries.lock().values().flat_map(|own| own.values()).cloned().collect()
    }

    fn entry_by_id(&self, id: &str) -> Option<Arc<Entry>> {
        self.all_entries().into_iter().find(|entry| entry.record.lock().id == id)
    }

    /// Whether it was started on this host, whose memory is then ahead of the store.
    pub(super) fn is_own(&self, build: &BuildRecord) -> bool {
        build.host.is_empty() || build.host == self.store.host_id()
    }

    pub(crate) fn is_building(&self) -> bool {
        self.all_entries()
            .iter()
            .filter_map(|entry| entry.running())
            .any(|it| self.is_own(&it.view()))
    }

    /// The layers of a template's build contexts.
    pub(super) fn contexts_of(&self, key: &str) -> Vec<String> {
        let entry = self.all_entries().into_iter().find(|entry| entry.key == key);
        entry.map(|entry| entry.record.lock().context_layers()).unwrap_or_default()
    }

    pub(crate) async fn refresh_template(&self, id: &str) -> anyhow::Result<()> {
        let _changing = self.templates.changing.lock().await;
        match (self.store.get::<TemplateRecord>(id).await?, self.entry_by_id(id)) {
            (Some(record), Some(entry)) if record.team_id == SYSTEM => {
                entry.record.lock().recipe.cache_salt = record.recipe.cache_salt;
            }
            (Some(record), Some(entry)) => *entry.record.lock() = record,
            (Some(record), None) if record.team_id != SYSTEM => {
                // Its first build was recorded before it.
                let mut builds: Vec<BuildRecord> = self.store.all().await?;
                builds.retain(|build| build.template_id == id);
                builds.sort_by_key(|build| build.created_us);
                self.index_template(
                    record,
                    builds.into_iter().map(|it| self.past_build(it)).collect(),
                );
            }
            (None, Some(entry)) => self.unindex_template(&entry),
            _ => {}
        }
        Ok(())
    }

    pub(crate) async fn refresh_build(&self, id: &str) -> anyhow::Result<()> {
        let _changing = self.templates.changing.lock().await;
        let is_it = |build: &Arc<Build>| build.record.lock().id == id;
        let Some(record) = self.store.get::<BuildRecord>(id).await? else {
            self.all_entries().iter().for_each(|entry| entry.builds.lock().retain(|it| !is_it(it)));
            return disk::remove(&self.logs_dir().join(id));
        };
        if let Some(entry) = self.entry_by_id(&record.template_id) {
            let mut builds = entry.builds.lock();
            match builds.iter().find(|build| is_it(build)) {
                Some(_) if self.is_own(&record) => {}
                Some(build) => *build.record.lock() = record,
                None => builds.push(self.past_build(record)),
            }
            builds.sort_by_key(|build| build.record.lock().created_us);
        }
        Ok(())
    }

    pub(crate) async fn end_abandoned_builds(&self, cluster: &Cluster) -> Result<()> {
        let (roster, entries) = (cluster.roster(), self.all_entries());
        let running = entries.iter().filter_map(|entry| entry.running()).map(|build| build.view());
        for mut record in running.filter(|_| self.is_lead()).collect::<Vec<_>>() {
            if !self.is_own(&record) && roster.get(&record.host).is_none_or(|host| host.is_lost()) {
                record.cut_off();
                self.store.replace(&record).await?;
            }
        }
        Ok(())
    }

    /// Returns once a system template that no host has built is, or has failed to be.
    pub(crate) async fn build_first(self: &Arc<Self>, key: &str) -> Result<()> {
        self.await_templates(|other| other == key, std::time::Duration::MAX).await;
        if !self.pools.contains_key(key) {
            self.build_template(SYSTEM, key, BuildRequest::default()).await?.0.log.closed().await;
        }
        Ok(())
    }

    pub(super) async fn have_lead_build(self: &Arc<Self>, key: &str) -> Result<()> {
        let roster = self.cluster().map(|cluster| (cluster, cluster.roster()));
        let Some((cluster, lead)) = roster.as_ref().and_then(|(it, roster)| {
            Some((it, roster.others().find(|peer| peer.id == roster.lead())?))
        }) else {
            return self.build_first(key).await;
        };
        let unreachable = |error| Error::Unavailable(format!("cannot reach the lead: {error:#}"));
        cluster
            .link
            .ask(lead, &Ask::Build(key.into()))
            .await
            .map_err(unreachable)?
            .map_err(Error::Conflict)?;
        self.await_templates(|other| other == key, std::time::Duration::MAX).await;
        Ok(())
    }

    /// For whichever host is the lead later. A log is not worth failing a build for.
    pub(super) async fn upload_log(&self, build: &Build) -> Option<simmer_snapshotter::Blob> {
        let storage = self.cluster.as_ref().and(self.storage.as_ref())?;
        let (scope, files) =
            (format!("builds/{}", build.view().id), vec![(LOG, build.log.path.clone())]);
        storage.upload(&scope, files, None).await.ok().map(|upload| upload.blob)
    }

    /// Brings the log of another host's build here.
    pub async fn fetch_log(&self, build: &Build) -> Result<()> {
        let Some(log) = build.view().log.filter(|_| !build.log.path.exists()) else {
            return Ok(());
        };
        let (draft, path) = (self.backend.scratch(), build.log.path.clone());
        self.storage()?.download(&log, &draft).await?;
        Ok(blocking(move || disk::commit(&draft.join(LOG), &path)).await?)
    }
}
