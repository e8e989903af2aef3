//! Paths for unfinished work.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::disk;

/// A path whose file or folder goes when this does, or at the next start.
pub struct Scratch(PathBuf);

impl Scratch {
    pub(crate) fn within(folder: &Path) -> Self {
        Self(folder.join(uuid::Uuid::new_v4().to_string()))
    }

    /// Moves it to `path`, durably. It still goes when dropped, unless it is kept.
    pub fn commit(mut self, path: PathBuf) -> Result<Self> {
        disk::commit(&self.0, &path)?;
        self.0 = path;
        Ok(self)
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl std::ops::Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = disk::remove(&self.0);
    }
}
