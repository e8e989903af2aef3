//! Local copies of objects, still sealed. Losing one costs only a download. Every call blocks.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use anyhow::{Context, Result};

/// Whatever its limit, it leaves this share of the disk to sandboxes.
const LEAST_FREE: u64 = 10;

pub struct Cache {
    dir: PathBuf,
    limit: u64,
    /// The bytes that were added since it was last trimmed.
    added: AtomicU64,
}

impl Cache {
    pub fn open(dir: &Path, limit: u64) -> Result<Self> {
        fs::create_dir_all(dir).with_context(|| format!("cannot create {dir:?}"))?;
        let cache = Self { dir: dir.into(), limit, added: AtomicU64::new(0) };
        cache.trim();
        Ok(cache)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name.replace('/', "+"))
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        let _ = File::open(self.path(name)).ok()?.set_modified(SystemTime::now());
        fs::read(self.path(name)).ok()
    }

    pub fn put(&self, name: &str, object: &[u8]) {
        let disk = rustix::fs::statvfs(&self.dir);
        if self.limit == 0 || !disk.is_ok_and(|disk| disk.f_bavail > disk.f_blocks / LEAST_FREE) {
            return;
        }
        let _ = fs::write(self.path(name), object);
        if self.added.fetch_add(object.len().max(4096) as u64, Relaxed) > self.limit / 8 {
            self.added.store(0, Relaxed);
            self.trim();
        }
    }

    pub fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
    }

    /// Keeps the most recently used, and leaves room until the next time.
    fn trim(&self) {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let mut entries: Vec<_> = entries
            .filter_map(|entry| {
                let found = entry.metadata().ok()?;
                Some((found.modified().ok()?, found.len().max(4096), entry.path()))
            })
            .collect();
        entries.sort_unstable();
        let mut kept = 0;
        for (_, size, path) in entries.into_iter().rev() {
            kept += size;
            if kept > self.limit / 8 * 7 {
                let _ = fs::remove_file(path);
            }
        }
    }
}
