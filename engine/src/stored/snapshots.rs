//! Snapshots in object storage. Any host can fetch one, and keeps its copy while it is in use.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use simmer_runtime::{blocking, disk};
use simmer_snapshotter::Blob;

use crate::{Engine, Result, Snapshot};

const EVERY: Duration = Duration::from_secs(60);

pub async fn keep_snapshots(engine: &Engine) {
    loop {
        if let Err(error) = engine.tidy_snapshots().await {
            tracing::error!(%error, "cannot upload or remove a snapshot's files");
        }
        let evict_after = engine.settings.uploads.evict_after.unwrap_or(EVERY);
        tokio::time::sleep(evict_after.clamp(Duration::from_secs(1), EVERY)).await;
    }
}

impl Engine {
    /// `None` if there is no object storage.
    pub(crate) async fn upload_snapshot(
        &self,
        snapshot: &Snapshot,
        dir: &Path,
    ) -> Result<Option<Blob>> {
        let Some(storage) = &self.storage else { return Ok(None) };
        let files = self.backend.saved_files(dir).all();
        Ok(Some(storage.upload(&snapshot.scope(), files, None).await?.blob))
    }

    /// Gives its folder, whose time says when it was last used.
    pub(crate) async fn fetch_snapshot(&self, snapshot: &Snapshot) -> Result<PathBuf> {
        let dir = self.snapshots_dir().join(&snapshot.id);
        let is_here = File::open(&dir).and_then(|dir| dir.set_modified(SystemTime::now())).is_ok();
        if let Some(stored) = snapshot.stored.as_ref().filter(|_| !is_here) {
            let (draft, to) = (self.backend.scratch(), dir.clone());
            self.storage()?.download(stored, &draft).await?;
            blocking(move || disk::commit_once(&draft, &to)).await?;
        }
        Ok(dir)
    }

    /// Uploads those from before there was storage, and removes the copies that are long unused.
    async fn tidy_snapshots(&self) -> Result<()> {
        let of = |team: &crate::team::Team| {
            let index = team.index.lock();
            index
                .snapshots
                .values()
                .map(|it| (it.team_id.clone(), it.id.clone()))
                .collect::<Vec<_>>()
        };
        for (team_id, id) in self.teams.iter().flat_map(|team| of(&team)).collect::<Vec<_>>() {
            let dir = self.snapshots_dir().join(&id);
            let Ok(used) = dir.metadata().and_then(|found| found.modified()) else { continue };
            let Ok(snapshot) = self.snapshot(&team_id, &id) else { continue };
            if snapshot.stored.is_none() {
                let stored = self.upload_snapshot(&snapshot, &dir).await?;
                let Ok((snapshot, _changing)) = self.change_snapshot(&team_id, &id).await else {
                    continue;
                };
                let snapshot = Snapshot { stored, ..snapshot };
                self.store.replace(&snapshot).await?;
                self.index_snapshot(snapshot);
            } else if self
                .settings
                .uploads
                .evict_after
                .is_some_and(|after| used.elapsed().is_ok_and(|idle| idle >= after))
                && let Ok(_alone) = self.snapshot_locks.of(&id).try_write_owned()
            {
                let doomed = self.backend.scratch();
                blocking(move || disk::commit(&dir, &doomed)).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn refresh_snapshot(self: &Arc<Self>, id: &str) -> anyhow::Result<()> {
        if let Some(mut snapshot) = self.store.get::<Snapshot>(id).await? {
            snapshot.pin.in_use =
                self.catalog.in_use(&snapshot.pin.template, &snapshot.pin.version);
            self.index_snapshot(snapshot);
            return Ok(());
        }
        self.teams.iter().for_each(|team| drop(team.index.lock().snapshots.remove(id)));
        let (lock, dir) = (self.snapshot_locks.of(id), self.snapshots_dir().join(id));
        self.tasks.spawn(async move {
            let _changing = lock.write().await;
            blocking(move || disk::remove(&dir)).await
        });
        Ok(())
    }
}
