//! Taking over from the last gateway, and work on a data folder that no gateway has open.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use simmer_runtime::{Sandboxes, disk};
use simmer_store::{Store, Transfer};

use crate::launcher::Launcher;
use crate::lifecycle::Phase;
use crate::record::{EventKind, Paused, Reason, Record, Snapshot, WorkspaceRecord};
use crate::registry::Registry;
use crate::snapshots::Snapshots;

pub struct Recovery {
    pub(crate) registry: Arc<Registry>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) store: Store,
}

impl Recovery {
    /// Indexes the snapshots and workspaces, and sweeps what has no record. Gives the sandboxes to adopt.
    pub async fn read(&self) -> Result<Vec<Record>> {
        let mut sandboxes: Vec<Record> = self.store.reclaim().await?;
        let snapshots: Vec<Snapshot> = self.store.all().await?;
        let workspaces: Vec<WorkspaceRecord> = self.store.reclaim().await?;
        let listed: HashSet<_> = sandboxes.iter().map(|record| &record.id).collect();
        for id in self.launcher.backend.list()?.iter().filter(|id| !listed.contains(id)) {
            if let Err(error) = self.registry.discard_folder(id).await {
                tracing::error!(
                    sandbox = id,
                    error = format!("{error:#}"),
                    "cannot sweep a leftover"
                );
            }
        }
        disk::sweep(&self.snapshots.dir, snapshots.iter().map(|it| &*it.id).collect())?;
        disk::sweep(&self.registry.workspaces_dir, workspaces.iter().map(|it| &*it.id).collect())?;
        for record in workspaces {
            let dir = self.registry.workspaces_dir.join(&record.id);
            if dir.exists() {
                disk::sweep(&dir, record.files().iter().map(String::as_str).collect())?;
            }
            self.registry.add_workspace(record);
        }
        for mut snapshot in snapshots {
            snapshot.template.hold(&self.snapshots.catalog);
            self.snapshots.index.insert(snapshot);
        }
        for record in &mut sandboxes {
            record.template.hold(&self.snapshots.catalog);
        }
        Ok(sandboxes)
    }

    pub async fn adopt(&self, records: Vec<Record>) -> Result<()> {
        stream::iter(records)
            .map(|record| self.adopt_one(record))
            .buffer_unordered(16)
            .try_collect()
            .await
    }

    async fn adopt_one(&self, mut record: Record) -> Result<()> {
        let Launcher { backend, admission, .. } = &*self.launcher;
        if let Err(error) = self.fall_back(&mut record).await {
            tracing::error!(sandbox = record.id, %error, "cannot undo an upgrade or finish a rollback");
        }
        let machine = backend.adopt(&record.id).await.unwrap_or_else(|error| {
            tracing::error!(
                sandbox = record.id,
                error = format!("{error:#}"),
                "cannot adopt a sandbox"
            );
            None
        });
        let was_shut_down = record.paused.is_some_and(|paused| paused.reason == Reason::Host)
            || (machine.is_none() && record.has_worker());
        let is_missing = record.stored.is_some() && !backend.dir(&record.id).exists();
        let phase = match machine {
            _ if record.is_archived || is_missing => {
                backend.destroy(&record.id).await?;
                return Ok(self.registry.add_archived(record).await?);
            }
            Some(machine) if machine.is_frozen() && record.paused.is_some() => {
                Phase::Frozen(machine)
            }
            Some(machine) => {
                // It may have been frozen for a copy that the crash cut short.
                machine.set_frozen(false)?;
                if record.paused.take().is_some() {
                    record.add_event(
                        EventKind::Resumed,
                        json!({"from": "memory", "memory_preserved": true}),
                    );
                }
                Phase::Active {
                    machine,
                    _ticket: admission.admit_anyway(&record.template.resources, &record.team_id),
                }
            }
            None => {
                backend.clear(&record.id).await?;
                if record.paused.is_none() {
                    record.paused = Some(Paused::now(Reason::Host));
                    record.add_event(EventKind::Paused, json!({"reason": "died"}));
                }
                Phase::Stopped
            }
        };
        record.was_bare &= phase.machine().is_none();
        let id = record.id.clone();
        self.registry.add_existing(record, phase, was_shut_down).await?;
        // A crash may have come in the middle of a resize, or of attaching a workspace.
        if let Some(sandbox) = self.registry.get(&id)
            && let Err(error) = sandbox
                .lifecycle
                .lock()
                .await
                .resize(None)
                .await
                .and(self.launcher.link_workspace(&sandbox))
        {
            sandbox.warn(error.to_string());
        }
        Ok(())
    }

    /// Undoes an upgrade, or finishes a rollback, that a crash cut short.
    async fn fall_back(&self, record: &mut Record) -> simmer_common::Result<()> {
        let (backend, snapshots) = (&self.launcher.backend, &self.snapshots);
        let Some(id) = record.falls_back_to.as_ref().filter(|_| backend.dir(&record.id).exists())
        else {
            return Ok(());
        };
        backend.clear(&record.id).await?;
        record.paused.get_or_insert(Paused::now(Reason::Host));
        let snapshot = snapshots.index.get(&record.team_id, id)?;
        snapshots.swap_in(record, snapshots.stage(&snapshot).await?).await?;
        record.go_back_to(&snapshot);
        Ok(self.store.save(record).await?)
    }
}

/// Moves the records of a data folder that no gateway has open to PostgreSQL. Returns how many.
pub async fn migrate(data_dir: &Path, url: &str) -> Result<usize> {
    let mut transfer = Transfer::begin(data_dir, url).await?;
    transfer.copy_owned::<Record>().await?;
    transfer.copy_owned::<WorkspaceRecord>().await?;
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
