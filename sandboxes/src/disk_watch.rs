//! Noticing that the host's disk has been full, which may have failed any sandbox's own.

use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use simmer_runtime::{disk, ticks};
use tokio::time::Instant;

const EVERY: Duration = Duration::from_millis(100);
/// This is longer than it takes to make a sandbox.
const LATELY: Duration = Duration::from_secs(300);

pub struct DiskWatch {
    data_dir: PathBuf,
    last_full: Mutex<Option<Instant>>,
}

impl DiskWatch {
    pub(crate) fn new(data_dir: PathBuf) -> Self {
        Self { data_dir, last_full: Mutex::default() }
    }

    pub fn is_full(&self) -> bool {
        disk::is_nearly_full(&self.data_dir)
    }

    pub(crate) fn was_full_since(&self, then: Instant) -> bool {
        self.last_full.lock().is_some_and(|at| at >= then)
    }

    pub(crate) fn was_full_lately(&self) -> bool {
        self.last_full.lock().is_some_and(|at| at.elapsed() < LATELY)
    }

    /// Calls `on_room` each time that the disk has room again.
    pub(crate) async fn run(&self, on_room: impl Fn()) {
        let mut was_full = false;
        loop {
            ticks::rest(EVERY).await;
            let is_full = self.is_full();
            if is_full || was_full {
                *self.last_full.lock() = Some(Instant::now());
            }
            if was_full && !is_full {
                on_room();
            }
            was_full = is_full;
        }
    }

    pub fn report_gauges(&self) {
        if let Ok(disk) = rustix::fs::statvfs(&self.data_dir) {
            for (kind, blocks) in [("size", disk.f_blocks), ("free", disk.f_bavail)] {
                metrics::gauge!("simmer_disk_bytes", "kind" => kind)
                    .set((blocks * disk.f_frsize) as f64);
            }
        }
    }
}
