//! What a host still has of a sandbox that another has taken over.
//!
//! Those files may be ahead of the upload that the sandbox went back to, so they become a snapshot
//! of it, as soon as the database and the bucket allow that.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use simmer_common::Result;
use simmer_runtime::{blocking, disk, saved};
use simmer_sandboxes::{Record, Snapshots};
use simmer_store::{Key, Store};

use crate::fencing::Fencing;

pub struct Rescue {
    pub fencing: Arc<Fencing>,
    pub snapshots: Arc<Snapshots>,
    pub store: Store,
}

impl Rescue {
    pub async fn run(self) {
        loop {
            let mut wait = Duration::from_secs(1);
            for folder in fs::read_dir(&self.fencing.rescued_dir).into_iter().flatten().flatten() {
                if let Some((sandbox_id, id)) = folder.file_name().to_string_lossy().split_once('.')
                    && let Err(error) = self.keep(folder.path(), sandbox_id, id).await
                {
                    tracing::error!(%error, "cannot keep a lost sandbox's files yet");
                    wait = Duration::from_secs(10);
                }
            }
            tokio::time::sleep(wait).await;
        }
    }

    async fn keep(&self, dir: PathBuf, sandbox_id: &str, id: &str) -> Result<()> {
        // With no record it has been deleted, or was never more than a pool's member.
        if let Some(found) = self.store.locate::<Record>(Key::Id(sandbox_id)).await?
            && self.snapshots.index.get(&found.document.team_id, id).is_err()
        {
            let (from, draft) = (dir.clone(), self.fencing.backend.scratch());
            let (_, image) = self.fencing.backend.saved_files(&dir).disk;
            let draft =
                blocking(move || copy_at_rest(&from, &image, &draft).map(|()| draft)).await?;
            self.snapshots.keep_rescued(id, found.document, draft).await?;
            tracing::warn!(sandbox = sandbox_id, snapshot = id, "kept what a sandbox left here");
        }
        Ok(blocking(move || disk::remove(&dir)).await?)
    }
}

fn copy_at_rest(from: &Path, image: &Path, to: &Path) -> anyhow::Result<()> {
    // A mount that is still flushing holds this lock.
    File::open(image)?.lock()?;
    fs::create_dir(to).context("cannot create a folder")?;
    // Its memory may not fit the template, the size or the mounts that the sandbox has by now.
    saved::snapshot_files(from, to)
}
