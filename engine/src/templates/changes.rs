//! Creating, rebuilding, importing and deleting templates.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use simmer_protocol::unix_ms;
use simmer_snapshotter::oci::Credentials;
use simmer_snapshotter::{HOST, Settings, check_name, context};

use super::base::{Base, login_label};
use super::inputs::secrets_label;
use super::{
    Build, BuildRecord, BuildStatus, Entry, Log, Recipe, SYSTEM, TemplateRecord, TemplateView,
    build, names,
};
use crate::hosts::tag;
use crate::{Engine, Error, Result, new_id, unix_us};

const MAX_TEMPLATES: usize = 200;
const MAX_UNFINISHED: usize = 8;
const KEPT_BUILDS: usize = 20;
/// These would be taken for other routes.
const RESERVED: [&str; 2] = ["import", "superserve"];

#[derive(Default)]
pub struct BuildRequest {
    /// `None` keeps the stored one.
    pub recipe: Option<Recipe>,
    pub credentials: Option<Credentials>,
    /// For steps to mount. They replace those that are stored.
    pub secrets: Option<BTreeMap<String, String>>,
    pub no_cache: bool,
    /// A new UUID, if the caller has had to promise one ahead.
    pub id: Option<String>,
    /// An admin's build may read the host's files, and pull from closed addresses.
    pub is_admin: bool,
}

impl Engine {
    pub async fn create_template(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        request: BuildRequest,
    ) -> Result<Arc<Build>> {
        check_name(name)?;
        let record = TemplateRecord {
            id: new_id(),
            team_id: team_id.into(),
            name: name.into(),
            created_ms: unix_ms(),
            recipe: Recipe::default(),
        };
        self.finish(|engine| async move {
            let (_changing, TemplateRecord { team_id, name, .. }) =
                (engine.templates.changing.lock().await, record.clone());
            let entries = engine.entries_of(&team_id);
            let key = names::key(&team_id, &name);
            if entries.iter().any(|entry| entry.key == key) || engine.pools.contains_key(&key) {
                return Err(Error::Conflict(format!("the template {name:?} exists")));
            } else if RESERVED.contains(&&*name) || name == HOST {
                return Err(Error::Invalid(format!("the name {name:?} is reserved")));
            } else if entries.len() >= MAX_TEMPLATES {
                return Err(Error::TooMany("too_many_templates", "a team may have 200 templates"));
            }
            let record = engine.next_record(record, &request)?;
            engine.start_build(None, record, request).await
        })
        .await
    }

    /// Also returns whether the build is new, and not the same one that was running already.
    pub async fn build_template(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        request: BuildRequest,
    ) -> Result<(Arc<Build>, bool)> {
        let (team_id, name) = (team_id.to_owned(), name.to_owned());
        self.finish(|engine| async move {
            let _changing = engine.templates.changing.lock().await;
            let entry = engine.entry(&team_id, &name).map_err(|missing| {
                match engine.ready_pool(&team_id, &name) {
                    Some(_) => Error::Conflict(format!(
                        "the template {name:?} was not built, so it cannot be built again"
                    )),
                    None => missing,
                }
            })?;
            let record = entry.record.lock().clone();
            if record.team_id == SYSTEM && request.recipe.is_some() {
                return Err(Error::Invalid("a system template's recipe cannot be changed".into()));
            }
            let is_first = !engine.pools.contains_key(&entry.key) && !request.no_cache;
            if record.team_id == SYSTEM && team_id != SYSTEM && !(request.is_admin || is_first) {
                return Err(Error::NeedsAdmin("building a system template again"));
            }
            let record = engine.next_record(record, &request);
            match (entry.running(), record) {
                (Some(running), Ok(record))
                    if running.view().recipe_hash == record.recipe.hash() =>
                {
                    Ok((running, false))
                }
                (Some(_), Ok(_)) => {
                    Err(Error::Conflict("another build of the template is running".into()))
                }
                (_, record) => Ok((engine.start_build(Some(entry), record?, request).await?, true)),
            }
        })
        .await
    }

    /// Checks all that can be checked before the build runs.
    fn next_record(
        &self,
        mut record: TemplateRecord,
        request: &BuildRequest,
    ) -> Result<TemplateRecord> {
        self.backend.check_takes_images()?;
        let cache_salt = if request.no_cache { new_id() } else { record.recipe.cache_salt.clone() };
        record.recipe = Recipe { cache_salt, ..request.recipe.clone().unwrap_or(record.recipe) };
        let recipe = &record.recipe;
        let plan = recipe.plan()?;
        recipe.settings.check()?;
        match Base::parse(plan.base())? {
            Base::Image(source) if source.names_host_path() && !request.is_admin => {
                return Err(Error::NeedsAdmin("an image on the gateway's host"));
            }
            Base::Template(name) if self.template(&record.team_id, name).is_err() => {
                return Err(Error::Invalid(format!("from: there is no template {name:?}")));
            }
            _ => {}
        }
        let is_missing =
            |id: &&String| !self.catalog.layers.has(&context::key(&record.team_id, id));
        if let Some(id) = recipe.contexts().find(is_missing) {
            return Err(Error::Invalid(format!(
                "there is no context {id:?}: upload it to /build-contexts"
            )));
        }
        Ok(record)
    }

    async fn start_build(
        self: &Arc<Self>,
        entry: Option<Arc<Entry>>,
        template: TemplateRecord,
        request: BuildRequest,
    ) -> Result<Arc<Build>> {
        let TemplateRecord { id, team_id, .. } = template.clone();
        if self.entries_of(&team_id).iter().filter_map(|entry| entry.running()).count()
            >= MAX_UNFINISHED
        {
            return Err(Error::TooMany("too_many_builds", "a team may have 8 unfinished builds"));
        }
        if let Some(credentials) = &request.credentials {
            let login = Base::parse(template.recipe.plan()?.base())?.login(credentials)?;
            self.egress.vault.keep(&team_id, &login_label(&id), login).await?;
        }
        if let Some(secrets) = &request.secrets {
            let text = serde_json::json!(secrets).to_string();
            if text.len() > 256 << 10 || secrets.values().any(|value| value.contains('\0')) {
                return Err(Error::Invalid("build_secrets may hold 256 KiB, and no NUL".into()));
            }
            self.egress.vault.keep(&team_id, &secrets_label(&id), text).await?;
        }
        let record = BuildRecord {
            id: request.id.unwrap_or_else(new_id),
            team_id: team_id.clone(),
            template_id: id,
            status: BuildStatus::Pending,
            recipe_hash: template.recipe.hash(),
            error: None,
            created_us: unix_us(),
            host: self.store.host_id().into(),
            log: None,
            started_ms: None,
            finished_ms: None,
            stack: entry
                .as_ref()
                .and_then(|entry| entry.latest())
                .map(|last| last.view().stack)
                .unwrap_or_default(),
        };
        let log = Log::create(self.logs_dir().join(&record.id))?;
        // A build whose template is not stored is swept at the next start.
        self.store.put(&record).await?;
        self.store.put(&template).await?;
        let entry = entry.unwrap_or_else(|| self.index_template(template.clone(), Vec::new()));
        *entry.record.lock() = template;
        let build =
            Arc::new(Build { record: record.into(), log, cancel: self.closing.child_token() });
        let oldest = {
            let mut builds = entry.builds.lock();
            builds.push(build.clone());
            (builds.len() > KEPT_BUILDS).then(|| builds.remove(0))
        };
        self.tasks.spawn(build::run(
            self.clone(),
            entry,
            build.clone(),
            request.is_admin || team_id == SYSTEM,
        ));
        if let Some(oldest) = oldest {
            self.forget_build(&oldest).await?;
        }
        Ok(build)
    }

    pub async fn import_template(
        self: &Arc<Self>,
        name: String,
        source: PathBuf,
        settings: Settings,
    ) -> Result<TemplateView> {
        self.finish(|engine| async move {
            let is_taken =
                || engine.entries_of(crate::DEFAULT_TEAM).iter().any(|entry| entry.key == name);
            if is_taken() {
                return Err(Error::Conflict(format!("{name:?} is a built template's name")));
            }
            let template =
                engine.catalog.import(&name, &source, settings).await.map_err(Error::starting)?;
            engine.publish(template.into(), Vec::new()).await?;
            engine.template(SYSTEM, &name)
        })
        .await
    }

    pub async fn delete_template(
        self: &Arc<Self>,
        team_id: &str,
        name: &str,
        is_admin: bool,
    ) -> Result<()> {
        let (team_id, name) = (team_id.to_owned(), name.to_owned());
        self.finish(|engine| async move {
            let _changing = engine.templates.changing.lock().await;
            let (view, entry) =
                (engine.template(&team_id, &name)?, engine.entry(&team_id, &name).ok());
            let key = entry.as_ref().map_or(&name, |entry| &entry.key);
            let conflict = |why: &str| Err(Error::Conflict(format!("the template {name:?} {why}")));
            if view.team_id.is_none() && !is_admin {
                return Err(Error::NeedsAdmin("deleting a shared template"));
            } else if key == HOST || (entry.is_none() && view.name != name) {
                return conflict("is built in, or an alias");
            } else if entry.as_ref().is_some_and(|entry| entry.running().is_some()) {
                return conflict("is being built");
            } else if engine.is_pinned(key).await? {
                return conflict("is used by a sandbox or a snapshot");
            }
            engine.unpublish(key).await?;
            engine.catalog.withdraw(key)?;
            engine.close_pool(key);
            if let Some(entry) = entry {
                let TemplateRecord { id, team_id, .. } = entry.record.lock().clone();
                for label in [login_label(&id), secrets_label(&id)] {
                    engine.egress.vault.discard(&team_id, &label).await?;
                }
                engine.store.delete::<TemplateRecord>(&id).await?;
                engine.unindex_template(&entry);
                let builds = std::mem::take(&mut *entry.builds.lock());
                for build in builds {
                    engine.forget_build(&build).await?;
                }
            }
            engine.templates.untidy.notify_one();
            Ok(())
        })
        .await
    }

    async fn is_pinned(&self, key: &str) -> Result<bool> {
        let is_used_here =
            self.sandboxes.iter().any(|sandbox| sandbox.state.lock().record.pin.template == key)
                || self.has_snapshots_with(|pin| pin.template == key);
        Ok(is_used_here || self.has_sandboxes_with(tag("template", key)).await?)
    }
}
