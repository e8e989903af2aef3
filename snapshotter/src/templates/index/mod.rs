//! Every template's record, its builds, and the version that new sandboxes get.

mod lookup;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use simmer_common::{Error, Result};
use simmer_runtime::{Resources, blocking, disk};
use simmer_store::Store;
use tokio::sync::watch;

use super::names::{self, Naming, stands_for};
use super::system;
use super::tags::{DEFAULT_TAG, Tag, split_tag, with_tag};
use crate::build::{Build, BuildRecord, BuildStatus, Log, Recipe, SYSTEM, TemplateRecord};
use crate::{Catalog, HOST, Template};

pub struct TemplateIndex {
    naming: Naming,
    catalog: Arc<Catalog>,
    store: Store,
    logs_dir: PathBuf,
    /// The templates that are built from a recipe, by team and then by name.
    entries: Mutex<HashMap<String, BTreeMap<String, Arc<Entry>>>>,
    /// It has each tag's version too, under its tagged key, once this host has that.
    current: watch::Sender<BTreeMap<String, Current>>,
    /// This is held to create, start building or delete a template.
    pub(super) changing: tokio::sync::Mutex<()>,
}

/// The version of a template that new sandboxes get.
#[derive(Clone)]
pub struct Current {
    pub template: Arc<Template>,
    pub is_default: bool,
}

pub(super) struct Entry {
    pub key: String,
    pub record: Mutex<TemplateRecord>,
    /// The oldest is first.
    pub builds: Mutex<Vec<Arc<Build>>>,
}

impl Entry {
    pub fn latest(&self) -> Option<Arc<Build>> {
        self.builds.lock().last().cloned()
    }

    pub fn running(&self) -> Option<Arc<Build>> {
        self.latest().filter(|build| !build.status().is_final())
    }
}

pub struct TemplateView {
    pub id: String,
    pub name: String,
    /// This is `None` for a template that every team may use.
    pub team_id: Option<String>,
    pub created_ms: u64,
    pub resources: Resources,
    pub current: Option<Arc<Template>>,
    pub size_bytes: Option<u64>,
    pub latest_build: Option<BuildRecord>,
    pub recipe: Option<Recipe>,
}

impl TemplateIndex {
    pub async fn open(
        data_dir: &Path,
        naming: Naming,
        catalog: Arc<Catalog>,
        store: Store,
    ) -> anyhow::Result<Arc<Self>> {
        let (logs_dir, (entries, current, changing)) =
            (data_dir.join("builds"), Default::default());
        let index = Self { naming, catalog, store, logs_dir, entries, current, changing };
        index.read_records().await?;
        let templates = index.catalog.list()?;
        let is_imported = |it: &Template| it.built.is_none() && it.image.name != HOST;
        let imported = templates.iter().filter(|template| is_imported(template)).count();
        let default = index.default_name();
        for template in templates {
            let is_default = match &default {
                Some(name) => stands_for(&template.image.name, name),
                None => imported == 1 && is_imported(&template),
            };
            index.set_current(template.into(), is_default);
        }
        index.all_entries().iter().for_each(|entry| index.follow_tags(entry));
        Ok(index.into())
    }

    async fn read_records(&self) -> anyhow::Result<()> {
        let stored: Vec<TemplateRecord> = self.store.all().await?;
        let mut builds: Vec<BuildRecord> = self.store.all().await?;
        builds.sort_by_key(|build| build.created_us);
        disk::sweep(&self.logs_dir, builds.iter().map(|build| &*build.id).collect())?;
        let mut by_template = HashMap::<_, Vec<_>>::new();
        for mut record in builds {
            if !record.status.is_final() && self.is_own(&record) {
                record.cut_off();
                // The next start finds the same if this fails, and a full disk must not stop us.
                let _ = self.store.put(&record).await;
            }
            by_template
                .entry(record.template_id.clone())
                .or_default()
                .push(self.past_build(record));
        }
        // A system template's recipe is this release's, whatever was stored.
        let system = system::records().map(|mut record| {
            if let Some(earlier) = stored.iter().find(|earlier| earlier.id == record.id) {
                record.recipe.cache_salt.clone_from(&earlier.recipe.cache_salt);
            }
            record
        });
        for record in stored.iter().filter(|record| record.team_id != SYSTEM).cloned().chain(system)
        {
            let builds = by_template.remove(&record.id).unwrap_or_default();
            self.add(record, builds);
        }
        for orphan in by_template.values().flatten().filter(|build| self.is_own(&build.view())) {
            self.forget_build(orphan).await?;
        }
        Ok(())
    }

    /// The receiver sees every change of the current versions, by key.
    pub fn watch(&self) -> watch::Receiver<BTreeMap<String, Current>> {
        self.current.subscribe()
    }

    pub fn current(&self, key: &str) -> Option<Arc<Template>> {
        self.current.borrow().get(key).map(|current| current.template.clone())
    }

    pub fn current_keys(&self) -> Vec<String> {
        let current = self.current.borrow();
        current
            .iter()
            .filter(|(_, it)| it.template.tag.is_none())
            .map(|(key, _)| key.clone())
            .collect()
    }

    fn set_current(&self, template: Arc<Template>, is_default: bool) {
        let key = template.image.name.clone();
        self.current.send_modify(|all| drop(all.insert(key, Current { template, is_default })));
    }

    /// Serves the versions that the record's tags name, of those that this host has.
    pub(super) fn follow_tags(&self, entry: &Entry) {
        let record = entry.record.lock();
        let load = |(name, Tag { version, .. }): (&String, &Tag)| {
            let key = with_tag(&entry.key, Some(name));
            let load = || {
                Some(
                    Template {
                        tag: Some(name.clone()),
                        ..self.catalog.load(&entry.key, version).ok()?
                    }
                    .into(),
                )
            };
            let template = self.current(&key).filter(|it| it.version == *version).or_else(load)?;
            Some((key, Current { template, is_default: false }))
        };
        let tagged: Vec<_> = record.tags.iter().filter_map(load).collect();
        self.current.send_modify(|all| {
            all.retain(|_, it| it.template.tag.is_none() || it.template.image.name != entry.key);
            all.extend(tagged);
        });
    }

    /// Gives a team's own template's tags, `default` among them.
    pub fn tags(&self, team_id: &str, name: &str) -> Result<BTreeMap<String, Tag>> {
        match self.own_entry(team_id, &split_tag(name).0) {
            Some(entry) => Ok(self.tags_of(&entry)),
            None => self.get(team_id, name).map(|_| BTreeMap::new()),
        }
    }

    pub(super) fn tags_of(&self, entry: &Entry) -> BTreeMap<String, Tag> {
        let TemplateRecord { id, mut tags, .. } = entry.record.lock().clone();
        if let Some(current) = self.current(&entry.key) {
            let (version, builds) = (current.version.clone(), entry.builds.lock().clone());
            // A build from before tags does not name its version.
            let made_it = |it: &BuildRecord| {
                it.version.as_ref().map_or(it.status == BuildStatus::Ready, |own| *own == version)
            };
            let build = builds.iter().rev().map(|it| it.view()).find(made_it).map(|it| it.id);
            let tagged = || Some(tags.values().find(|it| it.version == version)?.build_id.clone());
            let build_id = build.or_else(tagged).unwrap_or(id);
            tags.insert(
                DEFAULT_TAG.into(),
                Tag { version, build_id, created_ms: current.created_ms },
            );
        }
        tags
    }

    pub fn is_tagged(&self, key: &str, version: &str) -> bool {
        let names_it =
            |entry: &Entry| entry.record.lock().tags.values().any(|it| it.version == version);
        self.all_entries().iter().any(|entry| entry.key == key && names_it(entry))
    }

    pub(super) fn entry_by_key(&self, key: &str) -> Option<Arc<Entry>> {
        self.all_entries().into_iter().find(|entry| entry.key == key)
    }

    pub async fn make_current(&self, template: Arc<Template>) -> Result<()> {
        let (catalog, made) = (self.catalog.clone(), template.clone());
        blocking(move || catalog.make_current(&made.image.name, &made.version)).await?;
        let is_default = match self.default_name() {
            Some(name) => stands_for(&template.image.name, &name),
            None => template.built.is_none() && self.imported().is_empty(),
        };
        self.set_current(template, is_default);
        Ok(())
    }

    pub async fn withdraw(&self, key: &str) -> Result<()> {
        let (catalog, name) = (self.catalog.clone(), key.to_owned());
        blocking(move || catalog.withdraw(&name)).await?;
        self.current.send_modify(|all| drop(all.remove(key)));
        Ok(())
    }

    /// Gives the templates that no recipe made, `host` among them.
    fn imported(&self) -> Vec<Arc<Template>> {
        let current = self.current.borrow();
        current.values().map(|it| &it.template).filter(|it| it.built.is_none()).cloned().collect()
    }

    pub(super) fn add(&self, record: TemplateRecord, builds: Vec<Arc<Build>>) -> Arc<Entry> {
        let (team_id, name) = (record.team_id.clone(), record.name.clone());
        let key = names::key(&team_id, &name);
        let entry = Arc::new(Entry { key, record: record.into(), builds: builds.into() });
        self.entries.lock().entry(team_id).or_default().insert(name, entry.clone());
        entry
    }

    /// A system template keeps its entry.
    pub(super) fn remove(&self, entry: &Entry) {
        entry.record.lock().tags.clear();
        self.follow_tags(entry);
        let TemplateRecord { team_id, name, .. } = entry.record.lock().clone();
        if let Some(own) = self.entries.lock().get_mut(&team_id).filter(|_| team_id != SYSTEM) {
            own.remove(&name);
        }
    }

    pub(super) fn entries_of(&self, team_id: &str) -> Vec<Arc<Entry>> {
        self.entries.lock().get(team_id).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(super) fn all_entries(&self) -> Vec<Arc<Entry>> {
        self.entries.lock().values().flat_map(BTreeMap::values).cloned().collect()
    }

    fn entry_by_id(&self, id: &str) -> Option<Arc<Entry>> {
        self.all_entries().into_iter().find(|entry| entry.record.lock().id == id)
    }

    fn describe(
        &self,
        entry: Option<&Entry>,
        current: Option<Arc<Template>>,
    ) -> Option<TemplateView> {
        let record = entry.map(|entry| entry.record.lock().clone());
        let (id, name, created_ms) = match (&record, &current) {
            (Some(record), _) => (record.id.clone(), record.name.clone(), record.created_ms),
            (None, Some(it)) => (it.image.name.clone(), it.image.name.clone(), it.created_ms),
            (None, None) => return None,
        };
        let planned = || Some(record.as_ref()?.recipe.settings.resources());
        let built = current.as_ref().and_then(|template| template.built.as_ref());
        Some(TemplateView {
            id,
            name,
            created_ms,
            team_id: record.as_ref().map(|it| it.team_id.clone()).filter(|team| team != SYSTEM),
            resources: current
                .as_ref()
                .map(|template| template.image.resources)
                .or_else(planned)?,
            size_bytes: built
                .map(|it| it.stack.iter().map(|key| self.catalog.layers.size(key)).sum()),
            latest_build: entry.and_then(Entry::latest).map(|build| build.view()),
            recipe: record.map(|record| record.recipe),
            current,
        })
    }

    pub fn get(&self, team_id: &str, name: &str) -> Result<TemplateView> {
        let ((plain, tag), current) = (split_tag(name), self.ready(team_id, name));
        let has_tag =
            |entry: &Arc<Entry>| tag.is_none_or(|tag| entry.record.lock().tags.contains_key(tag));
        let entry = self.entry(team_id, &plain).ok().filter(has_tag);
        self.describe(entry.as_deref(), current).ok_or_else(|| Error::no_such("template", name))
    }

    /// Gives the team's own templates and the shared ones, by name.
    pub fn list(&self, team_id: &str) -> Vec<TemplateView> {
        let entries = [self.entries_of(team_id), self.entries_of(SYSTEM)].concat();
        let names: Vec<_> = entries.iter().map(|entry| entry.record.lock().name.clone()).collect();
        let built = names.iter().flat_map(|name| self.get(team_id, name));
        let imported = self.imported().into_iter().filter_map(|it| self.describe(None, Some(it)));
        let mut all: Vec<_> = built.chain(imported).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// The newest is first.
    pub fn builds(&self, team_id: &str, name: &str) -> Result<Vec<Arc<Build>>> {
        match self.entry(team_id, &split_tag(name).0) {
            Ok(entry) => Ok(entry.builds.lock().iter().rev().cloned().collect()),
            Err(_) => self.get(team_id, name).map(|_| Vec::new()),
        }
    }

    pub fn build(&self, team_id: &str, name: &str, id: &str) -> Result<Arc<Build>> {
        let found = self.builds(team_id, name)?.into_iter().find(|it| it.record.lock().id == id);
        found.ok_or_else(|| Error::no_such("build", id))
    }

    pub fn running_builds(&self) -> Vec<BuildRecord> {
        self.all_entries().iter().filter_map(|entry| Some(entry.running()?.view())).collect()
    }

    /// Whether the build was started on this host, whose memory is then ahead of the store.
    pub fn is_own(&self, build: &BuildRecord) -> bool {
        build.host.is_empty() || build.host == self.store.host_id()
    }

    pub(super) fn log_path(&self, build_id: &str) -> PathBuf {
        self.logs_dir.join(build_id)
    }

    /// Describes a build that does not run on this host.
    fn past_build(&self, record: BuildRecord) -> Arc<Build> {
        let log = Log::ended(self.log_path(&record.id));
        Arc::new(Build { record: record.into(), log, cancel: Default::default() })
    }

    pub(super) async fn forget_build(&self, build: &Build) -> anyhow::Result<()> {
        self.store.delete::<BuildRecord>(&build.view().id).await?;
        disk::remove(&build.log.path)
    }

    /// Gives the layers of a template's build contexts.
    pub fn context_layers(&self, key: &str) -> Vec<String> {
        self.entry_by_key(key).map(|entry| entry.record.lock().context_layers()).unwrap_or_default()
    }

    /// Reads a template's record from the store again.
    pub async fn refresh_template(&self, id: &str) -> anyhow::Result<()> {
        let _changing = self.changing.lock().await;
        match (self.store.get::<TemplateRecord>(id).await?, self.entry_by_id(id)) {
            (Some(record), Some(entry)) if record.team_id == SYSTEM => {
                entry.record.lock().recipe.cache_salt = record.recipe.cache_salt;
            }
            (Some(record), Some(entry)) => {
                *entry.record.lock() = record;
                self.follow_tags(&entry);
            }
            (Some(record), None) if record.team_id != SYSTEM => {
                // Its first build was recorded before it.
                let mut builds: Vec<BuildRecord> = self.store.all().await?;
                builds.retain(|build| build.template_id == id);
                builds.sort_by_key(|build| build.created_us);
                self.add(record, builds.into_iter().map(|it| self.past_build(it)).collect());
            }
            (None, Some(entry)) => self.remove(&entry),
            _ => {}
        }
        Ok(())
    }

    /// Reads a build's record from the store again.
    pub async fn refresh_build(&self, id: &str) -> anyhow::Result<()> {
        let _changing = self.changing.lock().await;
        let is_it = |build: &Arc<Build>| build.record.lock().id == id;
        let Some(record) = self.store.get::<BuildRecord>(id).await? else {
            for entry in self.all_entries() {
                entry.builds.lock().retain(|build| !is_it(build));
            }
            return disk::remove(&self.log_path(id));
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
}
