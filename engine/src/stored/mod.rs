//! Keeping copies in object storage, and freeing the local disk of what is long idle.
//!
//! Locks are taken in this order: a sandbox's `uploading`, its workspace's turn, its own turn.

mod collect;
mod evict;
mod fetch;
mod keyring;
mod snapshots;
mod upload;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use simmer_protocol::unix_ms;
use simmer_snapshotter::{Blob, Storage};
use tokio::sync::Semaphore;

pub use self::keyring::{KEYRING, share_key_file};
use crate::admission::cores;
use crate::{Engine, Error, Record, Result, Sandbox};

const TICK: Duration = Duration::from_millis(250);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct UploadSettings {
    pub every: Duration,
    /// `None` is no bound, and never.
    pub max_loss: Option<Duration>,
    pub evict_after: Option<Duration>,
}

/// What a sandbox starts from on a host that has none of its files.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stored {
    /// `None` for one that was still as its template is.
    pub(crate) files: Option<Blob>,
    /// It has all that was written before this.
    at_ms: u64,
    /// Set if it has memory.
    pub(crate) fingerprint: Option<String>,
    /// The upload of its workspace that this memory fits.
    workspace: Option<Blob>,
    pub(crate) host: String,
}

impl Stored {
    pub(crate) fn from_template(at_ms: u64) -> Self {
        Self { at_ms, ..Self::default() }
    }

    /// When it was last uploaded.
    pub fn uploaded_ms(&self) -> Option<u64> {
        self.files.as_ref().map(|_| self.at_ms)
    }
}

/// Whether local files are ahead of their upload.
#[derive(Default)]
pub struct Unsent {
    /// When the oldest change that may be missing was made.
    since: Option<Instant>,
    /// Grows before files at rest are changed.
    epoch: u64,
    failed_at: Option<Instant>,
}

impl Unsent {
    pub fn mark(&mut self) {
        self.since.get_or_insert_with(Instant::now);
        self.epoch += 1;
    }

    /// Counts from the last upload, so that a restart of the gateway does not stretch `max_loss`.
    pub fn since_upload(record: &Record) -> Self {
        let may_have_run = |at_ms: &u64| record.paused.is_none_or(|it| it.since_ms > *at_ms);
        let uploaded_ms = record.stored.as_ref().map(|stored| stored.at_ms).filter(may_have_run);
        let age = Duration::from_millis(uploaded_ms.map_or(0, |at| unix_ms().saturating_sub(at)));
        let now = Instant::now();
        Self { since: now.checked_sub(age).or(Some(now)), epoch: 1, failed_at: None }
    }

    pub fn age(&self) -> Option<Duration> {
        self.since.map(|since| since.elapsed())
    }

    pub fn has_failed(&self) -> bool {
        self.failed_at.is_some()
    }

    fn may_retry(&self, settings: &UploadSettings) -> bool {
        self.failed_at.is_none_or(|at| at.elapsed() >= AFTER_FAILURE.min(settings.every))
    }

    /// Counts and logs a failure, which also puts off the next try.
    fn note<T>(&mut self, what: &str, outcome: &Result<T>) {
        self.failed_at = match outcome {
            Ok(_) | Err(Error::NotFound(_) | Error::Elsewhere(_) | Error::ShuttingDown) => None,
            Err(error) => {
                tracing::error!(what, %error, "cannot upload");
                metrics::counter!("simmer_upload_failures_total").increment(1);
                Some(Instant::now())
            }
        };
    }
}

/// Uploads that run at once.
pub fn lanes() -> usize {
    cores().clamp(2, 16)
}

pub async fn keep_stored(engine: Arc<Engine>) {
    let lanes = Arc::new(Semaphore::new(lanes()));
    let rounds = async {
        loop {
            tokio::time::sleep(TICK).await;
            if engine.cluster.as_ref().is_some_and(|cluster| !cluster.holds_lease()) {
                continue;
            }
            for sandbox in engine.sandboxes_to_store() {
                let Ok(lane) = lanes.clone().acquire_owned().await else { return };
                let Ok(uploading) = sandbox.uploading.clone().try_lock_owned() else { continue };
                engine
                    .tasks
                    .spawn(store(engine.clone(), sandbox).map(|()| drop((lane, uploading))));
            }
        }
    };
    let workspaces = async {
        loop {
            tokio::time::sleep(TICK).await;
            let _ = engine.tasks.spawn(engine.clone().store_workspaces()).await;
        }
    };
    let all = async {
        tokio::join!(
            rounds,
            workspaces,
            snapshots::keep_snapshots(&engine),
            collect::keep_collecting(&engine)
        )
    };
    engine.closing.run_until_cancelled(all).await;
}

async fn store(engine: Arc<Engine>, sandbox: Arc<Sandbox>) {
    let is_idle = engine.is_long_idle(&sandbox.state.lock());
    let outcome =
        if is_idle { engine.evict_idle(&sandbox).await } else { engine.upload(&sandbox).await };
    sandbox.state.lock().unsent.note(&sandbox.id, &outcome);
}

impl Engine {
    pub(crate) fn storage(&self) -> Result<&Arc<Storage>> {
        let missing =
            || Error::Unavailable("its files are in object storage: start with --storage".into());
        self.storage.as_ref().ok_or_else(missing)
    }

    /// Those with the oldest changes first.
    fn sandboxes_to_store(&self) -> Vec<Arc<Sandbox>> {
        let settings = &self.settings.uploads;
        let due = self.sandboxes.iter().filter_map(|sandbox| {
            let state = sandbox.state.lock();
            // Nothing stands in for a copy of a snapshot until it has been uploaded.
            let wait = state.record.stored.as_ref().map_or(Duration::ZERO, |_| settings.every);
            let is_due =
                state.unsent.age().is_some_and(|age| age >= wait) || self.is_long_idle(&state);
            (is_due && !state.deleted && state.unsent.may_retry(settings))
                .then(|| (std::cmp::Reverse(state.unsent.age()), sandbox.clone()))
        });
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|(age, _)| *age);
        due.into_iter().map(|(_, sandbox)| sandbox).collect()
    }

    /// Keeps what the loss of this host would take within its bound.
    pub(crate) async fn check_loss(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let Some(bound) = self.settings.uploads.max_loss.filter(|_| self.cluster.is_some()) else {
            return Ok(());
        };
        // `Ok(true)` if it is only waiting for a lane.
        let is_behind = move |sandbox: &Sandbox| {
            let state = sandbox.state.lock();
            let is_late =
                state.unsent.age().is_some_and(|age| age > bound) && !state.record.is_bound();
            match state.unsent.failed_at {
                Some(_) if is_late => Err(Error::Unavailable(
                    "the sandbox takes no calls until its changes can be uploaded".into(),
                )),
                _ => Ok(is_late),
            }
        };
        if !is_behind(sandbox)? {
            return Ok(());
        }
        let sandbox = sandbox.clone();
        self.finish(|engine| async move {
            let _uploading = sandbox.uploading.lock().await;
            if !is_behind(&sandbox)? {
                return Ok(());
            }
            let outcome = engine.upload(&sandbox).await;
            sandbox.state.lock().unsent.note(&sandbox.id, &outcome);
            outcome
        })
        .await
    }

    /// Deletes a scope's objects, behind the reply. What this misses is collected later.
    pub(crate) fn discard(&self, scope: String, after: impl Future<Output: Send> + Send + 'static) {
        let Some(storage) = self.storage.clone() else { return };
        self.tasks.spawn(async move {
            let _held = after.await;
            if let Err(error) = storage.remove(&scope).await {
                tracing::warn!(
                    scope,
                    error = format!("{error:#}"),
                    "cannot delete from storage yet"
                );
            }
        });
    }
}
