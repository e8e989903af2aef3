//! Paths for unfinished work.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::disk;

/// A path whose file or folder goes when this does, or at the next start.
pub struct Scratch {
    path: PathBuf,
    /// Its first path, which nothing else will ever use.
    draft: PathBuf,
}

impl Scratch {
    pub(crate) fn within(folder: &Path) -> Self {
        let draft = folder.join(uuid::Uuid::new_v4().to_string());
        Self { path: draft.clone(), draft }
    }

    /// Moves it to `path`, durably. It still goes when dropped, unless it is kept.
    pub fn commit(mut self, path: PathBuf) -> Result<Self> {
        disk::commit(&self.path, &path)?;
        self.path = path;
        Ok(self)
    }

    pub fn keep(mut self) {
        self.path.clear();
    }
}

impl std::ops::Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // The name is freed at once, but removing a disk's image can take a while.
        if std::fs::rename(&self.path, &self.draft).is_err() {
            let _ = disk::remove(&self.path);
            return;
        }
        let draft = std::mem::take(&mut self.draft);
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(move || disk::remove(&draft))),
            Err(_) => drop(disk::remove(&draft)),
        }
    }
}
