//! Submitting jobs, and asking after them.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use simmer_common::{Error, Result, new_id};
use simmer_egress::Egress;
use simmer_egress::secrets::Variables;
use simmer_store::{JobRow, Store};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

/// A team's queued jobs may add up to this, and so may the results that are kept for it.
const MAX_QUEUED: i64 = 1 << 30;
const MAX_KEPT: i64 = 1 << 30;
/// The least that a job counts as, which allows 10,000 in the queue and 100,000 results.
const LEAST_QUEUED: i64 = MAX_QUEUED / 10_000;
const LEAST_KEPT: i64 = MAX_KEPT / 100_000;
/// Another host's end of a job is noticed this late at most.
const LOOK_EVERY: Duration = Duration::from_millis(200);
const EXPIRE_EVERY: Duration = Duration::from_secs(300);

pub struct NewJob {
    pub kind: &'static str,
    pub request: String,
    pub callback_url: Option<String>,
}

pub struct Jobs {
    pub(super) store: Store,
    pub(super) egress: Arc<Egress>,
    retention: Duration,
    /// These wake the worker, and the task that sends callbacks.
    pub(super) submitted: Notify,
    pub(super) cancelled: Notify,
    pub(super) reportable: Notify,
    /// Those who wait for a job listen on the one that its id hashes to.
    endings: Vec<Notify>,
    hasher: RandomState,
    /// This is held from counting the queue to adding to it.
    admitting: tokio::sync::Mutex<()>,
}

pub(super) fn now_ms() -> i64 {
    simmer_protocol::unix_ms() as i64
}

pub(super) fn kept_size(job: &JobRow) -> i64 {
    ((job.request.len() + job.result.as_ref().map_or(0, String::len)) as i64).max(LEAST_KEPT)
}

impl Jobs {
    pub fn new(store: Store, egress: Arc<Egress>, retention: Duration) -> Arc<Self> {
        let (submitted, cancelled, reportable, hasher, admitting) = Default::default();
        let endings = (0..1024).map(|_| Notify::new()).collect();
        Arc::new(Self {
            store,
            egress,
            retention,
            submitted,
            cancelled,
            reportable,
            endings,
            hasher,
            admitting,
        })
    }

    pub(super) fn ending(&self, id: &str) -> &Notify {
        &self.endings[self.hasher.hash_one(id) as usize % self.endings.len()]
    }

    pub async fn check_callback(&self, url: &str) -> Result<()> {
        let checked = simmer_egress::outbox::check_receiver(&self.egress, url).await;
        checked.map_err(|error| Error::Invalid(format!("callback_url: {error:#}")))
    }

    /// Returns once all are on disk.
    pub async fn submit(&self, team_id: &str, all: Vec<NewJob>) -> Result<Vec<JobRow>> {
        let (mut jobs, now_us) =
            (Vec::new(), UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64);
        for (created_us, NewJob { kind, request, callback_url }) in (now_us..).zip(all) {
            // A request may have passwords among its variables, which are never stored in the clear.
            let mut sealed = Variables::Plain([(String::new(), request)].into());
            self.egress.vault.seal_variables(team_id, &mut sealed).await?;
            let request = serde_json::to_string(&sealed).map_err(anyhow::Error::from)?;
            let size = (request.len() as i64).max(LEAST_QUEUED);
            let job = JobRow {
                id: new_id(),
                team_id: team_id.into(),
                kind: kind.into(),
                created_us,
                callback_url,
                request,
                ..JobRow::default()
            };
            jobs.push((job, size));
        }
        let _admitting = self.admitting.lock().await;
        if self.store.queued_size(team_id).await? + jobs.iter().map(|(_, size)| size).sum::<i64>()
            > MAX_QUEUED
        {
            return Err(Error::Overloaded("the team's queue is full, at 10,000 jobs or 1 GiB")
                .refused("queue"));
        }
        // The worker is told even if the client hangs up during the write.
        let _tell = Tell(&self.submitted);
        self.store.add_jobs(&jobs).await?;
        Ok(jobs.into_iter().map(|(job, _)| job).collect())
    }

    pub(super) fn open(&self, sealed: &str) -> Result<String> {
        let sealed = serde_json::from_str(sealed).map_err(anyhow::Error::from)?;
        Ok(self.egress.vault.open_variables(&sealed)?.into_values().next().unwrap_or_default())
    }

    pub async fn request(&self, job: &JobRow) -> Result<String> {
        let sealed = self.store.job_request(&job.id).await?;
        self.open(&sealed.ok_or_else(|| Error::no_such("job", &job.id))?)
    }

    /// Waits up to `wait` for the job to end.
    pub async fn get(&self, team_id: &str, id: &str, wait: Duration) -> Result<JobRow> {
        let deadline = Instant::now() + wait;
        loop {
            let ended = self.ending(id).notified();
            let is_kept =
                |job: &JobRow| job.finished_ms.is_none_or(|at| at >= self.oldest_kept_ms());
            let job = self
                .store
                .job(team_id, id)
                .await?
                .filter(is_kept)
                .ok_or_else(|| Error::no_such("job", id))?;
            if job.status.is_final() || Instant::now() >= deadline {
                return Ok(job);
            }
            let until = if self.store.is_shared() {
                deadline.min(Instant::now() + LOOK_EVERY)
            } else {
                deadline
            };
            let _ = timeout_at(until, ended).await;
        }
    }

    /// A job that has ended stays as it is.
    pub async fn cancel(&self, team_id: &str, id: &str) -> Result<JobRow> {
        let Some(job) = self.store.cancel_job(team_id, id, now_ms(), LEAST_KEPT).await? else {
            return self.get(team_id, id, Duration::ZERO).await;
        };
        self.cancelled.notify_one();
        self.ending(id).notify_waiters();
        Ok(job)
    }

    pub async fn delete(&self, job: &JobRow) -> Result<()> {
        Ok(self.store.delete_job(&job.team_id, &job.id).await?)
    }

    /// Gives the ids of a page, newest first, and how many there are in all.
    pub async fn list(
        &self,
        team_id: &str,
        kind: &str,
        limit: i64,
        offset: i64,
    ) -> Result<(Vec<String>, i64)> {
        Ok(self.store.job_ids(team_id, kind, limit, offset).await?)
    }

    /// Counts the team's jobs that are queued, and those that are running.
    pub async fn counts(&self, team_id: &str) -> Result<[i64; 2]> {
        Ok(self.store.job_counts(team_id).await?)
    }

    fn oldest_kept_ms(&self) -> i64 {
        now_ms().saturating_sub(self.retention.as_millis().try_into().unwrap_or(i64::MAX))
    }

    pub(super) async fn keep_expiring(&self) {
        loop {
            if let Err(error) = self.store.expire_jobs(self.oldest_kept_ms(), MAX_KEPT).await {
                tracing::warn!(error = format!("{error:#}"), "old jobs stay for now");
            }
            sleep(EXPIRE_EVERY).await;
        }
    }
}

struct Tell<'a>(&'a Notify);

impl Drop for Tell<'_> {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}
