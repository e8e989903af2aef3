//! Templates that are built from images: their records, builds and names.

mod base;
mod build;
mod caches;
mod changes;
mod collect;
mod inputs;
mod lead;
mod log;
mod mask;
mod names;
mod record;
mod share;
mod stages;
mod steps;
mod system;
mod workshop;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use simmer_runtime::Resources;
use simmer_snapshotter::Template;
use tokio::sync::{Notify, RwLock, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::base::ImageSettings;
pub use self::changes::BuildRequest;
pub use self::collect::keep_tidy;
pub use self::log::{Log, LogLine, LogStream};
pub use self::names::{shown_name, stands_for};
pub use self::record::{BuildRecord, BuildStatus, Dockerfile, Recipe, TemplateRecord};
pub use self::share::VersionRecord;
use self::system::SYSTEM;
use crate::admission::cores;
use crate::{Engine, Error, Result};

pub struct Templates {
    /// By team, then name.
    entries: Mutex<HashMap<String, BTreeMap<String, Arc<Entry>>>>,
    /// Held to create, start building, import or delete one.
    changing: tokio::sync::Mutex<()>,
    lanes: Semaphore,
    /// Read by each build and upload, and written to collect layers.
    layers_in_flux: RwLock<()>,
    /// The layers that are being made.
    making: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// When each context's layer was last uploaded.
    uploads: Mutex<HashMap<String, Instant>>,
    untidy: Notify,
    shared: share::Shared,
}

impl Default for Templates {
    fn default() -> Self {
        let (entries, changing, layers_in_flux, making, uploads, untidy, shared) =
            Default::default();
        let lanes = Semaphore::new((cores() / 2).max(2));
        Self { entries, changing, lanes, layers_in_flux, making, uploads, untidy, shared }
    }
}

struct Entry {
    /// Its name in the catalog, and its pool's.
    key: String,
    record: Mutex<TemplateRecord>,
    /// Oldest first.
    builds: Mutex<Vec<Arc<Build>>>,
}

impl Entry {
    fn latest(&self) -> Option<Arc<Build>> {
        self.builds.lock().last().cloned()
    }

    fn running(&self) -> Option<Arc<Build>> {
        self.latest().filter(|build| !build.status().is_final())
    }
}

pub struct Build {
    record: Mutex<BuildRecord>,
    pub log: Log,
    cancel: CancellationToken,
}

impl Build {
    pub fn view(&self) -> BuildRecord {
        self.record.lock().clone()
    }

    pub fn status(&self) -> BuildStatus {
        self.record.lock().status
    }

    /// Returns once it has stopped, or had ended anyway.
    pub async fn cancel(&self) {
        self.cancel.cancel();
        self.log.closed().await;
    }
}

pub struct TemplateView {
    pub id: String,
    pub name: String,
    /// `None` for one that every team may use.
    pub team_id: Option<String>,
    pub created_ms: u64,
    pub resources: Resources,
    pub current: Option<Arc<Template>>,
    pub size_bytes: Option<u64>,
    pub latest_build: Option<BuildRecord>,
    pub recipe: Option<Recipe>,
}

impl Engine {
    fn logs_dir(&self) -> PathBuf {
        self.settings.data_dir.join("builds")
    }

    fn index_template(&self, record: TemplateRecord, builds: Vec<Arc<Build>>) -> Arc<Entry> {
        let (team_id, name) = (record.team_id.clone(), record.name.clone());
        let key = names::key(&team_id, &name);
        let entry = Arc::new(Entry { key, record: record.into(), builds: builds.into() });
        self.templates.entries.lock().entry(team_id).or_default().insert(name, entry.clone());
        entry
    }

    /// A system template keeps its entry.
    fn unindex_template(&self, entry: &Entry) {
        let TemplateRecord { team_id, name, .. } = entry.record.lock().clone();
        if team_id != SYSTEM {
            self.templates.entries.lock().get_mut(&team_id).map(|own| own.remove(&name));
        }
    }

    /// One that does not run on this host.
    fn past_build(&self, record: BuildRecord) -> Arc<Build> {
        let (log, cancel) = (Log::ended(self.logs_dir().join(&record.id)), Default::default());
        Arc::new(Build { record: record.into(), log, cancel })
    }

    fn entries_of(&self, team_id: &str) -> Vec<Arc<Entry>> {
        let entries = self.templates.entries.lock();
        entries.get(team_id).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(crate) async fn recover_templates(&self) -> anyhow::Result<()> {
        let stored: Vec<TemplateRecord> = self.store.all().await?;
        let mut builds: Vec<BuildRecord> = self.store.all().await?;
        builds.sort_by_key(|build| build.created_us);
        simmer_runtime::disk::sweep(
            &self.logs_dir(),
            builds.iter().map(|build| &*build.id).collect(),
        )?;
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
        // A system template's recipe is this version's, whatever was stored.
        let system = system::records().map(|mut record| {
            let earlier = stored.iter().find(|earlier| earlier.id == record.id);
            earlier
                .inspect(|earlier| record.recipe.cache_salt.clone_from(&earlier.recipe.cache_salt));
            record
        });
        for record in stored.iter().filter(|record| record.team_id != SYSTEM).cloned().chain(system)
        {
            let builds = by_template.remove(&record.id).unwrap_or_default();
            self.index_template(record, builds);
        }
        for orphan in by_template.values().flatten().filter(|build| self.is_own(&build.view())) {
            self.forget_build(orphan).await?;
        }
        Ok(())
    }

    async fn forget_build(&self, build: &Build) -> anyhow::Result<()> {
        self.store.delete::<BuildRecord>(&build.view().id).await?;
        simmer_runtime::disk::remove(&build.log.path)
    }

    fn describe(
        &self,
        entry: Option<&Entry>,
        current: Option<Arc<Template>>,
    ) -> Option<TemplateView> {
        let record = entry.map(|entry| entry.record.lock().clone());
        let (id, name, created_ms) = match (&record, &current) {
            (Some(record), _) => (record.id.clone(), record.name.clone(), record.created_ms),
            (None, current) => current
                .as_ref()
                .map(|t| (t.image.name.clone(), t.image.name.clone(), t.created_ms))?,
        };
        let planned = || Some(record.as_ref()?.recipe.settings.resources());
        let stack =
            current.as_ref().and_then(|template| template.built.as_ref()).map(|built| &built.stack);
        Some(TemplateView {
            id,
            name,
            created_ms,
            team_id: record
                .as_ref()
                .map(|record| record.team_id.clone())
                .filter(|team| team != SYSTEM),
            resources: current
                .as_ref()
                .map(|template| template.image.resources)
                .or_else(planned)?,
            size_bytes: stack
                .map(|stack| stack.iter().map(|key| self.catalog.layers.size(key)).sum()),
            latest_build: entry.and_then(Entry::latest).map(|build| build.view()),
            recipe: record.map(|record| record.recipe),
            current,
        })
    }

    pub fn template(&self, team_id: &str, name: &str) -> Result<TemplateView> {
        let current = self.ready_pool(team_id, name).map(|pool| pool.template());
        let entry = self.entry(team_id, name).ok();
        self.describe(entry.as_deref(), current).ok_or_else(|| Error::no_such("template", name))
    }

    /// The team's own and the shared ones, by name.
    pub fn templates(&self, team_id: &str) -> Vec<TemplateView> {
        let entries = [self.entries_of(team_id), self.entries_of(SYSTEM)].concat();
        let built = entries.iter().flat_map(|entry| {
            let name = entry.record.lock().name.clone();
            self.template(team_id, &name)
        });
        let pools = self.pools().into_iter().filter(|pool| pool.template.built.is_none());
        let mut all: Vec<_> = built
            .chain(pools.filter_map(|pool| self.describe(None, Some(pool.template))))
            .collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// Newest first.
    pub fn builds(&self, team_id: &str, name: &str) -> Result<Vec<Arc<Build>>> {
        match self.entry(team_id, name) {
            Ok(entry) => Ok(entry.builds.lock().iter().rev().cloned().collect()),
            Err(_) => self.template(team_id, name).map(|_| Vec::new()),
        }
    }
}
