//! Snapshots of lasting sandboxes, and rolling back to them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Context;
use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};
use simmer_egress::Rules;
use simmer_egress::secrets::Variables;
use simmer_protocol::unix_ms;
use simmer_runtime::saved;
use simmer_runtime::{Scratch, blocking, disk};
use simmer_snapshotter::Blob;
use simmer_store::Document;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};

use crate::lasting::{Paused, Pin, Reason, drop_spares};
use crate::quotas::Amount;
use crate::{Activation, Engine, Error, Owner, Record, Result, Sandbox, Status, new_id};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub team_id: String,
    pub sandbox_id: String,
    pub name: Option<String>,
    pub created_ms: u64,
    pub size_bytes: u64,
    pub memory_preserved: bool,
    pub pin: Pin,
    pub(crate) env_vars: Variables,
    #[serde(default)]
    pub(crate) network: Rules,
    pub(crate) idempotency_key: Option<String>,
    /// With this, its folder is only a copy.
    #[serde(default)]
    pub(crate) stored: Option<Blob>,
    /// Whether it is of the files that a lost host came back with.
    #[serde(default)]
    pub(crate) is_rescued: bool,
}

impl Snapshot {
    pub(crate) fn scope(&self) -> String {
        format!("snapshots/{}", self.id)
    }
}

impl Document for Snapshot {
    const TABLE: &'static str = "snapshots";

    fn id(&self) -> &str {
        &self.id
    }

    fn team_id(&self) -> &str {
        &self.team_id
    }
}

/// One for each snapshot in use: shared to read its files, and exclusive to change or remove it.
#[derive(Default)]
pub struct Locks(parking_lot::Mutex<HashMap<String, Weak<RwLock<()>>>>);

impl Locks {
    pub fn of(&self, id: &str) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        locks.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.insert(id.into(), Arc::downgrade(&lock));
            lock
        })
    }
}

impl Engine {
    /// Looks first, so that no team can queue on another's lock.
    pub(crate) async fn read_snapshot(
        &self,
        team_id: &str,
        id: &str,
    ) -> Result<(Snapshot, OwnedRwLockReadGuard<()>)> {
        self.snapshot(team_id, id)?;
        let reading = self.snapshot_locks.of(id).read_owned().await;
        Ok((self.snapshot(team_id, id)?, reading))
    }

    pub(crate) async fn change_snapshot(
        &self,
        team_id: &str,
        id: &str,
    ) -> Result<(Snapshot, OwnedRwLockWriteGuard<()>)> {
        self.snapshot(team_id, id)?;
        let changing = self.snapshot_locks.of(id).write_owned().await;
        Ok((self.snapshot(team_id, id)?, changing))
    }

    pub(crate) fn snapshots_dir(&self) -> PathBuf {
        self.settings.data_dir.join("snapshots")
    }

    pub fn snapshot(&self, team_id: &str, id: &str) -> Result<Snapshot> {
        let found = self.team(team_id).index.lock().snapshots.get(id).cloned();
        found.ok_or_else(|| Error::no_such("snapshot", id))
    }

    /// Newest first.
    pub fn snapshots(&self, team_id: &str, of_sandbox: Option<&str>) -> Vec<Snapshot> {
        let wanted = |snapshot: &&Snapshot| of_sandbox.is_none_or(|id| snapshot.sandbox_id == id);
        let mut all: Vec<_> =
            self.team(team_id).index.lock().snapshots.values().filter(wanted).cloned().collect();
        all.sort_by(|a, b| (b.created_ms, &b.id).cmp(&(a.created_ms, &a.id)));
        all
    }

    pub(crate) fn index_snapshot(&self, snapshot: Snapshot) {
        self.team(&snapshot.team_id).index.lock().snapshots.insert(snapshot.id.clone(), snapshot);
    }

    pub(crate) fn has_snapshots_with(&self, test: impl Fn(&Pin) -> bool) -> bool {
        self.teams.iter().any(|team| team.index.lock().snapshots.values().any(|it| test(&it.pin)))
    }

    /// The caller holds its lock.
    pub(crate) async fn verified_snapshot(&self, snapshot: &Snapshot) -> Result<PathBuf> {
        let (dir, id) = (self.fetch_snapshot(snapshot).await?, snapshot.id.clone());
        let verify = move || {
            saved::verify(&dir).map(|_| dir).context(format!("cannot use the snapshot {id}"))
        };
        Ok(blocking(verify).await?)
    }

    /// A snapshot of the sandbox that has no record yet. It does not wake a paused one.
    pub(crate) async fn capture(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<Scratch> {
        self.transition(sandbox, |engine, sandbox| async move {
            engine.bring_back(&sandbox).await?;
            let draft = engine.backend.scratch();
            std::fs::create_dir(&*draft).context("cannot create a folder")?;
            let (status, machine) = {
                let state = sandbox.state.lock();
                (state.status(), state.phase.machine())
            };
            let _closed = sandbox.close_as(status);
            let Some(machine) = machine else {
                let dir = engine.backend.dir(&sandbox.id);
                return Ok(
                    blocking(move || saved::snapshot_stopped(&dir, &draft).map(|()| draft)).await?
                );
            };
            if engine.backend.saves_memory() && status == Status::Active {
                sandbox.state.lock().interrupt();
                // Clones would share a waiting interpreter's random state.
                drop_spares(&*machine).await;
            }
            machine.snapshot(&draft).await?;
            Ok(draft)
        })
        .await
    }

    pub async fn take_snapshot(
        self: &Arc<Self>,
        owner: &Owner,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
        idempotency_key: Option<String>,
    ) -> Result<Snapshot> {
        let (owner, sandbox) = (owner.clone(), sandbox.clone());
        self.finish(|engine| async move {
            let _name = engine.names.lock(&sandbox.team_id, &sandbox.id).await;
            if idempotency_key.is_some() {
                let mut earlier = engine.snapshots(&sandbox.team_id, Some(&sandbox.id)).into_iter();
                if let Some(same) =
                    earlier.find(|snapshot| snapshot.idempotency_key == idempotency_key)
                {
                    return Ok(same);
                }
            }
            let draft = engine.capture(&sandbox).await?;
            let plain = engine.describe_snapshot(sandbox.view().record, &draft);
            let _reserved = engine.reserve(&owner, Amount::of_file(plain.size_bytes)).await?;
            engine.keep_snapshot(Snapshot { name, idempotency_key, ..plain }, draft).await
        })
        .await
    }

    pub(crate) fn describe_snapshot(&self, of: Record, draft: &Path) -> Snapshot {
        let files = self.backend.saved_files(draft);
        Snapshot {
            id: new_id(),
            team_id: of.team_id,
            sandbox_id: of.id,
            name: None,
            created_ms: unix_ms(),
            memory_preserved: files.fingerprint.is_some(),
            size_bytes: files.all().iter().map(|(_, path)| disk::allocated_bytes(path)).sum(),
            pin: of.pin,
            env_vars: of.env_vars,
            network: of.network,
            idempotency_key: None,
            stored: None,
            is_rescued: false,
        }
    }

    pub(crate) async fn keep_snapshot(
        &self,
        mut snapshot: Snapshot,
        draft: Scratch,
    ) -> Result<Snapshot> {
        self.seal(&snapshot.team_id, &mut snapshot.env_vars).await?;
        snapshot.stored = self.upload_snapshot(&snapshot, &draft).await?;
        let dir = self.snapshots_dir().join(&snapshot.id);
        let files = blocking(move || draft.commit(dir)).await?;
        self.store.put(&snapshot).await?;
        files.keep();
        self.index_snapshot(snapshot.clone());
        Ok(snapshot)
    }

    pub async fn rename_snapshot(
        self: &Arc<Self>,
        team_id: String,
        id: String,
        name: Option<String>,
    ) -> Result<Snapshot> {
        self.finish(|engine| async move {
            let (snapshot, _changing) = engine.change_snapshot(&team_id, &id).await?;
            let snapshot = Snapshot { name, ..snapshot };
            engine.store.replace(&snapshot).await?;
            engine.index_snapshot(snapshot.clone());
            Ok(snapshot)
        })
        .await
    }

    pub async fn delete_snapshot(self: &Arc<Self>, team_id: String, id: String) -> Result<()> {
        self.finish(|engine| async move {
            let (snapshot, _changing) = engine.change_snapshot(&team_id, &id).await?;
            engine.store.delete::<Snapshot>(&id).await?;
            engine.discard(snapshot.scope(), async {});
            engine.team(&team_id).index.lock().snapshots.remove(&id);
            let dir = engine.snapshots_dir().join(id);
            Ok(blocking(move || disk::remove(&dir)).await?)
        })
        .await
    }

    /// The sandbox is untouched until its replacement is whole on disk.
    pub async fn roll_back(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        snapshot_id: &str,
        arrived: Instant,
    ) -> Result<Option<Activation>> {
        let staged = {
            let (snapshot, _reading) = self.read_snapshot(&sandbox.team_id, snapshot_id).await?;
            if snapshot.sandbox_id != sandbox.id {
                return Err(Error::Invalid("snapshot_id names another sandbox's snapshot".into()));
            }
            if let Some(name) = sandbox.view().record.workspace {
                return Err(Error::Conflict(format!(
                    "a rollback would undo writes to the workspace {name:?}"
                )));
            }
            let (from, staged) = (self.verified_snapshot(&snapshot).await?, self.backend.scratch());
            blocking(move || saved::instantiate(&from, &staged).map(|()| staged)).await?
        };
        self.transition(sandbox, move |engine, sandbox| async move {
            let _closed = sandbox.close_as(Status::Resuming);
            engine.bring_back(&sandbox).await?;
            {
                let mut state = sandbox.state.lock();
                state.record.paused.get_or_insert(Paused::now(Reason::Host));
                state.unsent.mark();
            }
            engine.stop(&sandbox).await?;
            let dir = engine.backend.dir(&sandbox.id);
            blocking(move || {
                rustix::fs::renameat_with(CWD, &*staged, CWD, &dir, RenameFlags::EXCHANGE)?;
                saved::sync_disks(&dir)
            })
            .await?;
            // The rollback has happened, and an error would say that it had not.
            let woke = engine.wake(&sandbox).await.inspect_err(|error| {
                sandbox.state.lock().record.warning =
                    Some(format!("rolled back, but not started: {error}"));
            });
            Ok(woke.ok().map(|_| sandbox.report_wake(arrived)))
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_holds_up_only_changes_to_its_own_snapshot() {
        let locks = Locks::default();
        let reading = locks.of("a").try_read_owned().unwrap();
        assert!(locks.of("a").try_write().is_err() && locks.of("b").try_write().is_ok());
        drop(reading);
        assert!(locks.of("a").try_write().is_ok());
        assert_eq!(locks.0.lock().len(), 1);
    }
}
