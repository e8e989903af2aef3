//! Taking and keeping snapshots, and rolling back to them.
//!
//! With object storage, any host can fetch a snapshot, and keeps its copy while that is in use.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use rustix::fs::{CWD, RenameFlags};
use simmer_common::{Error, KeyedLocks, Result, Tasks, new_id};
use simmer_pool::{Activation, Amount, Owner};
use simmer_runtime::saved::SavedFiles;
use simmer_runtime::{Backend, Scratch, blocking, disk, saved};
use simmer_snapshotter::{Blob, Catalog};
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard};

use crate::clock::unix_ms;
use crate::lifecycle::{Event, Lifecycle};
use crate::objects::Objects;
use crate::quotas::QuotaKeeper;
use crate::record::{EventKind, Record, Snapshot};
use crate::records::Records;
use crate::sandbox::{Keep, LifecycleGuard, Sandbox};
use crate::snapshot_index::SnapshotIndex;
use crate::state::Status;

const TIDY_EVERY: Duration = Duration::from_secs(60);

pub struct Snapshots {
    pub index: Arc<SnapshotIndex>,
    pub(crate) dir: PathBuf,
    /// A snapshot's lock is shared to read its files, and exclusive to change or remove it.
    /// A sandbox's is held to take a snapshot of it.
    pub(crate) locks: KeyedLocks,
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) records: Arc<Records>,
    pub(crate) objects: Arc<Objects>,
    pub(crate) quotas: Arc<QuotaKeeper>,
    pub(crate) tasks: Tasks,
}

impl Snapshots {
    /// This looks first, so that no team can queue on another's lock.
    pub(crate) async fn read(
        &self,
        team_id: &str,
        id: &str,
    ) -> Result<(Snapshot, OwnedRwLockReadGuard<()>)> {
        self.index.get(team_id, id)?;
        let reading = self.locks.of(id).read_owned().await;
        Ok((self.index.get(team_id, id)?, reading))
    }

    async fn lock(&self, team_id: &str, id: &str) -> Result<(Snapshot, OwnedRwLockWriteGuard<()>)> {
        self.index.get(team_id, id)?;
        let changing = self.locks.lock(id).await;
        Ok((self.index.get(team_id, id)?, changing))
    }

    /// Changes the record, and encrypts its variables if they are plain.
    pub(crate) async fn change(
        &self,
        team_id: &str,
        id: &str,
        change: impl FnOnce(&mut Snapshot),
    ) -> Result<Snapshot> {
        let (mut snapshot, _changing) = self.lock(team_id, id).await?;
        change(&mut snapshot);
        self.records.seal(team_id, &mut snapshot.env_vars).await?;
        self.records.store.replace(&snapshot).await?;
        self.index.insert(snapshot.clone());
        Ok(snapshot)
    }

    /// Gives its folder, with every checksum checked. The caller holds its lock.
    pub(crate) async fn verified_folder(&self, snapshot: &Snapshot) -> Result<PathBuf> {
        let (dir, id) = (self.dir.join(&snapshot.id), snapshot.id.clone());
        // The folder's time says when it was last used.
        let is_here = File::open(&dir).and_then(|dir| dir.set_modified(SystemTime::now())).is_ok();
        if let Some(stored) = snapshot.stored.as_ref().filter(|_| !is_here) {
            let (draft, to) = (self.objects.download(stored).await?, dir.clone());
            blocking(move || disk::commit_once(&draft, &to)).await?;
        }
        let verify = move || {
            saved::verify(&dir).map(|_| dir).context(format!("cannot use the snapshot {id}"))
        };
        Ok(blocking(verify).await?)
    }

    /// Makes a snapshot's files, with no record. This does not wake a paused sandbox.
    pub(crate) async fn capture(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        keep: Keep,
    ) -> Result<Scratch> {
        self.finish_going_back(sandbox).await?;
        let backend = self.backend.clone();
        let drops_memory = keep == Keep::Files && backend.saves_memory();
        let capture = move |sandbox: Arc<Sandbox>, mut lifecycle: LifecycleGuard| async move {
            lifecycle.apply(Event::NeedFiles).await?;
            let (draft, status) = (backend.scratch(), sandbox.state().status());
            fs::create_dir(&*draft).context("cannot create a folder")?;
            let _closed = lifecycle.close_as(status);
            let Some(machine) = lifecycle.machine() else {
                let dir = backend.dir(&sandbox.id);
                let snapshot =
                    if drops_memory { saved::snapshot_files } else { saved::snapshot_stopped };
                return Ok(blocking(move || snapshot(&dir, &draft).map(|()| draft)).await?);
            };
            if drops_memory {
                machine.copy_disks(&draft).await?;
                return Ok(blocking(move || saved::seal_files(&draft).map(|()| draft)).await?);
            }
            if backend.saves_memory() && status == Status::Active {
                sandbox.interrupt_calls();
                // Clones would share a waiting interpreter's random state.
                machine.agent().drop_spares().await;
            }
            machine.snapshot(&draft).await?;
            Ok(draft)
        };
        sandbox.transition(capture).await
    }

    pub async fn take(
        self: &Arc<Self>,
        owner: &Owner,
        sandbox: &Arc<Sandbox>,
        name: Option<String>,
        idempotency_key: Option<String>,
        keep: Keep,
    ) -> Result<Snapshot> {
        let (this, owner, sandbox) = (self.clone(), owner.clone(), sandbox.clone());
        let take = async move {
            let _taking = this.locks.lock(&sandbox.id).await;
            if idempotency_key.is_some() {
                let mut earlier = this.index.list(&sandbox.team_id, Some(&sandbox.id)).into_iter();
                if let Some(same) = earlier.find(|it| it.idempotency_key == idempotency_key) {
                    return Ok(same);
                }
            }
            let draft = this.capture(&sandbox, keep).await?;
            let plain = this.describe(sandbox.record(), &draft);
            let _reserved = this.quotas.reserve(&owner, Amount::of_file(plain.size_bytes)).await?;
            let snapshot = this.keep(Snapshot { name, idempotency_key, ..plain }, draft).await?;
            sandbox
                .add_event(EventKind::Snapshotted, serde_json::json!({"snapshot_id": snapshot.id}));
            sandbox.store_as_it_is().await;
            Ok(snapshot)
        };
        self.tasks.finish(take).await
    }

    /// Gives about what a snapshot of a sandbox's disks would take.
    pub(crate) fn estimate(&self, id: &str) -> Amount {
        let SavedFiles { disk, workspace, .. } = self.backend.saved_files(&self.backend.dir(id));
        Amount::of_file(disk::allocated_bytes(&disk.1) + disk::allocated_bytes(&workspace.1))
    }

    /// Takes one of a stopped sandbox whose lifecycle the caller holds. It stays while the guard does.
    pub(crate) async fn take_automatic(
        &self,
        sandbox: &Sandbox,
    ) -> Result<(Snapshot, OwnedRwLockReadGuard<()>)> {
        let (dir, draft) = (self.backend.dir(&sandbox.id), self.backend.scratch());
        let copy = move || {
            fs::create_dir(&*draft)?;
            saved::snapshot_stopped(&dir, &draft).map(|()| draft)
        };
        let draft = blocking(copy).await?;
        let name = Some("before upgrade".into());
        let snapshot =
            Snapshot { name, is_automatic: true, ..self.describe(sandbox.record(), &draft) };
        let reading = self.locks.of(&snapshot.id).read_owned().await;
        Ok((self.keep(snapshot, draft).await?, reading))
    }

    /// Deletes, in the background, those that upgrades took of a sandbox.
    pub(crate) fn delete_automatic(self: &Arc<Self>, sandbox: &Sandbox, except: Option<&str>) {
        let all = self.index.list(&sandbox.team_id, Some(&sandbox.id)).into_iter();
        for Snapshot { team_id, id, .. } in
            all.filter(|it| it.is_automatic && Some(&*it.id) != except)
        {
            let this = self.clone();
            // One that stays is listed, and can be deleted by hand.
            self.tasks.spawn(async move { drop(this.delete(team_id, id).await) });
        }
    }

    /// Makes a snapshot of the files that a lost host still had of a sandbox.
    pub async fn keep_rescued(&self, id: &str, mut of: Record, draft: Scratch) -> Result<()> {
        of.template.hold(&self.catalog);
        let (id, name) = (id.into(), Some("rescued".into()));
        self.keep(Snapshot { id, name, is_rescued: true, ..self.describe(of, &draft) }, draft)
            .await
            .map(drop)
    }

    fn describe(&self, of: Record, draft: &Path) -> Snapshot {
        let files = self.backend.saved_files(draft);
        Snapshot {
            id: new_id(),
            team_id: of.team_id,
            sandbox_id: of.id,
            name: None,
            created_ms: unix_ms(),
            memory_preserved: files.fingerprint.is_some(),
            size_bytes: files.all().iter().map(|(_, path)| disk::allocated_bytes(path)).sum(),
            template: of.template,
            env_vars: of.env_vars,
            network: of.network,
            idempotency_key: None,
            stored: None,
            is_rescued: false,
            is_automatic: false,
            mounts: of.mounts,
            services: of.services,
        }
    }

    async fn keep(&self, mut snapshot: Snapshot, draft: Scratch) -> Result<Snapshot> {
        self.records.seal(&snapshot.team_id, &mut snapshot.env_vars).await?;
        snapshot.stored = self.upload(&snapshot, &draft).await?;
        let dir = self.dir.join(&snapshot.id);
        let files = blocking(move || draft.commit(dir)).await?;
        self.records.store.put(&snapshot).await?;
        files.keep();
        self.index.insert(snapshot.clone());
        Ok(snapshot)
    }

    async fn upload(&self, snapshot: &Snapshot, dir: &Path) -> Result<Option<Blob>> {
        self.objects.keep(&snapshot.scope(), self.backend.saved_files(dir).all()).await
    }

    pub async fn rename(
        self: &Arc<Self>,
        team_id: String,
        id: String,
        name: Option<String>,
    ) -> Result<Snapshot> {
        let this = self.clone();
        self.tasks
            .finish(async move {
                this.change(&team_id, &id, |it| (it.name, it.is_automatic) = (name, false)).await
            })
            .await
    }

    pub async fn delete(self: &Arc<Self>, team_id: String, id: String) -> Result<()> {
        let this = self.clone();
        let delete = async move {
            let (snapshot, _changing) = this.lock(&team_id, &id).await?;
            this.records.store.delete::<Snapshot>(&id).await?;
            this.objects.discard(snapshot.scope(), async {});
            this.index.remove(&id);
            let dir = this.dir.join(id);
            Ok(blocking(move || disk::remove(&dir)).await?)
        };
        self.tasks.finish(delete).await
    }

    /// Gives a folder that a sandbox could start from. The caller holds the snapshot's lock.
    pub(crate) async fn stage(&self, snapshot: &Snapshot) -> Result<Scratch> {
        let (from, staged) = (self.verified_folder(snapshot).await?, self.backend.scratch());
        Ok(blocking(move || saved::instantiate(&from, &staged).map(|()| staged)).await?)
    }

    /// Makes that the folder of a stopped sandbox. One that has a workspace keeps what it wrote there.
    pub(crate) async fn swap_in(&self, record: &Record, staged: Scratch) -> Result<()> {
        let dir = self.backend.dir(&record.id);
        let [own, new] = [&*dir, &*staged].map(|it| self.backend.saved_files(it));
        let keeps_workspace = record.workspace.is_some();
        let swap = move || {
            if keeps_workspace {
                // Saved memory fits only the copy.
                new.others
                    .iter()
                    .chain([&new.workspace])
                    .try_for_each(|(_, file)| disk::remove(file))?;
                fs::hard_link(own.workspace.1, new.workspace.1)?;
            }
            rustix::fs::renameat_with(CWD, &*staged, CWD, &dir, RenameFlags::EXCHANGE)?;
            saved::sync_disks(&dir)
        };
        Ok(blocking(swap).await?)
    }

    /// The record must name the snapshot as the one to fall back to.
    async fn put_back(
        &self,
        sandbox: &Sandbox,
        snapshot: &Snapshot,
        staged: Scratch,
    ) -> Result<()> {
        self.swap_in(&sandbox.record(), staged).await?;
        sandbox.save(|record| record.go_back_to(snapshot)).await
    }

    /// Stops the sandbox, and gives it the files of the snapshot that its record falls back to.
    pub(crate) async fn go_back(
        &self,
        sandbox: &Sandbox,
        lifecycle: &mut Lifecycle,
        snapshot: &Snapshot,
    ) -> Result<()> {
        lifecycle.apply(Event::Stop).await?;
        self.put_back(sandbox, snapshot, self.stage(snapshot).await?).await
    }

    /// Completes a way back that failed, perhaps for want of room. Until then its files are in doubt.
    pub(crate) async fn finish_going_back(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let due = |sandbox: &Sandbox| sandbox.read(|record| record.falls_back_to.clone());
        if due(sandbox).is_none() {
            return Ok(());
        }
        // An upgrade or a rollback may only be under way.
        let Some(id) = sandbox.lock().await.map(|_settled| due(sandbox))? else { return Ok(()) };
        let (snapshot, reading) = match self.read(&sandbox.team_id, &id).await {
            Err(Error::NotFound(_)) => return Ok(()),
            found => found?,
        };
        let this = self.clone();
        let finish = move |sandbox: Arc<Sandbox>, mut lifecycle: LifecycleGuard| async move {
            let _reading = reading;
            if due(&sandbox) != Some(id) {
                return Ok(());
            }
            this.go_back(&sandbox, &mut lifecycle, &snapshot).await
        };
        sandbox.transition(finish).await
    }

    /// The sandbox is untouched until its replacement is whole on disk. It gets the snapshot's template too.
    pub async fn roll_back(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        snapshot_id: &str,
        arrived: Instant,
    ) -> Result<Option<Activation>> {
        let (snapshot, reading) = self.read(&sandbox.team_id, snapshot_id).await?;
        if snapshot.sandbox_id != sandbox.id {
            return Err(Error::Invalid("snapshot_id names another sandbox's snapshot".into()));
        }
        if let Some(name) = sandbox.record().workspace.filter(|_| !snapshot.is_automatic) {
            return Err(Error::Conflict(format!(
                "a rollback would undo writes to the workspace {name:?}"
            )));
        }
        let (this, staged) = (self.clone(), self.stage(&snapshot).await?);
        sandbox
            .transition(move |sandbox, mut lifecycle| async move {
                let (_closed, _reading) = (lifecycle.close_as(Status::Resuming), reading);
                lifecycle.apply(Event::Stop).await?;
                sandbox.save(|record| record.falls_back_to = Some(snapshot.id.clone())).await?;
                this.put_back(&sandbox, &snapshot, staged).await?;
                // The rollback has happened, and an error would say that it had not.
                if let Err(error) = lifecycle.apply(Event::Wake).await {
                    sandbox.warn(format!("rolled back, but not started: {error}"));
                    return Ok(None);
                }
                Ok(Some(sandbox.report_wake(arrived)))
            })
            .await
    }

    /// Reads again a snapshot that another host has made, changed or deleted.
    pub async fn refresh(&self, id: &str) -> anyhow::Result<()> {
        if let Some(mut snapshot) = self.records.store.get::<Snapshot>(id).await? {
            snapshot.template.hold(&self.catalog);
            self.index.insert(snapshot);
            return Ok(());
        }
        self.index.remove(id);
        let (lock, dir) = (self.locks.of(id), self.dir.join(id));
        self.tasks.spawn(async move {
            let _changing = lock.write().await;
            // The next start sweeps what this leaves.
            let _ = blocking(move || disk::remove(&dir)).await;
        });
        Ok(())
    }

    /// Uploads snapshots from before there was storage, and removes the copies that are long unused.
    pub(crate) async fn keep_tidy(self: Arc<Self>, evict_after: Option<Duration>) {
        loop {
            if let Err(error) = self.tidy(evict_after).await {
                tracing::error!(%error, "cannot upload or remove a snapshot's files");
            }
            tokio::time::sleep(
                evict_after.unwrap_or(TIDY_EVERY).clamp(Duration::from_secs(1), TIDY_EVERY),
            )
            .await;
        }
    }

    async fn tidy(&self, evict_after: Option<Duration>) -> Result<()> {
        let folder = self.dir.clone();
        let list = move || {
            let last_used = |entry: fs::DirEntry| {
                Some((
                    entry.file_name().into_string().ok()?,
                    entry.metadata().ok()?.modified().ok()?,
                ))
            };
            Ok(fs::read_dir(folder)?.flatten().filter_map(last_used).collect::<HashMap<_, _>>())
        };
        let last_used = blocking(list).await?;
        for snapshot in self.index.filter(|it| last_used.contains_key(&it.id)) {
            let (dir, idle) = (
                self.dir.join(&snapshot.id),
                last_used[&snapshot.id].elapsed().unwrap_or_default(),
            );
            if snapshot.stored.is_none() {
                let stored = self.upload(&snapshot, &dir).await?;
                self.change(&snapshot.team_id, &snapshot.id, |it| it.stored = stored).await?;
            } else if evict_after.is_some_and(|after| idle >= after)
                && let Ok(_alone) = self.locks.of(&snapshot.id).try_write_owned()
            {
                let doomed = self.backend.scratch();
                blocking(move || disk::commit(&dir, &doomed)).await?;
            }
        }
        Ok(())
    }
}
