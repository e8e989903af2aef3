//! Taking sandboxes and workspaces over, and letting go of those that another host has taken.

use std::collections::HashSet;
use std::sync::Arc;

use simmer_common::{Error, Result};
use simmer_runtime::{Backend, blocking, disk};
use simmer_sandboxes::{Record, Recovery, Registry, WorkspaceRecord};
use simmer_snapshotter::Catalog;
use simmer_store::{Key, Owned, Placed, Store};

use crate::membership::Membership;

pub struct Transfers {
    pub membership: Arc<Membership>,
    pub registry: Arc<Registry>,
    pub backend: Arc<dyn Backend>,
    pub catalog: Arc<Catalog>,
    pub store: Store,
}

impl Transfers {
    /// Reads what this host owns at its start. Nothing thaws until the rest is destroyed.
    pub async fn rejoin(&self, recovery: &Recovery) -> anyhow::Result<Vec<Record>> {
        let (alarm, watchdog) = (self.membership.alarm().await, &self.membership.watchdog);
        let records = recovery.read().await?;
        let own: HashSet<_> = records.iter().map(|record| &record.id).collect();
        for stray in watchdog.registered().iter().filter(|id| !own.contains(id)) {
            watchdog.unregister(stray);
        }
        self.membership.acknowledge(alarm);
        self.membership.regains_lease().await;
        for record in &records {
            self.take_workspace_of(record).await?;
        }
        Ok(records)
    }

    /// Returns whether it did. `beat` is the last heartbeat of the host that has lost the sandbox.
    pub async fn take(&self, seen: Placed<Record>, beat: Option<i64>) -> Result<bool> {
        let (id, registry) = (&seen.document.id, &self.registry);
        let Some(_transit) = registry.transit.try_begin(id).filter(|_| registry.get(id).is_none())
        else {
            return Ok(false);
        };
        // This comes first, so that no crash can leave old files looking like the latest.
        if self.backend.dir(id).exists() {
            registry.discard_folder(id).await?;
        }
        let Some(mut record) = self.store.take(&seen, beat).await? else { return Ok(false) };
        record.template.hold(&self.catalog);
        self.take_workspace_of(&record).await?;
        match registry.add_archived(record).await {
            // Its workspace is still changing hands.
            Err(Error::NotFound(_)) => Ok(false),
            taken => taken.map(|()| true),
        }
    }

    /// A sandbox's workspace is its owner's, whoever had it.
    async fn take_workspace_of(&self, record: &Record) -> Result<()> {
        if let Some(name) = &record.workspace
            && self.registry.workspace(&record.team_id, name).is_none()
            && let Some(seen) = self.store.locate(Key::Name(&record.team_id, name)).await?
        {
            self.take_workspace(seen, None).await?;
        }
        Ok(())
    }

    pub async fn take_workspace(
        &self,
        seen: Placed<WorkspaceRecord>,
        beat: Option<i64>,
    ) -> Result<bool> {
        let (WorkspaceRecord { id, team_id, name, .. }, registry) =
            (&seen.document, &self.registry);
        let Some(_transit) =
            registry.transit.try_begin(id).filter(|_| registry.workspace(team_id, name).is_none())
        else {
            return Ok(false);
        };
        let dir = registry.workspaces_dir.join(id);
        blocking(move || disk::remove(&dir)).await?;
        Ok(self
            .store
            .take(&seen, beat)
            .await?
            .map(|record| registry.add_workspace(record))
            .is_some())
    }

    /// After each alarm, removes whatever another host has taken, which the watchdog has frozen.
    pub async fn answer_alarms(self: Arc<Self>) {
        loop {
            let alarm = self.membership.alarm().await;
            match self.drop_what_was_lost().await {
                Ok(()) => self.membership.acknowledge(alarm),
                Err(error) => {
                    tracing::error!(%error, "cannot tell which sandboxes are ours, so all stay frozen");
                    tokio::time::sleep(self.membership.period()).await;
                }
            }
        }
    }

    async fn drop_what_was_lost(&self) -> Result<()> {
        self.registry.transit.settle().await;
        // These are listed before the store is asked, so that nothing new can seem lost.
        let (sandboxes, workspaces) = (self.registry.all(), self.registry.all_workspaces());
        let own: HashSet<_> = self.store.fences::<Record>().await?.into_iter().collect();
        for sandbox in sandboxes {
            if !own.contains(&(sandbox.id.clone(), sandbox.read(Record::fence))) {
                self.registry.abandon(&sandbox).await?;
            }
        }
        let own: HashSet<_> = self.store.fences::<WorkspaceRecord>().await?.into_iter().collect();
        for workspace in workspaces {
            let record = workspace.record();
            if !own.contains(&(record.id.clone(), record.fence())) {
                self.registry.abandon_workspace(&workspace).await?;
            }
        }
        Ok(())
    }
}
