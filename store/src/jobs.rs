//! The queue of jobs. Every change is one conditional statement, so hosts need no lock among them.

use anyhow::{Context, Result};

use crate::Store;
use crate::hosts::SILENCE_MS;
use crate::sql::{Row, Statement, Value, sql};

const COLUMNS: &str = "id, team_id, kind, status, attempts, created_us, finished_ms, callback_url, callback_tries, result";
pub(crate) const STORED: &str = "id, team_id, kind, status, attempts, owner, created_us, finished_ms, size, \
    callback_url, callback_due_ms, callback_tries, request, result";
const REQUEUE: &str = "UPDATE jobs SET status = 'queued', owner = NULL WHERE status = 'running'";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum JobStatus {
    #[default]
    Queued,
    Running,
    Done,
    Failed,
    Cancelled,
}

impl JobStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

#[derive(Debug, Clone, Default)]
pub struct JobRow {
    pub id: String,
    pub team_id: String,
    pub kind: String,
    pub status: JobStatus,
    /// How often it has been started. A write that ends it names this, so that only the last start counts.
    pub attempts: i64,
    pub created_us: i64,
    pub finished_ms: Option<i64>,
    pub callback_url: Option<String>,
    pub callback_tries: i64,
    pub request: String,
    pub result: Option<String>,
}

fn read(row: &Row) -> Option<JobRow> {
    use JobStatus::*;
    let status = row.text(3)?;
    Some(JobRow {
        id: row.text(0)?,
        team_id: row.text(1)?,
        kind: row.text(2)?,
        status: [Queued, Running, Done, Failed, Cancelled]
            .into_iter()
            .find(|it| it.name() == status)?,
        attempts: row.number(4)?,
        created_us: row.number(5)?,
        finished_ms: row.number(6),
        callback_url: row.text(7),
        callback_tries: row.number(8)?,
        result: row.text(9),
        request: row.text(10)?,
    })
}

impl Store {
    async fn jobs(&self, statement: Statement) -> Result<Vec<JobRow>> {
        self.run(&[statement])
            .await?
            .iter()
            .map(|row| read(row).context("a job is damaged"))
            .collect()
    }

    /// Takes the first job that `query` selects, unless its team is one of `except`.
    async fn take_job(
        &self,
        mut query: Statement,
        except: &[String],
        order: &str,
    ) -> Result<Option<JobRow>> {
        except.iter().for_each(|team_id| _ = query.push(" AND team_id <> ?", &**team_id));
        let lock = if self.is_shared() { "FOR UPDATE SKIP LOCKED" } else { "" };
        query.text += &format!(" ORDER BY {order} LIMIT 1 {lock}) RETURNING {COLUMNS}, request");
        Ok(self.run_now(&[query]).await?.first().and_then(read))
    }

    /// Adds all of them, each with its size, or none.
    pub async fn add_jobs(&self, jobs: &[(JobRow, i64)]) -> Result<()> {
        let values = |(job, size): &(JobRow, i64)| -> Vec<Value> {
            let texts = [&job.id, &job.team_id, &job.kind, job.status.name(), &job.request]
                .map(Value::from);
            texts
                .into_iter()
                .chain([job.callback_url.as_deref().into(), job.created_us.into(), (*size).into()])
                .collect()
        };
        let table = "jobs (id, team_id, kind, status, request, callback_url, created_us, size)";
        self.run(&[Statement::insert(table, jobs.iter().map(values), "ON CONFLICT DO NOTHING")])
            .await
            .map(drop)
    }

    /// Adds up the sizes of the team's jobs that have not started.
    pub async fn queued_size(&self, team_id: &str) -> Result<i64> {
        let text =
            "SELECT CAST(sum(size) AS BIGINT) FROM jobs WHERE status = 'queued' AND team_id = $1";
        Ok(self
            .run(&[sql!(text, team_id)])
            .await?
            .first()
            .and_then(|row| row.number(0))
            .unwrap_or(0))
    }

    /// Leaves out its request, which may be large, and which one who polls seldom needs.
    pub async fn job(&self, team_id: &str, id: &str) -> Result<Option<JobRow>> {
        let text = format!("SELECT {COLUMNS}, '' FROM jobs WHERE id = $1 AND team_id = $2");
        Ok(self.jobs(sql!(text, id, team_id)).await?.pop())
    }

    pub async fn job_request(&self, id: &str) -> Result<Option<String>> {
        let rows = self.run(&[sql!("SELECT request FROM jobs WHERE id = $1", id)]).await?;
        Ok(rows.first().and_then(|row| row.text(0)))
    }

    /// Gives the ids of a page of the team's jobs of one kind, newest first, and how many there are.
    pub async fn job_ids(
        &self,
        team_id: &str,
        kind: &str,
        limit: i64,
        offset: i64,
    ) -> Result<(Vec<String>, i64)> {
        let from = "FROM jobs WHERE team_id = $1 AND kind = $2";
        let page = sql!(
            format!("SELECT id {from} ORDER BY created_us DESC LIMIT $3 OFFSET $4"),
            team_id,
            kind,
            limit,
            offset
        );
        let ids = self.run(&[page]).await?.iter().filter_map(|row| row.text(0)).collect();
        let count = self.run(&[sql!(format!("SELECT count(*) {from}"), team_id, kind)]).await?;
        Ok((ids, count.first().and_then(|row| row.number(0)).unwrap_or(0)))
    }

    /// Counts the team's jobs that are queued, and those that are running.
    pub async fn job_counts(&self, team_id: &str) -> Result<[i64; 2]> {
        let count = |status| {
            format!("(SELECT count(*) FROM jobs WHERE status = '{status}' AND team_id = $1)")
        };
        let rows = self
            .run(&[sql!(format!("SELECT {}, {}", count("queued"), count("running")), team_id)])
            .await?;
        Ok([0, 1].map(|column| rows.first().and_then(|row| row.number(column)).unwrap_or(0)))
    }

    /// Starts the oldest job of the first team after `after`, as this host's.
    pub async fn claim_job(&self, after: &str, except: &[String]) -> Result<Option<JobRow>> {
        let text = "UPDATE jobs SET status = 'running', owner = $1, attempts = attempts + 1 \
                    WHERE id = (SELECT id FROM jobs WHERE status = 'queued' AND team_id > $2";
        self.take_job(sql!(text, self.host_id(), after), except, "team_id, created_us").await
    }

    /// Ends the attempt that `job` stands for, with its status, result and request, unless that has been given up.
    pub async fn finish_job(&self, job: &JobRow, size: i64) -> Result<()> {
        let text = "UPDATE jobs SET status = $3, result = $4, request = $5, size = $6, finished_ms = $7, owner = NULL, \
                    callback_due_ms = CASE WHEN callback_url IS NOT NULL THEN $7 END \
                    WHERE id = $1 AND attempts = $2 AND status = 'running'";
        let JobRow { id, attempts, status, result, request, finished_ms, .. } = job;
        self.run(&[sql!(
            text,
            &**id,
            *attempts,
            status.name(),
            result.as_deref(),
            &**request,
            size,
            *finished_ms
        )])
        .await
        .map(drop)
    }

    /// Cancels a job that has not ended, and gives it. It loses its request, and then counts as `size`.
    pub async fn cancel_job(
        &self,
        team_id: &str,
        id: &str,
        now_ms: i64,
        size: i64,
    ) -> Result<Option<JobRow>> {
        let text = format!(
            "UPDATE jobs SET status = 'cancelled', finished_ms = $3, owner = NULL, request = '', size = $4 \
             WHERE id = $1 AND team_id = $2 AND finished_ms IS NULL RETURNING {COLUMNS}, request"
        );
        Ok(self.jobs(sql!(text, id, team_id, now_ms, size)).await?.pop())
    }

    pub async fn delete_job(&self, team_id: &str, id: &str) -> Result<()> {
        self.run(&[sql!("DELETE FROM jobs WHERE id = $1 AND team_id = $2", id, team_id)])
            .await
            .map(drop)
    }

    /// Puts back in the queue all of this host's jobs but those that it `runs`, and those of hosts that have lost their
    /// lease. Gives the ids of the jobs that are then still this host's.
    pub async fn requeue_jobs(&self, runs: &[String]) -> Result<Vec<String>> {
        let mut requeue = sql!(format!("{REQUEUE} AND (owner = $1"), self.host_id());
        runs.iter().for_each(|id| _ = requeue.push(" AND id <> ?", &**id));
        if self.is_shared() {
            requeue.text += &format!(
                " OR owner <> $1 AND owner NOT IN (SELECT id FROM hosts WHERE {SILENCE_MS} <= lease_ms)"
            );
        }
        requeue.text += ")";
        let own =
            sql!("SELECT id FROM jobs WHERE status = 'running' AND owner = $1", self.host_id());
        Ok(self.run_now(&[requeue, own]).await?.iter().filter_map(|row| row.text(0)).collect())
    }

    /// Takes a job whose callback is due. No host takes it again before `again_ms`.
    pub async fn claim_callback(
        &self,
        now_ms: i64,
        again_ms: i64,
        except: &[String],
    ) -> Result<Option<JobRow>> {
        let text = "UPDATE jobs SET callback_due_ms = $2, callback_tries = callback_tries + 1 \
                    WHERE id = (SELECT id FROM jobs WHERE callback_due_ms <= $1";
        self.take_job(sql!(text, now_ms, again_ms), except, "callback_due_ms").await
    }

    pub async fn next_callback_ms(&self) -> Result<Option<i64>> {
        let text = "SELECT min(callback_due_ms) FROM jobs WHERE callback_due_ms IS NOT NULL";
        Ok(self.run_now(&[sql!(text)]).await?.first().and_then(|row| row.number(0)))
    }

    /// `None` is never.
    pub async fn set_callback_due(&self, id: &str, due_ms: Option<i64>) -> Result<()> {
        self.run(&[sql!("UPDATE jobs SET callback_due_ms = $2 WHERE id = $1", id, due_ms)])
            .await
            .map(drop)
    }

    /// Deletes the jobs that ended before a time, and each team's oldest beyond a total size.
    pub async fn expire_jobs(&self, before_ms: i64, most: i64) -> Result<()> {
        let text = "DELETE FROM jobs WHERE id IN (SELECT id FROM (SELECT id, finished_ms, \
                    sum(size) OVER (PARTITION BY team_id ORDER BY finished_ms DESC) AS newer \
                    FROM jobs WHERE finished_ms IS NOT NULL) AS ended WHERE finished_ms < $1 OR newer > $2)";
        self.run(&[sql!(text, before_ms, most)]).await.map(drop)
    }
}
