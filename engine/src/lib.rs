//! Warm pools, claims, the sandbox lifecycle and tenants.
//!
//! Work that changes a sandbox runs in a task of its own, so a client that hangs up cannot
//! leave it half done.

mod admission;
mod error;
mod hosts;
mod lasting;
mod quotas;
mod sealing;
mod services;
mod session;
mod snapshots;
mod startup;
mod stored;
mod team;
mod templates;
mod warm;
mod workspaces;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use simmer_cluster::Cluster;
use simmer_egress::Egress;
use simmer_runtime::Backend;
use simmer_snapshotter::{Catalog, Storage};
use simmer_store::{AuditLog, Store};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use crate::admission::{MemorySettings, host_memory};
pub use crate::error::{Error, Result};
pub use crate::hosts::{Destination, Errand, Found, Spill, Visit, Whereabouts};
pub use crate::lasting::{
    Changes, Created, Filter, NewSandbox, Origin, Place, Port, PortChange, Ports, Record, Sandbox,
    Status, Timers, View, check_secrets,
};
pub use crate::lasting::{Holder, Lease, LeaseChange, Sample};
pub use crate::quotas::Quotas;
pub use crate::services::{CellRun, Feed};
pub use crate::session::{Activation, Download, Execution, Overrides, Session, Source};
pub use crate::snapshots::Snapshot;
pub use crate::startup::{Parts, migrate, purge};
pub use crate::stored::{Stored, UploadSettings, share_key_file};
pub use crate::team::{DEFAULT_TEAM, Owner};
pub use crate::templates::{
    Build, BuildRecord, BuildRequest, BuildStatus, Dockerfile, ImageSettings, LogLine, LogStream,
    Recipe, TemplateView, shown_name, stands_for,
};
pub use crate::warm::{Bounds, Pool, PoolStatus};
pub use crate::workspaces::{Branch, Version, WorkspaceView};

pub struct Settings {
    pub data_dir: PathBuf,
    pub default_template: Option<String>,
    pub template_aliases: BTreeMap<String, String>,
    pub images: ImageSettings,
    /// `None` is never.
    pub idle_pause: Option<Duration>,
    pub idle_to_disk: Option<Duration>,
    pub memory: MemorySettings,
    pub uploads: UploadSettings,
    /// Whether a cluster keeps the key to the secrets in its bucket.
    pub shares_key_file: bool,
}

pub struct Engine {
    settings: Settings,
    backend: Arc<dyn Backend>,
    catalog: Arc<Catalog>,
    egress: Arc<Egress>,
    store: Store,
    audit: AuditLog,
    storage: Option<Arc<Storage>>,
    cluster: Option<Arc<Cluster>>,
    moving: hosts::Moving,
    admission: admission::Admission,
    disk_last_full: parking_lot::Mutex<Option<std::time::Instant>>,
    pools: DashMap<String, Arc<Pool>>,
    kept_bounds: warm::KeptBounds,
    sandboxes: DashMap<String, Arc<Sandbox>>,
    teams: DashMap<String, Arc<team::Team>>,
    snapshot_locks: snapshots::Locks,
    names: team::NameLocks,
    templates: templates::Templates,
    reaper: Arc<warm::Reaper>,
    was_ready: std::sync::atomic::AtomicBool,
    tasks: TaskTracker,
    closing: CancellationToken,
}

impl Engine {
    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub fn egress(&self) -> &Egress {
        &self.egress
    }

    /// Runs `work` to its end, even if the caller is cancelled.
    async fn finish<T, F>(self: &Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        if self.closing.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        let done = self.tasks.spawn(tracing::Instrument::in_current_span(work(self.clone()))).await;
        done.map_err(|panic| Error::Internal(panic.to_string()))?
    }
}

/// Fine enough to order what is made in one millisecond.
fn unix_us() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
