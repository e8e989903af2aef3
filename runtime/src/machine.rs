//! What every running sandbox does for the crates above.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use async_trait::async_trait;

use crate::{Agent, EgressSockets, Resources, Volume};

/// A sandbox's processes, as one.
#[async_trait]
pub trait Control: Send + Sync {
    fn id(&self) -> &str;

    fn has_ended(&self) -> bool;

    async fn ended(&self);

    /// Stops or continues every process in the sandbox.
    fn set_frozen(&self, frozen: bool) -> Result<()>;

    fn is_frozen(&self) -> bool;

    /// Waits until a freeze has reached every thread.
    async fn until_still(&self) -> Result<()>;

    /// A background sandbox gets the CPU only when no other sandbox wants it.
    fn set_background(&self, background: bool) -> Result<()>;

    /// Gives the bytes that the host has given it, and bytes of page cache beyond those.
    fn memory(&self) -> Option<(u64, u64)>;

    /// Reads a counter that grows by all the CPU time that the host gives it. It is zero once that has gone.
    fn cpu_time(&self) -> Duration;

    /// If so, only a flush tells whether what it has written since was kept.
    fn was_host_full_since(&self, _then: Instant) -> bool {
        false
    }

    /// Does the slow part of `open_network` ahead of a claim.
    async fn prepare_network(&self) -> Result<()>;

    /// Call this once for each gateway.
    async fn open_network(&self) -> Result<EgressSockets>;

    /// Starts writing out its disks, and drops the host's copy of what is written already.
    async fn release_disk_cache(&self) -> Result<()>;

    /// Kills the sandbox, and keeps its files.
    async fn stop(&self) -> Result<()>;

    /// Kills the sandbox, and removes its files.
    async fn destroy(&self) -> Result<()>;
}

/// A running sandbox. Calls that change its state must not overlap.
#[async_trait]
pub trait Machine: Control {
    fn agent(&self) -> &Arc<Agent>;

    /// From here on, what the sandbox flushes survives a power cut.
    async fn make_durable(&self) -> Result<()>;

    async fn attach(&self, volume: &Volume) -> Result<()>;

    /// Gives it these CPUs and this memory now. Returns whether it could.
    async fn resize(&self, _: &Resources) -> Result<bool> {
        Ok(false)
    }

    /// Gives the paths that it has written or deleted, as `simmer_sys::upper` does. It first takes back its
    /// changes to those that are `dropped`, and must then be started again.
    async fn review_files(&self, _dropped: Vec<String>) -> Result<Vec<String>> {
        bail!("it keeps no files")
    }

    /// Puts all that has been written on the host's disk. Fails if any of it was lost.
    async fn flush(&self) -> Result<()>;

    /// Whether a disk has lost a write, after which it takes no more until it is mounted again.
    async fn has_failed_disk(&self) -> bool {
        false
    }

    /// Whether a frozen sandbox holds nothing but its disks, so that a stop would lose nothing.
    async fn is_bare(&self) -> bool {
        false
    }

    /// Frees as much RAM as the backend can. If it saves memory, the machine then has stopped.
    /// On failure the machine is as it was.
    async fn hibernate(&self) -> Result<()>;

    /// Fills the empty folder `to` with a snapshot. Open agent connections may break.
    async fn snapshot(&self, to: &Path) -> Result<()>;

    /// Fills the empty folder `to` with its disks, as they are at one instant.
    async fn copy_disks(&self, to: &Path) -> Result<()>;

    /// Makes the file `to` a copy of its workspace.
    async fn copy_workspace(&self, to: &Path) -> Result<()>;
}

/// The cause of a failed start, with any failure to clean up after it.
pub(crate) fn and_stopped(cause: anyhow::Error, stopped: Result<()>) -> anyhow::Error {
    match stopped {
        Ok(()) => cause,
        Err(error) => cause.context(format!("and it would not stop: {error:#}")),
    }
}

/// The sandbox holds something that its kernel cannot save. It is as it was.
#[derive(Debug, thiserror::Error)]
#[error("the sandbox's memory cannot be saved: {0}")]
pub struct CannotSave(pub String);
