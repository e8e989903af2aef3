//! Bulk traffic gives way to a call that has just begun, while no core is idle.
//!
//! A flood keeps its program and the gateway busy, and only the program has a CPU limit. A short
//! call changes threads many times, and would wait behind the flood at each.

use std::fs;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Most short calls are over by then.
const HEAD_START: Duration = Duration::from_millis(5);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static CLEAR_AT_US: AtomicU64 = AtomicU64::new(0);

pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

pub fn note_call() {
    CLEAR_AT_US.store((EPOCH.elapsed() + HEAD_START).as_micros() as u64, Relaxed);
}

fn runnable_threads() -> Option<usize> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    load.split(' ').nth(3)?.split_once('/')?.0.parse().ok()
}

/// Call it between two pieces. It waits 5 ms at most, so a busy host slows a flow but never stops it.
pub async fn give_way() {
    let left = Duration::from_micros(CLEAR_AT_US.load(Relaxed)).saturating_sub(EPOCH.elapsed());
    if !left.is_zero() && runnable_threads() >= Some(cores()) {
        tokio::time::sleep(left).await;
    } else {
        // Tokio's own budget would allow a hundred pieces before another task got a turn.
        tokio::task::yield_now().await;
    }
}
