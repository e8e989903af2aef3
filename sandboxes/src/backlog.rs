//! Whether local files are ahead of their upload.

use std::time::Duration;

use simmer_common::{Error, Result};
use tokio::time::Instant;

use crate::clock::unix_ms;
use crate::record::Record;

const BETWEEN_TRIES: Duration = Duration::from_millis(250);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Backlog {
    /// When the oldest change that may be missing was made.
    pub since: Option<Instant>,
    /// This grows before files at rest are changed.
    pub epoch: u64,
    pub has_failed: bool,
    tried_at: Option<Instant>,
}

impl Backlog {
    /// Counts from the last upload, so that a restart of the gateway does not stretch `max_loss`.
    pub fn since_upload(record: &Record) -> Self {
        let may_have_run = |at_ms: &u64| record.paused.is_none_or(|it| it.since_ms > *at_ms);
        let uploaded_ms = record.stored.as_ref().map(|stored| stored.at_ms).filter(may_have_run);
        let age = Duration::from_millis(uploaded_ms.map_or(0, |at| unix_ms().saturating_sub(at)));
        let now = Instant::now();
        Self { since: now.checked_sub(age).or(Some(now)), epoch: 1, ..Self::default() }
    }

    pub fn mark(&mut self) {
        self.since.get_or_insert_with(Instant::now);
        self.epoch += 1;
    }

    pub fn age(&self) -> Option<Duration> {
        self.since.map(|since| since.elapsed())
    }

    /// Puts off an upload that is due `at` until a while after the last try.
    pub fn not_too_soon(&self, at: Instant, every: Duration) -> Instant {
        let wait = if self.has_failed { AFTER_FAILURE.min(every) } else { BETWEEN_TRIES };
        self.tried_at.map_or(at, |tried| at.max(tried + wait))
    }

    /// Takes the outcome of a try, and counts and logs a failure.
    pub fn note(&mut self, what: &str, outcome: &Result<()>) {
        let failure =
            outcome.as_ref().err().filter(|it| !it.is_gone() && !matches!(it, Error::ShuttingDown));
        if let Some(error) = failure {
            tracing::error!(what, %error, "cannot upload");
            metrics::counter!("simmer_upload_failures_total").increment(1);
        }
        (self.has_failed, self.tried_at) = (failure.is_some(), Some(Instant::now()));
    }
}
