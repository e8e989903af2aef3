//! Background work that a shutdown waits for.

use std::pin::Pin;

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::error::{Error, Result};

/// Boxing lets tokio's task be compiled once for each kind of result, and not for each caller.
type Work<T> = Pin<Box<dyn Future<Output = T> + Send>>;

#[derive(Clone)]
pub struct Tasks {
    tracker: TaskTracker,
    closing: CancellationToken,
}

impl Tasks {
    /// The shutdown begins when `closing` is cancelled.
    pub fn new(closing: CancellationToken) -> Self {
        Self { tracker: TaskTracker::new(), closing }
    }

    pub fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.tracker.spawn(Box::pin(work) as Work<()>)
    }

    /// Runs a loop, and cancels it when the shutdown begins.
    pub fn spawn_loop(&self, work: impl Future<Output = ()> + Send + 'static) {
        let work = self.closing.clone().run_until_cancelled_owned(work);
        self.spawn(async { work.await.unwrap_or(()) });
    }

    /// Runs `work` to its end, so that a client that hangs up cannot leave it half done.
    pub async fn finish<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        if self.closing.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        let done = self.tracker.spawn(Box::pin(work.in_current_span()) as Work<Result<T>>).await;
        done.map_err(|panic| Error::Internal(panic.to_string()))?
    }

    pub fn running(&self) -> usize {
        self.tracker.len()
    }

    pub async fn wait(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}
