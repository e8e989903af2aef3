//! Writing a log in batches, off the path of whatever it records.

use std::time::Duration;

use sqlx::SqliteConnection;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::Store;

const BATCH_WAIT: Duration = Duration::from_millis(200);
const BATCH: usize = 1000;
const PRUNE_EVERY: Duration = Duration::from_secs(20);

pub trait Writer: Send + 'static {
    type Entry: Send + Sync;
    const NAME: &'static str;

    fn insert(
        &mut self,
        to: &mut SqliteConnection,
        entry: &Self::Entry,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn prune(&mut self, store: &Store) -> impl Future<Output = sqlx::Result<()>> + Send;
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
    loop {
        let mut next = tokio::select! {
            job = queue.recv() => match job {
                Some(job) => Some(job),
                None => return,
            },
            _ = pruning.tick() => {
                if let Err(error) = writer.prune(&store).await {
                    tracing::error!(%error, "cannot prune the {}", W::NAME);
                }
                continue;
            }
        };
        let (mut batch, deadline) = (Vec::new(), Instant::now() + BATCH_WAIT);
        while let Some(Job::Append(entry)) = next {
            batch.push(entry);
            next = match batch.len() {
                BATCH => None,
                _ => timeout_at(deadline, queue.recv()).await.ok().flatten(),
            };
        }
        if let Err(error) = insert(&store, &mut writer, &batch).await {
            tracing::error!(%error, lost = batch.len(), "cannot write the {}", W::NAME);
        }
        if let Some(Job::Flush(done)) = next {
            let _ = done.send(());
        }
    }
}

async fn insert<W: Writer>(store: &Store, writer: &mut W, batch: &[W::Entry]) -> sqlx::Result<()> {
    if batch.is_empty() {
        return Ok(());
    }
    let mut transaction = store.pool.begin().await?;
    for entry in batch {
        writer.insert(&mut transaction, entry).await?;
    }
    transaction.commit().await
}

pub fn oldest_kept(retention: Duration) -> i64 {
    let now = simmer_protocol::unix_ms() as i64;
    now.saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX))
}
