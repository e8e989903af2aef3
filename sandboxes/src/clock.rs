//! The wall clock, in which stored deadlines are kept.

use std::time::Duration;

#[cfg(not(test))]
pub use simmer_protocol::unix_ms;
use tokio::time::Instant;

/// The wall clock can be set, so a timer reads it again after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// In tests the wall clock follows tokio's, which they pause and advance.
#[cfg(test)]
pub fn unix_ms() -> u64 {
    thread_local!(static START: Instant = Instant::now());
    1_800_000_000_000 + START.with(Instant::elapsed).as_millis() as u64
}

/// Gives the instant at which to check whether a time has come. It is `now` if the time has.
pub fn instant_of(at_ms: u64, now: Instant) -> Instant {
    now + Duration::from_millis(at_ms.saturating_sub(unix_ms())).min(LONGEST_WAIT)
}
