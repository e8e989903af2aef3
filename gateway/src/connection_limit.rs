//! The limit on connections, at which those that have shown no key give way first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::Extensions;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

/// This is long enough for a handshake and a first request.
const GRACE: Duration = Duration::from_millis(500);

/// The connections that have shown no key, in order of arrival, with how to close each.
type Strangers = Arc<Mutex<BTreeMap<u64, (Instant, CancellationToken)>>>;

pub struct ConnectionLimit {
    free: Arc<Semaphore>,
    strangers: Strangers,
    arrivals: u64,
}

/// One connection's slot, which is free again when this is dropped.
pub struct Slot {
    pub client: Client,
    /// This is cancelled when the connection must close.
    pub evicted: CancellationToken,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.client.trust();
    }
}

/// Each request of a connection has this in its extensions.
#[derive(Clone)]
pub struct Client(Strangers, u64);

impl Client {
    /// The connection has shown a key or a token, and keeps its slot from here on.
    pub fn trust(&self) {
        self.0.lock().remove(&self.1);
    }
}

/// Notes that a request has shown a key or a token.
pub fn mark_trusted(request: &Extensions) {
    if let Some(client) = request.get::<Client>() {
        client.trust();
    }
}

impl ConnectionLimit {
    pub fn new(count: usize) -> Self {
        Self { free: Semaphore::new(count).into(), strangers: Arc::default(), arrivals: 0 }
    }

    /// Waits for a slot, and takes the oldest stranger's if none comes free.
    pub async fn take(&mut self, evicted: CancellationToken) -> Slot {
        let _permit = loop {
            let oldest = self.strangers.lock().first_key_value().map(|(at, it)| (*at, it.0));
            let due = oldest.map_or_else(Instant::now, |(_, came)| came) + GRACE;
            // A free slot wins even if the time is up.
            if let Ok(Ok(permit)) = timeout_at(due, self.free.clone().acquire_owned()).await {
                break permit;
            }
            let evicted = oldest.and_then(|(number, _)| self.strangers.lock().remove(&number));
            if let Some((_, close)) = evicted {
                close.cancel();
                let freed = timeout_at(Instant::now() + GRACE, self.free.clone().acquire_owned());
                if let Ok(Ok(permit)) = freed.await {
                    break permit;
                }
            }
        };
        self.arrivals += 1;
        self.strangers.lock().insert(self.arrivals, (Instant::now(), evicted.clone()));
        Slot { client: Client(self.strangers.clone(), self.arrivals), evicted, _permit }
    }
}
