//! Every template's record, its builds, and the version that new sandboxes get.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use simmer_common::{Error, Result};
use simmer_protocol::Language;
use simmer_runtime::{Resources, blocking, disk};
use simmer_store::Store;
use tokio::sync::watch;

use super::names::{self, BASE, Naming, short, shown_name, stands_for};
use super::system;
use crate::build::{Build, BuildRecord, Log, Recipe, SYSTEM, TemplateRecord};
use crate::{Catalog, HOST, SYSTEM_PREFIX, Template};

pub struct TemplateIndex {
    naming: Naming,
    catalog: Arc<Catalog>,
    store: Store,
    logs_dir: PathBuf,
    /// The templates that are built from a recipe, by team and then by name.
    entries: Mutex<HashMap<String, BTreeMap<String, Arc<Entry>>>>,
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
        self.current.borrow().keys().cloned().collect()
    }

    fn set_current(&self, template: Arc<Template>, is_default: bool) {
        let key = template.image.name.clone();
        self.current.send_modify(|all| drop(all.insert(key, Current { template, is_default })));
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

    fn default_name(&self) -> Option<String> {
        let host = || self.naming.defaults_to_host.then(|| HOST.to_owned());
        let only = || {
            let mut names = self.imported().into_iter().filter(|it| it.image.name != HOST);
            names.next().filter(|_| names.next().is_none()).map(|it| it.image.name.clone())
        };
        self.naming.default_template.clone().or_else(host).or_else(only)
    }

    /// Gives the name that a call means when it may have named none.
    pub fn name_or_default(&self, name: Option<&str>) -> String {
        name.map(String::from).or_else(|| self.default_name()).unwrap_or_else(|| BASE.into())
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

    pub(super) fn own_entry(&self, team_id: &str, name: &str) -> Option<Arc<Entry>> {
        let entries = self.entries.lock();
        let own = entries.get(team_id)?;
        own.get(name).or_else(|| own.values().find(|entry| entry.record.lock().id == name)).cloned()
    }

    fn system_entry(&self, name: &str) -> Option<Arc<Entry>> {
        self.own_entry(SYSTEM, name)
            .or_else(|| self.own_entry(SYSTEM, &format!("{SYSTEM_PREFIX}{name}")))
    }

    fn shared(&self, key: &str) -> Option<Arc<Template>> {
        self.current(key).filter(|template| template.team_id().is_none())
    }

    pub(super) fn entry(&self, team_id: &str, name: &str) -> Result<Arc<Entry>> {
        let is_imported = self.shared(name).is_some_and(|template| template.built.is_none());
        let system = || self.system_entry(name).filter(|_| !is_imported);
        self.own_entry(team_id, name)
            .or_else(system)
            .ok_or_else(|| Error::no_such("template", name))
    }

    /// Gives the name that the operator has put in place of this one.
    fn alias<'a>(&'a self, name: &'a str) -> &'a str {
        let Naming { aliases, default_template, .. } = &self.naming;
        let given = aliases.iter().find(|(alias, _)| stands_for(alias, name)).map(|(_, to)| to);
        let stands_for_base = short(name) == BASE && self.shared(BASE).is_none();
        given.or(default_template.as_ref().filter(|_| stands_for_base)).map_or(name, String::as_str)
    }

    /// Gives the current version, or else the entry of a template that is not built yet.
    pub(super) fn find(
        &self,
        team_id: &str,
        name: &str,
    ) -> std::result::Result<Arc<Template>, Option<Arc<Entry>>> {
        let current = |entry: Arc<Entry>| self.current(&entry.key).ok_or(Some(entry));
        if let Some(entry) = self.own_entry(team_id, name) {
            return current(entry);
        }
        if let Some(imported) = self.shared(name).filter(|template| template.built.is_none()) {
            return Ok(imported);
        }
        let system_key = self.system_entry(name).map(|entry| entry.key.clone());
        let name = self.alias(system_key.as_deref().unwrap_or(name));
        match (self.own_entry(team_id, name), self.shared(short(name))) {
            (Some(entry), _) => current(entry),
            (None, Some(template)) => Ok(template),
            (None, None) => current(self.system_entry(name).ok_or(None)?),
        }
    }

    pub fn ready(&self, team_id: &str, name: &str) -> Option<Arc<Template>> {
        self.find(team_id, name).ok()
    }

    /// Whether `name` could come to mean the template with this key.
    pub(super) fn may_mean(&self, team_id: &str, name: &str, key: &str) -> bool {
        let is_it = |name: &str| stands_for(key, name) || key == names::key(team_id, name);
        is_it(name)
            || is_it(self.alias(name))
            || self.entry(team_id, name).is_ok_and(|it| it.key == key)
    }

    /// Whether `name` means the template with this key, in whichever version.
    pub fn means(&self, team_id: &str, name: &str, key: &str) -> bool {
        match self.ready(team_id, name) {
            Some(template) => template.image.name == key,
            None => stands_for(shown_name(key), name),
        }
    }

    /// A claim for cells asks its pool for this, so that the pool goes on starting its kernels.
    pub fn kernel_language(&self, team_id: &str, name: Option<&str>) -> Option<Language> {
        let template = self.ready(team_id, &self.name_or_default(name))?;
        template.image.prestart.languages.iter().copied().find(|it| *it == Language::Ipython)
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
        let (entry, current) = (self.entry(team_id, name).ok(), self.ready(team_id, name));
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
        match self.entry(team_id, name) {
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
        let entry = self.all_entries().into_iter().find(|entry| entry.key == key);
        entry.map(|entry| entry.record.lock().context_layers()).unwrap_or_default()
    }

    /// Reads a template's record from the store again.
    pub async fn refresh_template(&self, id: &str) -> anyhow::Result<()> {
        let _changing = self.changing.lock().await;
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
