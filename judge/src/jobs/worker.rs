//! Taking jobs from the queue, team after team, and running them on this host.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use simmer_store::{JobRow, JobStatus};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::queue::{Jobs, kept_size, now_ms};
use super::work::{Failure, Work};

const MAX_ATTEMPTS: i64 = 5;
/// This many teams can have all the jobs running that one team may.
const BUSY_TEAMS: usize = 4;
const SECOND: Duration = Duration::from_secs(1);
/// With nothing running, a host looks this often for the jobs of one that is lost.
const IDLE_CHECK: Duration = Duration::from_secs(5);

pub struct Worker {
    jobs: Arc<Jobs>,
    work: Arc<dyn Work>,
    parallel: usize,
    tasks: JoinSet<bool>,
    running: HashMap<Id, Attempt>,
    /// The team that was served last.
    cursor: String,
}

struct Attempt {
    job_id: String,
    team_id: String,
    task: AbortHandle,
}

impl Worker {
    pub fn new(jobs: Arc<Jobs>, work: Arc<dyn Work>, parallel: usize) -> Self {
        Self {
            jobs,
            work,
            parallel,
            tasks: JoinSet::new(),
            running: HashMap::new(),
            cursor: String::new(),
        }
    }

    pub async fn run(mut self, closing: CancellationToken) {
        closing.run_until_cancelled(self.serve()).await;
        self.tasks.shutdown().await;
        if !self.running.is_empty() {
            // Otherwise they wait for this host's next start, or for its lease to lapse.
            let _ = self.jobs.store.requeue_jobs(&[]).await;
        }
    }

    async fn serve(&mut self) {
        let (jobs, mut check_at) = (self.jobs.clone(), Some(Instant::now()));
        let is_shared = jobs.store.is_shared();
        loop {
            let round = async {
                if check_at.take_if(|at| *at <= Instant::now()).is_some() {
                    self.reconcile().await?;
                }
                self.fill().await
            };
            let has_failed = round
                .await
                .inspect_err(|error| {
                    tracing::debug!(error = format!("{error:#}"), "cannot take jobs")
                })
                .is_err();
            if has_failed || is_shared {
                // A claim whose answer was lost has left a job that is ours and does not run.
                let due = Instant::now()
                    + if has_failed || !self.running.is_empty() { SECOND } else { IDLE_CHECK };
                check_at = Some(check_at.map_or(due, |at| at.min(due)));
            }
            tokio::select! {
                () = jobs.submitted.notified() => {}
                () = jobs.cancelled.notified() => check_at = Some(Instant::now()),
                Some(ended) = self.tasks.join_next_with_id() => {
                    let (task, is_recorded) = ended.unwrap_or_else(|error| (error.id(), false));
                    self.running.remove(&task);
                    if !is_recorded {
                        check_at = Some(Instant::now());
                    }
                }
                () = sleep(SECOND), if check_at.is_some() => {}
            }
        }
    }

    /// Makes the store and this host agree on what runs here.
    async fn reconcile(&mut self) -> anyhow::Result<()> {
        let runs: Vec<_> = self.running.values().map(|attempt| attempt.job_id.clone()).collect();
        let own = self.jobs.store.requeue_jobs(&runs).await?;
        self.running
            .values()
            .filter(|attempt| !own.contains(&attempt.job_id))
            .for_each(|attempt| attempt.task.abort());
        Ok(())
    }

    async fn fill(&mut self) -> anyhow::Result<()> {
        while self.work.is_open() {
            let mut counts = HashMap::<_, usize>::new();
            self.running
                .values()
                .for_each(|attempt| *counts.entry(&attempt.team_id).or_default() += 1);
            // A team that has none running gets one, however many the others have.
            let most =
                if self.running.len() < BUSY_TEAMS * self.parallel { self.parallel } else { 1 };
            let full: Vec<_> = counts
                .into_iter()
                .filter(|(_, count)| *count >= most)
                .map(|(id, _)| id.clone())
                .collect();
            match self.jobs.store.claim_job(&self.cursor, &full).await? {
                Some(job) => {
                    let (job_id, team_id) = (job.id.clone(), job.team_id.clone());
                    self.cursor.clone_from(&team_id);
                    let task = self.tasks.spawn(attempt(self.jobs.clone(), self.work.clone(), job));
                    self.running.insert(task.id(), Attempt { job_id, team_id, task });
                }
                None if self.cursor.is_empty() => break,
                None => self.cursor.clear(),
            }
        }
        Ok(())
    }
}

/// Returns whether the job's end is recorded. If not, it goes back to the queue.
async fn attempt(jobs: Arc<Jobs>, work: Arc<dyn Work>, mut job: JobRow) -> bool {
    let ran = match jobs.open(&job.request) {
        Ok(request) if job.attempts <= MAX_ATTEMPTS => work.run(&job, &request).await,
        request => {
            let cause = request.err().map(|error| error.to_string());
            tracing::error!(job = job.id, job.attempts, cause, "a job could not be run");
            Err(Failure { error: work.abandoned(), may_pass: true })
        }
    };
    (job.status, job.result) = match ran {
        Ok(result) => (JobStatus::Done, Some(result)),
        Err(Failure { may_pass: true, .. }) if job.attempts < MAX_ATTEMPTS => {
            sleep(SECOND * (1 << job.attempts) / 2).await;
            return false;
        }
        Err(Failure { error, .. }) => (JobStatus::Failed, Some(error)),
    };
    if !work.keeps_request(&job.kind) {
        job.request.clear();
    }
    job.finished_ms = Some(now_ms());
    // A recorded job is no longer this host's, and its task may be aborted before it has told anyone.
    tokio::spawn(record(jobs, job)).await.unwrap_or(false)
}

/// The result is held through an outage, so that the job need not run again.
async fn record(jobs: Arc<Jobs>, job: JobRow) -> bool {
    for _ in 0..60 {
        let Err(error) = jobs.store.finish_job(&job, kept_size(&job)).await else {
            metrics::counter!("simmer_jobs_total", "status" => job.status.name()).increment(1);
            jobs.ending(&job.id).notify_waiters();
            if job.callback_url.is_some() {
                jobs.reportable.notify_one();
            }
            return true;
        };
        tracing::warn!(error = format!("{error:#}"), "cannot record a job's end");
        sleep(SECOND).await;
    }
    false
}
