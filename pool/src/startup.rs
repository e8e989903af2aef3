//! Taking over from the last gateway, and handing over to the next.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use simmer_egress::Egress;
use simmer_runtime::{Backend, Host, disk};
use simmer_snapshotter::Catalog;
use simmer_store::{AuditLog, Store};
use tokio_util::task::TaskTracker;

use crate::admission::{Admission, cores};
use crate::lasting::{Paused, Phase, Place, Reason, keep_house};
use crate::templates::{keep_tidy, stands_for};
use crate::warm::Reaper;
use crate::{Engine, Record, Sandbox, Settings, Snapshot, workspaces};

impl Engine {
    /// Adopts every sandbox that the store lists, sweeps the rest, and starts the pools.
    pub async fn start(
        settings: Settings,
        backend: Arc<dyn Backend>,
        catalog: Arc<Catalog>,
        egress: Arc<Egress>,
        store: Store,
        audit: AuditLog,
    ) -> Result<Arc<Self>> {
        let tasks = TaskTracker::new();
        let engine = Arc::new(Self {
            admission: Admission::new(&settings.memory),
            reaper: Reaper::new(backend.host().clone(), tasks.clone()),
            pools: Default::default(),
            sandboxes: Default::default(),
            teams: Default::default(),
            snapshot_files: Default::default(),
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
            tasks,
        });
        engine.recover().await?;
        let templates = engine.catalog.list()?;
        let imported = templates.iter().filter(|template| template.built.is_none()).count();
        let default = engine.default_template();
        for template in templates {
            let is_default = match &default {
                Some(name) => stands_for(&template.image.name, name),
                None => imported == 1 && template.built.is_none(),
            };
            engine.serve_template(template, is_default)?;
        }
        engine.tasks.spawn(keep_tidy(engine.clone()));
        engine.tasks.spawn(keep_house(engine.clone()));
        Ok(engine)
    }

    async fn recover(self: &Arc<Self>) -> Result<()> {
        let mut sandboxes: Vec<Record> = self.store.all().await?;
        let mut snapshots: Vec<Snapshot> = self.store.all().await?;
        let workspaces: Vec<workspaces::Record> = self.store.all().await?;
        self.check_backend(sandboxes.len() + snapshots.len() + workspaces.len()).await?;

        let listed: HashSet<_> = sandboxes.iter().map(|record| &record.id).collect();
        for id in self.backend.host().list()?.iter().filter(|id| !listed.contains(id)) {
            if let Err(error) = self.backend.host().destroy(id).await {
                tracing::error!(
                    sandbox = id,
                    error = format!("{error:#}"),
                    "cannot sweep a leftover"
                );
            }
        }
        sweep(&self.snapshots_dir(), snapshots.iter().map(|snapshot| &*snapshot.id).collect())?;
        sweep(&self.workspaces_dir(), workspaces.iter().map(|record| &*record.id).collect())?;
        for record in &workspaces {
            sweep(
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
        let (current, earlier) = (self.backend.name(), self.store.setting("backend").await?);
        if earlier.as_deref() == Some(current) {
            return Ok(());
        }
        let earlier = earlier.unwrap_or_default();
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
        let phase = match machine {
            Some(machine) if machine.process().is_frozen() && record.paused.is_some() => {
                Phase::frozen(machine, Place::Memory)
            }
            Some(machine) => {
                // It may have been frozen for a copy that the crash cut short.
                machine.process().set_frozen(false)?;
                record.paused = None;
                Phase::active(machine, self.admission.admit_anyway(&record.pin.resources))
            }
            None => {
                self.backend.host().clear(&record.id).await?;
                record.paused.get_or_insert(Paused::now(Reason::Host));
                Phase::Stopped
            }
        };
        let workspace = record.workspace.as_ref().map(|name| self.workspace(&record.team_id, name));
        let slot = self.team(&record.team_id).take_slot(None)?;
        let sandbox = self.enrol(record, phase, slot, false).await;
        workspace.transpose()?.inspect(|workspace| workspace.attach(&sandbox));
        Ok(())
    }

    /// Cuts off every call in a lasting sandbox, as a pause does.
    pub fn interrupt_calls(&self) {
        self.sandboxes.iter().for_each(|sandbox| sandbox.state.lock().interrupt());
    }

    /// Destroys the warm pools, and leaves lasting sandboxes paused.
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
        stream::iter(sandboxes).for_each_concurrent(2 * cores(), pause).await;
        self.tasks.wait().await;
        self.egress.log.flush().await;
        self.backend.host().close();
    }
}

/// Removes what a crash left in `folder` between writing files and writing their record.
pub(crate) fn sweep(folder: &Path, listed: HashSet<&str>) -> Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create {folder:?}"))?;
    let entries = folder.read_dir()?.flatten();
    let mut strays =
        entries.filter(|entry| !listed.contains(&*entry.file_name().to_string_lossy()));
    strays.try_for_each(|entry| disk::remove(&entry.path()))
}

/// Destroys every sandbox of a data folder that no gateway has open. Returns how many.
pub async fn purge(host: &Arc<Host>, store: &Store) -> Result<usize> {
    for record in store.all::<Record>().await? {
        store.delete::<Record>(&record.id).await?;
    }
    let ids = host.list()?;
    for id in &ids {
        host.destroy(id).await?;
    }
    host.close();
    Ok(ids.len())
}
