//! Taking over from the last gateway, and handing over to the next.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, stream};
use simmer_cluster::{Cluster, State};
use simmer_egress::Egress;
use simmer_runtime::{Backend, Sandboxes, disk};
use simmer_snapshotter::{Catalog, HOST, Storage, Template};
use simmer_store::{AuditLog, Store, Transfer};
use tokio_util::task::TaskTracker;

use crate::admission::{Admission, cores, hard_limit};
use crate::lasting::{Paused, Phase, Reason, keep_house};
use crate::templates::{keep_tidy, stands_for};
use crate::warm::{KeptBounds, Reaper, configured};
use crate::{Engine, Record, Sandbox, Settings, Snapshot, workspaces};

/// How long a shutdown goes on uploading.
const LAST_UPLOADS: Duration = Duration::from_secs(45);

pub struct Parts {
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
    pub egress: Arc<Egress>,
    pub store: Store,
    pub audit: AuditLog,
    pub storage: Option<Arc<Storage>>,
    pub cluster: Option<Arc<Cluster>>,
}

impl Engine {
    /// Adopts every sandbox that the store lists, sweeps the rest, and starts the pools.
    ///
    /// It is boxed so that the background tasks are compiled here, and not with the binary.
    pub fn start(settings: Settings, parts: Parts) -> LocalBoxFuture<'static, Result<Arc<Self>>> {
        Box::pin(Self::take_over(settings, parts))
    }

    async fn take_over(settings: Settings, parts: Parts) -> Result<Arc<Self>> {
        let Parts { backend, catalog, egress, store, audit, storage, cluster } = parts;
        let tasks = TaskTracker::new();
        let engine = Arc::new(Self {
            admission: Admission::new(&settings.memory),
            reaper: Reaper::new(tasks.clone()),
            disk_last_full: Default::default(),
            pools: Default::default(),
            kept_bounds: KeptBounds::open(&settings.data_dir, |key| configured(&catalog, key))?,
            sandboxes: Default::default(),
            teams: Default::default(),
            snapshot_locks: Default::default(),
            names: Default::default(),
            templates: Default::default(),
            was_ready: Default::default(),
            closing: catalog.closing.clone(),
            settings,
            backend,
            catalog,
            egress,
            store,
            audit,
            storage,
            cluster,
            moving: Default::default(),
            tasks,
        });
        hard_limit().map(|bytes| engine.backend.limit_memory(bytes)).transpose()?;
        engine.recover().await?;
        let templates = engine.catalog.list()?;
        let is_imported = |it: &Template| it.built.is_none() && it.image.name != HOST;
        let imported = templates.iter().filter(|template| is_imported(template)).count();
        let default = engine.default_template();
        for template in templates {
            let is_default = match &default {
                Some(name) => stands_for(&template.image.name, name),
                None => imported == 1 && is_imported(&template),
            };
            engine.serve_template(template, is_default)?;
        }
        if let Some(cluster) = engine.cluster.clone() {
            engine.tasks.spawn(crate::hosts::keep_in_touch(engine.clone(), cluster));
            if let Err(error) = engine.exchange_templates().await {
                engine.shut_down().await;
                return Err(error).context("cannot share this host's templates");
            }
        }
        if engine.storage.is_some() {
            engine.tasks.spawn(crate::stored::keep_stored(engine.clone()));
        }
        engine.tasks.spawn(crate::sealing::seal_what_was_stored(engine.clone()));
        engine.tasks.spawn(keep_tidy(engine.clone()));
        engine.tasks.spawn(keep_house(engine.clone()));
        let (backend, closing) = (engine.backend.clone(), engine.closing.clone());
        engine.tasks.spawn(async move { closing.run_until_cancelled(backend.tend()).await });
        Ok(engine)
    }

    async fn recover(self: &Arc<Self>) -> Result<()> {
        let alarm = match self.cluster() {
            Some(cluster) => Some((cluster, cluster.alarm().await)),
            None => None,
        };
        let mut sandboxes: Vec<Record> = self.store.reclaim().await?;
        let mut snapshots: Vec<Snapshot> = self.store.all().await?;
        let workspaces: Vec<workspaces::Record> = self.store.reclaim().await?;
        self.check_backend(sandboxes.len() + snapshots.len() + workspaces.len()).await?;

        let listed: HashSet<_> = sandboxes.iter().map(|record| &record.id).collect();
        for id in self.backend.list()?.iter().filter(|id| !listed.contains(id)) {
            if let Err(error) = self.give_up(id).await {
                tracing::error!(
                    sandbox = id,
                    error = format!("{error:#}"),
                    "cannot sweep a leftover"
                );
            }
        }
        if let Some((cluster, alarm)) = alarm {
            let strays = cluster.watchdog.guarded().into_iter().filter(|id| !listed.contains(id));
            strays.for_each(|id| cluster.watchdog.dismiss(&id));
            // Whatever was taken while this host was away is gone now, so the rest may thaw.
            cluster.answer(alarm);
            cluster.regains_lease().await;
        }
        disk::sweep(
            &self.snapshots_dir(),
            snapshots.iter().map(|snapshot| &*snapshot.id).collect(),
        )?;
        disk::sweep(&self.workspaces_dir(), workspaces.iter().map(|record| &*record.id).collect())?;
        for record in workspaces.iter().filter(|it| self.workspaces_dir().join(&it.id).exists()) {
            disk::sweep(
                &self.workspaces_dir().join(&record.id),
                record.files().iter().map(String::as_str).collect(),
            )?;
        }
        let of_snapshots = snapshots.iter_mut().map(|snapshot| &mut snapshot.pin);
        for pin in sandboxes.iter_mut().map(|record| &mut record.pin).chain(of_snapshots) {
            pin.in_use = self.catalog.in_use(&pin.template, &pin.version);
        }
        self.recover_templates().await?;

        snapshots.into_iter().for_each(|snapshot| self.index_snapshot(snapshot));
        workspaces.into_iter().for_each(|record| drop(self.index_workspace(record)));
        let mut adoptions =
            stream::iter(sandboxes).map(|record| self.adopt(record)).buffer_unordered(16);
        while adoptions.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// A disk that a microVM has written must never be mounted by the host.
    async fn check_backend(&self, objects: usize) -> Result<()> {
        let current = self.backend.name();
        let earlier = self.store.setting_or("backend", || Ok(current.into())).await?;
        if earlier == current {
            return Ok(());
        }
        ensure!(
            self.cluster.is_none(),
            "the other hosts use the {earlier} backend: start with --backend {earlier}"
        );
        ensure!(
            objects == 0,
            "this data folder holds sandboxes, snapshots or workspaces of the {earlier} backend: \
             start with --backend {earlier}, or use another folder"
        );
        self.store.set_setting("backend", current).await
    }

    async fn adopt(&self, mut record: Record) -> Result<()> {
        let machine = self.backend.adopt(&record.id).await.unwrap_or_else(|error| {
            tracing::error!(
                sandbox = record.id,
                error = format!("{error:#}"),
                "cannot adopt a sandbox"
            );
            None
        });
        let was_shut_down = record.paused.is_some_and(|paused| paused.reason == Reason::Host);
        let is_missing = record.stored.is_some() && !self.backend.dir(&record.id).exists();
        let phase = match machine {
            _ if record.is_away || is_missing => {
                self.backend.destroy(&record.id).await?;
                record.paused.get_or_insert(Paused::now(Reason::Host));
                Phase::Away
            }
            Some(machine) if machine.is_frozen() && record.paused.is_some() => {
                Phase::frozen(machine)
            }
            Some(machine) => {
                // It may have been frozen for a copy that the crash cut short.
                machine.set_frozen(false)?;
                record.paused = None;
                Phase::active(machine, self.admission.admit_anyway(&record.pin.resources))
            }
            None => {
                self.backend.clear(&record.id).await?;
                record.paused.get_or_insert(Paused::now(Reason::Host));
                Phase::Stopped
            }
        };
        let (id, is_here) = (record.id.clone(), !matches!(phase, Phase::Away));
        self.take_in(record, phase).await?;
        if let Some(sandbox) = self.any_sandbox(&id) {
            let mut state = sandbox.state.lock();
            state.was_shut_down = was_shut_down && is_here;
            // The host's disk may have been full meanwhile.
            state.doubt_disk();
        }
        Ok(())
    }

    /// Indexes a sandbox that is not new.
    pub(crate) async fn take_in(&self, record: Record, phase: Phase) -> crate::Result<()> {
        let workspace = self.workspace_for(&record).await?;
        let slot = self.team(&record.team_id).take_slot(None)?;
        self.guard(&record.id)?;
        self.enrol(record, phase, slot, workspace.as_deref(), false).await;
        Ok(())
    }

    /// Cuts off every call in a lasting sandbox, as a pause does.
    pub fn interrupt_calls(&self) {
        self.sandboxes.iter().for_each(|sandbox| sandbox.state.lock().interrupt());
    }

    /// Tells the other hosts that this one takes calls, or that it no longer does.
    pub async fn announce(&self, is_serving: bool) {
        if let Some(cluster) = self.cluster() {
            self.update_report(cluster);
            cluster.turn(if is_serving { State::Serving } else { State::Stopped }).await;
        }
    }

    /// Destroys the warm pools, and leaves lasting sandboxes paused for the next start to resume.
    pub async fn shut_down(self: &Arc<Self>) {
        self.closing.cancel();
        let sandboxes: Vec<_> = self.sandboxes.iter().map(|sandbox| sandbox.clone()).collect();
        self.tasks.close();
        let pause = |sandbox: Arc<Sandbox>| async move {
            let _turn = sandbox.turn.lock().await;
            if let Err(error) = self.pause_now(&sandbox, Reason::Host).await {
                tracing::error!(sandbox = sandbox.id, %error, "cannot pause a sandbox");
            }
        };
        // Without the lease they are frozen already, and may be another host's.
        if self.cluster().is_none_or(|cluster| cluster.holds_lease()) {
            stream::iter(sandboxes.clone()).for_each_concurrent(2 * cores(), pause).await;
            let upload =
                |sandbox: Arc<Sandbox>| async move { drop(self.upload_if_changed(&sandbox).await) };
            let changed = stream::iter(sandboxes).filter(|_| async { self.storage.is_some() });
            let uploads = async {
                changed.for_each_concurrent(crate::stored::lanes(), upload).await;
                let workspaces = stream::iter(self.all_workspaces());
                workspaces.for_each(|it| self.upload_workspace_if_changed(it)).await;
            };
            let _ = tokio::time::timeout(LAST_UPLOADS, uploads).await;
        }
        self.tasks.wait().await;
        self.backend.shut_down().await;
        // A failure is logged where it happens.
        let _ = self.egress.log.flush().await;
        self.backend.close();
    }
}

/// Moves the records of a data folder that no gateway has open to PostgreSQL. Returns how many.
pub async fn migrate(data_dir: &Path, url: &str) -> Result<usize> {
    let mut transfer = Transfer::begin(data_dir, url).await?;
    transfer.copy_owned::<Record>().await?;
    transfer.copy_owned::<workspaces::Record>().await?;
    transfer.finish().await
}

/// Destroys every sandbox of a data folder that no gateway has open, and their records if there is
/// a `store`. Returns how many.
pub async fn purge(sandboxes: &dyn Sandboxes, store: Option<&Store>) -> Result<usize> {
    if let Some(store) = store {
        for record in store.all::<Record>().await? {
            store.remove(&record).await?;
        }
    }
    let ids = sandboxes.list()?;
    for id in &ids {
        sandboxes.destroy(id).await?;
    }
    sandboxes.close();
    Ok(ids.len())
}
