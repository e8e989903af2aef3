//! Noticing that the host's disk has been full, which may have failed any sandbox's own.

use std::time::{Duration, Instant};

use simmer_runtime::disk;

use crate::Engine;

/// Longer than it takes to make a sandbox.
const LATELY: Duration = Duration::from_secs(300);

impl Engine {
    pub fn is_disk_full(&self) -> bool {
        disk::is_nearly_full(&self.settings.data_dir)
    }

    /// Returns whether the disk is full, which the next round gives back as `was_full`.
    pub(super) fn watch_disk(&self, was_full: bool) -> bool {
        let is_full = self.is_disk_full();
        if is_full {
            *self.disk_last_full.lock() = Some(Instant::now());
        }
        if is_full || was_full {
            self.sandboxes.iter().for_each(|sandbox| sandbox.state.lock().doubt_disk());
        }
        if was_full && !is_full {
            self.replace_warm_members();
        }
        is_full
    }

    /// Whether a sandbox that has only now been indexed may have missed a round of doubt.
    pub(super) fn was_disk_full_lately(&self) -> bool {
        self.disk_last_full.lock().is_some_and(|then| then.elapsed() < LATELY)
    }
}
