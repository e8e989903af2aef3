//! Taking, giving up and losing sandboxes and workspaces.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashSet;
use simmer_runtime::{blocking, disk};
use simmer_store::{Key, Owned, Placed};

use crate::lasting::{Paused, Phase, Reason};
use crate::workspaces::{self, Held, Workspace};
use crate::{Engine, Error, Record, Result, Sandbox};

/// The ids for which the store and this host's index disagree just now.
#[derive(Default)]
pub struct Moving(DashSet<String>);

pub struct InMotion<'a>(&'a Moving, String);

impl Drop for InMotion<'_> {
    fn drop(&mut self) {
        self.0.0.remove(&self.1);
    }
}

impl Moving {
    pub fn try_begin(&self, id: &str) -> Option<InMotion<'_>> {
        self.0.insert(id.into()).then(|| InMotion(self, id.into()))
    }

    async fn begin(&self, id: &str) -> InMotion<'_> {
        loop {
            match self.try_begin(id) {
                Some(motion) => return motion,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    }

    async fn settle(&self) {
        let ids: Vec<_> = self.0.iter().map(|id| id.clone()).collect();
        for id in ids {
            self.begin(&id).await;
        }
    }
}

impl Engine {
    /// Returns whether it did. No files are fetched until it is woken.
    pub(super) async fn take(&self, seen: Placed<Record>, beat: Option<i64>) -> Result<bool> {
        let id = &seen.document.id;
        let Some(_motion) = self.moving.try_begin(id).filter(|_| !self.sandboxes.contains_key(id))
        else {
            return Ok(false);
        };
        // First, so that no crash can leave old files looking like the latest.
        if self.backend.dir(id).exists() {
            self.give_up(id).await?;
        }
        let Some(mut record) = self.store.take(&seen, beat).await? else { return Ok(false) };
        record.pin.in_use = self.catalog.in_use(&record.pin.template, &record.pin.version);
        record.paused.get_or_insert(Paused::now(Reason::Host));
        match self.take_in(record, Phase::Away).await {
            // Its workspace is still changing hands.
            Err(Error::NotFound(_)) => Ok(false),
            taken => taken.map(|()| true),
        }
    }

    /// A sandbox's workspace is its owner's, whoever had it.
    pub(crate) async fn workspace_for(&self, record: &Record) -> Result<Option<Arc<Workspace>>> {
        let Some(name) = &record.workspace else { return Ok(None) };
        if self.cluster.is_some()
            && self.workspace(&record.team_id, name).is_err()
            && let Some(seen) = self.store.locate(Key::Name(&record.team_id, name)).await?
        {
            self.take_workspace(seen, None).await?;
        }
        self.workspace(&record.team_id, name).map(Some)
    }

    pub(super) async fn take_workspace(
        &self,
        seen: Placed<workspaces::Record>,
        beat: Option<i64>,
    ) -> Result<bool> {
        let workspaces::Record { id, team_id, name, .. } = &seen.document;
        let Some(_motion) =
            self.moving.try_begin(id).filter(|_| self.workspace(team_id, name).is_err())
        else {
            return Ok(false);
        };
        let dir = self.workspaces_dir().join(id);
        blocking(move || disk::remove(&dir)).await?;
        Ok(self.store.take(&seen, beat).await?.map(|record| self.index_workspace(record)).is_some())
    }

    /// Only during a turn, and once it is away. If the write fails, the next call takes it again.
    pub(crate) async fn release(&self, sandbox: &Sandbox) -> Result<()> {
        let _motion = self.moving.begin(&sandbox.id).await;
        let _saving = sandbox.saving.lock().await;
        sandbox.check_exists()?;
        let released = self.store.release(&sandbox.view().record).await;
        sandbox.state.lock().leave();
        self.unindex(sandbox);
        Ok(released?)
    }

    pub(crate) async fn release_workspace(&self, workspace: Held) -> Result<()> {
        let record = workspace.record();
        let _motion = self.moving.begin(&record.id).await;
        let released = self.store.release(&record).await;
        self.unindex_workspace(workspace);
        Ok(released?)
    }

    /// Ends and removes whatever another host has taken, which the watchdog has frozen.
    pub(super) async fn drop_what_was_lost(&self) -> Result<()> {
        self.moving.settle().await;
        // Listed before the store is asked, so that nothing new can seem lost.
        let sandboxes: Vec<_> = self.sandboxes.iter().map(|sandbox| sandbox.clone()).collect();
        let workspaces = self.all_workspaces();
        let own: HashSet<_> = self.store.fences::<Record>().await?.into_iter().collect();
        for sandbox in sandboxes {
            let fence = sandbox.state.lock().record.fence();
            if !own.contains(&(sandbox.id.clone(), fence)) {
                self.lose(&sandbox).await?;
            }
        }
        let own: HashSet<_> =
            self.store.fences::<workspaces::Record>().await?.into_iter().collect();
        for workspace in workspaces {
            let record = workspace.record();
            if !own.contains(&(record.id.clone(), record.fence())) {
                self.lose_workspace(workspace).await?;
            }
        }
        Ok(())
    }

    async fn lose(&self, sandbox: &Arc<Sandbox>) -> Result<()> {
        let machine = {
            let mut state = sandbox.state.lock();
            state.leave();
            state.phase.machine()
        };
        let is_indexed =
            || self.sandboxes.get(&sandbox.id).is_some_and(|it| Arc::ptr_eq(&it, sandbox));
        // A transition that waits for the frozen machine would never give up its turn.
        if let Some(machine) = machine {
            machine.stop().await?;
        }
        let turn = sandbox.turn.lock().await;
        if !is_indexed() {
            return Ok(());
        }
        tracing::warn!(sandbox = sandbox.id, "another host has taken a sandbox over");
        self.stop(sandbox).await?;
        self.give_up(&sandbox.id).await?;
        drop(turn);
        let record = sandbox.view().record;
        if let Some(Ok(workspace)) =
            record.workspace.map(|name| self.workspace(&record.team_id, &name))
        {
            self.lose_workspace(workspace).await?;
        }
        self.unindex(sandbox);
        Ok(())
    }

    async fn lose_workspace(&self, workspace: Arc<Workspace>) -> Result<()> {
        let Some(held) = workspace.hold().await else { return Ok(()) };
        let dir = held.dir.clone();
        blocking(move || disk::remove(&dir)).await?;
        self.unindex_workspace(held);
        Ok(())
    }

    /// What a refused insert of `record` means to its caller.
    pub(crate) async fn explain_refusal(
        &self,
        error: anyhow::Error,
        record: &Record,
        quota: Option<u32>,
    ) -> Error {
        use simmer_cluster::Subject;
        use simmer_store::Refusal;
        let subject = match (error.downcast_ref(), &record.tenant, &record.idempotency) {
            (Some(Refusal::Quota), ..) => return Error::Quota(quota.unwrap_or(0)).refused("quota"),
            (Some(Refusal::Taken), Some(key), _) => {
                Some(Subject::Tenant(record.team_id.clone(), key.clone()))
            }
            (Some(Refusal::Taken), _, Some((key, _))) => {
                let earlier = self.store.locate::<Record>(Key::Once(&record.team_id, key)).await;
                earlier.ok().flatten().map(|earlier| Subject::Sandbox(earlier.document.id))
            }
            _ => None,
        };
        let subject = subject.filter(|_| self.cluster.is_some());
        subject.map_or_else(
            || error.into(),
            |subject| Error::Elsewhere(super::Destination::Owner(subject)),
        )
    }
}
