//! Creating, building, importing and deleting templates.

mod ready;

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use quick_cache::sync::Cache;
use sha2::{Digest, Sha256};
use simmer_common::{DEFAULT_TEAM, Error, Result, Tasks, new_id, unix_us};
use simmer_egress::Egress;
use simmer_protocol::unix_ms;
use simmer_runtime::{Backend, Image, Resources, blocking, cores};
use simmer_store::Store;
use tokio::sync::Semaphore;

use super::collector::Collector;
use super::distribution::Distribution;
use super::index::{Entry, TemplateIndex, TemplateView};
use super::names;
use super::tagger::Tagger;
use super::tags::check_tags;
use crate::build::{
    self, Base, Build, BuildRecord, BuildStatus, CUT_OFF, Failure, ImageSettings, Job, Log,
    MemoryBudget, OrFail, Recipe, SYSTEM, TemplateRecord, Tools, login_label, secrets_label,
};
use crate::oci::Credentials;
use crate::{Catalog, HOST, Languages, Settings, check_name, context};

const MAX_TEMPLATES: usize = 200;
const MAX_UNFINISHED: usize = 8;
const KEPT_BUILDS: usize = 20;
/// These names would be taken for other routes.
const RESERVED: [&str; 2] = ["import", "superserve"];

#[derive(Default)]
pub struct BuildRequest {
    /// `None` keeps the stored recipe.
    pub recipe: Option<Recipe>,
    pub credentials: Option<Credentials>,
    /// Steps can mount these. They replace those that are stored.
    pub secrets: Option<BTreeMap<String, String>>,
    pub no_cache: bool,
    /// The tags to move to the result. With none it is `default`.
    pub tags: Vec<String>,
    /// The build gets this UUID, if the caller has had to promise one ahead.
    pub id: Option<String>,
    /// An admin's build may read the host's files, and pull from closed addresses.
    pub is_admin: bool,
}

pub struct BuilderParts {
    pub index: Arc<TemplateIndex>,
    pub collector: Arc<Collector>,
    pub distribution: Arc<dyn Distribution>,
    pub memory: Arc<dyn MemoryBudget>,
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
    pub egress: Arc<Egress>,
    pub store: Store,
    pub images: ImageSettings,
    pub data_dir: PathBuf,
    pub tasks: Tasks,
}

pub struct Builder {
    pub tagger: Arc<Tagger>,
    index: Arc<TemplateIndex>,
    collector: Arc<Collector>,
    distribution: Arc<dyn Distribution>,
    store: Store,
    tools: Arc<Tools>,
    /// Every exec of code asks for these, by a template's key and version.
    languages: Cache<(String, String), Arc<Languages>>,
}

impl Builder {
    pub fn new(parts: BuilderParts) -> Arc<Self> {
        let BuilderParts { index, collector, distribution, store, .. } = parts;
        let BuilderParts { memory, backend, catalog, egress, images, data_dir, tasks, .. } = parts;
        let tagger = Arc::new(Tagger {
            index: index.clone(),
            distribution: distribution.clone(),
            catalog: catalog.clone(),
            store: store.clone(),
            tasks: tasks.clone(),
        });
        let (lanes, making) = (Semaphore::new((cores() / 2).max(2)), Default::default());
        let tools =
            Tools { backend, catalog, egress, memory, images, data_dir, tasks, lanes, making };
        let (tools, languages) = (tools.into(), Cache::new(1024));
        Arc::new(Self { tagger, index, collector, distribution, store, tools, languages })
    }

    pub fn settings(&self) -> &ImageSettings {
        &self.tools.images
    }

    /// No layer is removed while the guard is held.
    pub async fn keep_layers(&self) -> tokio::sync::RwLockReadGuard<'_, ()> {
        self.collector.keep_layers().await
    }

    /// Gives the image that an existing sandbox was made from.
    pub async fn image(&self, key: &str, version: &str, resources: Resources) -> Result<Image> {
        self.distribution.fetch(key, version).await?;
        Ok(self.tools.catalog.pinned(key, version, resources)?)
    }

    /// Gives those of the version that an existing sandbox was made from, which need not be current.
    pub async fn languages(&self, key: String, version: String) -> Result<Arc<Languages>> {
        let name = (key, version);
        let read = async {
            self.distribution.fetch(&name.0, &name.1).await?;
            Ok(self.tools.catalog.load(&name.0, &name.1)?.settings.languages.into())
        };
        self.languages.get_or_insert_async(&name, read).await
    }

    /// Makes sure that a build's log is on this host.
    pub async fn fetch_log(&self, build: &Build) -> Result<()> {
        self.distribution.fetch_log(build).await
    }

    pub async fn create(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        request: BuildRequest,
    ) -> Result<Arc<Build>> {
        check_name(name)?;
        let (this, team_id, name) = (self.clone(), team_id.to_owned(), name.to_owned());
        let create = async move {
            let _changing = this.index.changing.lock().await;
            let (entries, key) = (this.index.entries_of(&team_id), names::key(&team_id, &name));
            if entries.iter().any(|entry| entry.key == key) || this.index.current(&key).is_some() {
                return Err(Error::Conflict(format!("the template {name:?} exists")));
            } else if RESERVED.contains(&&*name) || name == HOST {
                return Err(Error::Invalid(format!("the name {name:?} is reserved")));
            } else if entries.len() >= MAX_TEMPLATES {
                return Err(Error::TooManyTemplates(MAX_TEMPLATES));
            }
            let (id, created_ms, recipe) = (new_id(), unix_ms(), Recipe::default());
            let record =
                TemplateRecord { id, team_id, name, created_ms, recipe, tags: BTreeMap::new() };
            this.start(None, this.next_record(record, &request)?, request).await
        };
        self.tools.tasks.finish(create).await
    }

    /// Also returns whether the build is new, and not the same one that was running already.
    pub async fn build(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        request: BuildRequest,
    ) -> Result<(Arc<Build>, bool)> {
        let (this, team_id, name) = (self.clone(), team_id.to_owned(), name.to_owned());
        let build = async move {
            let _changing = this.index.changing.lock().await;
            let entry = match this.index.entry(&team_id, &name) {
                Err(_) if this.index.ready(&team_id, &name).is_some() => {
                    let why =
                        format!("the template {name:?} was not built, so it cannot be built again");
                    return Err(Error::Conflict(why));
                }
                entry => entry?,
            };
            let record = entry.record.lock().clone();
            if record.team_id == SYSTEM && request.recipe.is_some() {
                return Err(Error::Invalid("a system template's recipe cannot be changed".into()));
            }
            let is_first = this.index.current(&entry.key).is_none() && !request.no_cache;
            if record.team_id == SYSTEM && team_id != SYSTEM && !(request.is_admin || is_first) {
                return Err(Error::NeedsAdmin("building a system template again"));
            }
            let record = this.next_record(record, &request)?;
            match entry.running() {
                Some(same)
                    if same.view().recipe_hash == record.recipe.hash()
                        && same.view().tags == request.tags =>
                {
                    Ok((same, false))
                }
                Some(_) => Err(Error::Conflict("another build of the template is running".into())),
                None => Ok((this.start(Some(entry), record, request).await?, true)),
            }
        };
        self.tools.tasks.finish(build).await
    }

    /// Checks all that can be checked before the build runs.
    fn next_record(
        &self,
        mut record: TemplateRecord,
        request: &BuildRequest,
    ) -> Result<TemplateRecord> {
        self.tools.backend.check_takes_images()?;
        check_tags(&request.tags)?;
        if record.team_id == SYSTEM && !request.tags.is_empty() {
            return Err(Error::Invalid("a system template has no tags".into()));
        }
        let cache_salt = if request.no_cache { new_id() } else { record.recipe.cache_salt.clone() };
        record.recipe = Recipe { cache_salt, ..request.recipe.clone().unwrap_or(record.recipe) };
        let recipe = &record.recipe;
        let plan = recipe.plan()?;
        recipe.settings.check()?;
        match Base::parse(plan.base())? {
            Base::Image(source) if source.names_host_path() && !request.is_admin => {
                return Err(Error::NeedsAdmin("an image on the gateway's host"));
            }
            Base::Template(name) if self.index.get(&record.team_id, name).is_err() => {
                return Err(Error::Invalid(format!("from: there is no template {name:?}")));
            }
            _ => {}
        }
        let layers = &self.tools.catalog.layers;
        if let Some(id) =
            recipe.contexts().find(|id| !layers.has(&context::key(&record.team_id, id)))
        {
            return Err(Error::Invalid(format!(
                "there is no context {id:?}: upload it to /build-contexts"
            )));
        }
        Ok(record)
    }

    async fn keep_secrets(&self, template: &TemplateRecord, request: &BuildRequest) -> Result<()> {
        let (TemplateRecord { id, team_id, recipe, .. }, vault) =
            (template, &self.tools.egress.vault);
        if let Some(credentials) = &request.credentials {
            let login = Base::parse(recipe.plan()?.base())?.login(credentials)?;
            vault.keep(team_id, &login_label(id), login).await?;
        }
        if let Some(secrets) = &request.secrets {
            let text = serde_json::json!(secrets).to_string();
            if text.len() > 256 << 10 || secrets.values().any(|value| value.contains('\0')) {
                return Err(Error::Invalid("build_secrets may hold 256 KiB, and no NUL".into()));
            }
            vault.keep(team_id, &secrets_label(id), text).await?;
        }
        Ok(())
    }

    async fn start(
        self: &Arc<Self>,
        entry: Option<Arc<Entry>>,
        template: TemplateRecord,
        request: BuildRequest,
    ) -> Result<Arc<Build>> {
        let entries = self.index.entries_of(&template.team_id);
        if entries.iter().filter_map(|entry| entry.running()).count() >= MAX_UNFINISHED {
            return Err(Error::TooManyBuilds(MAX_UNFINISHED));
        }
        if let Some(id) = &request.id
            && self.store.get::<BuildRecord>(id).await?.is_some()
        {
            return Err(Error::no_such("build that is yet to start,", id));
        }
        self.keep_secrets(&template, &request).await?;
        let last = entry.as_ref().and_then(|entry| entry.latest());
        let record = BuildRecord {
            id: request.id.unwrap_or_else(new_id),
            team_id: template.team_id.clone(),
            template_id: template.id.clone(),
            status: BuildStatus::Pending,
            recipe_hash: template.recipe.hash(),
            error: None,
            created_us: unix_us(),
            host: self.store.host_id().into(),
            log: None,
            tags: request.tags,
            version: None,
            started_ms: None,
            finished_ms: None,
            stack: last.map(|last| last.view().stack).unwrap_or_default(),
        };
        let log = Log::create(self.index.log_path(&record.id))?;
        // A build whose template is not stored is swept at the next start.
        self.store.put(&record).await?;
        self.store.put(&template).await?;
        let entry = entry.unwrap_or_else(|| self.index.add(template.clone(), Vec::new()));
        *entry.record.lock() = template.clone();
        let cancel = self.tools.tasks.closing().child_token();
        let build = Arc::new(Build { record: record.into(), log, cancel });
        let oldest = {
            let mut builds = entry.builds.lock();
            builds.push(build.clone());
            (builds.len() > KEPT_BUILDS).then(|| builds.remove(0))
        };
        self.tools.tasks.spawn(self.clone().run(Job {
            peers: self.distribution.clone(),
            tools: self.tools.clone(),
            build: build.clone(),
            key: entry.key.clone(),
            is_admin: request.is_admin || template.team_id == SYSTEM,
            used_layers: Default::default(),
            template,
        }));
        if let Some(oldest) = oldest {
            self.index.forget_build(&oldest).await?;
        }
        Ok(build)
    }

    /// This is boxed because a build can start another, of the system template that it is made from.
    fn run(self: Arc<Self>, job: Job) -> BoxFuture<'static, ()> {
        async move {
            let (build, _making_layers) = (&job.build, self.collector.keep_layers().await);
            let (status, error) = match self.make(&job).await {
                Ok(()) => (BuildStatus::Ready, None),
                Err(_) if self.tools.tasks.closing().is_cancelled() => {
                    (BuildStatus::Failed, Some(CUT_OFF.into()))
                }
                Err(_) if build.cancel.is_cancelled() => (BuildStatus::Cancelled, None),
                Err(Failure { code, detail }) => {
                    (BuildStatus::Failed, Some(format!("{code}: {detail}")))
                }
            };
            let ending =
                if status == BuildStatus::Ready { "the template is ready" } else { "cancelled" };
            build.log.say(error.as_deref().unwrap_or(ending));
            let log = self.distribution.upload_log(build).await;
            let record =
                BuildRecord { status, error, log, finished_ms: Some(unix_ms()), ..build.view() };
            if let Err(error) = self.store.put(&record).await {
                tracing::error!(
                    template = job.key,
                    error = format!("{error:#}"),
                    "cannot record a build"
                );
            }
            tracing::info!(template = job.key, ?status, "a build has ended");
            *build.record.lock() = record;
            build.log.close();
            self.collector.collect_soon();
        }
        .boxed()
    }

    async fn make(self: &Arc<Self>, job: &Job) -> std::result::Result<(), Failure> {
        let plan = job.template.recipe.plan().or_fail("build_failed")?;
        let mut parents = HashMap::new();
        // This may wait for a system template's build, so it must not hold a lane.
        for from in plan.names() {
            if let Ok(Base::Template(name)) = Base::parse(from)
                && !parents.contains_key(name)
            {
                job.build.log.say(format_args!("starting from the template {name}"));
                let parent = self.ready_within(&job.template.team_id, name, Duration::MAX);
                let parent = job.build.cancel.run_until_cancelled(parent).await;
                parents.insert(
                    name.to_owned(),
                    parent.ok_or_else(Failure::cancelled)?.or_fail("image_pull_failed")?,
                );
            }
        }
        let current = || self.index.current(&job.key).map(|template| template.version.clone());
        let (template, BuildRecord { id, tags, .. }) =
            (build::make(job, &plan, parents, current).await?, job.build.view());
        let tag = self.tagger.point(template, id, &tags).await.or_fail("build_failed")?;
        job.build.record.lock().version = Some(tag.version);
        Ok(())
    }

    pub async fn import(
        self: &Arc<Self>,
        name: String,
        source: PathBuf,
        settings: Settings,
    ) -> Result<TemplateView> {
        let this = self.clone();
        let import = async move {
            if this.index.entries_of(DEFAULT_TEAM).iter().any(|entry| entry.key == name) {
                return Err(Error::Conflict(format!("{name:?} is a built template's name")));
            }
            let template = this.tools.catalog.import(&name, &source, settings).await;
            this.distribution.publish(template.map_err(Error::starting)?.into()).await?;
            this.index.get(SYSTEM, &name)
        };
        self.tools.tasks.finish(import).await
    }

    /// `is_used` tells whether a sandbox or a snapshot was made from the template with this key.
    pub async fn delete(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        is_admin: bool,
        is_used: Box<dyn FnOnce(String) -> BoxFuture<'static, Result<bool>> + Send>,
    ) -> Result<()> {
        let (this, team_id, name) = (self.clone(), team_id.to_owned(), name.to_owned());
        let delete = async move {
            let (index, _changing) = (&this.index, this.index.changing.lock().await);
            let (view, entry) = (index.get(&team_id, &name)?, index.entry(&team_id, &name).ok());
            let key = entry.as_ref().map_or(&name, |entry| &entry.key);
            let conflict = |why: &str| Err(Error::Conflict(format!("the template {name:?} {why}")));
            if view.team_id.is_none() && !is_admin {
                return Err(Error::NeedsAdmin("deleting a shared template"));
            } else if key == HOST || (entry.is_none() && view.name != name) {
                return conflict("is built in, an alias or a tag");
            } else if entry.as_ref().is_some_and(|entry| entry.running().is_some()) {
                return conflict("is being built");
            } else if is_used(key.clone()).await? {
                return conflict("is used by a sandbox or a snapshot");
            }
            this.distribution.withdraw(key).await?;
            if let Some(entry) = entry {
                let TemplateRecord { id, team_id, .. } = entry.record.lock().clone();
                for label in [login_label(&id), secrets_label(&id)] {
                    this.tools.egress.vault.discard(&team_id, &label).await?;
                }
                this.store.delete::<TemplateRecord>(&id).await?;
                index.remove(&entry);
                let builds = std::mem::take(&mut *entry.builds.lock());
                for build in builds {
                    index.forget_build(&build).await?;
                }
            }
            this.collector.collect_soon();
            Ok(())
        };
        self.tools.tasks.finish(delete).await
    }

    /// Returns the context's id, which is `id` if that is given, and else the archive's SHA-256.
    pub async fn store_context<E: From<Error>>(
        &self,
        team_id: &str,
        id: Option<String>,
        archive: impl Stream<Item = std::result::Result<Bytes, E>>,
    ) -> std::result::Result<String, E> {
        let mut file = self.tools.catalog.layers.scratch_file().map_err(Error::from)?;
        let (mut archive, mut hash) = (std::pin::pin!(archive), Sha256::new());
        while let Some(chunk) = archive.next().await.transpose()? {
            let append = move || {
                hash.update(&chunk);
                file.write_all(&chunk)?;
                Ok((file, hash))
            };
            (file, hash) = blocking(append).await.map_err(Error::from)?;
        }
        let id = id.unwrap_or_else(|| hex::encode(hash.finalize()));
        let (collector, key) = (self.collector.clone(), context::key(team_id, &id));
        self.tools.tasks.finish(async move { Ok(collector.add_context(key, file).await?) }).await?;
        Ok(id)
    }
}
