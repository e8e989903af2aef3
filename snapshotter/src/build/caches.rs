//! What steps have left in their cache mounts, as tar archives. Any may be dropped at any time.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::Layers;
use anyhow::{Context, Result};
use simmer_runtime::disk;

pub const MAX_EACH: u64 = 2 << 30;
const MAX_TOTAL: u64 = 8 << 30;

pub fn path(data_dir: &Path, identity: &str) -> PathBuf {
    data_dir.join("build-caches").join(Layers::key(None, identity))
}

pub fn open(path: &Path) -> Option<File> {
    File::open(path).ok().inspect(|file| drop(file.set_modified(SystemTime::now())))
}

/// Moves `draft` into place, and drops the longest unused beyond the total. Blocks.
pub fn keep(draft: &Path, path: &Path) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    fs::create_dir_all(folder)?;
    disk::commit(draft, path)?;
    let describe =
        |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()));
    let mut all: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(describe).collect();
    all.sort();
    let mut total = 0;
    for (_, path) in all.iter().rev() {
        total += disk::allocated_bytes(path);
        if total > MAX_TOTAL {
            disk::remove(path)?;
        }
    }
    Ok(())
}
