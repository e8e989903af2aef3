//! Writing a log in batches, off the path of whatever it records.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use sqlx::error::ErrorKind;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::sql::{Statement, Value, sql};
use crate::{Refusal, Store};

const BATCH_WAIT: Duration = Duration::from_millis(200);
const BATCH: usize = 1000;
const PRUNE_EVERY: Duration = Duration::from_secs(20);
/// Rows that one statement may delete, so that a backlog never holds the database for long.
pub const PRUNE_BATCH: i64 = 2000;
/// Pruning waits this long between statements, while a backlog lasts.
const PRUNE_AGAIN: Duration = Duration::from_millis(100);
/// Rows that wait in memory for a full disk to have room again.
const MAX_HELD: usize = 20 * BATCH;
const MAX_SPOOL: u64 = 1 << 30;
/// After an outage shows, batches go straight to the spool for this long.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A batch that got no answer may have been written, and is the next that its host sends. For the
/// same batch twice in a row this sets a null, which undoes the transaction.
const NOTE_BATCH: &str = "INSERT INTO settings (name, value) VALUES ($1, $2) \
    ON CONFLICT (name) DO UPDATE SET value = NULLIF(excluded.value, settings.value)";

pub trait Writer: Send + 'static {
    type Entry: Send + Sync;
    const TABLE: &'static str;
    const COLUMNS: &'static str;

    fn row(&mut self, entry: &Self::Entry) -> Vec<Value>;

    /// One that returns [`PRUNE_BATCH`] rows may have more to delete.
    fn pruning(&mut self) -> Vec<Statement>;
}

/// The text of a statement that deletes a batch of the rows of `table` that pass `test`.
pub fn prune(table: &str, test: &str) -> String {
    format!(
        "DELETE FROM {table} WHERE id IN (SELECT id FROM {table} WHERE {test} LIMIT {PRUNE_BATCH}) \
         RETURNING id"
    )
}

enum Job<E> {
    Append(E),
    /// Answered with whether everything before it has been written.
    Flush(oneshot::Sender<bool>),
}

pub struct Batches<E>(mpsc::Sender<Job<E>>);

impl<E> Clone for Batches<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Send + Sync + 'static> Batches<E> {
    pub fn start(store: Store, writer: impl Writer<Entry = E>) -> Self {
        let (jobs, queue) = mpsc::channel(10 * BATCH);
        tokio::spawn(write_batches(store, writer, queue));
        Self(jobs)
    }

    /// Waits only if the writer has fallen far behind.
    pub async fn append(&self, entry: E) {
        let _ = self.0.send(Job::Append(entry)).await;
    }

    /// Returns whether there was room.
    pub fn offer(&self, entry: E) -> bool {
        self.0.try_send(Job::Append(entry)).is_ok()
    }

    /// Succeeds once all that was appended before has been written.
    pub async fn flush(&self) -> Result<()> {
        let (done, wait) = oneshot::channel();
        let _ = self.0.send(Job::Flush(done)).await;
        ensure!(wait.await == Ok(true), "the log cannot be written");
        Ok(())
    }
}

async fn write_batches<W: Writer>(
    store: Store,
    mut writer: W,
    mut queue: mpsc::Receiver<Job<W::Entry>>,
) {
    let mut pruning = tokio::time::interval(PRUNE_EVERY);
    let (mut log, mut rows) = (Log::new::<W>(store), Vec::new());
    loop {
        let mut next = tokio::select! {
            job = queue.recv() => match job {
                Some(job) => Some(job),
                None => return,
            },
            _ = pruning.tick() => {
                match log.tidy(writer.pruning()).await {
                    Ok(true) => pruning.reset_after(PRUNE_AGAIN),
                    Ok(false) => {}
                    Err(error) => {
                        tracing::error!(error = format!("{error:#}"), log = W::TABLE, "cannot prune")
                    }
                }
                None
            }
        };
        let (mut waiting, deadline) = (Vec::new(), Instant::now() + BATCH_WAIT);
        let mut room = BATCH;
        while let Some(job) = next {
            match job {
                Job::Append(entry) => rows.push(writer.row(&entry)),
                Job::Flush(done) => waiting.push(done),
            }
            room -= 1;
            // Flushes that have queued meanwhile share one commit.
            next = match (room, waiting.is_empty()) {
                (0, _) => None,
                (_, true) => timeout_at(deadline, queue.recv()).await.ok().flatten(),
                (_, false) => queue.try_recv().ok(),
            };
        }
        let written = log.write_all(&mut rows).await;
        if let Err(error) = &written {
            let is_full = |error: &io::Error| error.kind() == io::ErrorKind::StorageFull;
            let kept = if error.downcast_ref().is_some_and(is_full) { MAX_HELD } else { 0 };
            let (error, lost) = (format!("{error:#}"), rows.len().saturating_sub(kept));
            rows.truncate(kept);
            tracing::error!(error, lost, held = rows.len(), log = W::TABLE, "cannot write a log");
        }
        for done in waiting {
            let _ = done.send(written.is_ok());
        }
    }
}

/// A table, and the file that holds its batches while the database is out of reach.
struct Log {
    store: Store,
    table: String,
    /// The setting that has the hash of this host's last batch.
    last_batch: String,
    /// That hash, once the batch is known to have been written.
    written: String,
    spool: PathBuf,
    /// How much of the spool has been written since. `None` if there is no spool.
    replayed: Option<u64>,
    retry_at: Instant,
}

impl Log {
    fn new<W: Writer>(store: Store) -> Self {
        let (table, spool) =
            (format!("{} ({})", W::TABLE, W::COLUMNS), format!("{}.spool", W::TABLE));
        let spool = store.data_dir.join(spool);
        Self {
            replayed: spool.exists().then_some(0),
            retry_at: Instant::now(),
            last_batch: format!("last batch of {} from {}", W::TABLE, store.host_id()),
            written: String::new(),
            store,
            table,
            spool,
        }
    }

    async fn insert(&mut self, batch: &[Vec<Value>]) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let insert = Statement::insert(&self.table, batch.to_vec(), "");
        if self.store.postgres().is_err() {
            return self.store.run_now(&[insert]).await.map(drop);
        }
        let mut hash = hex::encode(Sha256::digest(serde_json::to_vec(batch)?));
        // A flood can fill two batches alike.
        if hash == self.written {
            hash.push('+');
        }
        match self.store.run_now(&[sql!(NOTE_BATCH, &*self.last_batch, &*hash), insert]).await {
            Err(error) if !is_repeat(&error) => return Err(error),
            _ => self.written = hash,
        }
        Ok(())
    }

    /// Takes out of `rows` those that it has written.
    async fn write_all(&mut self, rows: &mut Vec<Vec<Value>>) -> Result<()> {
        loop {
            let count = rows.len().min(BATCH);
            self.write(&rows[..count]).await?;
            rows.drain(..count);
            if rows.is_empty() {
                return Ok(());
            }
        }
    }

    async fn write(&mut self, batch: &[Vec<Value>]) -> Result<()> {
        if self.retry_at <= Instant::now() {
            match async {
                self.replay().await?;
                self.insert(batch).await
            }
            .await
            {
                Err(error) if Refusal::is_outage(&error) => {
                    self.retry_at = Instant::now() + RETRY_AFTER
                }
                outcome => return outcome,
            }
        }
        if batch.is_empty() {
            return Ok(());
        }
        // The first line break ends whatever a crash cut short.
        let (path, line) = (self.spool.clone(), format!("\n{}", serde_json::to_string(batch)?));
        self.replayed.get_or_insert(0);
        let append = move || {
            let mut spool = File::options().create(true).append(true).open(&path)?;
            ensure!(spool.metadata()?.len() < MAX_SPOOL, "{path:?} is at its limit of 1 GiB");
            spool.write_all(line.as_bytes())?;
            Ok(spool.sync_data()?)
        };
        tokio::task::spawn_blocking(append).await?
    }

    async fn replay(&mut self) -> Result<()> {
        let Some(mut offset) = self.replayed else { return Ok(()) };
        let mut spool =
            BufReader::new(File::open(&self.spool).inspect_err(|_| self.replayed = None)?);
        spool.seek(SeekFrom::Start(offset))?;
        let mut line = Vec::new();
        while spool.read_until(b'\n', &mut line)? > 0 {
            match serde_json::from_slice::<Vec<Vec<_>>>(&line) {
                Ok(mut batch) => {
                    // An earlier release may have spooled it, before the table had its last columns.
                    let width = self.table.split(',').count();
                    batch.iter_mut().for_each(|row| row.resize(width, Value::Text(None)));
                    self.insert(&batch).await?
                }
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(error) => {
                    let spool = self.spool.display();
                    tracing::error!(%spool, offset, %error, "a damaged batch of a log is lost");
                }
            }
            offset += std::mem::take(&mut line).len() as u64;
            self.replayed = Some(offset);
        }
        self.replayed = None;
        Ok(fs::remove_file(&self.spool)?)
    }

    /// Returns whether there may be more to delete.
    async fn tidy(&mut self, pruning: Vec<Statement>) -> Result<bool> {
        self.replay().await?;
        let mut has_more = false;
        for statement in pruning {
            has_more |= self.store.run_now(&[statement]).await?.len() as i64 >= PRUNE_BATCH;
        }
        Ok(has_more)
    }
}

fn is_repeat(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref().and_then(sqlx::Error::as_database_error);
    cause.is_some_and(|it| {
        it.kind() == ErrorKind::NotNullViolation && it.table() == Some("settings")
    })
}

pub fn oldest_kept(retention: Duration) -> i64 {
    let now = simmer_protocol::unix_ms() as i64;
    now.saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX))
}
