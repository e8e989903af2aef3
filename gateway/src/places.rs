//! The limit on connections, at which those that have shown no key give way first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

/// Long enough for a handshake and a first request.
const GRACE: Duration = Duration::from_millis(500);

/// By order of arrival: when each came, and how to close it.
type Strangers = Arc<Mutex<BTreeMap<u64, (Instant, CancellationToken)>>>;

pub struct Places {
    free: Arc<Semaphore>,
    strangers: Strangers,
    arrivals: u64,
}

/// One connection's. It is free again when this is dropped.
pub struct Place {
    pub standing: Standing,
    /// Cancelled when the connection must close.
    pub lost: CancellationToken,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.standing.vouch();
    }
}

/// In the extensions of each request of a connection.
#[derive(Clone)]
pub struct Standing(Strangers, u64);

impl Standing {
    /// The connection has shown a key or a token, and keeps its place from here on.
    pub fn vouch(&self) {
        self.0.lock().remove(&self.1);
    }
}

impl Places {
    pub fn new(count: usize) -> Self {
        Self { free: Semaphore::new(count).into(), strangers: Arc::default(), arrivals: 0 }
    }

    /// Waits for a place, and takes the oldest stranger's if none comes free.
    pub async fn take(&mut self, lost: CancellationToken) -> Place {
        let _permit = loop {
            let oldest = self.strangers.lock().first_key_value().map(|(at, it)| (*at, it.0));
            let due = oldest.map_or_else(Instant::now, |(_, came)| came) + GRACE;
            // A free place wins even if the time is up.
            if let Ok(Ok(permit)) = timeout_at(due, self.free.clone().acquire_owned()).await {
                break permit;
            }
            let evicted = oldest.and_then(|(number, _)| self.strangers.lock().remove(&number));
            if let Some((_, lost)) = evicted {
                lost.cancel();
                let freed = timeout_at(Instant::now() + GRACE, self.free.clone().acquire_owned());
                if let Ok(Ok(permit)) = freed.await {
                    break permit;
                }
            }
        };
        self.arrivals += 1;
        self.strangers.lock().insert(self.arrivals, (Instant::now(), lost.clone()));
        Place { standing: Standing(self.strangers.clone(), self.arrivals), lost, _permit }
    }
}
