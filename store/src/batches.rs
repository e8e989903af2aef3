//! Writing a log in batches, off the path of whatever it records.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::sql::{Statement, Value};
use crate::{Refusal, Store};

const BATCH_WAIT: Duration = Duration::from_millis(200);
const BATCH: usize = 1000;
const PRUNE_EVERY: Duration = Duration::from_secs(20);
const MAX_SPOOL: u64 = 1 << 30;
/// After an outage shows, batches go straight to the spool for this long.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub trait Writer: Send + 'static {
    type Entry: Send + Sync;
    const TABLE: &'static str;
    const COLUMNS: &'static str;

    fn row(&mut self, entry: &Self::Entry) -> Vec<Value>;

    fn pruning(&mut self) -> Vec<Statement>;
}

enum Job<E> {
    Append(E),
    Flush(oneshot::Sender<()>),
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

    /// Returns once all that was appended before has been written.
    pub async fn flush(&self) {
        let (done, wait) = oneshot::channel();
        let _ = self.0.send(Job::Flush(done)).await;
        let _ = wait.await;
    }
}

async fn write_batches<W: Writer>(
    store: Store,
    mut writer: W,
    mut queue: mpsc::Receiver<Job<W::Entry>>,
) {
    let mut pruning = tokio::time::interval(PRUNE_EVERY);
    let mut log = Log::new::<W>(store);
    loop {
        let mut next = tokio::select! {
            job = queue.recv() => match job {
                Some(job) => Some(job),
                None => return,
            },
            _ = pruning.tick() => {
                if let Err(error) = log.tidy(writer.pruning()).await {
                    tracing::error!(error = format!("{error:#}"), log = W::TABLE, "cannot prune");
                }
                continue;
            }
        };
        let (mut batch, deadline) = (Vec::new(), Instant::now() + BATCH_WAIT);
        while let Some(Job::Append(entry)) = next {
            batch.push(writer.row(&entry));
            next = match batch.len() {
                BATCH => None,
                _ => timeout_at(deadline, queue.recv()).await.ok().flatten(),
            };
        }
        if let Err(error) = log.write(&batch).await {
            let (error, lost) = (format!("{error:#}"), batch.len());
            tracing::error!(error, lost, log = W::TABLE, "cannot write a log");
        }
        if let Some(Job::Flush(done)) = next {
            let _ = done.send(());
        }
    }
}

/// A table, and the file that holds its batches while the database is out of reach.
struct Log {
    store: Store,
    table: String,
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
            store,
            table,
            spool,
        }
    }

    async fn insert(&self, batch: &[Vec<Value>]) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        self.store.run_now(&[Statement::insert(&self.table, batch.to_vec(), "")]).await.map(drop)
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
        let mut spool = File::options().create(true).append(true).open(&self.spool)?;
        self.replayed.get_or_insert(0);
        ensure!(spool.metadata()?.len() < MAX_SPOOL, "{:?} is at its limit of 1 GiB", self.spool);
        // The first line break ends whatever a crash cut short.
        spool.write_all(format!("\n{}", serde_json::to_string(batch)?).as_bytes())?;
        Ok(spool.sync_data()?)
    }

    async fn replay(&mut self) -> Result<()> {
        let Some(mut offset) = self.replayed else { return Ok(()) };
        let mut spool =
            BufReader::new(File::open(&self.spool).inspect_err(|_| self.replayed = None)?);
        spool.seek(SeekFrom::Start(offset))?;
        let mut line = Vec::new();
        while spool.read_until(b'\n', &mut line)? > 0 {
            self.insert(&serde_json::from_slice::<Vec<_>>(&line).unwrap_or_default()).await?;
            offset += std::mem::take(&mut line).len() as u64;
            self.replayed = Some(offset);
        }
        self.replayed = None;
        Ok(fs::remove_file(&self.spool)?)
    }

    async fn tidy(&mut self, pruning: Vec<Statement>) -> Result<()> {
        self.replay().await?;
        for statement in pruning {
            self.store.run_now(&[statement]).await?;
        }
        Ok(())
    }
}

pub fn oldest_kept(retention: Duration) -> i64 {
    let now = simmer_protocol::unix_ms() as i64;
    now.saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX))
}
