//! Sleeping between the rounds of a watch.
//!
//! Waking a core costs far more than most rounds do. So the watches keep to one grid of instants, and
//! an idle gateway wakes once for all of them.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

const GRID_MS: u128 = 100;

/// Sleeps until the instant of the grid that is nearest to `period` from now, which is 100 ms or more.
pub async fn rest(period: Duration) {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let then = ORIGIN.elapsed() + period;
    let due = Duration::from_millis(((then.as_millis() + GRID_MS / 2) / GRID_MS * GRID_MS) as u64);
    tokio::time::sleep((period + due).saturating_sub(then)).await;
}
