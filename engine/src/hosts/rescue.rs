//! What a host still has of a sandbox that another has taken over.
//!
//! Those files may be ahead of the upload that the sandbox went back to, so they become a snapshot
//! of it. Until the database and the bucket allow that, they wait in `rescued/SANDBOX.SNAPSHOT`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;
use simmer_runtime::{blocking, disk, saved};
use simmer_store::Key;

use crate::{Engine, Record, Result, Snapshot, new_id};

/// In a sandbox's folder while the bucket has all that the folder does.
const UPLOADED: &str = "uploaded";

impl Engine {
    /// Without the mark, its files are only kept when they need not be.
    pub(crate) fn mark_uploaded(&self, id: &str) {
        if self.cluster.is_some() {
            let _ = File::create(self.backend.dir(id).join(UPLOADED));
        }
    }

    /// Before the sandbox runs again.
    pub(crate) fn unmark_uploaded(&self, id: &str) -> anyhow::Result<()> {
        self.cluster().map_or(Ok(()), |_| disk::remove(&self.backend.dir(id).join(UPLOADED)))
    }

    fn rescued_dir(&self) -> PathBuf {
        self.settings.data_dir.join("rescued")
    }

    /// Destroys a sandbox that is not this host's, but keeps any files that the bucket may lack.
    pub(crate) async fn give_up(&self, id: &str) -> anyhow::Result<()> {
        let dir = self.backend.dir(id);
        let (_, own_disk) = self.backend.saved_files(&dir).disk;
        if self.cluster.is_some() && own_disk.exists() && !dir.join(UPLOADED).exists() {
            self.backend.clear(id).await?;
            fs::create_dir_all(self.rescued_dir())?;
            let to = self.rescued_dir().join(format!("{id}.{}", new_id()));
            blocking(move || disk::commit(&dir, &to)).await?;
        }
        self.backend.destroy(id).await
    }

    pub(super) async fn snapshot_what_was_rescued(&self) -> Result<()> {
        let (folders, mut outcome) = (fs::read_dir(self.rescued_dir()), Ok(()));
        for folder in folders.into_iter().flatten().flatten() {
            let (name, dir) = (folder.file_name().to_string_lossy().into_owned(), folder.path());
            if let Some((sandbox_id, id)) = name.split_once('.') {
                outcome = outcome.and(self.snapshot_rescued(dir, sandbox_id, id).await);
            }
        }
        outcome
    }

    async fn snapshot_rescued(&self, dir: PathBuf, sandbox_id: &str, id: &str) -> Result<()> {
        // With no record it has been deleted, or was never more than a pool's member.
        if let Some(found) = self.store.locate::<Record>(Key::Id(sandbox_id)).await?
            && self.snapshot(&found.document.team_id, id).is_err()
        {
            let (from, draft) = (dir.clone(), self.backend.scratch());
            let (_, image) = self.backend.saved_files(&dir).disk;
            let draft =
                blocking(move || copy_at_rest(&from, &image, &draft).map(|()| draft)).await?;
            let mut record = found.document;
            record.pin.in_use = self.catalog.in_use(&record.pin.template, &record.pin.version);
            let snapshot = Snapshot {
                id: id.into(),
                name: Some("rescued".into()),
                is_rescued: true,
                ..self.describe_snapshot(record, &draft)
            };
            self.keep_snapshot(snapshot, draft).await?;
            tracing::warn!(sandbox = sandbox_id, snapshot = id, "kept what a sandbox left here");
        }
        Ok(blocking(move || disk::remove(&dir)).await?)
    }

    /// The newest snapshot of what a lost host turned out to have of this sandbox.
    pub fn rescued_snapshot(&self, record: &Record) -> Option<String> {
        record.recovered_from_ms?;
        let snapshots = self.snapshots(&record.team_id, Some(&record.id));
        snapshots.into_iter().find(|snapshot| snapshot.is_rescued).map(|snapshot| snapshot.id)
    }
}

fn copy_at_rest(from: &Path, image: &Path, to: &Path) -> anyhow::Result<()> {
    // A mount that is still flushing holds this lock.
    File::open(image)?.lock()?;
    fs::create_dir(to).context("cannot create a folder")?;
    saved::snapshot_stopped(from, to)
}
